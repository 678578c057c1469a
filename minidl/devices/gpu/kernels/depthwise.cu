// Depthwise convolution with the whole filter in registers. depthwise.cuh explains the terms.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"
#include "depthwise.cuh"

using Job = DepthwiseJob;

__device__ inline void convolve(const Job& job, u32 first, u32 tiles, int channel) {
  const Filter filter(job.other, channel);
  for (u32 number = first; number < tiles; number += job.workers) {
    const Tile tile(number, channel);
    f32 sums[TILE_D][TILE_H][TILE_W][LANES] = {};
    filter.convolve(tile, job.windowed, sums);
    EACH_CELL(h, i, j) if (tile.holds(h, i, j)) store(tile.cell(job.result, h, i, j), sums[h][i][j]);
  }
}

// Writes partial sums as (split, tap, channel). A split is a block if that covers every channel, and else a worker.
__device__ inline void correlate(const Job& job, u32 first, u32 tiles, int channel) {
  f32 sums[TAPS][LANES] = {};
  for (u32 number = first; number < tiles; number += job.workers) {
    const Tile tile(number, channel);
    Cell dy[TILE_D][TILE_H][TILE_W];
    EACH_CELL(h, i, j) dy[h][i][j].load_if(tile.holds(h, i, j), tile.cell(job.other, h, i, j));
    tile.sweep(job.windowed, [&](int h, int i, int j, int tap, const Cell& cell) {
      // A cell past the edge has a gradient of 0, but its window may hold what is not finite.
      if (tile.holds(h, i, j)) EACH(lane, LANES) sums[tap][lane] += cell[lane] * dy[h][i][j][lane];
    });
  }
  const int split = TEAM < THREADS ? blockIdx.x : first;
  EACH(tap, TAPS) {
    if constexpr (TEAM < THREADS) {
      __shared__ f32 table[LANES][THREADS];
      EACH(lane, LANES) table[lane][threadIdx.x] = sums[tap][lane];
      __syncthreads();
      if (threadIdx.x < TEAM) {
#pragma unroll 4
        for (int peer = threadIdx.x + TEAM; peer < THREADS; peer += TEAM) EACH(lane, LANES) sums[tap][lane] += table[lane][peer];
      }
      __syncthreads();
    }
    if (threadIdx.x < TEAM && split < job.splits) store(job.partials + (split * TAPS + tap) * CHANNELS + channel, sums[tap]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) depthwise(const __grid_constant__ Job job) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, worker = thread / TEAM;
  const u32 tiles = worker < job.workers ? job.batch * TILES : 0;
  if constexpr (BY_FILTER) correlate(job, worker, tiles, thread % TEAM * LANES);
  else convolve(job, worker, tiles, thread % TEAM * LANES);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) merge_splits<MERGE_THREADS, MERGE_COLUMNS, 8>((const TapSum*)job.partials, job.splits, TAPS * CHANNELS, job.result);
}
