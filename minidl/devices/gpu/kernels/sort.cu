// The first `count` of the positions that sort each row: a merge sort that cuts every run back to `count`.
//
// `sort_tiles` sorts runs of up to TILE items, with several short rows in a block. Each launch of `merge_runs` then joins
// neighbouring runs, and the last launch writes the positions. In both, a thread gives ITEMS neighbouring results, and
// finds by a search how many of those before them come from the left run. Threads share only memory, never registers.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "sorting.cuh"

constexpr u32 PROBES = 16;  // A search through memory tries this many places at once, as each try waits so long.

struct Job {
  const Key* x;
  const Item* from;
  Item* to;
  i64* positions;  // Only the last launch has these.
  u32 rows, length, count, descending;
  u32 span;   // How many of a row's values each run that this launch makes stands for: a power of two.
  u32 pitch;  // The distance between rows in `from` and `to`.
};

__device__ inline Item after_all() { return Item::of(Key(-1), ~0u); }

// A tile in shared memory. A gap after each thread's items puts the threads of a warp on different banks.
struct Tile {
  Item items[TILE + THREADS + 1];
  __device__ Item& operator[](u32 at) { return items[at + at / ITEMS]; }

  __device__ void put(const Item (&own)[ITEMS]) {
    __syncthreads();
    EACH(n, ITEMS) (*this)[threadIdx.x * ITEMS + n] = own[n];
    __syncthreads();
  }

  // Gives the items from `rank` on of the merge of the runs [left, right) and [right, end).
  __device__ void merge(Item (&own)[ITEMS], u32 left, u32 right, u32 end, u32 rank) {
    Tile& tile = *this;
    u32 taken = rank > end - right ? rank - (end - right) : 0;
    for (u32 most = least(rank, right - left); taken < most;) {
      const u32 middle = (taken + most) / 2;
      if (tile[left + middle] < tile[right + rank - 1 - middle]) taken = middle + 1;
      else most = middle;
    }
    u32 a = left + taken, b = right + rank - taken;
    Item first = a < right ? tile[a] : after_all(), second = b < end ? tile[b] : after_all();
    EACH(n, ITEMS) {
      const bool from_right = second < first;
      own[n] = from_right ? second : first;
      const u32 next = from_right ? ++b : ++a;
      const Item following = next < (from_right ? end : right) ? tile[next] : after_all();
      if (from_right) second = following;
      else first = following;
    }
  }
};

// Returns how many items the run has that stands for the `span` values of a row from `first` on.
__device__ inline u32 run_length(const Job& job, u32 first, u32 span) {
  return first < job.length ? least(least(span, job.length - first), job.count) : 0;
}

__device__ inline void write(const Job& job, u32 row, u32 run, u32 rank, Item item) {
  if (job.positions) job.positions[row * job.count + rank] = item.position();
  else job.to[row * job.pitch + run * least(job.span, job.count) + rank] = item;
}

// Batcher's odd-even merge sort, whose comparisons are all known when it is compiled.
template <int LOW, int END, int STEP> __device__ inline void merge_halves(Item (&own)[ITEMS]) {
  const auto order = [](Item& a, Item& b) {
    const Item first = a, second = b;
    a = second < first ? second : first, b = second < first ? first : second;
  };
  if constexpr (LOW + 2 * STEP < END) {
    merge_halves<LOW, END, 2 * STEP>(own);
    merge_halves<LOW + STEP, END, 2 * STEP>(own);
#pragma unroll
    for (int n = LOW + STEP; n + STEP < END; n += 2 * STEP) order(own[n], own[n + STEP]);
  } else order(own[LOW], own[LOW + STEP]);
}

