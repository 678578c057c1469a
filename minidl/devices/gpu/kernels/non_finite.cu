// Recomputes, as a direct sum, each element of a convolution's result that is not finite.
//
// Winograd's and the Fourier transform mix a whole tile, so one infinity spoils outputs whose windows never held it.
// It always spoils them to infinity or NaN, so the finite ones need no second look. With finite operands this kernel
// only reads the result once. Sizes are arguments, so that one kernel serves every problem of a direction, a type and a rank.

#include "intrinsics.cuh"
#include "memory.cuh"

using T = ELEMENT;

// An array that lies as [outer][pixel][channel]. The outer index is the sample or, in a filter, the output channel.
// A pixel is the row-major number of a position along the AXES spatial axes.
struct Operand {
  T* data;
  int outer, channels, pixels, sizes[AXES];

  __device__ T& at(int n, int pixel, int channel) const { return data[(n * pixels + pixel) * channels + channel]; }
};

struct Job {
  Operand x, w, y;  // These are the forward convolution's input, filter and output.
  i64 stride[AXES], before[AXES], dilation[AXES];
  int count, outputs_in_group;  // The first counts the result's elements.
};

// Returns the input's pixel under a tap of an output pixel's window, or -1 in the padding.
__device__ inline int under(const Job& job, int output, int tap) {
  int pixel = 0, step = 1;
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const i64 start = output % job.y.sizes[axis] * job.stride[axis] - job.before[axis];
    const i64 index = start + tap % job.w.sizes[axis] * job.dilation[axis];
    if (index < 0 || index >= job.x.sizes[axis]) return -1;
    pixel += index * step, step *= job.x.sizes[axis];
    output /= job.y.sizes[axis], tap /= job.w.sizes[axis];
  }
  return pixel;
}

// Returns the output's pixel whose window has this tap on an input pixel, or -1 if there is none.
__device__ inline int over(const Job& job, int input, int tap) {
  int pixel = 0, step = 1;
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const i64 start = input % job.x.sizes[axis] + job.before[axis] - tap % job.w.sizes[axis] * job.dilation[axis];
    const i64 index = start / job.stride[axis];
    if (start < 0 || start % job.stride[axis] != 0 || index >= job.y.sizes[axis]) return -1;
    pixel += index * step, step *= job.y.sizes[axis];
    input /= job.x.sizes[axis], tap /= job.w.sizes[axis];
  }
  return pixel;
}

// Padding counts as zeros, as on every other device, so an infinite weight over it gives NaN.
__device__ inline T padded(const Job& job, int n, int pixel, int c) { return pixel < 0 ? T(0) : job.x.at(n, pixel, c); }

__device__ inline double output(const Job& job, int n, int pixel, int k) {
  const int first = k / job.outputs_in_group * job.w.channels;
  double sum = 0;
  for (int tap = 0; tap < job.w.pixels; ++tap) {
    const int source = under(job, pixel, tap);
    for (int c = 0; c < job.w.channels; ++c) sum += padded(job, n, source, first + c) * job.w.at(k, tap, c);
  }
  return sum;
}

__device__ inline double input_gradient(const Job& job, int n, int pixel, int c) {
  const int first = c / job.w.channels * job.outputs_in_group;
  double sum = 0;
  for (int tap = 0; tap < job.w.pixels; ++tap) {
    const int source = over(job, pixel, tap);
    if (source < 0) continue;
    for (int k = first; k < first + job.outputs_in_group; ++k) sum += job.y.at(n, source, k) * job.w.at(k, tap, c % job.w.channels);
  }
  return sum;
}

__device__ inline double filter_gradient(const Job& job, int k, int tap, int c) {
  const int channel = k / job.outputs_in_group * job.w.channels + c;
  double sum = 0;
  for (int n = 0; n < job.y.outer && sum == sum; ++n)  // A sum that is NaN stays so.
    for (int pixel = 0; pixel < job.y.pixels; ++pixel) sum += padded(job, n, under(job, pixel, tap), channel) * job.y.at(n, pixel, k);
  return sum;
}

// RESULT is 0, 1 or 2 for the operand that was computed. A thread has CHECKS loads in flight, to reach memory's speed.
extern "C" __global__ void __launch_bounds__(THREADS) repair(const __grid_constant__ Job job) {
  const Operand& result = RESULT == 0 ? job.x : RESULT == 1 ? job.w : job.y;
  const u32 first = blockIdx.x * (CHECKS * THREADS) + threadIdx.x;
  T zero_if_finite = 0;
  EACH(i, CHECKS) zero_if_finite += 0 * (first + i * THREADS < job.count ? result.data[first + i * THREADS] : 0);
  if (zero_if_finite == 0) return;
#pragma unroll 1
  for (u32 at = first; at < first + CHECKS * THREADS && at < job.count; at += THREADS) {
    if (0 * result.data[at] == 0) continue;
    const int c = at % result.channels, pixel = at / result.channels % result.pixels, n = at / result.channels / result.pixels;
    result.data[at] = RESULT == 0 ? input_gradient(job, n, pixel, c) : RESULT == 1 ? filter_gradient(job, n, pixel, c) : output(job, n, pixel, c);
  }
}
