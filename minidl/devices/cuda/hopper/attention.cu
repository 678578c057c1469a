// The gradients of attention over at most 256 positions, with heads of width 64, in one launch.
//
// A block takes one whole head after another, so no gradient is summed in global memory, as it must be when blocks share
// a head. Each of its two groups of warps owns every other box of 64 keys, and keeps their gradients in registers. The
// queries pass by in steps of two boxes. For each pair of boxes a group finds the transposed scores and their gradients,
// and leaves those in shared memory. At the end of the step it multiplies one box of queries' by all the keys.

$constants
$common

constexpr int GROUPS = 2, THREADS = GROUPS * GROUP * WARP, STEP = GROUPS * SIDE;
constexpr int OWN_KEYS = 2, KEY_BOXES = GROUPS * OWN_KEYS;  // The gradients of more would not fit in registers.
constexpr int SUMS = SIDE * SIDE / (GROUP * WARP);          // A thread's share of a box.

struct Strided {
  void* data;
  i64 outer, inner, row;
};
struct Job {
  TensorMap q, k, v, y, dy;
  Strided lse, dq, dk, dv, mask;  // The mask has a bool for each key.
  u32 heads, inner_heads, queries, keys;
  f32 scale;
};

struct Shared {
  Box k[KEY_BOXES], v[KEY_BOXES], q[2][GROUPS], dy[2][GROUPS], y[GROUPS];  // The next step's arrive during this one.
  Box d_scores[GROUPS][KEY_BOXES], leaving[GROUPS];
  f32 log_sums[2][STEP], expected[2][STEP];  // Binary logarithms, and the weighted means of the weights' gradients.
  Barrier keys_fetched, queries_fetched;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Some queries of one of the block's heads.
struct Step {
  u32 head = blockIdx.x, first = 0;
  __device__ bool ends_head(const Job& job) const { return first + STEP >= job.queries; }
  __device__ Step next(const Job& job) const { return ends_head(job) ? Step{head + gridDim.x, 0} : Step{head, first + STEP}; }
};

template <class E> __device__ inline E* row_of(const Job& job, const Strided& x, u32 head, u32 row) {
  return (E*)x.data + head / job.inner_heads * x.outer + head % job.inner_heads * x.inner + row * x.row;
}

// Fetches up to N boxes of a head's matrix, from row `first` on, and makes one arrival at the barrier.
template <int N> __device__ inline void fetch(const Job& job, Box (&boxes)[N], const TensorMap& map, u32 head, u32 first, u32 rows, Barrier& fetched) {
  if (head >= job.heads) return;
  const u32 count = min((rows - first + SIDE - 1) / SIDE, u32(N)), outer = head / job.inner_heads, inner = head % job.inner_heads;
  fetched.arrive_expecting(count * sizeof(Box));
  EACH(n, N) if (n < count)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3, %4}], [%5];"
                 ::"r"(shared_address(boxes + n)), "l"(&map), "r"(first + n * SIDE), "r"(inner), "r"(outer), "r"(shared_address(&fetched)) : "memory");
}

__device__ inline void fetch_queries(const Job& job, Shared& shared, Step step, int place) {
  fetch(job, shared.q[place], job.q, step.head, step.first, job.queries, shared.queries_fetched);
  fetch(job, shared.dy[place], job.dy, step.head, step.first, job.queries, shared.queries_fetched);
  fetch(job, shared.y, job.y, step.head, step.first, job.queries, shared.queries_fetched);
}

// Shared memory has no room for the next head's keys, so they wait in the L2 cache.
__device__ inline void prefetch_keys(const Job& job, u32 head) {
  for (u32 first = 0; first < job.keys && head < job.heads; first += SIDE)
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];"
                 ::"l"(&job.k), "r"(first), "r"(head % job.inner_heads), "r"(head / job.inner_heads) : "memory");
}

// Two threads share each query of a step. One that does not exist gets a log-sum-exp that leaves it no weights.
__device__ inline f32 log_sum_of(const Job& job, Step step) {
  const u32 query = step.first + threadIdx.x / 2;
  return step.head < job.heads && query < job.queries ? *row_of<f32>(job, job.lse, step.head, query) : reinterpret<f32>(0x7f800000u);
}

