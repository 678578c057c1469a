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

// A matrix in shared memory, in which the same piece of eight neighbouring rows lies in all the banks.
template <int ROWS, int PIECES> struct Matrix {
  static constexpr int PITCH = PIECES % 8 ? PIECES | 1 : PIECES;
  uint4 pieces[ROWS * PITCH];

  __device__ uint4* at(u32 row, u32 piece) { return pieces + row * PITCH + (PIECES % 8 ? piece : piece ^ row % 8); }

  // Starts to copy the corner of a matrix whose rows are STEP elements apart, with zeros for whatever that lacks.
  template <int STEP, class T> __device__ void fetch(const T* corner, u32 rows, u32 width) {
    if constexpr (THREADS % PIECES == 0) {
      const u32 piece = threadIdx.x % PIECES;
      EACH(n, (ROWS * PIECES - 1) / THREADS + 1) {
        const u32 row = threadIdx.x / PIECES + n * (THREADS / PIECES);
        const bool inside = row < rows && piece < width;
        if (ROWS * PIECES % THREADS == 0 || row < ROWS) start_copy(at(row, piece), corner + (inside ? row * STEP + piece * 8 : 0), inside);
      }
    } else {
#pragma unroll 1
      for (u32 n = threadIdx.x; n < ROWS * PIECES; n += THREADS) {
        const u32 row = n / PIECES, piece = n % PIECES;
        const bool inside = row < rows && piece < width;
        start_copy(at(row, piece), corner + (inside ? row * STEP + piece * 8 : 0), inside);
      }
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
    constexpr int ACROSS = TILE_PIECES / WARP_ACROSS;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u32 top = warp / ACROSS * WARP_DOWN * 16, left = warp % ACROSS * WARP_ACROSS;
    f32 sums[WARP_DOWN][WARP_ACROSS][4] = {};
    EACH(step, DEPTH / 2) {
      u32 rows[WARP_DOWN][4], columns[WARP_ACROSS][2];
      EACH(i, WARP_DOWN) load_fragment(rows[i], a.at(top + i * 16 + lane % 16, 2 * step + lane / 16));
      EACH(j, WARP_ACROSS) {
        if constexpr (B_BY_COLUMNS) load_fragment<false>(columns[j], b.at((left + j) * 8 + lane % 8, 2 * step + lane / 8 % 2));
        else load_fragment<true>(columns[j], b.at(16 * step + lane % 16, left + j));
      }
      EACH(i, WARP_DOWN) EACH(j, WARP_ACROSS) multiply_fragments<same<T, bf16>>(sums[i][j], rows[i], columns[j]);
    }
    EACH(i, WARP_DOWN) EACH(j, WARP_ACROSS) EACH(half, 2) {
      u32* const piece = (u32*)result.at(top + i * 16 + half * 8 + lane / 4, left + j);
      piece[lane % 4] = two_halves<T>(sums[i][j][2 * half], sums[i][j][2 * half + 1]);
    }
  }

  // Returns the piece at this thread's point `u`.
  __device__ Pack<T, 8> point(int u) {
    Pack<T, 8> pack;
    pack.load((const T*)result.at(threadIdx.x / TILE_PIECES + u * (THREADS / TILE_PIECES), threadIdx.x % TILE_PIECES));
    return pack;
  }
};
