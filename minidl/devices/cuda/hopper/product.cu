// A matrix product on Hopper's tensor cores, with a generated epilogue that runs beside the next tile's product.
//
// Each multiprocessor has one block, which takes tile after tile of the result. Everything moves in boxes of 64 × 64
// elements, and a tile is DOWN boxes by ACROSS. The work forms a pipeline:
//
//   fetch      The copy engine brings the operands' boxes into a ring of STAGES places in shared memory.
//   multiply   Two groups of four warps each sum one row of boxes in registers, and leave it, rounded, in shared memory.
//   finish     Four more warps compute the epilogue of a column of boxes each, as any generated kernel would.
//
// A multiplying thread needs 168 registers, so a block can have no more warps. One of those that multiply therefore
// starts the copies, and they finish the block's last tile themselves, which would otherwise keep them waiting.
//
// Two blocks are a cluster, with one tile below the other. Each fetches half of the second operand for both, since the
// L2 cache could not keep up otherwise.

$constants
$common

constexpr int DOWN = 2, ACROSS = 4, CLUSTER = 2, STAGES = 3;  // Three stages fill shared memory.
constexpr int THREADS = (DOWN * GROUP + ACROSS) * WARP;
constexpr int SUMS = ACROSS * SIDE * SIDE / (GROUP * WARP);  // of a thread that multiplies
constexpr u32 BAND = 8;  // Clusters take this many tiles down before the next across, so that they share both operands.

struct Job {
  TensorMap a, b;
  void* pointers[POINTERS];
  int rows, inner, columns;
};

struct Shared {
  Box a[STAGES][DOWN], b[STAGES][ACROSS], product[DOWN][ACROSS];
  Barrier fetched[STAGES], used[STAGES], multiplied[DOWN], finished[DOWN];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A place in the ring of stages, and whether the ring has been gone round an odd number of times.
struct Ring {
  int stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// One of the block's tiles. It may lie partly or wholly outside the result, where the copy engine reads zeros.
struct Tile {
  u32 number;  // among the clusters' pairs of tiles
  int row, column, parity;
  bool exists;

  __device__ Tile(const Job& job, u32 number = blockIdx.x / CLUSTER, int parity = 0) : number(number), parity(parity) {
    const u32 down = (job.rows - 1u) / (CLUSTER * DOWN * SIDE) + 1, across = (job.columns - 1u) / (ACROSS * SIDE) + 1;
    const u32 top = number / (BAND * across) * BAND, height = min(down - top, BAND), within = number - top * across;
    exists = number < down * across;
    row = exists ? ((top + within % height) * CLUSTER + blockIdx.x % CLUSTER) * DOWN * SIDE : job.rows;
    column = exists ? within / height * ACROSS * SIDE : 0;
  }
  __device__ Tile next(const Job& job) const { return {job, number + gridDim.x / CLUSTER, parity ^ 1}; }
};

// `outer` is a row of a or a column of b.
template <bool TRANSPOSED, bool FOR_CLUSTER>
__device__ inline void fetch_box(Box& box, const TensorMap& map, int outer, int inner, Barrier& fetched) {
  const u32 to = shared_address(&box), barrier = shared_address(&fetched);
  const int x = TRANSPOSED ? outer : inner, y = TRANSPOSED ? inner : outer;
  if constexpr (FOR_CLUSTER)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(u16((1 << CLUSTER) - 1)) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier) : "memory");
}

// Fetches the operands of the block's tiles, a stage at each `step`. All the threads of one warp call it.
struct Fetcher {
  Tile tile;
  Ring ring;
  int inner = 0;

  __device__ void step(const Job& job, Shared& shared) {
    if (!tile.exists) return;
    Barrier& fetched = shared.fetched[ring.stage];
    shared.used[ring.stage].await(ring.parity ^ 1);
    if (is_elected()) {
      fetched.arrive_expecting((DOWN + ACROSS) * sizeof(Box));
      EACH(n, DOWN) fetch_box<A_TRANSPOSED, false>(shared.a[ring.stage][n], job.a, tile.row + n * SIDE, inner, fetched);
      EACH(i, ACROSS / CLUSTER) {
        const int n = i * CLUSTER + blockIdx.x % CLUSTER;
        fetch_box<B_TRANSPOSED, true>(shared.b[ring.stage][n], job.b, tile.column + n * SIDE, inner, fetched);
      }
    }
    ring.advance();
    if ((inner += SIDE) >= job.inner) inner = 0, tile = tile.next(job);
  }

  // The block must stay for as long as the other one arrives at its barriers.
  __device__ void linger(Shared& shared) {
    for (int n = 0; n < STAGES; ++n, ring.advance()) shared.used[ring.stage].await(ring.parity ^ 1);
  }
};

// Starts `sums = a @ b`, or with `adds`, `sums += a @ b`.
__device__ inline void start_product(f32 (&sums)[SUMS], u64 a, u64 b, int adds) {
  $instruction
}

