// The two copies around a sub-pixel convolution: see convolution/subpixel.py. Every array is channels-last.
//
// A cell of the inner convolution's output is a block of BLOCK[0] x BLOCK[1] pixels. Its DEPTH channels are (row in the
// block, column in the block, channel), and then padding.

#include "intrinsics.cuh"
#include "memory.cuh"

using T = ELEMENT;

struct Job {
  const T* filter;
  T* packed_filter;
  const T* cells;
  T* images;
  u32 image_elements;
};

// Which of the filter's taps, along an axis, joins a tap of the inner filter to a pixel of the block. It may be none.
__device__ inline u32 tap_for(int axis, int pixel, int inner_tap) {
  return pixel + ((KERNEL[axis] - 1) / STRIDE[axis] - inner_tap) * STRIDE[axis];
}

// A thread writes one element of the inner filter, whose inputs are the outputs of the filter.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const __grid_constant__ Job job) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x;
  const u32 output = at % OUTPUTS, tap = at / OUTPUTS % (TAPS[0] * TAPS[1]), depth = at / (OUTPUTS * TAPS[0] * TAPS[1]);
  if (depth >= DEPTH) return;
  const u32 channel = depth % CHANNELS, pixel = depth / CHANNELS;
  const u32 row = tap_for(0, pixel / BLOCK[1], tap / TAPS[1]), column = tap_for(1, pixel % BLOCK[1], tap % TAPS[1]);
  const bool exists = pixel < BLOCK[0] * BLOCK[1] && row < KERNEL[0] && column < KERNEL[1];
  job.packed_filter[at] = exists ? job.filter[((output * KERNEL[0] + row) * KERNEL[1] + column) * CHANNELS + channel] : 0;
}

// A thread fetches one element of the images from its cell. The images start at the pixel FIRST of the blocks.
extern "C" __global__ void __launch_bounds__(THREADS) spread(const __grid_constant__ Job job) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x;
  if (at >= job.image_elements) return;
  const u32 line = at / (IMAGE[1] * CHANNELS), image = line / IMAGE[0];
  const u32 row = line % IMAGE[0] + FIRST[0], column = at / CHANNELS % IMAGE[1] + FIRST[1];
  const u32 cell = (image * CELLS[0] + row / BLOCK[0]) * CELLS[1] + column / BLOCK[1];
  job.images[at] = job.cells[cell * DEPTH + (row % BLOCK[0] * BLOCK[1] + column % BLOCK[1]) * CHANNELS + at % CHANNELS];
}
