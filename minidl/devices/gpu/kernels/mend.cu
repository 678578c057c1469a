// Recomputes, as a direct sum, each element of a convolution's result that is not finite.
//
// Winograd's and the Fourier transform mix a whole tile, so one infinity spoils outputs whose windows never held it.
// It always spoils them to infinity or NaN, so the finite ones need no second look. With finite operands this kernel
// only reads the result once. Sizes are arguments, so that one kernel serves every problem of a direction and a type.

#include "intrinsics.cuh"
#include "memory.cuh"

using T = ELEMENT;

struct Operand {
  T* data;
  int sizes[4], steps[4];  // of the sample or output channel, the channel, the row and the column

  __device__ T& at(int n, int c, int i, int j) const { return data[n * steps[0] + c * steps[1] + i * steps[2] + j * steps[3]]; }
  __device__ int place(int axis, int offset) const { return offset / steps[axis] % sizes[axis]; }
};

struct Job {
  Operand x, w, y;  // the forward convolution's input, filter and output
  i64 stride[2], before[2], dilation[2];
  int count, outputs_in_group;  // The first counts the result's elements.
};

// The input's row or column under a tap of an output's window, or -1 in the padding.
__device__ inline int under(const Job& job, int axis, int output, int tap) {
  const i64 place = output * job.stride[axis] + tap * job.dilation[axis] - job.before[axis];
  return place >= 0 && place < job.x.sizes[2 + axis] ? place : -1;
}

// The output's row or column whose window has this tap on an input, or -1 if there is none.
__device__ inline int over(const Job& job, int axis, int input, int tap) {
  const i64 start = input + job.before[axis] - tap * job.dilation[axis], place = start / job.stride[axis];
  return start >= 0 && start % job.stride[axis] == 0 && place < job.y.sizes[2 + axis] ? place : -1;
}

// Padding counts as zeros, as on every other device, so an infinite weight over it gives NaN.
__device__ inline T padded(const Job& job, int n, int c, int row, int column) {
  return row < 0 || column < 0 ? T(0) : job.x.at(n, c, row, column);
}

__device__ inline double output(const Job& job, int n, int k, int i, int j) {
  const int channels = job.w.sizes[1], first = k / job.outputs_in_group * channels;
  double sum = 0;
  for (int r = 0; r < job.w.sizes[2]; ++r)
    for (int s = 0; s < job.w.sizes[3]; ++s) {
      const int row = under(job, 0, i, r), column = under(job, 1, j, s);
      for (int c = 0; c < channels; ++c) sum += padded(job, n, first + c, row, column) * job.w.at(k, c, r, s);
    }
  return sum;
}

__device__ inline double input_gradient(const Job& job, int n, int c, int i, int j) {
  const int channels = job.w.sizes[1], first = c / channels * job.outputs_in_group;
  double sum = 0;
  for (int r = 0; r < job.w.sizes[2]; ++r)
    for (int s = 0; s < job.w.sizes[3]; ++s) {
      const int row = over(job, 0, i, r), column = over(job, 1, j, s);
      if (row < 0 || column < 0) continue;
      for (int k = first; k < first + job.outputs_in_group; ++k) sum += job.y.at(n, k, row, column) * job.w.at(k, c % channels, r, s);
    }
  return sum;
}

__device__ inline double filter_gradient(const Job& job, int k, int c, int r, int s) {
  const int channel = k / job.outputs_in_group * job.w.sizes[1] + c;
  double sum = 0;
  for (int n = 0; n < job.y.sizes[0] && sum == sum; ++n)  // A sum that is NaN stays so.
    for (int i = 0; i < job.y.sizes[2]; ++i)
      for (int j = 0; j < job.y.sizes[3]; ++j)
        sum += padded(job, n, channel, under(job, 0, i, r), under(job, 1, j, s)) * job.y.at(n, k, i, j);
  return sum;
}

// RESULT is 0, 1 or 2 for the operand that was computed. A thread has CHECKS loads in flight, to reach memory's speed.
extern "C" __global__ void __launch_bounds__(THREADS) mend(const __grid_constant__ Job job) {
  const Operand& result = RESULT == 0 ? job.x : RESULT == 1 ? job.w : job.y;
  const u32 first = blockIdx.x * (CHECKS * THREADS) + threadIdx.x;
  T zero_if_finite = 0;
  EACH(turn, CHECKS) zero_if_finite += 0 * (first + turn * THREADS < job.count ? result.data[first + turn * THREADS] : 0);
  if (zero_if_finite == 0) return;
#pragma unroll 1
  for (u32 at = first; at < first + CHECKS * THREADS && at < job.count; at += THREADS) {
    if (0 * result.data[at] == 0) continue;
    const int n = result.place(0, at), c = result.place(1, at), i = result.place(2, at), j = result.place(3, at);
    result.data[at] = RESULT == 0 ? input_gradient(job, n, c, i, j) : RESULT == 1 ? filter_gradient(job, n, c, i, j) : output(job, n, c, i, j);
  }
}
