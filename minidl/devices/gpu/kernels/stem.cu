// A convolution of so few input channels that a window's elements are multiplied as one row: its output, or its filter's
// gradient. few_channels.cuh explains tiles and boxes. A cell is no whole piece here, so threads gather their operands one by one.
//
// A block takes UNIT_OUT of the outputs. It waits for each box, while the others on its multiprocessor work.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"
#include "few_channels.cuh"

constexpr int INNER = TAPS * IN_CHANNELS;

struct Pixels {
  u16 elements[BOX_CELLS * IN_CHANNELS];

  __device__ void fetch(const Job& job, const Tile& tile) {
    constexpr int ROW = BOX_W * IN_CHANNELS, TOGETHER = ROW < THREADS ? THREADS / ROW : 1, ROUNDS = (BOX_D * BOX_H - 1) / TOGETHER + 1;
    const int plane = tile.plane * STEP_D + START_D, row = tile.row * STEP_H + START_H, left = (tile.column * STEP_W + START_W) * IN_CHANNELS;
    const u32 first = TOGETHER > 1 ? threadIdx.x / ROW : 0;
    for (u32 place = threadIdx.x - first * ROW; place < ROW && first < TOGETHER; place += THREADS) {
      const u16* const from = (const u16*)job.windowed + (((i64(tile.sample) * job.windowed_d + plane) * WINDOWED_H + row) * (WINDOWED_W * IN_CHANNELS) + left + place);
      u16 loaded[ROUNDS];
      EACH(n, ROUNDS) {
        const u32 line = first + n * TOGETHER, d = BOX_D > 1 ? line / BOX_H : 0, h = line - d * BOX_H;
        const bool inside = (plane + d < job.windowed_d) & (row + h < WINDOWED_H) & (left + place < WINDOWED_W * IN_CHANNELS);
        loaded[n] = inside ? from[(d * WINDOWED_H + h) * (WINDOWED_W * IN_CHANNELS)] : 0;
      }
      EACH(n, ROUNDS) if (first + n * TOGETHER < BOX_D * BOX_H) elements[(first + n * TOGETHER) * ROW + place] = loaded[n];
    }
  }

  __device__ static int corner(u32 cell) { return Window<1>::corner(cell) * IN_CHANNELS; }

  // Returns where an element of a window lies from its corner. Those past its last are given the corner.
  __device__ static int offset(u32 inner) { return inner < INNER ? OFFSETS[inner / IN_CHANNELS] * IN_CHANNELS + inner % IN_CHANNELS : 0; }

  __device__ u32 pair(int low, int high) const { return elements[low] | u32(elements[high]) << 16; }
};

__device__ inline void convolve(const Job& job) {
  constexpr int STEPS = (INNER + 15) / 16, PAIRS = UNIT_OUT / 16, LANES = PAIRS % 2 ? 4 : 8, RUNS = UNIT_OUT / 4 / LANES;
  __shared__ Pixels pixels;
  __shared__ uint4 filter[STEPS * PAIRS * WARP];
  __shared__ uint2 offsets[STEPS * 4];  // four of 16 bits for each step and each column of threads
  const int lane = threadIdx.x % WARP, top = threadIdx.x / WARP * DOWN * 16, first_out = blockIdx.x * UNIT_OUT;
  // The outputs are in an order that leaves each thread with RUNS runs of LANES neighbouring channels.
#pragma unroll 4
  for (u32 n = threadIdx.x; n < STEPS * PAIRS * WARP * 4; n += THREADS) {
    const u32 word = n % 4, owner = n / 4 % WARP, own = n / 4 / WARP % PAIRS * 4 + word / 2 * 2 + owner / 4 % 2;
    const u32 inner = n / 4 / WARP / PAIRS * 16 + word % 2 * 8 + owner % 4 * 2;
    const T* const from = job.other + (first_out + (own / LANES * 4 + owner / 8) * LANES + own % LANES) * INNER + inner;
    ((u32*)filter)[n] = two_halves<T>(load_one(from, inner < INNER), load_one(from + 1, inner + 1 < INNER));
  }
  for (u32 n = threadIdx.x; n < STEPS * 16; n += THREADS) ((u16*)offsets)[n] = Pixels::offset(n / 16 * 16 + n / 4 % 4 * 2 + n % 4 / 2 * 8 + n % 2);
  int corners[2 * DOWN];
  EACH(i, 2 * DOWN) corners[i] = Pixels::corner(top + i * 8 + lane / 4);

  for (u32 number = blockIdx.y; number < job.tiles; number += job.blocks) {
    const Tile tile(job, number);
    __syncthreads();
    pixels.fetch(job, tile);
    __syncthreads();
    f32 sums[DOWN][2 * PAIRS][4] = {};
    EACH(step, STEPS) {
      const uint2 both = offsets[step * 4 + lane % 4];
      u32 cells[DOWN][4];
      EACH(half, 2) {
        // Zeros in the filter would not do for what lies past the window, as that may not be finite.
        const int left = INNER - (step * 16 + half * 8) - (16 * (step + 1) > INNER ? lane % 4 * 2 : 0);
        const u32 two = half ? both.y : both.x, kept = left > 1 ? ~0u : left > 0 ? 0xffff : 0;
        EACH(i, 2 * DOWN) cells[i / 2][2 * half + i % 2] = pixels.pair(corners[i] + (two & 0xffff), corners[i] + (two >> 16)) & kept;
      }
      EACH(pair, PAIRS) {
        const uint4 taps = filter[(step * PAIRS + pair) * WARP + lane];
        EACH(i, DOWN) {
          multiply_fragments<same<T, bf16>>(sums[i][2 * pair], cells[i], taps.x, taps.y);
          multiply_fragments<same<T, bf16>>(sums[i][2 * pair + 1], cells[i], taps.z, taps.w);
        }
      }
    }
    EACH(i, 2 * DOWN) EACH(run, RUNS) {
      f32 values[LANES];
      EACH(l, LANES) values[l] = sums[i / 2][(run * LANES + l) / 2][i % 2 * 2 + l % 2];
      finish(job, tile, 0, top + i * 8 + lane / 4, first_out + (run * 4 + lane % 4) * LANES, values);
    }
  }
}

