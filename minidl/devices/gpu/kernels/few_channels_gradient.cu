// The gradient of the filter of a convolution with few channels. few_channels.cuh explains the terms.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"
#include "few_channels.cuh"

// A warp keeps the sums of OWN_TAPS taps of its unit, over one in SHARES steps of 16 cells. Each share is a split.
// The last set of taps is filled up with repeats of the last tap, which are not stored.
constexpr int TAP_SETS = (TAPS - 1) / OWN_TAPS + 1, STEPS = (CELLS + 15) / 16, IN_PAIRS = UNIT_IN / 16, OUT_PAIRS = UNIT_OUT / 16;
constexpr int IN_PIECES = UNITS * UNIT_IN / 8, OUT_PIECES = (DIAGONAL ? UNITS : 1) * UNIT_OUT / 8;
constexpr int FILTER_SIZE = OUT_CHANNELS * TAPS * GROUP_IN, IN_BLOCKS = PADDED_IN / (IN_PIECES * 8), OUT_BLOCKS = PADDED_OUT / UNIT_OUT;

struct Stage {
  Window<IN_PIECES> window;
  Box<STEPS * 16, OUT_PIECES> gradient;

  __device__ void fetch(const Job& job, u32 number, int span, int first_in, int first_out) {
    const Tile tile(job, number);
    window.fetch(job, tile, span, first_in);
    gradient.fetch<TILE_D, TILE_H, TILE_W, TILED_H, TILED_W, OUT_CHANNELS, PADDED_OUT>(job.other, span, first_out, tile.sample, job.tiled_d, tile.plane, tile.row, tile.column);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) convolve(const __grid_constant__ Job job) {
  Stage* const stages = (Stage*)dynamic_shared();
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int unit = warp % UNITS, first_tap = warp / UNITS % TAP_SETS * OWN_TAPS, share = warp / (UNITS * TAP_SETS);
  const int span = SPANS > 1 ? blockIdx.x / (IN_BLOCKS * OUT_BLOCKS) : 0, first_in = blockIdx.x % IN_BLOCKS * IN_PIECES * 8;
  const int first_out = DIAGONAL ? first_in : (blockIdx.x / IN_BLOCKS - span * OUT_BLOCKS) * UNIT_OUT;
  stages[0].fetch(job, blockIdx.y, span, first_in, first_out);
  for (int n = CELLS * (OUT_PIECES | 1) + threadIdx.x; n < STEPS * 16 * (OUT_PIECES | 1); n += THREADS)
    stages[0].gradient.pieces[n] = stages[1].gradient.pieces[n] = uint4{0, 0, 0, 0};  // The last step may reach past the tile.
  int offsets[OWN_TAPS], turn = 0;
  auto is_real = [&](int tap) { return TAPS % OWN_TAPS == 0 || first_tap + tap < TAPS; };
  EACH(tap, OWN_TAPS) offsets[tap] = OFFSETS[is_real(tap) ? (TAP_SETS > 1 ? first_tap : 0) + tap : TAPS - 1] * (IN_PIECES | 1);
  f32 sums[OWN_TAPS][OUT_PAIRS][2 * IN_PAIRS][4] = {};

  for (u32 number = blockIdx.y; number < job.tiles; number += job.blocks, turn ^= 1) {
    await_copies();
    __syncthreads();
    if (number + job.blocks < job.tiles) stages[turn ^ 1].fetch(job, number + job.blocks, span, first_in, first_out);
    const Tile tile(job, number);
    const uint4* const window = stages[turn].window.pieces + unit * (UNIT_IN / 8) + lane / 16;
    const uint4* const gradient = stages[turn].gradient.pieces + (lane / 16 * 8 + lane % 8) * (OUT_PIECES | 1) + DIAGONAL * unit * (UNIT_OUT / 8) + lane / 8 % 2;
#pragma unroll 2
    for (int step = share; step < STEPS; step += SHARES) {
      const uint4* const corner = window + Window<IN_PIECES>::corner(tile.within(job, step * 16 + lane % 16));
      u32 outs[OUT_PAIRS][4], ins[4];
      EACH(i, OUT_PAIRS) load_fragment<true>(outs[i], gradient + step * 16 * (OUT_PIECES | 1) + 2 * i);
      EACH(tap, OWN_TAPS) EACH(j, IN_PAIRS) {
        load_fragment<true>(ins, corner + offsets[tap] + 2 * j);
        EACH(i, OUT_PAIRS) EACH(half, 2)
          multiply_fragments<same<T, bf16>>(sums[tap][i][2 * j + half], outs[i], ins[2 * half], ins[2 * half + 1]);
      }
    }
  }
  f32* const partials = (f32*)job.workspace + (blockIdx.y * SHARES + share) * i64(FILTER_SIZE);
  EACH(tap, OWN_TAPS) EACH(i, 2 * OUT_PAIRS) EACH(j, 2 * IN_PAIRS) {
    constexpr int RUN = ALIGNED_RUN<GROUP_IN, 2>;
    const int out = first_out + DIAGONAL * unit * UNIT_OUT + i * 8 + lane / 4;
    EACH(run, 2 / RUN) {
      const int in = first_in + unit * UNIT_IN + j * 8 + lane % 4 * 2 + run;
      f32 values[RUN];
      EACH(l, RUN) values[l] = sums[tap][i / 2][j][i % 2 * 2 + run + l];
      if (is_real(tap) && in / GROUP_IN == out / GROUP_OUT && (SPAN_OUT == PADDED_OUT || out < SPAN_OUT))
        store(partials + ((span * SPAN_OUT + out) * TAPS + first_tap + tap) * GROUP_IN + in % GROUP_IN, values);
    }
  }
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  merge_splits<MERGE_THREADS, MERGE_COLUMNS, 8>((const Sum<f32>*)job.workspace, job.blocks * SHARES, FILTER_SIZE, job.result);
}