__device__ inline void summarise(Shared& shared, int place, f32 log_sum) {
  const u32 query = threadIdx.x / 2, box = query / SIDE;
  f32 expected = 0;
  shared.queries_fetched.await(place);
  EACH(n, PIECES / 2) {
    Pack<T, LANES> y, dy;
    y.load(shared.y[box].piece(query % SIDE, threadIdx.x % 2 * (PIECES / 2) + n));
    dy.load(shared.dy[place][box].piece(query % SIDE, threadIdx.x % 2 * (PIECES / 2) + n));
    EACH(l, LANES) expected += y[l] * dy[l];
  }
  shared.expected[place][query] = expected + shuffled(expected, threadIdx.x % WARP ^ 1);
  shared.log_sums[place][query] = log_sum * op::LOG2_E;
}

template <bool A_TRANSPOSED, bool B_TRANSPOSED> __device__ inline void start_part(f32 (&sums)[SUMS], u64 a, u64 b, int adds) {
  $from_shared
}

template <bool TRANSPOSED> __device__ inline void start_product(f32 (&sums)[SUMS], const Box& a, const Box& b, bool adds) {
  EACH(part, PARTS) start_part<TRANSPOSED, TRANSPOSED>(sums, descriptor<TRANSPOSED>(&a, part), descriptor<TRANSPOSED>(&b, part), adds || part);
}

// Starts `sums += words @ box`. The tensor cores take a first operand in registers as they give a result.
__device__ inline void start_adding(f32 (&sums)[SUMS], const u32 (&words)[SUMS / 2], const Box& box) {
  constexpr int B_TRANSPOSED = true, adds = true;
  EACH(part, PARTS) {
    const u32* const a = words + 4 * part;
    const u64 b = descriptor<true>(&box, part);
    $from_registers
  }
}

struct alignas(8) Pair {
  f32 each[2];
};
struct Gradients {
  f32 k[SUMS], v[SUMS];
};

// Returns a bit for each of the two keys that this thread has in each of its boxes, which is set if that key is allowed.
__device__ inline u32 allowed_keys(const Job& job, u32 head) {
  u32 bits = 0;
  EACH(n, 2 * OWN_KEYS) {
    const u32 box = n / 2 * GROUPS + threadIdx.x / WARP / GROUP, key = box * SIDE + threadIdx.x / WARP % GROUP * 16 + threadIdx.x % WARP / 4 + n % 2 * 8;
    bits |= u32(load_one(row_of<bool>(job, job.mask, head, key), key < job.keys)) << n;
  }
  return bits;
}

// Adds the terms of one box of queries to the gradients of one box of keys. `diagonal` tells that they start together.
__device__ inline void meet(const Job& job, Shared& shared, Gradients& own, int place, u32 query_box, u32 key_box, bool diagonal, u32 allowed) {
  const Box &q = shared.q[place][query_box], &dy = shared.dy[place][query_box];
  f32 weights[SUMS], d_weights[SUMS];
  begin_products();
  start_product<false>(weights, shared.k[key_box], q, false);
  end_products();
  start_product<false>(d_weights, shared.v[key_box], dy, false);
  end_products();

  // A thread's sum `i` is in the row `row + i / 2 % 2 * 8`, which is a key, and the column `column + i / 4 * 8 + i % 2`.
  const u32 row = threadIdx.x / WARP % GROUP * 16 + threadIdx.x % WARP / 4, column = threadIdx.x % 4 * 2;
  const f32 *const log_sums = shared.log_sums[place] + query_box * SIDE + column, scale = job.scale * op::LOG2_E;
  const f32* const expected = shared.expected[place] + query_box * SIDE + column;
  await_products<1>(weights);
  EACH(i, SUMS) weights[i] = quick_exp2(weights[i] * scale - ((const Pair*)log_sums)[i / 4 * 4].each[i % 2]);
  if (CAUSAL && diagonal) EACH(i, SUMS) if (row + i / 2 % 2 * 8 > column + i / 4 * 8 + i % 2) weights[i] = 0;
  if (MASKED) EACH(i, SUMS) weights[i] = allowed >> i / 2 % 2 & 1 ? weights[i] : 0;
  else if ((key_box + 1) * SIDE > job.keys) EACH(i, SUMS) if (key_box * SIDE + row + i / 2 % 2 * 8 >= job.keys) weights[i] = 0;
  await_products<0>(d_weights);
  u32 rounded[SUMS / 2], d_scores[SUMS / 2];
  EACH(i, SUMS) d_weights[i] = weights[i] * (d_weights[i] - ((const Pair*)expected)[i / 4 * 4].each[i % 2]);
  EACH(i, SUMS / 2) rounded[i] = two_halves<T>(weights[2 * i], weights[2 * i + 1]);
  EACH(i, SUMS / 2) d_scores[i] = two_halves<T>(d_weights[2 * i], d_weights[2 * i + 1]);

  begin_products();
  start_adding(own.v, rounded, dy);
  start_adding(own.k, d_scores, q);
  end_products();
  leave_in(shared.d_scores[query_box][key_box], d_scores);
  await_products<0>(own.k), await_products<0>(own.v);
}

