// The frame of every generated kernel. The generator fills in each name that follows a dollar sign.
//
// A nest is seen as a table. Its columns are the axes that a reduction keeps or, without a reduction, the channels, and
// its rows are all the others. The table is cut into tiles. A block stays in one tile's columns and walks down the rows,
// a tile at a time, so whatever depends on the column alone is computed once. Where there are too few columns to
// fill the GPU, several blocks split the rows, and merge.cu merges their partial results.
//
// A thread has a few points in each tile, and a point is LANES neighbours in memory. It issues the loads of all its
// points before it uses any, which keeps enough bytes in flight to fill the memory bus. A tensor that lies in another
// order than the table is read or written in its own order, and its tile is transposed in shared memory.
// A long row of an odd length starts up to LANES - 1 elements early, so that its points are aligned all the same.
//
// A staged nest passes down the rows once for each stage. If one tile holds whole rows, they stay in registers.

$constants

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"
$headers

// One tensor's part of a launch. The outermost extent is an argument, so that one kernel serves every batch size.
struct Job {
  void* pointers[POINTERS];
  u32 extent, row_tiles, first_block, splits;
};
struct Jobs {
  Job each[JOBS];
  u64 sizes[SIZES];  // Where sizes are open, these are the other extents, the strides and the formulas' constants.
};

template <class T> __device__ inline T given(const Jobs& jobs, int word) {
  T value;
  memcpy(&value, &jobs.sizes[word], sizeof value);
  return value;
}

// A divisor that is known at launch. Dividing a number below 2^31 by it is a multiplication and a shift.
struct Divisor {
  u32 value, factor, shift;
};
__device__ inline u32 operator/(u32 number, Divisor by) { return u64(number) * by.factor >> by.shift; }
__device__ inline int operator/(int number, Divisor by) { return number < 0 ? -int(u32(-number) / by) : int(u32(number) / by); }
template <class T> __device__ inline T operator%(T number, Divisor by) { return number - number / by * T(by.value); }

__device__ inline const Job& job_of_block(const Jobs& jobs) {
  int low = 0;
  for (int high = JOBS; high - low > 1;) {
    const int middle = (low + high) / 2;
    (jobs.each[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  return jobs.each[low];
}

// A reduction starts from the end, which the kernel before it has just written and the L2 cache still holds, and so
// finishes at the beginning, where the next kernel or stage starts.
constexpr bool FORWARDS = false, BACKWARDS = true;
#define EACH_ROW_TILE(backwards) \
  for (u32 step = split; step < job.row_tiles; step += job.splits) \
    if (const u32 row_tile = backwards ? job.row_tiles - 1 - step : step; true)

// An element's place in a tile, moved on a little so that steps of a power of two fall in different banks. Parts of a
// place that share no bit may be skewed separately.
__device__ constexpr u32 skewed(u32 place) { return place + place / 32 + place / 1024 * 4; }

__device__ inline void* scratch() {
#ifdef HAS_PRODUCTS
  return dynamic_shared();
#else
  __shared__ u64 words[(SCRATCH_BYTES + 7) / 8];
  return words;
#endif
}

// Merges the accumulators of the threads that share a column. Its first row gets the result, and with stages all do.
template <class A, int N> __device__ inline void merge_block(A (&own)[N], int row, int column) {
  constexpr int ROWS = BLOCK_ROWS / ROWS_IN_WARP, COLUMNS = THREADS / BLOCK_ROWS;
  const int place_in_warp = threadIdx.x % WARP;
#pragma unroll
  for (int step = ROWS_IN_WARP / 2; step > 0; step /= 2) EACH(i, N) own[i].merge(shuffled(own[i], place_in_warp ^ step));
  if constexpr (ROWS > 1) {
    constexpr int FITTING = SCRATCH_BYTES / (ROWS * COLUMNS * sizeof(A)), PART = FITTING < N ? FITTING : N;
    A* const table = (A*)scratch();
    EACH(part, (N + PART - 1) / PART) {
      if (row % ROWS_IN_WARP == 0) EACH(i, PART) table[(row / ROWS_IN_WARP * PART + i) * COLUMNS + column] = own[(part * PART + i) % N];
      fold_rows<ROWS, PART * COLUMNS, THREADS>(table);
      if (STAGED || row == 0) EACH(i, PART) if (part * PART + i < N) own[part * PART + i] = table[i * COLUMNS + column];
      __syncthreads();  // The next merge uses the same table.
    }
  } else if constexpr (STAGED && ROWS_IN_WARP > 1) {
    EACH(i, N) own[i] = shuffled(own[i], place_in_warp & -ROWS_IN_WARP);  // Each thread's own may be rounded differently.
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) nest(const __grid_constant__ Jobs jobs) {
  const Job& job = job_of_block(jobs);
  $pointers
  // The jobs of a batch have one column each, and their blocks follow each other along the grid's first axis.
  const u32 thread = threadIdx.x, tile = JOBS > 1 ? 0 : blockIdx.x, split = JOBS > 1 ? blockIdx.x - job.first_block : blockIdx.y;
  if constexpr (SPLIT) let_next_kernel_start();
  $body
}
