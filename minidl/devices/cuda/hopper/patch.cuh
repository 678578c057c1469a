// A patch of a channels-last image in shared memory, which the tensor cores read in place for every tap of a filter.
//
// A pixel is one row of 64 channels, whose pieces are permuted as a Box's are. The tensor cores take rows in strips of
// eight neighbours, with any distance between the strips, and undo the permutation by the rows' addresses. So a tile that
// is one strip wide is a matrix, and so is each tap's window, which only starts a few pixels later.

constexpr int STRIP = 8;

template <int H, int W> struct alignas(1024) Patch {
  uint4 pieces[H * W * PIECES];

  __device__ uint4* piece(u32 pixel, u32 number) { return pieces + pixel * PIECES + (number ^ pixel % 8); }

  // Starts to copy the patch at (row, column) of an image, with zeros outside it and past the first `channels`.
  // Each of the FETCHERS threads keeps its place in a row, so that it works out little for each piece.
  template <int FETCHERS, int HEIGHT, int WIDTH, int CHANNELS>
  __device__ void fetch(const T* image, int row, int column, int channels, u32 thread) {
    constexpr int ROW = W * PIECES, TOGETHER = FETCHERS / ROW;
    const u32 first = TOGETHER > 1 ? thread / ROW : 0, w = thread % ROW / PIECES, number = thread % PIECES;
    if (thread >= TOGETHER * ROW) return;
    const bool in_row = (column + w < WIDTH) & (int(number) * LANES < channels);
    const T* const from = image + (((row + int(first)) * WIDTH + column + int(w)) * CHANNELS + int(number) * LANES);
    EACH(n, (H - 1) / TOGETHER + 1) if (const u32 h = first + n * TOGETHER; (n + 1) * TOGETHER <= H || h < H)
      start_copy(piece(h * W + w, number), from + n * TOGETHER * WIDTH * CHANNELS, in_row & (row + h < HEIGHT));
  }

  // Returns how the tensor cores find a strip in each row, from the piece with the number `start` in shared memory on.
  // If the pixels are the inner axis, they find the next 64 channels one pixel later.
  template <bool TRANSPOSED> __device__ static u64 descriptor(u32 start) {
    constexpr u32 PERMUTED = 1 << 30;
    return u64(PERMUTED | W * PIECES) << 32 | (start + ((TRANSPOSED ? PIECES : 1) << 16));
  }
};