// Writes a box of gradients. Each warp passes its rows through shared memory, so as to write whole ones.
__device__ inline void write(const Job& job, Box& leaving, const f32 (&sums)[SUMS], f32 scale, const Strided& to, u32 head, u32 first, u32 rows) {
  u32 words[SUMS / 2];
  EACH(i, SUMS / 2) words[i] = two_halves<T>(sums[2 * i] * scale, sums[2 * i + 1] * scale);
  leave_in(leaving, words);
  __syncwarp();
  const u32 piece = threadIdx.x % PIECES, top = threadIdx.x / WARP % GROUP * 16 + threadIdx.x % WARP / PIECES;
  T* const start = row_of<T>(job, to, head, first + top) + piece * LANES;
  Pack<T, LANES> packs[16 / ROWS_AT_ONCE];
  EACH(n, 16 / ROWS_AT_ONCE) packs[n].load(leaving.piece(top + n * ROWS_AT_ONCE, piece));
  EACH(n, 16 / ROWS_AT_ONCE) if (first + top + n * ROWS_AT_ONCE < rows) packs[n].store(start + n * ROWS_AT_ONCE * to.row);
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gradients(const __grid_constant__ Job job) {
  extern __shared__ Shared dynamic[];
  Shared& shared = dynamic[0];
  const u32 warp = shuffle(threadIdx.x / WARP, 0), group = warp / GROUP;
  Step step;
  if (threadIdx.x == 0) {
    shared.keys_fetched.start(2), shared.queries_fetched.start(3);
    let_copy_engine_see();
    fetch_queries(job, shared, step, 0);
    fetch(job, shared.k, job.k, step.head, 0, job.keys, shared.keys_fetched);
    fetch(job, shared.v, job.v, step.head, 0, job.keys, shared.keys_fetched);
  }
  __syncthreads();
  summarise(shared, 0, log_sum_of(job, step));
  let_copy_engine_see();
  __syncthreads();
  if (threadIdx.x == 0) fetch_queries(job, shared, step.next(job), 1);

  for (int place = 0, parity = 0; step.head < job.heads; parity ^= 1) {
    const u32 head = step.head, next_head = head + gridDim.x, allowed = MASKED ? allowed_keys(job, head) : 0;
    Gradients own[OWN_KEYS] = {};
    if (warp == GROUP && is_elected()) prefetch_keys(job, next_head);
    shared.keys_fetched.await(parity);
    for (; step.head == head; step = step.next(job), place ^= 1) {
      const Step next = step.next(job);
      const f32 next_log_sum = log_sum_of(job, next);
#pragma unroll 1
      for (u32 box = 0, first = step.first; box < GROUPS && first < job.queries; ++box, first += SIDE)
        EACH(n, OWN_KEYS) if (const u32 key_box = n * GROUPS + group; key_box * SIDE < job.keys && (!CAUSAL || key_box * SIDE <= first))
          meet(job, shared, own[n], place, box, key_box, key_box * SIDE == first, allowed >> 2 * n);
      if (next.head < job.heads) summarise(shared, place ^ 1, next_log_sum);
      let_copy_engine_see();
      __syncthreads();

      f32 dq[SUMS];
      const u32 first = step.first + group * SIDE, keys = CAUSAL ? min(job.keys, first + SIDE) : job.keys;
      if (warp == GROUP && is_elected()) {
        if (step.ends_head(job)) fetch(job, shared.v, job.v, next_head, 0, job.keys, shared.keys_fetched);
        fetch_queries(job, shared, next.next(job), place);
      }
      if (first < job.queries) {
        begin_products();
#pragma unroll 1
        for (u32 box = 0; box * SIDE < keys; ++box) start_product<true>(dq, shared.d_scores[group][box], shared.k[box], box);
        end_products();
        await_products<0>(dq);
      }
      __syncthreads();
      if (step.ends_head(job) && warp == 0 && is_elected()) fetch(job, shared.k, job.k, next_head, 0, job.keys, shared.keys_fetched);
      if (first < job.queries) write(job, shared.leaving[group], dq, job.scale, job.dq, head, first, job.queries);
    }
    EACH(n, OWN_KEYS) if (const u32 first = (n * GROUPS + group) * SIDE; first < job.keys) {
      write(job, shared.leaving[group], own[n].k, job.scale, job.dk, head, first, job.keys);
      write(job, shared.leaving[group], own[n].v, 1, job.dv, head, first, job.keys);
    }
  }
}
