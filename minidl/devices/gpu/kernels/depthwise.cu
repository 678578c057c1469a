// Depthwise convolution, in which each channel has its own filter, in any one of the three directions.
//
// Operands are channels-last volumes, of which images are those with one plane, and the filter is (channel, plane, row,
// column). A thread keeps LANES neighbouring channels for its whole life, with their filter or its gradient in
// registers, and neighbouring threads take neighbouring channels. The threads that together cover all channels are a
// worker, and workers take tiles in turn.
//
// A tile is TILE_D x TILE_H x TILE_W cells of the output, or of the input's gradient. Its window is the cells of the
// other operand that those meet, at the offsets WINDOW_PLANES, WINDOW_ROWS and WINDOW_COLUMNS. A tile starts at a
// multiple of the stride, so which tap joins which two cells is known at compile time. It is as large as the registers
// allow: each window cell is loaded and widened once for all its uses, and a whole window's loads are in flight together.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"

using T = ELEMENT;
using Cell = Pack<T, LANES>;

constexpr int TAPS = KERNEL_D * KERNEL_H * KERNEL_W, TEAM = CHANNELS / LANES;
constexpr int TILES_D = (TILED_D - 1) / TILE_D + 1, TILES_H = (TILED_H - 1) / TILE_H + 1, TILES_W = (TILED_W - 1) / TILE_W + 1;
constexpr int TILES = TILES_D * TILES_H * TILES_W;

struct Job {
  const T* windowed;
  const T* other;  // the filter or, for the filter's gradient, the output's gradient
  T* result;
  f32* partials;
  int batch, workers, splits;
};

// Returns, along one axis, the cell of the tile that a tap joins to the window's cell at `offset`, or -1.
__device__ constexpr int partner(int offset, int tap, int stride, int dilation, int before, int size) {
  const int reach = tap * dilation - before;
  const int at = BY_DATA ? offset * stride + reach : (offset - reach) % stride ? -1 : (offset - reach) / stride;
  return at >= 0 && at < size ? at : -1;
}

// Loops over a tile's cells, by plane, row and column.
#define EACH_CELL(h, i, j) EACH(h, TILE_D) EACH(i, TILE_H) EACH(j, TILE_W)

struct Tile {
  int sample, plane, row, column, channel;

  __device__ Tile(u32 number, int channel)
      : sample(number / TILES),
        plane(number / (TILES_H * TILES_W) % TILES_D * TILE_D),
        row(number / TILES_W % TILES_H * TILE_H),
        column(number % TILES_W * TILE_W),
        channel(channel) {}

  __device__ bool holds(int h, int i, int j) const {
    return (TILED_D % TILE_D == 0 || plane + h < TILED_D) && (TILED_H % TILE_H == 0 || row + i < TILED_H) &&
           (TILED_W % TILE_W == 0 || column + j < TILED_W);
  }

  template <class P> __device__ P* cell(P* tiled, int h, int i, int j) const {
    const int corner = ((sample * TILED_D + plane) * TILED_H + row) * TILED_W + column;
    return tiled + (corner * CHANNELS + channel) + ((h * i64(TILED_H) + i) * TILED_W + j) * CHANNELS;
  }

  // Calls `meet(h, i, j, tap, cell)` for each tap that joins the tile's cell (h, i, j) to a cell of the window.
  template <class Meet> __device__ void sweep(const T* windowed, Meet meet) const {
    const int front = BY_DATA ? u32(plane) / STRIDE_D : plane * STRIDE_D;
    const int top = BY_DATA ? u32(row) / STRIDE_H : row * STRIDE_H, left = BY_DATA ? u32(column) / STRIDE_W : column * STRIDE_W;
    const T* const corner = windowed + (((i64(sample) * WINDOWED_D + front) * WINDOWED_H + top) * WINDOWED_W + left) * CHANNELS + channel;
    Cell window[WINDOW_D][WINDOW_H][WINDOW_W];
    EACH(t, WINDOW_D) EACH(u, WINDOW_H) EACH(v, WINDOW_W) {
      const bool in_plane = (u32(top + WINDOW_ROWS[u]) < WINDOWED_H) & (u32(left + WINDOW_COLUMNS[v]) < WINDOWED_W);
      const bool inside = AXES == 2 ? in_plane : in_plane & (u32(front + WINDOW_PLANES[t]) < WINDOWED_D);
      const i64 offset = (i64(WINDOW_PLANES[t]) * WINDOWED_H + WINDOW_ROWS[u]) * WINDOWED_W + WINDOW_COLUMNS[v];
      window[t][u][v].load_if(inside, corner + offset * CHANNELS);
    }
    EACH(t, WINDOW_D) EACH(u, WINDOW_H) EACH(v, WINDOW_W) EACH(q, KERNEL_D) EACH(r, KERNEL_H) EACH(s, KERNEL_W) {
      const int h = partner(WINDOW_PLANES[t], q, STRIDE_D, DILATION_D, BEFORE_D, TILE_D);
      const int i = partner(WINDOW_ROWS[u], r, STRIDE_H, DILATION_H, BEFORE_H, TILE_H);
      const int j = partner(WINDOW_COLUMNS[v], s, STRIDE_W, DILATION_W, BEFORE_W, TILE_W);
      if (h >= 0 && i >= 0 && j >= 0) meet(h, i, j, (q * KERNEL_H + r) * KERNEL_W + s, window[t][u][v]);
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
    f32 sums[TILE_D][TILE_H][TILE_W][LANES] = {};
    tile.sweep(job.windowed, [&](int h, int i, int j, int tap, const Cell& cell) {
      EACH(lane, LANES) sums[h][i][j][lane] += cell[lane] * filter[lane][tap];
    });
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
      EACH(lane, LANES) sums[tap][lane] += cell[lane] * dy[h][i][j][lane];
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

// A sum whose place among the partials, (tap, channel), is the transpose of its place in the filter.
struct TapSum : Sum<f32> {
  __device__ static TapSum empty() { return {}; }
  __device__ void write(int at, T* out) const { Sum::write(at % CHANNELS * TAPS + at / CHANNELS, out); }
};

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) merge_splits<MERGE_THREADS, MERGE_COLUMNS, 8>((const TapSum*)job.partials, job.splits, TAPS * CHANNELS, job.result);
}