template <int LOW, int END> __device__ inline void sort_own(Item (&own)[ITEMS]) {
  if constexpr (END - LOW > 1) {
    sort_own<LOW, (LOW + END) / 2>(own);
    sort_own<(LOW + END) / 2, END>(own);
    merge_halves<LOW, END, 1>(own);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_tiles(const __grid_constant__ Job job) {
  __shared__ Tile tile;
  const u32 runs = (job.length + job.span - 1) / job.span, run = blockIdx.x % runs, inside = job.span - 1;
  const u32 first_row = blockIdx.x / runs * (TILE / job.span), start = threadIdx.x * ITEMS;
  u32 span_bits = 0;
  while (inside >> span_bits) ++span_bits;
  Item own[ITEMS];
  EACH(n, ITEMS) {
    const u32 at = n * THREADS + threadIdx.x, row = first_row + (at >> span_bits), position = run * TILE + (at & inside);
    const bool exists = row < job.rows && position < job.length;
    const Item item = item_of(exists ? job.x[row * job.length + position] : 0, job.descending, position);
    own[n] = exists ? item : after_all();
  }
  EACH(n, ITEMS) tile[n * THREADS + threadIdx.x] = own[n];
  __syncthreads();
  EACH(n, ITEMS) own[n] = tile[start + n];
  sort_own<0, ITEMS>(own);
  tile.put(own);
  for (u32 half = ITEMS; half < job.span; half *= 2) {
    // A thread whose results would be cut off only fills its place, so that the run stays in order.
    const u32 rank = start & (2 * half - 1), left = start - rank;
    if (rank < job.count) tile.merge(own, left, left + half, left + 2 * half, rank);
    else EACH(n, ITEMS) own[n] = after_all();
    tile.put(own);
  }
  const u32 kept = run_length(job, run * TILE, job.span);
  EACH(n, ITEMS) {
    const u32 at = n * THREADS + threadIdx.x, row = first_row + (at >> span_bits);
    if (row < job.rows && (at & inside) < kept) write(job, row, run, at & inside, tile[at]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_runs(const __grid_constant__ Job job) {
  __shared__ Tile tile;
  __shared__ u32 taken[2];  // How many items of the left run come before this block's first result, and before its end.
  const u32 runs = (job.length - 1) / job.span + 1, tiles = (least(job.span, job.count) + TILE - 1) / TILE;
  const u32 row = blockIdx.x / tiles / runs, run = blockIdx.x / tiles % runs, half = job.span / 2;
  const u32 lefts = run_length(job, run * job.span, half), rights = run_length(job, run * job.span + half, half);
  const u32 first = blockIdx.x % tiles * TILE, end = least(first + TILE, least(lefts + rights, job.count));
  if (first >= end) return;
  const Item *left = job.from + row * job.pitch + 2 * run * least(half, job.count), *right = left + lefts;

  const u32 side = threadIdx.x / PROBES, probe = threadIdx.x % PROBES, rank = side ? end : first;
  if (side < 2 && !probe) taken[side] = rank > rights ? rank - rights : 0;
  u32 step = 1;
  while (step <= lefts / PROBES) step *= PROBES;
  for (; step; step /= PROBES) {
    __syncthreads();
    const u64 tried = side < 2 && probe ? taken[side] + u64(probe) * step : ~0ull;
    __syncthreads();
    if (tried <= least(rank, lefts) && left[tried - 1] < right[rank - tried]) atomicMax(taken + side, u32(tried));
  }
  __syncthreads();

  const u32 from_left = taken[1] - taken[0], size = end - first, start = threadIdx.x * ITEMS;
  Item own[ITEMS];
  EACH(n, ITEMS) {
    const u32 at = n * THREADS + threadIdx.x;
    own[n] = at < size ? *(at < from_left ? left + (taken[0] + at) : right + (first + at - taken[1])) : after_all();
  }
  EACH(n, ITEMS) tile[n * THREADS + threadIdx.x] = own[n];
  __syncthreads();
  if (start < size) tile.merge(own, 0, from_left, size, start);
  tile.put(own);
  EACH(n, ITEMS) if (const u32 at = n * THREADS + threadIdx.x; at < size) write(job, row, run, first + at, tile[at]);
}
