// Combines each of some rows into the row of the result that its key names, by the primitive COMBINE.
//
// The quick way is `start`, which fills the result, and then `scatter`, in which a thread applies one element at a time
// by an atomic. Floats then meet in any order, so their last bits differ from run to run.
//
// The other way takes the order that sorts the keys. A thread of `combine_runs` owns SPREAD elements of a row, finds
// its key's run by binary searches, and combines that run in order. A key such as that of padding can fill most of the
// rows, so `combine_chunks` first combines each CHUNK of sorted rows that has a single key.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"

using T = ELEMENT;
using A = decltype(load_one((const T*)nullptr));

struct Job {
  const A* x;
  const T* rows;
  const i64* keys;
  A* y;
  const i64* order;
  A* chunks;
  u32 batch, length, count, width;
  u32 key_pitch;  // The distance between the keys of two batches, which is 0 if they share them.
  u32 x_step;     // 0 if one element stands for all of `x`, and otherwise 1.
};

extern "C" __global__ void __launch_bounds__(THREADS) start(const __grid_constant__ Job job) {
  const u32 first = (blockIdx.x * THREADS + threadIdx.x) * LANES, size = job.batch * job.count * job.width;
  A values[LANES];
  EACH(lane, LANES) values[lane] = first + lane < size ? job.x[(first + lane) * job.x_step] : A(0);
  if (first < size) store(job.y + first, values, Live{0, int(size - first)});
}

template <class V> __device__ inline void combine_atomically(V* target, V value) {
  using Bits = Unsigned<V>;
  if constexpr (ADDS && op::is_float<V>) {
    if (value != 0) atomicAdd(target, value);  // Padding's zeros would all queue for one row.
  } else if constexpr (ADDS) {
    atomicAdd((Bits*)target, Bits(value));
  } else {
    for (Bits seen = *(volatile Bits*)target;;) {
      const Bits expected = seen, combined = reinterpret<Bits>(COMBINE(reinterpret<V>(seen), value));
      if (combined == expected || (seen = atomicCAS((Bits*)target, expected, combined)) == expected) return;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const __grid_constant__ Job job) {
  const u32 size = job.batch * job.length * job.width;
  A values[LANES], *targets[LANES];
  EACH(n, LANES) {
    const u32 at = (blockIdx.x * LANES + n) * THREADS + threadIdx.x, row = at / job.width, batch = row / job.length;
    const u64 key = at < size ? job.keys[batch * job.key_pitch + row % job.length] : job.count;
    values[n] = load_one(job.rows + at, at < size);
    targets[n] = key < job.count ? job.y + ((batch * job.count + u32(key)) * job.width + at % job.width) : nullptr;
  }
  EACH(n, LANES) if (targets[n]) combine_atomically(targets[n], values[n]);
}

// One column of one batch's rows, in the order of their keys.
struct Sorted {
  const Job& job;
  u32 batch, column;

  __device__ u32 row(u32 place) const { return job.order[batch * job.key_pitch + place]; }
  __device__ i64 key(u32 place) const { return job.keys[batch * job.key_pitch + row(place)]; }
  __device__ A value(u32 place) const { return load_one(job.rows + (batch * job.length + row(place)) * job.width + column); }
  __device__ A& chunk(u32 number) const { return job.chunks[(batch * (job.length / CHUNK) + number) * job.width + column]; }

  // Returns the first place whose key is not below this one.
  __device__ u32 place_of(i64 wanted) const {
    u32 first = 0;
    for (u32 end = job.length; first < end;) {
      const u32 middle = (first + end) / 2;
      if (key(middle) < wanted) first = middle + 1;
      else end = middle;
    }
    return first;
  }

  __device__ A combined(A total, u32 first, u32 end) const {
#pragma unroll 8
    for (; first < end; ++first) total = COMBINE(total, value(first));
    return total;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) combine_chunks(const __grid_constant__ Job job) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x, row = at / job.width, chunks = job.length / CHUNK;
  const Sorted sorted = {job, row / chunks, at % job.width};
  const u32 first = row % chunks * CHUNK;
  if (sorted.batch >= job.batch || sorted.key(first) != sorted.key(first + CHUNK - 1)) return;
  sorted.chunk(row % chunks) = sorted.combined(sorted.value(first), first + 1, first + CHUNK);
}

extern "C" __global__ void __launch_bounds__(THREADS) combine_runs(const __grid_constant__ Job job) {
  const u32 per_row = (job.width + SPREAD - 1) / SPREAD, at = blockIdx.x * THREADS + threadIdx.x, row = at / per_row;
  Sorted sorted = {job, row / job.count, at % per_row};
  if (sorted.batch >= job.batch) return;
  const i64 key = row % job.count;
  const u32 first = sorted.place_of(key);
  const u32 end = first < job.length && sorted.key(first) == key ? sorted.place_of(key + 1) : first;
  const u32 first_chunk = (first + CHUNK - 1) / CHUNK, end_chunk = end / CHUNK;
  const bool has_chunks = first_chunk < end_chunk;
  for (; sorted.column < job.width; sorted.column += per_row) {
    const u32 element = row * job.width + sorted.column;
    A total = sorted.combined(job.x[element * job.x_step], first, has_chunks ? first_chunk * CHUNK : end);
#pragma unroll 8
    for (u32 chunk = first_chunk; chunk < end_chunk; ++chunk) total = COMBINE(total, sorted.chunk(chunk));
    job.y[element] = has_chunks ? sorted.combined(total, end_chunk * CHUNK, end) : total;
  }
}
