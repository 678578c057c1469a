// Attention of 16-bit operands on the tensor cores, forward and backward, with any masks and with minidl's own dropout.
// The method is that of Dao, "FlashAttention-2" (2023), but backward is two kernels, so that it needs no atomic sums.
//
// A block owns SIDE queries, or in `key_gradients` SIDE keys, and each warp keeps 16 of them in registers. The other side
// passes through shared memory, SIDE rows at a time. While those rows are on their way, the block draws their dropout and
// leaves it beside them as bits, so that all four words of each Philox block are used.
//
// A masked pair is multiplied by 0, which spreads a NaN. The kernels of attention.cu follow these to mend that.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "heads.cuh"

constexpr int SIDE = 64, WORD = 32;
static_assert(THREADS == SIDE / 16 * WARP && THREADS == SIDE * SIDE / WORD);

// A warp's 16 rows of sums. A thread has `values[n][i]`, in the row `own_row(i)` and the column `own_column(n, i)`.
template <int COLUMNS> struct Sums {
  static constexpr int PIECES = (COLUMNS + 15) / 16 * 2;
  f32 values[PIECES][4] = {};
};
#define EACH_SUM(sums) EACH(n, sums.PIECES) EACH(i, 4)

__device__ inline int own_row(int i) { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + i / 2 * 8; }
__device__ inline int own_column(int n, int i) { return n * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class Merge> __device__ inline f32 over_row(f32 value, Merge merge) {
  value = merge(value, exchanged(value, 1));
  return merge(value, exchanged(value, 2));
}

// SIDE rows in shared memory, padded with zeros. An odd pitch puts a piece of eight neighbouring rows in all the banks.
template <int COLUMNS> struct Passing {
  static constexpr int PIECES = Sums<COLUMNS>::PIECES;
  uint4 pieces[SIDE][PIECES + 1];

  __device__ void fetch(const T* matrix, u32 step, int first, int rows) {
    EACH(n, SIDE * PIECES / THREADS) {
      const u32 at = n * THREADS + threadIdx.x, row = at / PIECES, piece = at % PIECES;
      const bool inside = first + row < rows && piece * 8 < COLUMNS;
      start_copy(&pieces[row][piece], matrix + (inside ? (first + row) * step + piece * 8 : 0u), inside);
    }
  }
};

// A warp's 16 rows of an operand, as the tensor cores take them.
template <int COLUMNS> struct Rows {
  static constexpr int STEPS = Sums<COLUMNS>::PIECES / 2;
  u32 words[STEPS][4];

  __device__ Rows(const Job& job, const Operand& x, u32 head, int first, int rows) {
    const T* const matrix = row_of(job, x, head, first);
    EACH(step, STEPS) EACH(w, 4) {
      const int row = own_row(w % 2 * 2), column = own_column(2 * step + w / 2, 0);
      words[step][w] = first + row < rows && column < COLUMNS ? *(const u32*)(matrix + row * x.row + column) : 0;
    }
  }

  __device__ explicit Rows(const Sums<COLUMNS>& sums) {
    EACH(n, 2 * STEPS) EACH(half, 2) words[n / 2][n % 2 * 2 + half] = two_halves<T>(sums.values[n][2 * half], sums.values[n][2 * half + 1]);
  }

  // Returns the product of each of these rows with each of SPAN passing ones, from `first` on.
  __device__ Sums<SPAN> dot(const Passing<COLUMNS>& other, int first) const {
    const u32 lane = threadIdx.x % WARP;
    Sums<SPAN> sums;
    EACH(step, STEPS) EACH(n, SPAN / 16) {
      u32 b[4];
      load_fragment<false>(b, &other.pieces[first + n * 16 + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
      EACH(half, 2) multiply_fragments<same<T, bf16>>(sums.values[2 * n + half], words[step], b[2 * half], b[2 * half + 1]);
    }
    return sums;
  }
};

// Adds SPAN passing rows, from `first` on, to each row of the sums, times that row's weights.
template <int COLUMNS> __device__ inline void add_weighted(Sums<COLUMNS>& sums, const Sums<SPAN>& weights, const Passing<COLUMNS>& other, int first) {
  const u32 lane = threadIdx.x % WARP;
  const Rows<SPAN> rounded(weights);
  EACH(step, SPAN / 16) EACH(n, sums.PIECES / 2) {
    u32 b[4];
    load_fragment<true>(b, &other.pieces[first + step * 16 + lane % 16][2 * n + lane / 16]);
    EACH(half, 2) multiply_fragments<same<T, bf16>>(sums.values[2 * n + half], rounded.words[step], b[2 * half], b[2 * half + 1]);
  }
}

template <int COLUMNS> __device__ inline void write(const Job& job, const Sums<COLUMNS>& sums, f32 factor, const Operand& x, u32 head, int first, int rows) {
  T* const matrix = row_of(job, x, head, first);
  EACH_SUM(sums) if (i % 2 == 0 && first + own_row(i) < rows && n * 8 < COLUMNS)
    *(u32*)(matrix + own_row(i) * x.row + own_column(n, i)) = two_halves<T>(sums.values[n][i] * factor, sums.values[n][i + 1] * factor);
}

// What backward needs to know of a query. It takes the place of a Summary.
struct alignas(8) Query {
  f32 log_sum;   // This is a binary logarithm, or infinity for a query that has no weights.
  f32 expected;  // The weighted mean of the gradients of its weights.
};

struct Stage {
  Passing<WIDTH> keys;          // In `key_gradients` these are queries,
  Passing<VALUE_WIDTH> values;  // and these the gradients of their results.
  u32 kept[SIDE / WORD][SIDE];  // A word has a bit for each of 32 keys of one query.
  Query queries[SIDE];
};
static_assert(2 * sizeof(Stage) == SHARED_BYTES);

using Block = Word<LONG_DRAW ? 8 : 4>::type;  // The number of a Philox block. With 32 bits, the first rounds are cheaper.

// Returns a bit for each of 32 neighbouring positions of the draw, which is set where dropout keeps the weight.
__device__ inline u32 kept_bits(const Job& job, i64 seed, i64 draw, u64 position) {
  const u32 dropped = u32(op::maximum(-op::floor(f32(job.dropout) * -0x1p24f), 1.f)) * 256 - 1;  // The largest such word.
  u32 bits[2] = {};
  EACH(n, WORD / 4 + !WHOLE_BLOCKS) {
    const uint4 block = op::philox_block(seed, draw, Block(position / 4) + n);
    const u32 words[] = {block.x, block.y, block.z, block.w};
    EACH(i, 4) if (words[i] > dropped) bits[n / 8] |= 1u << (n % 8 * 4 + i);
  }
  return WHOLE_BLOCKS ? bits[0] : (u64(bits[1]) << WORD | bits[0]) >> position % 4;
}

// The pairs of a block's own rows with SPAN passing ones.
template <bool OWNS_KEYS> struct Meeting {
  const Pairs& pairs;
  const Stage& stage;
  int own, first, offset;  // The first own row, and the first passing one in its matrix and in the stage.

  __device__ int query(int n, int i) const { return OWNS_KEYS ? first + own_column(n, i) : own + own_row(i); }
  __device__ int key(int n, int i) const { return OWNS_KEYS ? own + own_row(i) : first + own_column(n, i); }

  // Returns the scores, divided by the scale.
  __device__ Sums<SPAN> products(const Rows<WIDTH>& rows) const {
    const int last_query = pairs.job.queries - 1, last_key = pairs.job.keys - 1;
    Sums<SPAN> sums = rows.dot(stage.keys, offset);
    if constexpr (MASKS) {
      const f32 unscale = quick_reciprocal(pairs.job.scale);
      EACH_SUM(sums) sums.values[n][i] += unscale * pairs.term(QUERY_MASKS ? op::minimum(query(n, i), last_query) : 0, op::minimum(key(n, i), last_key));
    }
    const int end_of_keys = OWNS_KEYS ? own + SIDE : first + SPAN;
    if (end_of_keys > last_key + 1 || (CAUSAL && end_of_keys > (OWNS_KEYS ? first : own)))
      EACH_SUM(sums) if (key(n, i) > (CAUSAL ? op::minimum(query(n, i), last_key) : last_key)) sums.values[n][i] = minus_infinity();
    return sums;
  }

  __device__ bool is_kept(int n, int i) const {
    if constexpr (!DROPOUT) return true;
    if constexpr (OWNS_KEYS) return stage.kept[own_row(0) / WORD][offset + own_column(n, i)] & 1u << own_row(i) % WORD;
    return stage.kept[offset / WORD + n / 4][own_row(i)] >> own_column(0, 0) & 1u << (n % 4 * 8 + i % 2);
  }

  // Turns the products into the weights that dropout leaves, and returns the gradients of the scores.
  template <class Find> __device__ Sums<SPAN> differentiate(Sums<SPAN>& weights, const Rows<VALUE_WIDTH>& rows, Find query_at) const {
    const f32 scale = f32(pairs.job.scale) * op::LOG2_E, kept_scale = DROPOUT ? f32(pairs.job.kept_scale) : 1;
    Sums<SPAN> d_scores = rows.dot(stage.values, offset);
    EACH_SUM(weights) {
      const Query query = query_at(n, i);
      const f32 weight = quick_exp2(weights.values[n][i] * scale - query.log_sum);
      d_scores.values[n][i] = weight * ((is_kept(n, i) ? d_scores.values[n][i] : 0) * kept_scale - query.expected);
      weights.values[n][i] = is_kept(n, i) ? weight : 0;
    }
    return d_scores;
  }
};

// Calls `body` with each Meeting of a block's rows, which start at `own`, with those of one head that they may see.
template <bool OWNS_KEYS, class Body> __device__ inline void sweep(const Job& job, u32 head, int own, Body body) {
  const Operand &k = OWNS_KEYS ? job.q : job.k, &v = OWNS_KEYS ? job.dy : job.v;
  const T *const keys = row_of(job, k, head, 0), *const values = row_of(job, v, head, 0);
  const int rows = OWNS_KEYS ? job.queries : job.keys, end = CAUSAL && !OWNS_KEYS ? op::minimum(own + SIDE, rows) : rows;
  const i64 seed = DROPOUT ? *job.seed : 0, draw = DROPOUT ? *job.draw : 0;
  const Pairs pairs(job, job.sizes, head);
  auto fetch = [&](Stage& stage, int first) {
    const u32 row = threadIdx.x % SIDE, word = threadIdx.x / SIDE, query = (OWNS_KEYS ? first : own) + row;
    stage.keys.fetch(keys, k.row, first, rows);
    stage.values.fetch(values, v.row, first, rows);
    const Query found = OWNS_KEYS && query < rows ? ((const Query*)job.summaries)[head * job.queries + query] : Query{-minus_infinity(), 0};
    if constexpr (DROPOUT) stage.kept[word][row] = kept_bits(job, seed, draw, pairs.draws + query * job.draws.row + (OWNS_KEYS ? own : first) + word * WORD);
    if (OWNS_KEYS && word == 0) stage.queries[row] = found;
  };

  Stage* const stages = (Stage*)dynamic_shared();
  __syncthreads();
#pragma unroll 1
  for (int next = CAUSAL && OWNS_KEYS ? own : 0, turn = 0; next < end + SIDE; next += SIDE, ++turn) {
    if (next < end) fetch(stages[turn % 2], next);
#pragma unroll 1
    for (int offset = 0; turn && offset < SIDE && next - SIDE + offset < end; offset += SPAN)
      body(Meeting<OWNS_KEYS>{pairs, stages[(turn + 1) % 2], own, next - SIDE + offset, offset});
    await_copies();
    __syncthreads();
  }
}

// The matrix and the first of the rows that a block owns. Blocks that share a head run together, so that it stays in the
// cache, unless some have more work than others. Those then come first.
struct Task {
  u32 matrix;
  int first;

  __device__ Task(u32 matrices, int rows, bool last_first) {
    const u32 runs = (rows - 1) / SIDE + 1, run = CAUSAL ? blockIdx.x / matrices : blockIdx.x % runs;
    matrix = CAUSAL ? blockIdx.x % matrices : blockIdx.x / runs;
    first = (last_first ? runs - 1 - run : run) * SIDE;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend(const __grid_constant__ Job job) {
  if constexpr (!BACKWARD) {
    const Task task(job.heads, job.queries, true);
    const Rows<WIDTH> q(job, job.q, task.matrix, task.first, job.queries);
    const f32 scale = f32(job.scale) * op::LOG2_E;
    Sums<VALUE_WIDTH> y;
    f32 top[2] = {minus_infinity(), minus_infinity()}, total[2] = {};
    sweep<false>(job, task.matrix, task.first, [&](const Meeting<false>& meeting) {
      Sums<SPAN> weights = meeting.products(q);
      f32 highest[2] = {top[0], top[1]}, shift[2], shrink[2];
      EACH_SUM(weights) highest[i / 2] = op::maximum(highest[i / 2], weights.values[n][i]);
      EACH(r, 2) {
        highest[r] = over_row(highest[r], [](f32 a, f32 b) { return op::maximum(a, b); });
        shift[r] = highest[r] == minus_infinity() ? 0 : highest[r];
        shrink[r] = quick_exp2((top[r] - shift[r]) * scale);
        top[r] = highest[r], total[r] *= shrink[r];
      }
      EACH_SUM(y) y.values[n][i] *= shrink[i / 2];
      EACH_SUM(weights) {
        const f32 power = quick_exp2((weights.values[n][i] - shift[i / 2]) * scale);
        total[i / 2] += power;
        weights.values[n][i] = meeting.is_kept(n, i) ? power : 0;
      }
      add_weighted(y, weights, meeting.stage.values, meeting.offset);
    });
    EACH(r, 2) total[r] = over_row(total[r], [](f32 a, f32 b) { return a + b; });
    EACH_SUM(y) y.values[n][i] *= total[i / 2] == 0 ? 0 : quick_reciprocal(total[i / 2]);
    write(job, y, job.kept_scale, job.y, task.matrix, task.first, job.queries);
    EACH(r, 2) if (const int query = task.first + own_row(2 * r); query < job.queries && threadIdx.x % 4 == 0)
      *row_of<A>(job, job.lse, task.matrix, query) = top[r] * f32(job.scale) + op::log(total[r]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) query_gradients(const __grid_constant__ Job job) {
  if constexpr (BACKWARD) {
    const Task task(job.heads, job.queries, true);
    const Rows<WIDTH> q(job, job.q, task.matrix, task.first, job.queries);
    const Rows<VALUE_WIDTH> y(job, job.y, task.matrix, task.first, job.queries), dy(job, job.dy, task.matrix, task.first, job.queries);
    Query own[2];
    EACH(r, 2) {
      const int query = task.first + own_row(2 * r);
      const f32 log_sum = query < job.queries ? *row_of<A>(job, job.lse, task.matrix, query) : minus_infinity();
      f32 expected = 0;
      EACH(step, y.STEPS) EACH(half, 2) EACH(i, 2)
        expected += Pack<T, 2>{y.words[step][2 * half + r]}[i] * Pack<T, 2>{dy.words[step][2 * half + r]}[i];
      own[r] = {log_sum == minus_infinity() ? -log_sum : log_sum * op::LOG2_E, over_row(expected, [](f32 a, f32 b) { return a + b; })};
      if (query < job.queries && threadIdx.x % 4 == 0) ((Query*)job.summaries)[task.matrix * job.queries + query] = own[r];
    }
    Sums<WIDTH> dq;
    sweep<false>(job, task.matrix, task.first, [&](const Meeting<false>& meeting) {
      Sums<SPAN> weights = meeting.products(q);
      add_weighted(dq, meeting.differentiate(weights, dy, [&](int, int i) { return own[i / 2]; }), meeting.stage.keys, meeting.offset);
    });
    write(job, dq, job.scale, job.dq, task.matrix, task.first, job.queries);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) key_gradients(const __grid_constant__ Job job) {
  if constexpr (BACKWARD) {
    const Task task(u32(job.heads) / u32(job.group), job.keys, false);
    const u32 first_head = task.matrix * job.group;
    const Rows<WIDTH> k(job, job.k, first_head, task.first, job.keys);
    const Rows<VALUE_WIDTH> v(job, job.v, first_head, task.first, job.keys);
    Sums<WIDTH> dk;
    Sums<VALUE_WIDTH> dv;
    for (u32 head = first_head; head < first_head + job.group; ++head)
      sweep<true>(job, head, task.first, [&](const Meeting<true>& meeting) {
        const Query* const queries = meeting.stage.queries + meeting.offset;
        Sums<SPAN> weights = meeting.products(k);
        const Sums<SPAN> d_scores = meeting.differentiate(weights, v, [&](int n, int i) { return queries[own_column(n, i)]; });
        add_weighted(dv, weights, meeting.stage.values, meeting.offset);
        add_weighted(dk, d_scores, meeting.stage.keys, meeting.offset);
      });
    write(job, dk, job.scale, job.dk, first_head, task.first, job.keys);
    write(job, dv, job.kept_scale, job.dv, first_head, task.first, job.keys);
  }
}
