// Repacks a convolution's images and filter so that FOLD_H x FOLD_W of its taps become channels, and unpacks the
// gradient of such a filter. Elements are only moved, so they are handled as bits. Each plane of a volume counts as an
// image here, and each plane of its filter as an output channel.
//
// Packed images and filters are channels-last, with DEPTH channels: (folded row, folded column, channel), then zeros.
// The images' packed cell (i, j) starts at their cell (i * STRIDE_H - BEFORE_H, j * STRIDE_W - BEFORE_W).
//
// A block packs TILE_H x TILE_W cells. It first stages the input under them in shared memory, padding included, so that
// the far more numerous writes test no bounds. A thread then always writes the same 16 bytes of a cell, and so works
// out only once where their elements lie. The tile is large enough to repay that, and small enough for several blocks
// to share a multiprocessor, where one's loads hide behind another's stores.

#include "intrinsics.cuh"
#include "memory.cuh"

using T = ELEMENT;

constexpr int LANES = 16 / sizeof(T), PIECES = DEPTH / LANES, FOLDED = FOLD_H * FOLD_W * CHANNELS;
constexpr int TILES_H = (PACKED_H - 1) / TILE_H + 1, TILES_W = (PACKED_W - 1) / TILE_W + 1;
constexpr int LINE = STAGE_W * CHANNELS, STAGED = STAGE_H * LINE;
constexpr int TAPS_H = (KERNEL_H - FOLD_H) / STRIDE_H + 1, TAPS_W = KERNEL_W / FOLD_W;

struct Job {
  const T* images;
  T* packed_images;
  T* filter;
  T* packed_filter;
  int image_blocks;
};

__device__ inline void pack_images(const Job& job) {
  __shared__ T stage[STAGED];
  const int image = blockIdx.x / (TILES_H * TILES_W);
  const int row = blockIdx.x / TILES_W % TILES_H * TILE_H, column = blockIdx.x % TILES_W * TILE_W;

  // In channels-last memory a line of the stage is one run, so `along` counts columns and channels together.
  constexpr int LOADS = (STAGED - 1) / THREADS + 1;
  const T* const from = job.images + image * (IMAGE_H * IMAGE_W * CHANNELS);
  T loaded[LOADS];
  EACH(n, LOADS) {
    const u32 at = n * THREADS + threadIdx.x;
    const u32 y = row * STRIDE_H - BEFORE_H + at / LINE, along = (column * STRIDE_W - BEFORE_W) * CHANNELS + at % LINE;
    const u32 offset = y * (IMAGE_W * CHANNELS) + along;
    loaded[n] = at < STAGED && y < IMAGE_H && along < IMAGE_W * CHANNELS ? from[offset] : 0;
  }
  EACH(n, LOADS) if (n * THREADS + threadIdx.x < STAGED) stage[n * THREADS + threadIdx.x] = loaded[n];
  __syncthreads();

  const u32 first = threadIdx.x % PIECES * LANES;
  int offsets[LANES];
  EACH(lane, LANES) {
    const u32 tap = (first + lane) / CHANNELS;
    offsets[lane] = tap / FOLD_W * (DILATION_H * LINE) + tap % FOLD_W * (DILATION_W * CHANNELS) + (first + lane) % CHANNELS;
  }
  T* const to = job.packed_images + ((image * PACKED_H + row) * PACKED_W + column) * DEPTH + first;
#pragma unroll 1
  for (u32 cell = threadIdx.x / PIECES; cell < TILE_H * TILE_W; cell += THREADS / PIECES) {
    const int i = cell / TILE_W, j = cell % TILE_W, corner = i * (STRIDE_H * LINE) + j * (STRIDE_W * CHANNELS);
    T values[LANES];
    EACH(lane, LANES) values[lane] = first + lane < FOLDED ? stage[corner + offsets[lane]] : 0;
    if (row + i < PACKED_H && column + j < PACKED_W) store(to + (i * PACKED_W + j) * DEPTH, values);
  }
}

// Where an element of the packed filter lies in the filter, or -1 for one of its zeros.
__device__ inline int place_in_filter(u32 at) {
  const int depth = at % DEPTH, tap = at / DEPTH % (TAPS_H * TAPS_W), output = at / (DEPTH * TAPS_H * TAPS_W);
  const int down = tap / TAPS_W, row = depth / (FOLD_W * CHANNELS);
  const int r = down * STRIDE_H + row, s = tap % TAPS_W * FOLD_W + depth / CHANNELS % FOLD_W;
  const bool in_next_tap = row >= STRIDE_H && down < TAPS_H - 1;  // Cells overlap where FOLD_H exceeds the stride.
  if (depth >= FOLDED || in_next_tap) return -1;
  return output * FILTER_STEPS[0] + depth % CHANNELS * FILTER_STEPS[1] + r * FILTER_STEPS[2] + s * FILTER_STEPS[3];
}

// Any blocks beyond the images' pack the filter, which saves a launch.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const __grid_constant__ Job job) {
  if (blockIdx.x < job.image_blocks) return pack_images(job);
  const u32 at = (blockIdx.x - job.image_blocks) * THREADS + threadIdx.x;
  const int place = place_in_filter(at);
  if (at < PACKED_FILTER_SIZE) job.packed_filter[at] = place < 0 ? 0 : job.filter[place];
}

extern "C" __global__ void __launch_bounds__(THREADS) unpack(const __grid_constant__ Job job) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x;
  const int place = place_in_filter(at);
  if (at < PACKED_FILTER_SIZE && place >= 0) job.filter[place] = job.packed_filter[at];
}
