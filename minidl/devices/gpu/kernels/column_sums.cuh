// The end of a staged kernel that also sums across its rows: see column_sums.py. The terms are those of nest.cu.

// Merges the accumulators of the threads that share a row, and writes one for each of the table's `length` rows.
template <class A, int N> __device__ inline void merge_across_columns(const A (&own)[N], A* partials, int length) {
  constexpr int PADDED = BLOCK_ROWS * N;
  __shared__ A table[THREADS * N];
  const int row = threadIdx.x % BLOCK_ROWS, column = threadIdx.x / BLOCK_ROWS;
  EACH(i, N) table[column * PADDED + (i / LANES * BLOCK_ROWS + row) * LANES + i % LANES] = own[i];
  fold_rows<THREADS / BLOCK_ROWS, PADDED, THREADS>(table);
  EACH(n, (PADDED + THREADS - 1) / THREADS) if (const int i = n * THREADS + threadIdx.x; i < length) partials[i] = table[i];
  __syncthreads();  // The next merge uses the same table.
}
