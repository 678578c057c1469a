// Depthwise convolution, in which each channel has its own filter, in any one of the three directions.
//
// Images are channels-last and the filter is (channel, row, column). A thread keeps LANES neighbouring channels for its
// whole life, with their filter or its gradient in registers, and neighbouring threads take neighbouring channels. The
// threads that together cover all channels are a worker, and workers take tiles in turn.
//
// A tile is TILE_H x TILE_W cells of the output, or of the input's gradient; its window is the cells of the other image
// that those meet, at the offsets WINDOW_ROWS and WINDOW_COLUMNS. A tile starts at a multiple of the stride, so which
// tap joins which two cells is known at compile time. It is as large as the registers allow: each window cell is loaded
// and widened once for all its uses, and a whole window's loads are in flight together.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"

using T = ELEMENT;
using Cell = Pack<T, LANES>;

constexpr int TAPS = KERNEL_H * KERNEL_W, TEAM = CHANNELS / LANES;
constexpr int TILES_H = (TILED_H - 1) / TILE_H + 1, TILES_W = (TILED_W - 1) / TILE_W + 1;

struct Job {
  const T* windowed;
  const T* other;  // the filter or, for the filter's gradient, the output's gradient
  T* result;
  f32* partials;
  int batch, workers, splits;
};

// The row or column of the tile that a tap joins to the window's one at `offset`, or -1.
__device__ constexpr int partner(int offset, int tap, int stride, int dilation, int before, int size) {
  const int reach = tap * dilation - before;
  const int at = BY_DATA ? offset * stride + reach : (offset - reach) % stride ? -1 : (offset - reach) / stride;
  return at >= 0 && at < size ? at : -1;
}

struct Tile {
  int image, row, column, channel;

  __device__ Tile(u32 number, int channel)
      : image(number / (TILES_H * TILES_W)), row(number / TILES_W % TILES_H * TILE_H), column(number % TILES_W * TILE_W), channel(channel) {}

  __device__ bool holds(int i, int j) const {
    return (TILED_H % TILE_H == 0 || row + i < TILED_H) && (TILED_W % TILE_W == 0 || column + j < TILED_W);
  }

  template <class P> __device__ P* cell(P* images, int i, int j) const {
    return images + (((image * TILED_H + row) * TILED_W + column) * CHANNELS + channel) + (i * TILED_W + j) * i64(CHANNELS);
  }

  // Calls `meet(i, j, tap, cell)` for each tap that joins the tile's cell (i, j) to a cell of the window.
  template <class Meet> __device__ void sweep(const T* images, Meet meet) const {
    const int top = BY_DATA ? u32(row) / STRIDE_H : row * STRIDE_H, left = BY_DATA ? u32(column) / STRIDE_W : column * STRIDE_W;
    const T* const corner = images + ((i64(image) * WINDOWED_H + top) * WINDOWED_W + left) * CHANNELS + channel;
    Cell window[WINDOW_H][WINDOW_W];
    EACH(u, WINDOW_H) EACH(v, WINDOW_W) {
      const bool inside = (u32(top + WINDOW_ROWS[u]) < WINDOWED_H) & (u32(left + WINDOW_COLUMNS[v]) < WINDOWED_W);
      window[u][v].load_if(inside, corner + (i64(WINDOW_ROWS[u]) * WINDOWED_W + WINDOW_COLUMNS[v]) * CHANNELS);
    }
    EACH(u, WINDOW_H) EACH(v, WINDOW_W) EACH(r, KERNEL_H) EACH(s, KERNEL_W) {
      const int i = partner(WINDOW_ROWS[u], r, STRIDE_H, DILATION_H, BEFORE_H, TILE_H);
      const int j = partner(WINDOW_COLUMNS[v], s, STRIDE_W, DILATION_W, BEFORE_W, TILE_W);
      if (i >= 0 && j >= 0) meet(i, j, r * KERNEL_W + s, window[u][v]);
    }
  }
};

__device__ inline void convolve(const Job& job, u32 first, u32 tiles, int channel) {
  Cell stored[TAPS];
  f32 filter[LANES][TAPS];
  EACH(n, TAPS) stored[n].load(job.other + channel * TAPS + n * LANES);
  EACH(n, LANES * TAPS) filter[n / TAPS][n % TAPS] = stored[n / LANES][n % LANES];
  for (u32 number = first; number < tiles; number += job.workers) {
    const Tile tile(number, channel);
    f32 sums[TILE_H][TILE_W][LANES] = {};
    tile.sweep(job.windowed, [&](int i, int j, int tap, const Cell& cell) {
      EACH(lane, LANES) sums[i][j][lane] += cell[lane] * filter[lane][tap];
    });
    EACH(i, TILE_H) EACH(j, TILE_W) if (tile.holds(i, j)) store(tile.cell(job.result, i, j), sums[i][j]);
  }
}

// Writes partial sums as (split, tap, channel). A split is a block if that covers every channel, and else a worker.
__device__ inline void correlate(const Job& job, u32 first, u32 tiles, int channel) {
  f32 sums[TAPS][LANES] = {};
  for (u32 number = first; number < tiles; number += job.workers) {
    const Tile tile(number, channel);
    Cell dy[TILE_H][TILE_W];
    EACH(i, TILE_H) EACH(j, TILE_W) dy[i][j].load_if(tile.holds(i, j), tile.cell(job.other, i, j));
    tile.sweep(job.windowed, [&](int i, int j, int tap, const Cell& cell) {
      EACH(lane, LANES) sums[tap][lane] += cell[lane] * dy[i][j][lane];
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
  const u32 tiles = worker < job.workers ? job.batch * (TILES_H * TILES_W) : 0;
  if constexpr (BY_FILTER) correlate(job, worker, tiles, thread % TEAM * LANES);
  else convolve(job, worker, tiles, thread % TEAM * LANES);
}

// A sum whose place among the partials, (tap, channel), is the transpose of its place in the filter.
struct TapSum : Sum<f32> {
  __device__ static TapSum empty() { return {}; }
  __device__ void write(int at, T* out) const { Sum::write(at % CHANNELS * TAPS + at / CHANNELS, out); }
};

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) merge_splits((const TapSum*)job.partials, job.splits, TAPS * CHANNELS, job.result);
}
