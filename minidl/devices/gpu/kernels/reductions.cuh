// Accumulators, and merging them across a warp, a block and many blocks. Every merge has a fixed order and none uses an
// atomic, so a reduction gives the same bits in every run.
//
// An accumulator starts `empty`, or as that `of` a few values. It can `add` a value and `merge` another accumulator.

#pragma once

template <int N, class T> __device__ inline T pairwise_sum(const T* values) {
  if constexpr (N == 1) return values[0];
  else return pairwise_sum<N / 2>(values) + pairwise_sum<N - N / 2>(values + N / 2);
}

template <class T> struct Sum {
  T total;
  __device__ static Sum empty() { return {0}; }
  template <int N> __device__ static Sum of(const T (&values)[N]) { return {pairwise_sum<N>(values)}; }
  __device__ void add(T value) { total += value; }
  __device__ void merge(Sum other) { total += other.total; }
  __device__ T result(int) const { return total; }
  template <class Out> __device__ void write(int at, Out* out) const { store_one(out + at, total); }
};

template <class T, bool LARGEST> struct Extreme {
  T best;
  __device__ static Extreme empty() {
    if constexpr (op::is_float<T>) return {T(reinterpret<f32>(LARGEST ? 0xff800000u : 0x7f800000u))};
    else if constexpr (T(-1) > 0) return {LARGEST ? T(0) : T(-1)};
    else return {T((1ull << (8 * sizeof(T) - 1)) - !LARGEST)};
  }
  template <int N> __device__ static Extreme of(const T (&values)[N]) {
    Extreme found = {values[0]};
    EACH(i, N - 1) found.add(values[i + 1]);
    return found;
  }
  __device__ void add(T value) { best = LARGEST ? op::maximum(best, value) : op::minimum(best, value); }
  __device__ void merge(Extreme other) { add(other.best); }
  __device__ T result(int) const { return best; }
  template <class Out> __device__ void write(int at, Out* out) const { store_one(out + at, best); }
};
template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;

// The mean and the variance, by Welford's update and Chan's merge. These square only deviations, so a large mean costs
// no accuracy.
template <class T> struct Moments {
  T count, mean, squares;
  __device__ static Moments empty() { return {0, 0, 0}; }
  template <int N> __device__ static Moments of(const T (&values)[N]) {
    Moments found = {N, pairwise_sum<N>(values) * (T(1) / N), 0};
    EACH(i, N) found.squares += (values[i] - found.mean) * (values[i] - found.mean);
    return found;
  }
  __device__ static T reciprocal(T count) { return same<T, f32> ? quick_reciprocal(count) : 1 / count; }
  // `number` counts the values so far, this one included. Lanes share it, and so share its reciprocal.
  __device__ void add(T value, int number) {
    const T step = value - mean;
    count = number;
    mean += step * reciprocal(count);
    squares += step * (value - mean);
  }
  __device__ void merge(Moments other) {
    const T step = other.mean - mean, move = other.count > 0 ? step * (other.count * reciprocal(count + other.count)) : 0;
    squares += other.squares + move * (step * count);
    mean = count > 0 ? mean + move : other.mean;
    count += other.count;
  }
  __device__ T result(int number) const { return number == 0 ? mean : op::divide(squares, count); }
  __device__ void write(int at, T* means, T* variances) const { means[at] = result(0), variances[at] = result(1); }
};

template <class A, class T, int N> __device__ inline void add_lanes(A& total, const T (&values)[N]) { total.merge(A::of(values)); }

template <class A, class T, int N> __device__ inline void add_lanes(A& total, const T (&values)[N], Live live) {
  if (live.has_all(N)) add_lanes(total, values);
  else EACH(lane, N) if (live.has(lane)) add_lanes<A, T, 1>(total, {values[lane]});
}

// The value that another thread of the warp holds. Every thread of the warp must call this.
template <class A> __device__ inline A shuffled(A own, int place_in_warp) {
  u32 words[(sizeof(A) + 3) / 4] = {};
  memcpy(words, &own, sizeof own);
  EACH(i, (sizeof(A) + 3) / 4) words[i] = shuffle(words[i], place_in_warp);
  memcpy(&own, words, sizeof own);
  return own;
}

// Folds the ROWS rows of a shared table into its first. All THREADS threads share the work of each round.
template <int ROWS, int COLUMNS, int THREADS, class A> __device__ inline void fold_rows(A* table) {
  __syncthreads();
  if constexpr (ROWS > 1) {
    constexpr int KEPT = (ROWS + 1) / 2;
    constexpr int MERGES = (ROWS - KEPT) * COLUMNS;
    EACH(n, (MERGES + THREADS - 1) / THREADS) {
      if (const u32 i = n * THREADS + threadIdx.x; i < MERGES) table[i].merge(table[i + KEPT * COLUMNS]);
    }
    fold_rows<KEPT, COLUMNS, THREADS>(table);
  }
}

template <int N, class A> __device__ inline A merged_in_pairs(const A* parts) {
  if constexpr (N == 1) return parts[0];
  else {
    A total = merged_in_pairs<N / 2>(parts);
    total.merge(merged_in_pairs<N - N / 2>(parts + N / 2));
    return total;
  }
}

// The second launch of a split reduction: `partials` is (splits, width). The time goes on the chain of loads and merges
// that each thread waits for, so a thread issues AHEAD loads at once, and the block meets at only one barrier.
template <int THREADS, int COLUMNS, int AHEAD, class A, class... Out>
__device__ inline void merge_splits(const A* partials, int splits, int width, Out*... out) {
  static_assert((COLUMNS & (COLUMNS - 1)) == 0, "the threads of a column are found by their bits");
  constexpr int ROWS = THREADS / COLUMNS, GROUP = COLUMNS < WARP ? WARP : COLUMNS, GROUPS = THREADS / GROUP;
  __shared__ A table[GROUPS * COLUMNS];
  const int column = blockIdx.x * COLUMNS + threadIdx.x % COLUMNS;
  A total = A::empty();
#pragma unroll 1
  for (int first = threadIdx.x / COLUMNS; first < splits && column < width; first += ROWS * AHEAD) {
    A parts[AHEAD];
    EACH(i, AHEAD) parts[i] = first + i * ROWS < splits ? partials[(first + i * ROWS) * width + column] : A::empty();
    total.merge(merged_in_pairs<AHEAD>(parts));
  }
#pragma unroll
  for (int step = WARP / 2; step >= COLUMNS; step /= 2) total.merge(shuffled(total, (threadIdx.x % WARP) ^ step));
  if (threadIdx.x % GROUP < COLUMNS) table[threadIdx.x % COLUMNS * GROUPS + threadIdx.x / GROUP] = total;
  __syncthreads();
  if (threadIdx.x < COLUMNS && column < width) merged_in_pairs<GROUPS>(table + threadIdx.x * GROUPS).write(column, out...);
}
