// Accumulators, and merging them across a block and across blocks. Every merge has a fixed order and none uses an
// atomic, so a reduction gives the same bits in every run.

template <class T> struct Sum {
  T total;
  __device__ static Sum empty() { return {0}; }
  __device__ void add(T value, int) { total += value; }
  __device__ void merge(Sum other) { total += other.total; }
  template <class Out> __device__ void write(int at, Out* out) const { store_one(out + at, total); }
};

template <class T, bool LARGEST> struct Extreme {
  T best;
  __device__ static Extreme empty() {
    if constexpr (op::is_float<T>) return {T(reinterpret<f32>(LARGEST ? 0xff800000u : 0x7f800000u))};
    else if constexpr (T(-1) > 0) return {LARGEST ? T(0) : T(-1)};
    else return {T((1ull << (8 * sizeof(T) - 1)) - !LARGEST)};
  }
  __device__ void add(T value, int) { best = LARGEST ? op::maximum(best, value) : op::minimum(best, value); }
  __device__ void merge(Extreme other) { add(other.best, 0); }
  template <class Out> __device__ void write(int at, Out* out) const { store_one(out + at, best); }
};
template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;

// Welford's update and Chan's merge. They square only deviations, so a large mean costs no accuracy.
template <class T> struct Moments {
  T count, mean, squares;
  __device__ static Moments empty() { return {0, 0, 0}; }
  __device__ static T ratio(T a, T b) { return same<T, f32> ? __fdividef(a, b) : a / b; }
  __device__ void add(T value, int number) {
    const T step = value - mean;
    count = number;
    mean += step * ratio(1, count);
    squares += step * (value - mean);
  }
  __device__ void merge(Moments other) {
    const T step = other.mean - mean, share = other.count > 0 ? ratio(other.count, count + other.count) : 0;
    squares += other.squares + step * share * step * count;
    mean = count > 0 ? mean + step * share : other.mean;
    count += other.count;
  }
  __device__ void write(int at, T* means, T* variances) const { means[at] = mean, variances[at] = squares / count; }
};

// Folds the ROWS rows of a shared table into its first. All THREADS threads share the work of each round.
template <int ROWS, int COLUMNS, int THREADS, class A> __device__ inline void fold_rows(A* table) {
  __syncthreads();
  if constexpr (ROWS > 1) {
    constexpr int KEPT = (ROWS + 1) / 2;
    for (int i = threadIdx.x; i < (ROWS - KEPT) * COLUMNS; i += THREADS) table[i].merge(table[i + KEPT * COLUMNS]);
    fold_rows<KEPT, COLUMNS, THREADS>(table);
  }
}

// The second launch of a split reduction: `partials` is (splits, width). A block takes few columns and many rows,
// because the time goes on the chain of loads that each thread waits for.
template <class A, class... Out> __device__ inline void merge_splits(const A* partials, int splits, int width, Out*... out) {
  constexpr int ROWS = MERGE_THREADS / MERGE_COLUMNS, AHEAD = 8;
  __shared__ A table[MERGE_THREADS];
  const int column = blockIdx.x * MERGE_COLUMNS + threadIdx.x % MERGE_COLUMNS;
  A total = A::empty();
  for (int first = threadIdx.x / MERGE_COLUMNS; first < splits && column < width; first += ROWS * AHEAD) {
    A parts[AHEAD];
    EACH(i, AHEAD) parts[i] = first + i * ROWS < splits ? partials[(first + i * ROWS) * width + column] : A::empty();
    EACH(i, AHEAD) total.merge(parts[i]);
  }
  table[threadIdx.x] = total;
  fold_rows<ROWS, MERGE_COLUMNS, MERGE_THREADS>(table);
  if (threadIdx.x < MERGE_COLUMNS && column < width) table[threadIdx.x].write(column, out...);
}
