// The first `count` of the positions that sort each long row, with a stable pass for each byte of the keys.
//
// A block has one tile of a row. `count` finds how many of its items have each digit, and another kernel sums those counts
// over the tiles. `place` then knows where the tile's items of each digit go. It first orders them in shared memory, so
// that it writes runs. Threads work in groups of 32, which share only memory and so suit a warp of any width.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "sorting.cuh"

constexpr u32 DIGITS = 256, GROUP = 32, GROUPS = THREADS / GROUP;
static_assert(THREADS == DIGITS, "each thread keeps the counts of one digit");

struct Job {
  const Key* x;
  const Item* from;
  Item* to;
  u32* counts;      // (rows, tiles, DIGITS)
  const u32* ends;  // The running sums of the counts over the tiles.
  i64* positions;   // Only the last pass has these.
  u32 length, count, descending, byte;
};

// Returns the place in its row of one of a thread's items. A group has neighbours, GROUP of them at a time.
__device__ inline u32 place_of(int n) { return blockIdx.x * TILE + (threadIdx.x / GROUP * ITEMS + n) * GROUP + threadIdx.x % GROUP; }

__device__ inline void load_own(const Job& job, Item (&own)[ITEMS]) {
  EACH(n, ITEMS) {
    const u32 place = least(place_of(n), job.length - 1), at = blockIdx.y * job.length + place;
    own[n] = job.byte ? job.from[at] : item_of(job.x[at], job.descending, place);
  }
}

__device__ inline u32 own_count(const Job& job, u32 tile) {
  return (blockIdx.y * ((job.length + TILE - 1) / TILE) + tile) * DIGITS + threadIdx.x;
}

extern "C" __global__ void __launch_bounds__(THREADS) count(const __grid_constant__ Job job) {
  __shared__ u32 counts[DIGITS];
  Item own[ITEMS];
  load_own(job, own);
  counts[threadIdx.x] = 0;
  __syncthreads();
  EACH(n, ITEMS) if (place_of(n) < job.length) atomicAdd(counts + own[n].byte(job.byte), 1u);
  __syncthreads();
  job.counts[own_count(job, blockIdx.x)] = counts[threadIdx.x];
}

// Returns the sum of the values of the threads before this one.
__device__ inline u64 sum_before(u64 value) {
  __shared__ u64 sums[2][THREADS];
  u64 total = value;
#pragma unroll
  for (u32 distance = 1, side = 0; distance < THREADS; distance *= 2, side ^= 1) {
    sums[side][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= distance) total += sums[side][threadIdx.x - distance];
  }
  return total - value;
}

extern "C" __global__ void __launch_bounds__(THREADS) place(const __grid_constant__ Job job) {
  __shared__ Item tile[TILE];
  __shared__ u32 holders[GROUPS][DIGITS];  // A bit for each thread of the group whose present item has the digit.
  __shared__ u16 before[GROUPS][DIGITS];   // The group's items so far with the digit, and later their start in the tile.
  __shared__ u32 shifts[DIGITS];           // From a place in the tile to that in the row.
  const u32 group = threadIdx.x / GROUP, own_bit = 1u << threadIdx.x % GROUP;
  const u32 end = job.ends[own_count(job, blockIdx.x)], in_row = job.ends[own_count(job, (job.length - 1) / TILE)];
  Item own[ITEMS];
  u32 ranks[ITEMS];
  load_own(job, own);
  EACH(each, GROUPS) holders[each][threadIdx.x] = before[each][threadIdx.x] = 0;
  EACH(n, ITEMS) {
    const u32 digit = own[n].byte(job.byte);
    const bool exists = place_of(n) < job.length;
    __syncthreads();
    if (exists) atomicOr(&holders[group][digit], own_bit);
    __syncthreads();
    const u32 peers = holders[group][digit];
    ranks[n] = before[group][digit] + __popc(peers & (own_bit - 1));
    __syncthreads();
    if (exists && peers / 2 < own_bit) holders[group][digit] = 0, before[group][digit] = ranks[n] + 1;  // It is the last.
  }
  __syncthreads();

  u32 in_tile = 0;
  EACH(each, GROUPS) in_tile += before[each][threadIdx.x];
  const u64 starts = sum_before(u64(in_row) << 32 | in_tile);  // The digit's start in the row, and in the tile.
  shifts[threadIdx.x] = u32(starts >> 32) + end - in_tile - u32(starts);
  u32 start = starts;
  EACH(each, GROUPS) {
    const u32 count = before[each][threadIdx.x];
    before[each][threadIdx.x] = start, start += count;
  }
  __syncthreads();
  EACH(n, ITEMS) if (place_of(n) < job.length) tile[before[group][own[n].byte(job.byte)] + ranks[n]] = own[n];
  __syncthreads();
  EACH(n, ITEMS) if (const u32 at = n * THREADS + threadIdx.x; blockIdx.x * TILE + at < job.length) {
    const u32 place = at + shifts[tile[at].byte(job.byte)];
    if (!job.positions) job.to[blockIdx.y * job.length + place] = tile[at];
    else if (place < job.count) job.positions[blockIdx.y * job.count + place] = tile[at].position();
  }
}
