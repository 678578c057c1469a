// The frame of every generated kernel. The generator fills in each name that follows a dollar sign.
//
// A nest is seen as a table. Its columns, counted by k, are the axes that a reduction keeps or, without a reduction,
// the channels; its rows, counted by r, are all the others. A thread stays in one column and walks down the rows, so
// whatever depends on the channel alone is computed once. It handles LANES neighbours in memory at a time, and issues
// the loads of AHEAD rows before it uses any, which keeps enough bytes in flight to fill the memory bus.

$constants

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"

constexpr int THREADS = BLOCK_COLUMNS * BLOCK_ROWS;

// One tensor's share of a launch. Sizes are arguments, so that one kernel serves every batch size.
struct Job {
  void* pointers[POINTERS];
  int columns, rows, first_block, splits;
};
struct Jobs {
  Job each[JOBS];
};

__device__ inline const Job& job_of_block(const Jobs& jobs) {
  int low = 0;
  for (int high = JOBS; high - low > 1;) {
    const int middle = (low + high) / 2;
    (jobs.each[middle].first_block <= int(blockIdx.x) ? low : high) = middle;
  }
  return jobs.each[low];
}

// Merges the block's accumulators, and writes them to the outputs or, if other blocks share the columns, to `partials`.
template <class A, class... Out>
__device__ inline void finish(A (&own)[LANES], const Job& job, int tile, int split, int column, int row, A* partials, Out*... out) {
  constexpr int OWN = LANES_ALONG_COLUMNS ? LANES : 1, WIDTH = BLOCK_COLUMNS * OWN;
  __shared__ A table[BLOCK_ROWS * WIDTH];
  if constexpr (!LANES_ALONG_COLUMNS) EACH(lane, LANES - 1) own[0].merge(own[lane + 1]);
  EACH(lane, OWN) table[row * WIDTH + column * OWN + lane] = own[lane];
  fold_rows<BLOCK_ROWS, WIDTH, THREADS>(table);
  for (int i = threadIdx.x, at = tile * WIDTH + i; i < WIDTH && at < job.columns * OWN; i += THREADS, at += THREADS) {
    if constexpr (SPLIT) partials[split * job.columns * OWN + at] = table[i];
    else table[i].write(at, out...);
  }
  __syncthreads();  // the next reduction of this type uses the same table
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) nest(const __grid_constant__ Jobs jobs) {
  const Job& job = job_of_block(jobs);
  $pointers
  const int tiles = (job.columns - 1) / BLOCK_COLUMNS + 1, block = blockIdx.x - job.first_block;
  const int tile = block % tiles, split = block / tiles;
  const int column = LANES_ALONG_COLUMNS ? threadIdx.x % BLOCK_COLUMNS : threadIdx.x / BLOCK_ROWS;
  const int row = LANES_ALONG_COLUMNS ? threadIdx.x / BLOCK_COLUMNS : threadIdx.x % BLOCK_ROWS;
  const int k = tile * BLOCK_COLUMNS + column;
  $accumulators
  if (u32(k) < u32(job.columns)) {
    $invariants
    const int turns = (job.rows - 1) / (BLOCK_ROWS * AHEAD) + 1;
    int seen = 0;
    for (int turn = split; turn < turns; turn += job.splits) {
      // A reduction starts from the end, which the kernel before it has just written and the L2 cache still holds,
      // and so finishes at the beginning, where the kernel after it starts.
      const u32 first = u32(BACKWARDS ? turns - 1 - turn : turn) * (BLOCK_ROWS * AHEAD) + row;
      $packs
      EACH(u, AHEAD) if (first + u * BLOCK_ROWS < u32(job.rows)) {
        const int r = first + u * BLOCK_ROWS;
        $loads
      }
      EACH(u, AHEAD) if (first + u * BLOCK_ROWS < u32(job.rows)) {
        const int r = first + u * BLOCK_ROWS;
        ++seen;
        $body
      }
    }
  }
  $finish
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.each[0];
  $pointers
  const int width = job.columns * (LANES_ALONG_COLUMNS ? LANES : 1);
  $merges
}
