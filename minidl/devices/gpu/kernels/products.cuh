// Matrix products inside a generated kernel: for each tile of the table, the tensor cores leave the product's elements in
// shared memory, where the nest reads them as it would read a tensor.
//
// A block stays in its columns, so it fetches its part of the second operand only once. Of the first operand it holds one
// tile's rows, whole. It starts to fetch the next ones as soon as it has multiplied those, so they arrive while the nest
// does its work. That suits products whose inner axis is short, which spend their time on memory.
//
// Everything moves in pieces of 16 bytes. A tile is TILE_ROWS by TILE_PIECES, and each warp multiplies a part of it that
// is WARP_DOWN times 16 rows by WARP_ACROSS pieces.

#define HAS_PRODUCTS

// Returns the thread's number so that the compiler cannot see that it stays the same. It would otherwise work out every
// address that follows from it once for all tiles, and run out of registers.
__device__ inline u32 fresh_thread() {
  u32 thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread;
}

// A matrix in shared memory, in which the same piece of eight neighbouring rows lies in all the banks.
template <int ROWS, int PIECES> struct Matrix {
  static constexpr int PITCH = PIECES % 8 ? PIECES | 1 : PIECES;
  uint4 pieces[ROWS * PITCH];

  __device__ uint4* at(u32 row, u32 piece) { return pieces + row * PITCH + (PIECES % 8 ? piece : piece ^ row % 8); }

  // Starts to copy the corner of a matrix whose rows are STEP elements apart, with zeros for whatever that lacks.
  template <int STEP, class T> __device__ void fetch(const T* corner, u32 rows, u32 width) {
    const u32 thread = fresh_thread(), piece = thread % PIECES;
    if (thread >= THREADS / PIECES * PIECES) return;
#pragma unroll 4
    for (u32 row = thread / PIECES; row < ROWS; row += THREADS / PIECES) {
      const bool inside = row < rows && piece < width;
      start_copy(at(row, piece), corner + (inside ? row * STEP + piece * 8 : 0), inside);
    }
  }
};

// `a` lies by rows, and `b` by rows or by columns. A step is the distance between those.
template <class T, int INNER, int A_STEP, int B_STEP, bool B_BY_COLUMNS> struct Product {
  static constexpr int DEPTH = (INNER + 15) / 16 * 2;  // in pieces
  Matrix<TILE_ROWS, DEPTH> a;
  Matrix<B_BY_COLUMNS ? TILE_PIECES * 8 : DEPTH * 8, B_BY_COLUMNS ? DEPTH : TILE_PIECES> b;
  Matrix<TILE_ROWS, TILE_PIECES> result;

  __device__ void fetch_columns(const T* from, u32 tile, u32 columns) {
    const u32 first = tile * TILE_PIECES * 8;
    if constexpr (B_BY_COLUMNS) b.template fetch<B_STEP>(from + first * B_STEP, columns - first, INNER / 8);
    else b.template fetch<B_STEP>(from + first, INNER, (columns - first) / 8);
  }

  __device__ void fetch_rows(const T* from, u32 row_tile, u32 rows) {
    const u32 first = row_tile * TILE_ROWS;
    a.template fetch<A_STEP>(from + first * A_STEP, rows - first, INNER / 8);
  }

  __device__ void multiply() {
    constexpr int ACROSS = TILE_PIECES / WARP_ACROSS, SPAN = WARP_ACROSS % 2 ? 1 : 2;  // One load of `b` spans so many pieces.
    const u32 thread = fresh_thread(), warp = thread / WARP, lane = thread % WARP;
    const u32 top = warp / ACROSS * WARP_DOWN * 16, left = warp % ACROSS * WARP_ACROSS;
    f32 sums[WARP_DOWN][WARP_ACROSS][4] = {};
    // Eight rows on, or eight pieces on, a piece is permuted in the same way, so its address is a constant away.
    EACH(step, DEPTH / 2) {
      const int near = step % 4 * 2, far = step / 4 * 8;
      u32 rows[WARP_DOWN][4];
      EACH(i, WARP_DOWN) load_fragment<false>(rows[i], a.at(top + lane % 16, near + lane / 16) + (i * 16 * a.PITCH + far));
      EACH(j, WARP_ACROSS / SPAN) {
        const u32 piece = left + lane / 16 % SPAN;
        u32 columns[2 * SPAN];
        if constexpr (B_BY_COLUMNS) load_fragment<false>(columns, b.at(piece * 8 + lane % 8, near + lane / 8 % 2) + (j * SPAN * 8 * b.PITCH + far));
        else load_fragment<true>(columns, b.at(lane % 16, piece + j * SPAN) + step * 16 * b.PITCH);
        EACH(i, WARP_DOWN) EACH(n, SPAN) multiply_fragments<same<T, bf16>>(sums[i][j * SPAN + n], rows[i], columns[2 * n], columns[2 * n + 1]);
      }
    }
    EACH(j, WARP_ACROSS) EACH(i, 2 * WARP_DOWN) {
      u32* const piece = (u32*)(result.at(top + lane / 4, left + j) + i * 8 * result.PITCH);
      piece[lane % 4] = two_halves<T>(sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
    }
  }

  // Returns the piece at this thread's point `u`.
  __device__ Pack<T, 8> point(int u) {
    Pack<T, 8> pack;
    pack.load((const T*)(result.at(threadIdx.x / TILE_PIECES, threadIdx.x % TILE_PIECES) + u * (THREADS / TILE_PIECES) * result.PITCH));
    return pack;
  }
};