// Multiplies a row of boxes of each of the block's tiles, and returns the last tile.
__device__ inline Tile multiply(const Job& job, Shared& shared, u32 group, u32 warp) {
  const u32 lane = threadIdx.x % WARP;
  const bool fetches = group == 0 && warp == 0;
  f32 sums[SUMS];
  Ring ring;
  Fetcher fetcher = {job};
  if (fetches) for (int n = 1; n < STAGES; ++n) fetcher.step(job, shared);
  for (Tile tile(job);;) {
#pragma unroll 1
    for (int inner = 0; inner < job.inner; inner += SIDE, ring.advance()) {
      shared.fetched[ring.stage].await(ring.parity);
      begin_products();
      EACH(part, PARTS) {
        const u64 a = descriptor<A_TRANSPOSED>(&shared.a[ring.stage][group], part);
        start_product(sums, a, descriptor<B_TRANSPOSED>(shared.b[ring.stage], part), part || inner);
      }
      end_products();
      if (fetches) fetcher.step(job, shared);
      await_products<0>(sums);  // The other group keeps the tensor cores busy.
      if (lane < CLUSTER) shared.used[ring.stage].arrive_in_block(lane);
    }
    shared.finished[group].await(tile.parity ^ 1);
    EACH(box, ACROSS) {
      const f32* const own = sums + box * (SUMS / ACROSS);
      u32 words[4 * PARTS];
      EACH(i, 4 * PARTS) words[i] = two_halves<T>(own[2 * i], own[2 * i + 1]);
      leave_in(shared.product[group][box], words);
    }
    __syncwarp();
    if (lane == 0) shared.multiplied[group].arrive();
    const Tile next = tile.next(job);
    if (!next.exists) {
      if (fetches) fetcher.linger(shared);
      return tile;
    }
    tile = next;
  }
}

// Merges the accumulators of a box's rows. They are one split of a reduction, which merge.cu finishes.
template <class A> __device__ inline void leave_partials(A (&own)[LANES], A* partials, bool writes) {
#pragma unroll
  for (int step = PIECES; step < WARP; step *= 2) EACH(l, LANES) own[l].merge(shuffled(own[l], threadIdx.x % WARP ^ step));
  Pack<u32, sizeof own / 4> words;  // Stores of less than 16 bytes each would be slow.
  memcpy(&words, own, sizeof own);
  if (writes) words.store((u32*)partials);
}

// What the epilogue loads for POINTS of a thread's rows. It loads the next while it works on these.
struct Operands {
  $packs
};
#define EACH_POINT EACH(u, POINTS) if (const int x1 = top + own_row + done + u * ROWS_AT_ONCE; x1 < end)

// Computes the epilogue of one box. A thread stays in one piece of its columns.
__device__ inline void finish(const Job& job, Shared& shared, const Tile& tile, u32 group, u32 box) {
  $pointers
  const u32 piece = threadIdx.x % PIECES, own_row = threadIdx.x % WARP / PIECES;
  const int top = tile.row + group * SIDE, column = tile.column + box * SIDE + piece * LANES;
  const int x0 = u32(min(column, job.columns - LANES)) / LANES, end = column < job.columns ? min(top + SIDE, job.rows) : 0;
  $before
  auto load = [&](u32 done) {
    Operands operands;
    EACH_POINT {
      $loads
    }
    return operands;
  };
  Operands operands = load(0);
  shared.multiplied[group].await(tile.parity);
#pragma unroll 1
  for (u32 step = 0; step < SIDE / (POINTS * ROWS_AT_ONCE); ++step) {
    const u32 done = step * POINTS * ROWS_AT_ONCE;
    const Operands next = load(done + POINTS * ROWS_AT_ONCE);
    Pack<T, LANES> product[POINTS];
    EACH(u, POINTS) product[u].load(shared.product[group][box].piece(done + u * ROWS_AT_ONCE + own_row, piece));
    EACH_POINT {
      $epilogue
    }
    operands = next;
  }
  __syncwarp();
  if (threadIdx.x % WARP == 0) shared.finished[group].arrive();
  $after
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1) product(const __grid_constant__ Job job) {
  extern __shared__ Shared dynamic[];
  Shared& shared = dynamic[0];
  if (threadIdx.x == 0) {
    EACH(n, STAGES) shared.fetched[n].start(1), shared.used[n].start(CLUSTER * DOWN * GROUP);
    EACH(n, DOWN) shared.multiplied[n].start(GROUP), shared.finished[n].start(ACROSS);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  __syncthreads();
  if constexpr (SPLIT) let_next_kernel_start();

  static_assert(ACROSS == GROUP, "each warp of a group finishes one of its boxes");
  const u32 warp = shuffle(threadIdx.x / WARP, 0), box = warp % GROUP;  // The compiler then knows that a warp agrees on these.
  if (warp >= ACROSS) {
    const u32 group = warp / GROUP - 1;
    finish(job, shared, multiply(job, shared, group, box), group, box);
    return;
  }
  Tile tile(job);
  for (Tile next = tile.next(job); next.exists; tile = next, next = tile.next(job)) {
#pragma unroll 1
    for (u32 group = 0; group < DOWN; ++group) finish(job, shared, tile, group, box);
  }
}
