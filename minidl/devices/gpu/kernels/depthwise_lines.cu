// Depthwise convolution with a filter that is too large for the registers, taken one line of taps at a time.
//
// A tile is a strip of TILE_W cells in one row. A block has WIDTH threads side by side along the channels, and the others
// take neighbouring rows, so each line of the window comes from the L1 cache for all but the first thread that needs it.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"
#include "depthwise.cuh"

using Job = DepthwiseJob;

constexpr int LINES = KERNEL_D * KERNEL_H, HEIGHT = THREADS / WIDTH, STRIPS = TILED_D * TILES_W * TILED_H;

// Returns, along one axis, the cell of the windowed operand that a tap joins to the tiled one's cell `at`, or -1.
template <int STRIDE, int DILATION, int BEFORE, int SIZE> __device__ inline int joined(int at, int tap) {
  const int reach = tap * DILATION - BEFORE;
  if (BY_DATA && (at < reach || u32(at - reach) % STRIDE)) return -1;
  const u32 cell = BY_DATA ? u32(at - reach) / STRIDE : at * STRIDE + reach;
  return cell < SIZE ? cell : -1;
}

__device__ constexpr int window_start(int column) { return BY_DATA ? u32(column) / STRIDE_W : column * STRIDE_W; }

struct Strip {
  int sample, plane, row, column, channel;

  __device__ Strip(u32 number, int channel)
      : sample(number / STRIPS),
        plane(number / (TILES_W * TILED_H) % TILED_D),
        row(number % TILED_H),
        column(number / TILED_H % TILES_W * TILE_W),
        channel(channel) {}

  __device__ bool holds(int j) const { return (TILES_W - 1) * TILE_W + j < TILED_W || column + j < TILED_W; }

  template <class P> __device__ P* cell(P* tiled, int j) const {
    return tiled + ((((sample * TILED_D + plane) * TILED_H + row) * TILED_W + column) * CHANNELS + channel) + j * CHANNELS;
  }

  // Returns the start of the window under a line of taps, or null if that lies in the padding.
  __device__ const T* window(const T* windowed, int line) const {
    const int t = joined<STRIDE_D, DILATION_D, BEFORE_D, WINDOWED_D>(plane, KERNEL_D > 1 ? line / KERNEL_H : 0);
    const int u = joined<STRIDE_H, DILATION_H, BEFORE_H, WINDOWED_H>(row, KERNEL_D > 1 ? line % KERNEL_H : line);
    if (t < 0 || u < 0) return nullptr;
    return windowed + ((((sample * WINDOWED_D + t) * WINDOWED_H + u) * i64(WINDOWED_W) + window_start(column)) * CHANNELS + channel);
  }

  // Calls `meet(j, tap, cell)` for each tap of a line. Only the cells that some strip finds in the padding are tested.
  template <class Meet> __device__ void sweep(const T* start, Meet meet) const {
    constexpr int LAST = window_start((TILES_W - 1) * TILE_W);
    Cell cells[WINDOW_W];
    EACH(v, WINDOW_W) {
      const bool always = WINDOW_COLUMNS[v] >= 0 && LAST + WINDOW_COLUMNS[v] < WINDOWED_W;
      cells[v].load_if(always || u32(window_start(column) + WINDOW_COLUMNS[v]) < WINDOWED_W, start + WINDOW_COLUMNS[v] * CHANNELS);
    }
    EACH(v, WINDOW_W) if (LAST + WINDOW_COLUMNS[v] >= 0 && WINDOW_COLUMNS[v] < WINDOWED_W) EACH(s, KERNEL_W) {
      if (const int j = partner(WINDOW_COLUMNS[v], s, STRIDE_W, DILATION_W, BEFORE_W, TILE_W); j >= 0) meet(j, s, cells[v]);
    }
  }
};

// `Tap` is the type in which the block keeps its channels' filters, as (tap, channel).
template <class Tap> __device__ inline void convolve_by_lines(const Job& job) {
  __shared__ uint4 shared[(TAPS * WIDTH * LANES * sizeof(Tap) + 15) / 16];
  Tap* const filter = (Tap*)shared;
  const int first = blockIdx.x * WIDTH * LANES, own = threadIdx.x % WIDTH * LANES;
#pragma unroll 8
  for (u32 n = threadIdx.x; n < TAPS * WIDTH * LANES; n += THREADS)
    store_one(filter + n % TAPS * WIDTH * LANES + n / TAPS, load_one(job.other + first * TAPS + n, first + n / TAPS < CHANNELS));
  __syncthreads();
  if (first + own >= CHANNELS) return;
  for (u32 number = blockIdx.y * HEIGHT + threadIdx.x / WIDTH; number < job.batch * STRIPS; number += job.workers) {
    const Strip strip(number, first + own);
    f32 sums[TILE_W][LANES] = {};
#pragma unroll 1
    for (int line = 0; line < LINES; ++line) {
      const T* const start = strip.window(job.windowed, line);
      if (!start) continue;
      Pack<Tap, LANES> taps[KERNEL_W];
      EACH(s, KERNEL_W) taps[s].load(filter + (line * KERNEL_W + s) * WIDTH * LANES + own);
      strip.sweep(start, [&](int j, int s, const Cell& cell) { EACH(lane, LANES) sums[j][lane] += cell[lane] * taps[s][lane]; });
    }
    EACH(j, TILE_W) if (strip.holds(j)) store(strip.cell(job.result, j), sums[j]);
  }
}

// A worker has a thread for each line of taps. It takes a run of strips, and its sums are one split.
__device__ inline void correlate_by_lines(const Job& job) {
  const u32 channel = (blockIdx.x * WIDTH + threadIdx.x % WIDTH) * LANES, place = blockIdx.y * HEIGHT + threadIdx.x / WIDTH;
  const u32 line = place % LINES, worker = place / LINES;
  if (channel >= CHANNELS || worker >= job.splits) return;
  const u64 strips = job.batch * STRIPS;
  f32 sums[KERNEL_W][LANES] = {};
#pragma unroll 1
  for (u32 number = worker * strips / job.splits, end = (worker + 1) * strips / job.splits; number < end; ++number) {
    const Strip strip(number, channel);
    const T* const start = strip.window(job.windowed, line);
    if (!start) continue;
    Cell dy[TILE_W];
    EACH(j, TILE_W) dy[j].load_if(strip.holds(j), strip.cell(job.other, j));
    strip.sweep(start, [&](int j, int s, const Cell& cell) {
      if (strip.holds(j)) EACH(lane, LANES) sums[s][lane] += cell[lane] * dy[j][lane];
    });
  }
  EACH(s, KERNEL_W) store(job.partials + (worker * TAPS + line * KERNEL_W + s) * CHANNELS + channel, sums[s]);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) depthwise(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) correlate_by_lines(job);
  else if constexpr (WIDE_TAPS) convolve_by_lines<f32>(job);
  else convolve_by_lines<T>(job);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  if constexpr (BY_FILTER) merge_splits<MERGE_THREADS, MERGE_COLUMNS, 8>((const TapSum*)job.partials, job.splits, TAPS * CHANNELS, job.result);
}
