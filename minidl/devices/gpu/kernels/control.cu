// What a loop or a branch needs in order to run inside a captured graph, without the host.
//
// A captured turn of a few steps has fixed addresses. So between two turns `next_rows` stores the rows that the last one
// wrote into their sequences, fetches those that the next one reads, and tells the graph whether a whole turn is left.
// Each block serves one step of the turn, and counts the steps for itself, so that none has to wait for another.

#include "intrinsics.cuh"
#include "memory.cuh"

$constants

$set_condition

struct Sequence {
  u8 *rows, *staged;  // The staged row is that of a turn's first step.
  i64 row_bytes, is_written;
};

struct Loop {
  u64 condition;
  i64* counts;  // For each block, how many steps have run.
  i64 blocks, steps, step_bytes, length, reverse, is_first;
  Sequence sequences[SEQUENCES];
};

template <class Word> __device__ inline void copy(u8* to, const u8* from, i64 bytes, u32 blocks) {
  const i64 first = blockIdx.x % blocks * THREADS + threadIdx.x, stride = blocks * THREADS;
  for (i64 n = first; n < bytes / i64(sizeof(Word)); n += stride) ((Word*)to)[n] = ((const Word*)from)[n];
}

extern "C" __global__ void __launch_bounds__(THREADS) next_rows(const __grid_constant__ Loop job) {
  i64* const count = job.counts + blockIdx.y * job.blocks + blockIdx.x;
  const i64 done = job.is_first ? 0 : *count + job.steps;
  __syncthreads();
  if (threadIdx.x == 0) {
    *count = done;
    if (count == job.counts) set_condition(job.condition, done + job.steps <= job.length);
  }
  const Sequence& sequence = job.sequences[blockIdx.y];
  const u32 blocks = u32(job.blocks) / u32(job.steps), place = blockIdx.x / blocks;
  const i64 step = (sequence.is_written ? done - job.steps : done) + place, bytes = sequence.row_bytes;
  if (step < 0 || step >= job.length) return;
  u8* const row = sequence.rows + (job.reverse ? job.length - 1 - step : step) * bytes;
  u8* const staged = sequence.staged + place * job.step_bytes;
  u8 *const to = sequence.is_written ? row : staged, *const from = sequence.is_written ? staged : row;
  if (bytes % 16 == 0) copy<uint4>(to, from, bytes, blocks);
  else if (bytes % 4 == 0) copy<u32>(to, from, bytes, blocks);
  else copy<u8>(to, from, bytes, blocks);
}

struct Branch {
  u64 if_true, if_false;
  const bool* predicate;
};

extern "C" __global__ void choose(const __grid_constant__ Branch job) {
  if (threadIdx.x) return;
  set_condition(job.if_true, *job.predicate);
  set_condition(job.if_false, !*job.predicate);
}
