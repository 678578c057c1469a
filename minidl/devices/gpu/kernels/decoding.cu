// Attention of a few queries to many keys, as in a step of decoding. A masked key is not even read.
//
// A block has one query of one head, and one of SPLITS runs of its keys. A team of LANES neighbouring threads takes a
// key at a time, and keeps a running softmax of its own. These are merged within each warp, then across the block, and
// with several splits by a second launch.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "heads.cuh"

constexpr int TEAMS = THREADS / LANES, WARPS = THREADS / WARP;

// A thread's columns of a row of WIDE, in pieces that alternate among the lanes. Those beyond the row are zeros.
template <int WIDE> struct Row {
  static constexpr int PIECES = (WIDE + PIECE * LANES - 1) / (PIECE * LANES), COUNT = PIECES * PIECE;
  Pack<T, PIECE> pieces[PIECES];

  __device__ static int column(int i) { return (i / PIECE * LANES + threadIdx.x % LANES) * PIECE + i % PIECE; }

  __device__ void load(const T* row, bool valid) {
    EACH(n, PIECES) pieces[n].load_if(valid && column(n * PIECE) < WIDE, row + column(n * PIECE));
  }

  __device__ A operator[](int i) const { return pieces[i / PIECE][i % PIECE]; }
};
using Key = Row<WIDTH>;  // or a query
using Value = Row<VALUE_WIDTH>;

// One lane's part of a softmax over some keys. The total and the weighted values are relative to the top score.
struct Softmax {
  A top, total, y[Value::COUNT];

  __device__ static Softmax of_nothing() { return {minus_infinity()}; }

  // Makes a score the top one if it is higher, and returns its power. The power of minus infinity is 0.
  __device__ A admit(A score) {
    if (score > top) {
      const A shrink = op::exp(top - score);
      EACH(i, Value::COUNT) y[i] *= shrink;
      total *= shrink, top = score;
    }
    return score == minus_infinity() ? A(0) : op::exp(score - top);
  }

  __device__ void merge(const Softmax& other) {
    const A power = admit(other.top);
    total += power * other.total;
    EACH(i, Value::COUNT) y[i] += power * other.y[i];
  }

  __device__ void merge_warp() {
    for (int step = LANES; step < WARP; step *= 2) merge(exchanged(*this, step));
  }

  // Returns, to every team of a warp, the merge of `count` that lie in memory.
  __device__ static Softmax of_all(const Softmax* stored, int count) {
    Softmax all = of_nothing();
    for (int at = threadIdx.x % WARP; at < count * LANES; at += WARP) all.merge(stored[at]);
    all.merge_warp();
    return all;
  }

  __device__ void finish(const Job& job) const {
    const u32 head = blockIdx.x / job.queries, query = blockIdx.x % job.queries;
    A spoilt = 0;  // Under a mask, a query that meets anything that is not finite gets NaN in every column.
    if constexpr (CAUSAL || MASKS) {
      EACH(i, Value::COUNT) spoilt += y[i] - y[i];
      spoilt = sum_over_lanes(spoilt);
    }
    if (threadIdx.x >= LANES) return;
    const A factor = total == 0 ? A(0) : 1 / total + spoilt;
    T* row = row_of(job, job.y, head, query);
    EACH(i, Value::COUNT) if (Value::column(i) < VALUE_WIDTH) store_one(row + Value::column(i), y[i] * factor);
    if (threadIdx.x == 0) *row_of<A>(job, job.lse, head, query) = top + op::log(total);
  }
};

__device__ inline Softmax* own_splits(const Job& job) { return (Softmax*)job.summaries + i64(blockIdx.x) * SPLITS * LANES; }

extern "C" __global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ Job job) {
  __shared__ Softmax of_warps[WARPS * LANES];
  const u32 head = blockIdx.x / job.queries, query = blockIdx.x % job.queries;
  const Pairs pairs(job, job.sizes, head);
  const T *keys = row_of(job, job.k, head, 0), *values = row_of(job, job.v, head, 0);
  Key q;
  q.load(row_of(job, job.q, head, query), true);
  Softmax own = Softmax::of_nothing();
  // The splits alternate, so that a cache that is partly filled keeps them equally busy.
  for (int first = blockIdx.y * AHEAD * TEAMS; first < job.keys; first += SPLITS * AHEAD * TEAMS) {
    const auto key = [&](int n) { return first + n * TEAMS + int(threadIdx.x) / LANES; };
    bool allowed[AHEAD];
    Key k[AHEAD];
    Value v[AHEAD];
    EACH(n, AHEAD) allowed[n] = pairs.score(0, query, key(n)) != minus_infinity();
    EACH(n, AHEAD) k[n].load(keys + key(n) * job.k.row, allowed[n]), v[n].load(values + key(n) * job.v.row, allowed[n]);
    EACH(n, AHEAD) {
      A product = 0;
      EACH(i, Key::COUNT) product += q[i] * k[n][i];
      product = sum_over_lanes(product);
      if (!allowed[n]) continue;
      const A power = own.admit(pairs.score(product, query, key(n))), weight = power * pairs.dropout(query, key(n));
      own.total += power;
      EACH(i, Value::COUNT) own.y[i] += weight * v[n][i];
    }
  }
  own.merge_warp();
  if (threadIdx.x % WARP < LANES) of_warps[threadIdx.x / WARP * LANES + threadIdx.x % WARP] = own;
  __syncthreads();
  own = Softmax::of_all(of_warps, WARPS);
  if constexpr (SPLITS == 1) own.finish(job);
  else if (threadIdx.x < LANES) own_splits(job)[blockIdx.y * LANES + threadIdx.x] = own;
}

extern "C" __global__ void __launch_bounds__(WARP) merge_splits(const __grid_constant__ Job job) {
  Softmax::of_all(own_splits(job), SPLITS).finish(job);
}
