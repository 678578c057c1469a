// Attention, forward and backward, without its matrices of scores: for any masks, dropout, widths and float type.
//
// A block owns ROWS queries, or in `key_gradients` ROWS keys, and passes the other side through shared memory, TILE rows
// at a time. LANES neighbouring threads keep one owned row in registers, in alternating pieces of four columns. A pair
// that is masked, or whose query has no gradient, is skipped, so what it holds reaches nothing.
//
// With MENDS these kernels follow some on the tensor cores, which multiply such a pair by 0 and so spread its NaN.
// `inspect` looks over their results, and the others return at once unless it has found one that cannot be trusted.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "heads.cuh"

constexpr int ROWS = THREADS / LANES;
// Beyond this, a log-sum-exp has too few bits left for the weights. A row under a mask of -1e9 has such a one.
constexpr A LARGEST_LOG_SUM = 4096;

// This thread's columns of a row of WIDE. Those beyond the row are zeros.
template <int WIDE> struct Part {
  static constexpr int COUNT = (WIDE + 4 * LANES - 1) / (4 * LANES) * 4;
  struct alignas(16) Shared { A columns[COUNT * LANES]; };
  A values[COUNT] = {};

  __device__ static int column(int i) { return (i / 4 * LANES + threadIdx.x % LANES) * 4 + i % 4; }

  __device__ static A cleaned(A x, bool cleans) { return cleans && x - x != 0 ? A(0) : x; }

  __device__ void load(const T* row, bool valid, bool cleans = false) {
    EACH(i, COUNT) values[i] = cleaned(load_one(row + column(i), valid && column(i) < WIDE), cleans);
  }

  __device__ void store(T* row, bool valid, A factor) const {
    EACH(i, COUNT) if (valid && column(i) < WIDE) store_one(row + column(i), values[i] * factor);
  }

  __device__ A dot(const Shared& row) const {
    A sums[4] = {};
    EACH(i, COUNT) sums[i % 4] += values[i] * row.columns[column(i)];
    return sum_over_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  __device__ void add(A weight, const Shared& row) { EACH(i, COUNT) values[i] += weight * row.columns[column(i)]; }

  // The whole block copies TILE rows of a matrix, from `first` on.
  __device__ static void stage(Shared* tile, const T* matrix, i64 step, int first, int rows, bool cleans) {
    for (int at = threadIdx.x; at < TILE * COUNT * LANES; at += THREADS) {
      const int row = at / (COUNT * LANES), column = at % (COUNT * LANES);
      const bool valid = first + row < rows && column < WIDE;
      tile[row].columns[column] = cleaned(load_one(matrix + (first + row) * step + column, valid), cleans);
    }
  }
};
using Key = Part<WIDTH>;  // or a query
using Value = Part<VALUE_WIDTH>;

struct Tile {
  Key::Shared keys[TILE];
  Value::Shared values[TILE];

  __device__ void stage(const Job& job, const Operand& k, const Operand& v, u32 head, int first, int rows, bool cleans = false) {
    __syncthreads();
    Key::stage(keys, row_of(job, k, head, 0), k.row, first, rows, false);
    Value::stage(values, row_of(job, v, head, 0), v.row, first, rows, cleans);
    __syncthreads();
  }
};

// Returns whether any thread of the block found something.
__device__ inline bool any_in_block(bool found) {
  __shared__ bool any;
  if (threadIdx.x == 0) any = false;
  __syncthreads();
  if (found) any = true;
  __syncthreads();
  return any;
}

__device__ inline bool has_work(const Job& job) {
  if constexpr (!MENDS) return true;
  u32 alarm = 0;
  for (int n = threadIdx.x; n < BLOCKS; n += THREADS) alarm |= job.alarms[n];
  return any_in_block(alarm);
}

// Calls `body(matrix, first row)` for each of this block's runs of ROWS rows. Long causal runs come first.
template <bool LAST_FIRST, class Body> __device__ inline void for_own_rows(const Job& job, int matrices, int rows, Body body) {
  if (!has_work(job)) return;
  const int runs = (rows - 1) / ROWS + 1;
  for (i64 task = blockIdx.x; task < i64(matrices) * runs; task += ROW_BLOCKS)
    body(u32(task % matrices), int(LAST_FIRST ? runs - 1 - task / matrices : task / matrices) * ROWS);
}

__device__ inline int visible_keys(const Job& job, int first_query) {
  return CAUSAL && first_query + ROWS < job.keys ? first_query + ROWS : job.keys;
}

extern "C" __global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ Job job) {
  __shared__ Tile tile;
  if constexpr (!BACKWARD) for_own_rows<true>(job, job.heads, job.queries, [&](u32 head, int first_query) {
    const int query = first_query + threadIdx.x / LANES;
    const bool valid = query < job.queries;
    const Pairs pairs(job, job.sizes, head);
    Key q;
    Value y;
    q.load(row_of(job, job.q, head, query), valid);
    A top = minus_infinity(), total = 0;
    for (int first = 0; first < visible_keys(job, first_query); first += TILE) {
      tile.stage(job, job.k, job.v, head, first, job.keys);
#pragma unroll 2
      for (int n = 0; n < TILE; ++n) {
        const A score = pairs.score(q.dot(tile.keys[n]), query, first + n);
        if (score == minus_infinity()) continue;
        if (score > top) {
          const A shrink = op::exp(top - score);
          EACH(i, Value::COUNT) y.values[i] *= shrink;
          total *= shrink, top = score;
        }
        const A power = op::exp(score - top);
        total += power;
        y.add(power * pairs.dropout(query, first + n), tile.values[n]);
      }
    }
    A spoilt = 0;  // Under a mask, a query that meets anything that is not finite gets NaN in every column.
    if constexpr (CAUSAL || MASKS) {
      EACH(i, Value::COUNT) spoilt += y.values[i] - y.values[i];
      spoilt = sum_over_lanes(spoilt);
    }
    y.store(row_of(job, job.y, head, query), valid, total == 0 ? A(0) : 1 / total + spoilt);
    if (valid && threadIdx.x % LANES == 0) *row_of<A>(job, job.lse, head, query) = top + op::log(total);
  });
}

