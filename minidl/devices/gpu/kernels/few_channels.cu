// The output of a convolution with few channels, or its input's gradient. few_channels.cuh explains the terms.
// A block keeps its units' filters in shared memory, and a box holds one CHUNK of their input channels.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"
#include "few_channels.cuh"

constexpr int CHUNKS = UNIT_IN / CHUNK, STEPS = CHUNK / 16, PAIRS = UNIT_OUT / 16, LANES = UNIT_OUT / 4;
constexpr int BOX_PIECES = (DIAGONAL ? UNITS : 1) * CHUNK / 8, UNIT_FRAGMENTS = CHUNKS * TAPS * STEPS * PAIRS;
constexpr int SPAN_UNITS = PADDED_OUT / UNIT_OUT, RUN = ALIGNED_RUN<SPAN_OUT, LANES & -LANES>;

// Returns the filter's element that joins a channel of the windowed operand to one of the result, which may be of another group.
__device__ inline f32 weight(const T* filter, int in, int tap, int out) {
  const int at = BY_DATA ? (in * TAPS + tap) * GROUP_OUT + out % GROUP_OUT : (out * TAPS + tap) * GROUP_IN + in % GROUP_IN;
  return load_one(filter + at, in / GROUP_IN == out / GROUP_OUT && (SPAN_OUT == PADDED_OUT || out < OUT_CHANNELS));
}

// Writes the filter as the words that each thread gives to the tensor cores, by unit, chunk, tap, step and pair of
// fragments. The outputs are in an order that leaves each thread with the sums of LANES neighbouring channels.
extern "C" __global__ void __launch_bounds__(PACK_THREADS) pack(const __grid_constant__ Job job) {
  const u32 n = blockIdx.x * PACK_THREADS + threadIdx.x, word = n % 4, lane = n / 4 % WARP, fragment = n / 4 / WARP;
  const u32 pair = fragment % PAIRS, step = fragment / PAIRS % STEPS, tap = fragment / (PAIRS * STEPS) % TAPS;
  const u32 chunk = fragment / (PAIRS * STEPS * TAPS) % CHUNKS, unit = fragment / UNIT_FRAGMENTS;
  const int span = unit / SPAN_UNITS, own = unit % SPAN_UNITS * UNIT_OUT + lane / 8 * LANES + (2 * pair + word / 2) * 2 + lane / 4 % 2;
  const int in = span * SPAN_IN + DIAGONAL * unit * UNIT_IN + chunk * CHUNK + step * 16 + word % 2 * 8 + lane % 4 * 2, out = span * SPAN_OUT + own;
  ((u32*)job.workspace)[n] = own < SPAN_OUT ? two_halves<T>(weight(job.other, in, tap, out), weight(job.other, in + 1, tap, out)) : 0;
}

struct Shared {
  uint4 filter[UNITS * UNIT_FRAGMENTS * WARP];
  Window<BOX_PIECES> windows[2];
};

// Returns one sum from its own group alone. In a unit of several groups, what is not finite reaches the others' sums.
__device__ __attribute__((noinline)) f32 direct_sum(const T* filter, const uint4* corner, int phase, int out) {
  const int first = out / GROUP_OUT * GROUP_IN;
  f32 sum = 0;
  for (int n = 0; n < TAPS * GROUP_IN; ++n) {
    const int tap = n / GROUP_IN, in = first + n % GROUP_IN, offset = OFFSETS[phase * TAPS + tap];
    if (offset >= 0) sum += load_one((const T*)(corner + offset * (BOX_PIECES | 1)) + in % (BOX_PIECES * 8)) * weight(filter, in, tap, out);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) convolve(const __grid_constant__ Job job) {
  Shared& shared = *(Shared*)dynamic_shared();
  const int lane = threadIdx.x % WARP, unit = threadIdx.x / WARP % UNITS, top = threadIdx.x / WARP / UNITS * DOWN * 16;
  const int span = SPANS > 1 ? blockIdx.x * UNITS / SPAN_UNITS : 0, first_in = DIAGONAL * blockIdx.x * UNITS * UNIT_IN;
  const int channel = (blockIdx.x * UNITS + unit - span * SPAN_UNITS) * UNIT_OUT + lane % 4 * LANES;
  shared.windows[0].fetch(job, Tile(job, blockIdx.y), span, first_in);
  constexpr int FILTER_PIECES = UNITS * UNIT_FRAGMENTS * WARP;
  for (int n = threadIdx.x; n < FILTER_PIECES; n += THREADS) start_copy(shared.filter + n, (const uint4*)job.workspace + blockIdx.x * FILTER_PIECES + n, true);
  int corners[DOWN], turn = 0;
  EACH(i, DOWN) corners[i] = Window<BOX_PIECES>::corner(top + i * 16 + lane % 16) + DIAGONAL * unit * (CHUNK / 8) + lane / 16;

  for (u32 number = blockIdx.y; number < job.tiles; number += job.blocks) {
    const Tile tile(job, number);
    f32 sums[DOWN][2 * PAIRS][4];
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk, turn ^= 1) {
      await_copies();
      __syncthreads();
      const bool is_last = chunk == CHUNKS - 1;
      if (const u32 next = is_last ? number + job.blocks : number; next < job.tiles)
        shared.windows[turn ^ 1].fetch(job, Tile(job, next), span, first_in + (is_last ? 0 : chunk + 1) * CHUNK);
      const uint4* const box = shared.windows[turn].pieces;
      const uint4* const filter = shared.filter + (unit * UNIT_FRAGMENTS + chunk * TAPS * STEPS * PAIRS) * WARP + lane;
      EACH(phase, PHASES) {  // With several phases there is one chunk.
        if (chunk == 0) EACH(i, DOWN) EACH(j, 2 * PAIRS) EACH(n, 4) sums[i][j][n] = 0;
        EACH(tap, TAPS) if (OFFSETS[phase * TAPS + tap] >= 0) EACH(step, STEPS) {
          u32 cells[DOWN][4];
          EACH(i, DOWN) load_fragment<false>(cells[i], box + corners[i] + (OFFSETS[phase * TAPS + tap] * (BOX_PIECES | 1) + 2 * step));
          EACH(pair, PAIRS) {
            const uint4 taps = filter[((tap * STEPS + step) * PAIRS + pair) * WARP];
            EACH(i, DOWN) {
              multiply_fragments<same<T, bf16>>(sums[i][2 * pair], cells[i], taps.x, taps.y);
              multiply_fragments<same<T, bf16>>(sums[i][2 * pair + 1], cells[i], taps.z, taps.w);
            }
          }
        }
        if (is_last) EACH(i, DOWN) EACH(half, 2) {
          const u32 cell = top + i * 16 + half * 8 + lane / 4;
          f32 values[LANES / RUN][RUN], total = 0;
          EACH(l, LANES) total += values[l / RUN][l % RUN] = sums[i][l / 2][2 * half + l % 2];
          if (DIAGONAL && GROUP_IN < UNIT_IN && total - total != 0)
            EACH(l, LANES) values[l / RUN][l % RUN] = direct_sum(job.other, box + Window<BOX_PIECES>::corner(cell), phase, channel + l);
          EACH(run, LANES / RUN) if (SPAN_OUT == PADDED_OUT || channel + run * RUN < SPAN_OUT)
            finish(job, tile, phase, cell, span * SPAN_OUT + channel + run * RUN, values[run]);
        }
      }
    }
  }
}
