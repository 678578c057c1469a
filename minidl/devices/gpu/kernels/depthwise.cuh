// Depthwise convolution, in which each channel has its own filter, in any one of the three directions.
//
// Operands are channels-last volumes, of which images are those with one plane, and the filter is (channel, plane, row,
// column). A thread keeps LANES neighbouring channels for its whole life, with their filter or its gradient in
// registers, and neighbouring threads take neighbouring channels. The threads that together cover all channels are a
// worker, and workers take tiles in turn.
//
// A tile is TILE_D x TILE_H x TILE_W cells of the output, or of the input's gradient. Its window is the cells of the
// other operand that those meet, at the offsets WINDOW_PLANES, WINDOW_ROWS and WINDOW_COLUMNS. A tile starts at a
// multiple of the stride, so which tap joins which two cells is known at compile time. It is as large as the registers
// allow: each window cell is loaded and widened once for all its uses, and a whole window's loads are in flight together.

using T = ELEMENT;
using Cell = Pack<T, LANES>;

constexpr int TAPS = KERNEL_D * KERNEL_H * KERNEL_W, TEAM = CHANNELS / LANES;
constexpr int TILES_D = (TILED_D - 1) / TILE_D + 1, TILES_H = (TILED_H - 1) / TILE_H + 1, TILES_W = (TILED_W - 1) / TILE_W + 1;
constexpr int TILES = TILES_D * TILES_H * TILES_W;

struct DepthwiseJob {
  const T* windowed;
  const T* other;  // the filter or, for the filter's gradient, the output's gradient
  T* result;
  f32* partials;
  int batch, workers, splits;
};

// Returns, along one axis, the cell of the tile that a tap joins to the window's cell at `offset`, or -1.
__device__ constexpr int partner(int offset, int tap, int stride, int dilation, int before, int size) {
  const int reach = tap * dilation - before;
  const int at = BY_DATA ? offset * stride + reach : (offset - reach) % stride ? -1 : (offset - reach) / stride;
  return at >= 0 && at < size ? at : -1;
}

// Loops over a tile's cells, by plane, row and column.
#define EACH_CELL(h, i, j) EACH(h, TILE_D) EACH(i, TILE_H) EACH(j, TILE_W)

struct Tile {
  int sample, plane, row, column, channel;

  __device__ Tile(u32 number, int channel)
      : sample(number / TILES),
        plane(number / (TILES_H * TILES_W) % TILES_D * TILE_D),
        row(number / TILES_W % TILES_H * TILE_H),
        column(number % TILES_W * TILE_W),
        channel(channel) {}

  // Returns whether a cell lies inside the operand. For those that the last tile has, that is known at compile time.
  __device__ bool holds(int h, int i, int j) const {
    auto inside = [](int first, int cell, int tile, int size) { return cell <= (size - 1) % tile || first + cell < size; };
    return inside(plane, h, TILE_D, TILED_D) && inside(row, i, TILE_H, TILED_H) && inside(column, j, TILE_W, TILED_W);
  }

  __device__ int corner() const { return ((sample * TILED_D + plane) * TILED_H + row) * TILED_W + column; }

  template <class P> __device__ P* cell(P* tiled, int h, int i, int j) const {
    return tiled + (corner() * CHANNELS + channel) + ((h * i64(TILED_H) + i) * TILED_W + j) * CHANNELS;
  }

  // Calls `meet(h, i, j, tap, cell)` for each tap that joins the tile's cell (h, i, j) to a cell of the window.
  template <class Meet> __device__ void sweep(const T* windowed, Meet meet) const {
    const int front = BY_DATA ? u32(plane) / STRIDE_D : plane * STRIDE_D;
    const int top = BY_DATA ? u32(row) / STRIDE_H : row * STRIDE_H, left = BY_DATA ? u32(column) / STRIDE_W : column * STRIDE_W;
    const T* const corner = windowed + (((i64(sample) * WINDOWED_D + front) * WINDOWED_H + top) * WINDOWED_W + left) * CHANNELS + channel;
    Cell window[WINDOW_D][WINDOW_H][WINDOW_W];
    EACH(t, WINDOW_D) EACH(u, WINDOW_H) EACH(v, WINDOW_W) {
      const bool in_plane = (u32(top + WINDOW_ROWS[u]) < WINDOWED_H) & (u32(left + WINDOW_COLUMNS[v]) < WINDOWED_W);
      const bool inside = AXES == 2 ? in_plane : in_plane & (u32(front + WINDOW_PLANES[t]) < WINDOWED_D);
      const i64 offset = (i64(WINDOW_PLANES[t]) * WINDOWED_H + WINDOW_ROWS[u]) * WINDOWED_W + WINDOW_COLUMNS[v];
      window[t][u][v].load_if(inside, corner + offset * CHANNELS);
    }
    EACH(t, WINDOW_D) EACH(u, WINDOW_H) EACH(v, WINDOW_W) EACH(q, KERNEL_D) EACH(r, KERNEL_H) EACH(s, KERNEL_W) {
      const int h = partner(WINDOW_PLANES[t], q, STRIDE_D, DILATION_D, BEFORE_D, TILE_D);
      const int i = partner(WINDOW_ROWS[u], r, STRIDE_H, DILATION_H, BEFORE_H, TILE_H);
      const int j = partner(WINDOW_COLUMNS[v], s, STRIDE_W, DILATION_W, BEFORE_W, TILE_W);
      if (h >= 0 && i >= 0 && j >= 0) meet(h, i, j, (q * KERNEL_H + r) * KERNEL_W + s, window[t][u][v]);
    }
  }
};

// The filters of a thread's channels.
struct Filter {
  f32 taps[LANES][TAPS];

  __device__ Filter(const T* filter, int channel) {
    Cell stored[TAPS];
    EACH(n, TAPS) stored[n].load(filter + channel * TAPS + n * LANES);
    EACH(n, LANES * TAPS) taps[n / TAPS][n % TAPS] = stored[n / LANES][n % LANES];
  }

  __device__ void convolve(const Tile& tile, const T* windowed, f32 (&sums)[TILE_D][TILE_H][TILE_W][LANES]) const {
    tile.sweep(windowed, [&](int h, int i, int j, int tap, const Cell& cell) {
      EACH(lane, LANES) sums[h][i][j][lane] += cell[lane] * taps[lane][tap];
    });
  }
};

// A sum whose place among the partials, (tap, channel), is the transpose of its place in the filter.
struct TapSum : Sum<f32> {
  __device__ static TapSum empty() { return {}; }
  __device__ void write(int at, T* out) const { Sum::write(at % CHANNELS * TAPS + at / CHANNELS, out); }
};
