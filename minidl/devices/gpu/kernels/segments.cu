// Sums the rows that have each key, given the keys in sorted order: the gradient of an embedding.
//
// A thread owns LANES columns of one row of the result. It finds its key's run by binary searches, and adds that run's
// rows in order, so the result has the same bits every time. A key such as that of padding can fill most of the rows, so
// a first launch sums each chunk of CHUNK sorted rows that has a single key, and the second takes those sums.

#include "intrinsics.cuh"
#include "memory.cuh"

using T = ELEMENT;
using A = decltype(load_one((const T*)nullptr));

constexpr int AHEAD = 8;  // A thread has this many loads in flight.

struct Job {
  const T* rows;
  const i64 *keys, *order;
  A *sums, *chunks;
  int length, count, width;
};

// Adds the rows `row(first)` up to `row(end - 1)`.
template <class E, class Row> __device__ inline void add_rows(A (&sums)[LANES], int first, int end, Row row) {
  for (; first < end; first += AHEAD) {
    Pack<E, LANES> rows[AHEAD];
    EACH(n, AHEAD) rows[n].load_if(first + n < end, row(first + n < end ? first + n : first));
    EACH(lane, LANES) {
      A some = 0;
      EACH(n, AHEAD) some += rows[n][lane];
      sums[lane] += some;
    }
  }
}

__device__ inline void add_sorted_rows(A (&sums)[LANES], const Job& job, int first, int end, int column) {
  add_rows<T>(sums, first, end, [&](int place) { return job.rows + job.order[place] * job.width + column; });
}

// Returns the first place whose key is not below this one.
__device__ inline int place_of(const Job& job, i64 key) {
  int first = 0;
  for (int end = job.length; first < end;) {
    const int middle = first + (end - first) / 2;
    if (job.keys[middle] < key) first = middle + 1;
    else end = middle;
  }
  return first;
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_chunks(const __grid_constant__ Job job) {
  const u32 at = (blockIdx.x * THREADS + threadIdx.x) * LANES, chunk = at / job.width, first = chunk * CHUNK;
  if (chunk >= job.length / CHUNK || job.keys[first] != job.keys[first + CHUNK - 1]) return;
  A sums[LANES] = {};
  add_sorted_rows(sums, job, first, first + CHUNK, at % job.width);
  store(job.chunks + at, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_runs(const __grid_constant__ Job job) {
  const u32 at = (blockIdx.x * THREADS + threadIdx.x) * LANES, key = at / job.width, column = at % job.width;
  if (key >= job.count) return;
  A sums[LANES] = {};
  if (const int first = place_of(job, key); first < job.length && job.keys[first] == key) {
    const int end = place_of(job, i64(key) + 1), first_chunk = (first + CHUNK - 1) / CHUNK, end_chunk = end / CHUNK;
    const bool has_chunks = first_chunk < end_chunk;
    add_sorted_rows(sums, job, first, has_chunks ? first_chunk * CHUNK : end, column);
    add_rows<A>(sums, first_chunk, end_chunk, [&](int chunk) { return job.chunks + chunk * job.width + column; });
    add_sorted_rows(sums, job, has_chunks ? end_chunk * CHUNK : end, end, column);
  }
  store(job.sums + at, sums);
}
