// What the kernels of attention share: their argument, and the masks and dropout of a pair of a query and a key.

using T = ELEMENT;
using A = decltype(load_one((const T*)nullptr));  // Sums and scores have this type.

struct Operand {
  void* data;
  i64 stack[AXES], row, column;
};

// What `query_gradients` finds out about a query for `key_gradients`.
struct Summary {
  A expected;  // The weighted mean of the gradients of its weights.
  A rescale;   // This makes the weights sum to 1. It is 0 for a query without a gradient.
};

struct Job {
  Operand q, k, v, y, lse, dy, dq, dk, dv, draws, bias, masks[MASKS + 1];
  const i64 *seed, *draw;
  Summary* summaries;
  u32* alarms;  // One for each block of `inspect`.
  i64 sizes[AXES], heads, group, queries, keys;
  i64 bias_sizes[AXES], bias_heads;
  f64 scale, dropout, kept_scale;
};

__device__ inline A minus_infinity() { return reinterpret<f32>(0xff800000u); }

// Returns the offset of a head's matrix.
__device__ inline i64 start(const i64 (&sizes)[AXES], const Operand& x, u32 head) {
  i64 offset = 0;
  EACH(n, AXES) {
    const u32 size = sizes[AXES - 1 - n];
    offset += head % size * x.stack[AXES - 1 - n], head /= size;
  }
  return offset;
}

template <class E = T> __device__ inline E* row_of(const Job& job, const Operand& x, u32 head, int row) {
  return (E*)x.data + start(job.sizes, x, head) + row * x.row;
}

// The masks and the dropout of one head.
struct Pairs {
  const Job& job;
  i64 masks[MASKS + 1], draws;

  __device__ Pairs(const Job& job, const i64 (&sizes)[AXES], u32 head) : job(job), draws(start(sizes, job.draws, head)) {
    EACH(n, MASKS) masks[n] = start(sizes, job.masks[n], head);
  }

  // Returns the score with the masks added, or minus infinity if one of them forbids the pair.
  __device__ A masked(A score, int query, int key) const {
    bool allowed = true;
    EACH(n, MASKS) {
      const void* data = job.masks[n].data;
      const i64 at = masks[n] + query * job.masks[n].row + key * job.masks[n].column;
      const int type = MASK_TYPES[n];
      const A term = type == 0   ? (load_one((const bool*)data + at) ? A(0) : minus_infinity())
                     : type == 1 ? A(load_one((const bf16*)data + at))
                     : type == 2 ? A(load_one((const f16*)data + at))
                     : type == 3 ? A(load_one((const f32*)data + at))
                                 : A(load_one((const f64*)data + at));
      allowed &= term != minus_infinity(), score += term;
    }
    return allowed ? score : minus_infinity();
  }

  // Returns the sum of the masks, for kernels that add it to every score. Those could scale a very low one to minus
  // infinity, and take a row of them for one with nothing allowed, so it is raised.
  __device__ A term(int query, int key) const {
    const A sum = masked(0, query, key);
    return !ADDS_MASKS || sum == minus_infinity() ? sum : op::maximum(sum, A(-1e30));
  }

  // Under a mask, a product that is not finite becomes NaN, so that it cannot pass for a masked one.
  __device__ A score(A product, int query, int key) const {
    if (query >= job.queries || key >= job.keys || (CAUSAL && key > query)) return minus_infinity();
    return masked((CAUSAL || MASKS ? product + (product - product) : product) * A(job.scale), query, key);
  }

  __device__ A dropout(int query, int key) const {
    if constexpr (!DROPOUT) return 1;
    const i64 position = draws + query * job.draws.row + key * job.draws.column;
    return op::philox(*job.seed, *job.draw, position) >= f32(job.dropout) ? A(job.kept_scale) : A(0);
  }
};

// Returns the value of the thread whose place in the warp differs from this one's by the bits of `step`.
template <class V> __device__ inline V exchanged(V value, int step) {
  u32 words[sizeof value / 4];
  memcpy(words, &value, sizeof value);
  EACH(i, sizeof value / 4) words[i] = shuffle(words[i], (threadIdx.x % WARP) ^ step);
  memcpy(&value, words, sizeof value);
  return value;
}

__device__ inline A sum_over_lanes(A value) {
  for (int step = 1; step < LANES; step *= 2) value += exchanged(value, step);
  return value;
}