// Backward takes zeros for values that are not finite. Where one counts, it has already reached `expected` through y.
extern "C" __global__ void __launch_bounds__(THREADS) query_gradients(const __grid_constant__ Job job) {
  __shared__ Tile tile;
  if constexpr (BACKWARD) for_own_rows<true>(job, job.heads, job.queries, [&](u32 head, int first_query) {
    const int query = first_query + threadIdx.x / LANES;
    const bool valid = query < job.queries;
    const Pairs pairs(job, job.sizes, head);
    Key q, dq;
    Value y, dy;
    q.load(row_of(job, job.q, head, query), valid);
    y.load(row_of(job, job.y, head, query), valid);
    dy.load(row_of(job, job.dy, head, query), valid);
    A expected = 0, nonzero = 0, total = 0;
    EACH(i, Value::COUNT) expected += dy.values[i] == 0 ? A(0) : dy.values[i] * y.values[i], nonzero += dy.values[i] != 0;
    expected = sum_over_lanes(expected), nonzero = sum_over_lanes(nonzero);
    const A log_sum = load_one(row_of<A>(job, job.lse, head, query), valid);
    for (int first = 0; first < visible_keys(job, first_query); first += TILE) {
      tile.stage(job, job.k, job.v, head, first, job.keys, true);
#pragma unroll 1
      for (int n = 0; n < TILE; ++n) {
        const A score = pairs.score(q.dot(tile.keys[n]), query, first + n), d_weight = dy.dot(tile.values[n]);
        if (score == minus_infinity() || nonzero == 0) continue;
        const A weight = op::exp(score - log_sum);
        total += weight;
        dq.add(weight * (d_weight * pairs.dropout(query, first + n) - expected), tile.keys[n]);
      }
    }
    const A rescale = total == 0 ? A(0) : 1 / total;
    dq.store(row_of(job, job.dq, head, query), valid, rescale * A(job.scale));
    if (valid && threadIdx.x % LANES == 0) job.summaries[head * job.queries + query] = {expected, rescale};
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) key_gradients(const __grid_constant__ Job job) {
  __shared__ Tile tile;
  if constexpr (BACKWARD) for_own_rows<false>(job, job.heads / job.group, job.keys, [&](u32 group, int first_key) {
    const int key = first_key + threadIdx.x / LANES;
    const bool valid = key < job.keys;
    const u32 first_head = group * job.group;
    Key k, dk;
    Value v, dv;
    k.load(row_of(job, job.k, first_head, key), valid);
    v.load(row_of(job, job.v, first_head, key), valid, true);
    for (u32 head = first_head; head < first_head + job.group; ++head) {
      const Pairs pairs(job, job.sizes, head);
      const A* log_sums = row_of<A>(job, job.lse, head, 0);
      for (int first = CAUSAL ? first_key : 0; first < job.queries; first += TILE) {
        tile.stage(job, job.q, job.dy, head, first, job.queries);
#pragma unroll 1
        for (int n = 0; n < TILE; ++n) {
          const int query = first + n;
          const A score = pairs.score(k.dot(tile.keys[n]), query, key), d_weight = v.dot(tile.values[n]);
          if (score == minus_infinity()) continue;
          const Summary summary = job.summaries[head * job.queries + query];
          if (summary.rescale == 0) continue;
          const A weight = op::exp(score - log_sums[query * job.lse.row]) * summary.rescale, kept = pairs.dropout(query, key);
          dv.add(weight * kept, tile.values[n]);
          dk.add(weight * (d_weight * kept - summary.expected), tile.keys[n]);
        }
      }
    }
    dk.store(row_of(job, job.dk, first_head, key), valid, A(job.scale));
    dv.store(row_of(job, job.dv, first_head, key), valid, 1);
  });
}

// Returns 0 if this thread's share of some rows of a result is finite, and otherwise NaN. They are whole 16-byte pieces,
// and `group` neighbouring heads share each matrix.
template <int COLUMNS> __device__ inline A zero_if_finite(const Job& job, const Operand& result, u32 group, u32 first, u32 rows) {
  constexpr u32 PIECE = 16 / sizeof(T), PIECES = (COLUMNS + PIECE - 1) / PIECE;
  constexpr u32 AHEAD = 4, STEP = BLOCKS * THREADS;  // A thread has AHEAD loads in flight, to reach memory's speed.
  const u32 heads = u32(job.heads) / group, count = heads * rows * PIECES;
  const bool heads_interleave = result.row > COLUMNS;
  A zero = 0;
  for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < count; at += AHEAD * STEP) {
    Pack<T, PIECE> pieces[AHEAD];
    EACH(n, AHEAD) {
      const u32 piece = at + n * STEP, line = piece / PIECES, inner = heads_interleave ? heads : rows;
      const u32 head = heads_interleave ? line % inner : line / inner, row = heads_interleave ? line / inner : line % inner;
      pieces[n].load_if(piece < count, row_of(job, result, head * group, first + row) + piece % PIECES * PIECE);
    }
    EACH(n, AHEAD) EACH(i, PIECE) zero += 0 * pieces[n][i];
  }
  return zero;
}

// Whatever spoils the gradient of a value spoils that of its key, so the values' need no look. Under a causal mask alone,
// two rows are witnesses for all: the last query meets every key, and the first key meets every query.
extern "C" __global__ void __launch_bounds__(THREADS) inspect(const __grid_constant__ Job job) {
  const i64 queries = job.heads * job.queries;
  const u32 rows = HAS_WITNESSES ? 1 : job.queries, first = job.queries - rows;
  const A zero = BACKWARD ? zero_if_finite<WIDTH>(job, job.dq, 1, first, rows) + zero_if_finite<WIDTH>(job, job.dk, job.group, 0, HAS_WITNESSES ? 1 : job.keys)
                          : zero_if_finite<VALUE_WIDTH>(job, job.y, 1, first, rows);
  bool alarm = zero != 0;
  if constexpr (ADDS_MASKS)
    for (i64 at = blockIdx.x * THREADS + threadIdx.x; at < queries; at += BLOCKS * THREADS) {
      const A log_sum = ((const A*)job.lse.data)[at];
      alarm |= log_sum != minus_infinity() && !(op::abs(log_sum) < LARGEST_LOG_SUM);
    }
  alarm = any_in_block(alarm);
  if (threadIdx.x == 0) job.alarms[blockIdx.x] = alarm;
}

// Writes the sum of all the masks as one of floats, which is how a library takes them. A warp has a row at a time.
extern "C" __global__ void __launch_bounds__(THREADS) join_masks(const __grid_constant__ Job job) {
  for (i64 line = (blockIdx.x * THREADS + threadIdx.x) / WARP; line < job.bias_heads * job.queries; line += BLOCKS * THREADS / WARP) {
    const int query = line % job.queries;
    const Pairs pairs(job, job.bias_sizes, line / job.queries);
    for (int first = threadIdx.x % WARP * 4; first < job.bias.row; first += WARP * 4) {
      A terms[4];
      EACH(i, 4) terms[i] = first + i < job.keys ? pairs.term(query, first + i) : A(0);
      if constexpr (WIDE_BIAS) store((A*)job.bias.data + line * job.bias.row + first, terms);
      else store((T*)job.bias.data + line * job.bias.row + first, terms);
    }
  }
}
