// Sums the squares of many tensors in float64, in a fixed order.
//
// Each block of the first launch sums CHUNK elements of one tensor, which it finds by a binary search. The one block
// of the second launch adds up their results.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"

using T = ELEMENT;

constexpr int LANES = 4, AHEAD = 4;  // A thread has AHEAD loads of LANES elements in flight.

struct Job {
  f64 *partials, *total;
  const T* tensors[TENSORS];
  u32 sizes[TENSORS];
  u32 ends[TENSORS];  // Each tensor's blocks end here. Unused entries repeat the last.
};

__device__ inline void write_blocks_sum(f64 own, f64* to) {
  __shared__ Sum<f64> table[THREADS];
  table[threadIdx.x] = {own};
  fold_rows<THREADS, 1, THREADS>(table);
  if (threadIdx.x == 0) *to = table[0].total;
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_chunks(const __grid_constant__ Job job) {
  int number = 0;
  for (int last = TENSORS - 1; number < last;) {
    const int middle = (number + last) / 2;
    if (job.ends[middle] <= blockIdx.x) number = middle + 1;
    else last = middle;
  }
  const u32 first = (blockIdx.x - (number ? job.ends[number - 1] : 0)) * CHUNK, left = job.sizes[number] - first;
  const u32 count = left < CHUNK ? left : CHUNK, in_vectors = count - count % LANES;
  const T* values = job.tensors[number] + first;
  f64 total = 0;
  for (u32 start = threadIdx.x * LANES; start < in_vectors; start += AHEAD * THREADS * LANES) {
    Pack<T, LANES> packs[AHEAD];
    EACH(n, AHEAD) packs[n].load_if(start + n * THREADS * LANES < in_vectors, values + start + n * THREADS * LANES);
    EACH(n, AHEAD) EACH(lane, LANES) total += f64(packs[n][lane]) * f64(packs[n][lane]);
  }
  const f64 last = load_one(values + in_vectors + threadIdx.x, in_vectors + threadIdx.x < count);
  write_blocks_sum(total + last * last, job.partials + blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_partials(const __grid_constant__ Job job) {
  f64 total = 0;
  for (u32 block = threadIdx.x; block < job.ends[TENSORS - 1]; block += THREADS) total += job.partials[block];
  write_blocks_sum(total, job.total);
}
