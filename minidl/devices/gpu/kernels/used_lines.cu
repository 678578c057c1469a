// Copies a factor of a matrix product, with zeros for the values that are not finite in lines that have no gradient.
//
// The factor is dense, and a thread takes AHEAD pieces of it. Only a thread that finds such a value reads the gradient.

#include "intrinsics.cuh"
#include "memory.cuh"

using T = ELEMENT;

constexpr int LANES = 16 / sizeof(T);

struct Job {
  const T *factor, *gradient;
  T* result;
  i64 line_stride, value_stride;  // in the gradient
  u32 size, lines, factor_stride, values;
};

__device__ inline bool has_gradient(const Job& job, u32 line) {
  const T* const values = job.gradient + line * job.line_stride;
  for (u32 n = 0; n < job.values; ++n)
    if (load_one(values + n * job.value_stride) != 0) return true;
  return false;
}

// Copies the piece that starts at `first` value by value.
__device__ __attribute__((noinline)) void copy_with_care(const Job& job, u32 first) {
  u32 known_line = job.lines;
  bool is_used = true;
  for (u32 at = first; at < first + LANES && at < job.size; ++at) {
    const auto value = load_one(job.factor + at);
    const bool is_finite = value - value == 0;
    if (const u32 line = at / job.factor_stride % job.lines; !is_finite && line != known_line)
      is_used = has_gradient(job, known_line = line);
    store_one(job.result + at, is_finite || is_used ? value : 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_used(const __grid_constant__ Job job) {
  auto start = [](int n) { return ((blockIdx.x * AHEAD + n) * THREADS + threadIdx.x) * LANES; };
  Pack<T, LANES> pieces[AHEAD];
  EACH(n, AHEAD) pieces[n].load_if(start(n) + LANES <= job.size, job.factor + start(n));
  u32 doubts = 0;  // A bit for each piece.
  EACH(n, AHEAD) {
    decltype(pieces[n][0]) zero = 0;
    EACH(lane, LANES) zero += 0 * pieces[n][lane];
    if (zero == 0 && start(n) + LANES <= job.size) pieces[n].store(job.result + start(n));
    else doubts |= u32(start(n) < job.size) << n;
  }
  for (int n = 0; doubts >> n; ++n)
    if (doubts >> n & 1) copy_with_care(job, start(n));
}