// A warp keeps the sums of OWN times 8 elements of the window, over one in SHARES steps of 16 cells. A block is a split.
__device__ inline void correlate(const Job& job) {
  constexpr int STEPS = ((CELLS - 1) / (16 * SHARES) + 1) * SHARES, PAIRS = UNIT_OUT / 16, PIECES = UNIT_OUT / 8, SETS = THREADS / WARP / SHARES;
  __shared__ Pixels pixels;
  __shared__ Box<STEPS * 16, PIECES> gradient;
  const int lane = threadIdx.x % WARP, first_inner = threadIdx.x / WARP % SETS * OWN * 8, share = threadIdx.x / WARP / SETS;
  for (int n = CELLS * gradient.PITCH + threadIdx.x; n < STEPS * 16 * gradient.PITCH; n += THREADS) gradient.pieces[n] = uint4{0, 0, 0, 0};
  int offsets[OWN];
  EACH(j, OWN) offsets[j] = Pixels::offset(first_inner + j * 8 + lane / 4);
  f32 sums[PAIRS][OWN][4] = {};

  for (u32 number = blockIdx.y; number < job.tiles; number += job.blocks) {
    const Tile tile(job, number);
    __syncthreads();
    gradient.template fetch<TILE_D, TILE_H, TILE_W, TILED_H, TILED_W, OUT_CHANNELS, PADDED_OUT>(job.other, 0, blockIdx.x * UNIT_OUT, tile.sample, job.tiled_d, tile.plane, tile.row, tile.column);
    pixels.fetch(job, tile);
    await_copies();
    __syncthreads();
#pragma unroll 1
    for (int step = share; step < STEPS; step += SHARES) {
      int corners[4];
      u32 outs[PAIRS][4];
      EACH(n, 4) corners[n] = Pixels::corner(tile.within(job, step * 16 + n / 2 * 8 + lane % 4 * 2 + n % 2));
      EACH(i, PAIRS) load_fragment<true>(outs[i], gradient.pieces + (step * 16 + lane / 16 * 8 + lane % 8) * gradient.PITCH + 2 * i + lane / 8 % 2);
      EACH(j, OWN) {
        const u32 near = pixels.pair(corners[0] + offsets[j], corners[1] + offsets[j]), far = pixels.pair(corners[2] + offsets[j], corners[3] + offsets[j]);
        EACH(i, PAIRS) multiply_fragments<same<T, bf16>>(sums[i][j], outs[i], near, far);
      }
    }
  }
  const int own_inner = first_inner + lane % 4 * 2;
  f32* const partials = (f32*)job.workspace + ((blockIdx.y * OUT_CHANNELS + blockIdx.x * UNIT_OUT + lane / 4) * INNER + own_inner);
#pragma unroll 1
  for (int turn = 0; turn < SHARES; ++turn, __syncthreads()) {
    if (turn != share) continue;
    EACH(pass, 2) EACH(i, PAIRS) EACH(j, OWN) EACH(n, 4) {  // All its loads come before its stores, so that they overlap.
      const int inner = own_inner + j * 8 + n % 2, at = (i * 16 + n / 2 * 8) * INNER + j * 8 + n % 2;
      if (inner < INNER && pass == 0 && turn) sums[i][j][n] += partials[at];
      if (inner < INNER && pass == 1) partials[at] = sums[i][j][n];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) stem(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) correlate(job);
  else convolve(job);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) merge_splits<MERGE_THREADS, MERGE_COLUMNS, 8>((const Sum<f32>*)job.workspace, job.blocks, OUT_CHANNELS * INNER, job.result);
}
