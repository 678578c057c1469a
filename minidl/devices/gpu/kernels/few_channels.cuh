// Convolutions with few channels in each group, on tensor cores, in any one of the three directions.
//
// Operands are channels-last volumes, and a batch of images is one volume with a plane for each. A block takes tile after
// tile of cells, and copies the box of the windowed operand that a tile meets into shared memory, where every tap reads
// it. The next box arrives meanwhile. OFFSETS has where each tap lies in a box, so a tap costs only its loads.
//
// A warp multiplies one unit: UNIT_IN channels of the windowed operand with UNIT_OUT of the tiled one. A block has UNITS
// of them side by side. If they are DIAGONAL, each has channels of its own in both operands, which are whole groups.
// Otherwise they share the windowed operand's or, for the filter's gradient, the tiled one's.
//
// Units are cut from a span of channels, which is one group or, if they are DIAGONAL, all of them. In shared memory a span
// is PADDED with zeros to whole units, and the results of that padding are not stored.
//
// A strided convolution's data gradient has a phase for each cell within a stride, which only some of the taps reach.

using T = ELEMENT;

constexpr int CELLS = TILE_D * TILE_H * TILE_W, BOX_CELLS = BOX_D * BOX_H * BOX_W, PHASES = PHASES_D * PHASES_H * PHASES_W;
constexpr int TILES_H = (TILED_H - 1) / (TILE_H * PHASES_H) + 1, TILES_W = (TILED_W - 1) / (TILE_W * PHASES_W) + 1;
constexpr int GROUP_IN = IN_CHANNELS / GROUPS, GROUP_OUT = OUT_CHANNELS / GROUPS;
constexpr int SPAN_IN = IN_CHANNELS / SPANS, SPAN_OUT = OUT_CHANNELS / SPANS;

// The most channels, of up to MOST, that can be moved at once in spans of this width.
template <int SPAN, int MOST> constexpr int ALIGNED_RUN = SPAN % MOST ? SPAN & -SPAN : MOST;

// Returns a piece of which only `count` channels are read, RUN at a time. The rest are zeros.
template <int RUN> __device__ inline uint4 gathered(const T* from, int count) {
  u32 words[4] = {};
  EACH(i, 8 / RUN) {
    Pack<T, RUN> run;
    run.load_if(i * RUN < count, from + i * RUN);
    EACH(word, run.WORDS) words[i * RUN / 2 + word] |= run.words[word] << (i * RUN % 2 * 16);
  }
  return uint4{words[0], words[1], words[2], words[3]};
}

struct Job {
  const T* windowed;
  const T* other;  // the filter or, for the filter's gradient, the output's gradient
  T* result;
  void* workspace;
  const T *bias, *residual;
  u32 tiles, tiles_d, tiled_d, windowed_d, blocks;
};

struct Tile {
  int sample, plane, row, column;

  __device__ Tile(const Job& job, u32 number)
      : sample(number / (TILES_H * TILES_W) / job.tiles_d),
        plane(number / (TILES_H * TILES_W) % job.tiles_d * TILE_D),
        row(number / TILES_W % TILES_H * TILE_H),
        column(number % TILES_W * TILE_W) {}

  // Returns one of the tile's cells, or its first for one past the edge of the output. That has a gradient of 0, which
  // must not meet what is not finite at taps that no real window has there.
  __device__ u32 within(const Job& job, u32 cell) const {
    const bool in_planes = TILE_D == 1 || (BOX_D == TILE_D && START_D == 0) || plane + cell / (TILE_H * TILE_W) < job.tiled_d;
    const bool in_rows = TILED_H % TILE_H == 0 || row + cell / TILE_W % TILE_H < TILED_H;
    return in_planes && in_rows && (TILED_W % TILE_W == 0 || column + cell % TILE_W < TILED_W) ? cell : 0;
  }
};

// Cells of PIECES times 8 channels. They lie an odd number of pieces apart, so eight in a row are in different banks.
template <int COUNT, int PIECES> struct Box {
  static constexpr int PITCH = PIECES | 1;
  uint4 pieces[COUNT * PITCH];

  // Starts to copy D × H × W cells of a volume of `depth` × HEIGHT × WIDTH, with zeros outside it. A thread keeps its place
  // in a row, so that it works out little for each piece. The box starts at `channel` of a span.
  template <int D, int H, int W, int HEIGHT, int WIDTH, int CHANNELS, int PADDED>
  __device__ void fetch(const T* volumes, int span, int channel, int sample, u32 depth, int plane, int row, int column) {
    constexpr int SPAN = CHANNELS / SPANS, ROW = W * PIECES, TOGETHER = ROW < THREADS ? THREADS / ROW : 1;
    const u32 first = TOGETHER > 1 ? threadIdx.x / ROW : 0;
    volumes += span * SPAN + channel;
    if (first >= TOGETHER) return;
    for (u32 place = threadIdx.x - first * ROW; place < ROW; place += THREADS) {
      const u32 w = place / PIECES, piece = place % PIECES;
      const T* const from = volumes + ((((i64(sample) * depth + plane) * HEIGHT + row) * WIDTH + column + w) * CHANNELS + piece * 8);
      uint4* const to = pieces + (first * W + w) * PITCH + piece;
      const int left = SPAN < PADDED ? SPAN - channel - int(piece) * 8 : 8;
      EACH(n, (D * H - 1) / TOGETHER + 1) if (const u32 line = first + n * TOGETHER; (n + 1) * TOGETHER <= D * H || line < D * H) {
        const u32 d = D > 1 ? line / H : 0, h = line - d * H;
        const bool inside = (plane + d < depth) & (row + h < HEIGHT) & (column + w < WIDTH) & (left > 0);
        const T* const source = from + (d * HEIGHT + h) * (WIDTH * CHANNELS);
        if constexpr (SPAN % 8 == 0) start_copy(to + n * TOGETHER * W * PITCH, source, inside);
        else to[n * TOGETHER * W * PITCH] = gathered<ALIGNED_RUN<SPAN, 8>>(source, inside ? left : 0);
      }
    }
  }
};

template <int PIECES> struct Window : Box<BOX_CELLS, PIECES> {
  __device__ void fetch(const Job& job, const Tile& tile, int span, int channel) {
    Box<BOX_CELLS, PIECES>::template fetch<BOX_D, BOX_H, BOX_W, WINDOWED_H, WINDOWED_W, IN_CHANNELS, PADDED_IN>(
        job.windowed, span, channel, tile.sample, job.windowed_d, tile.plane * STEP_D + START_D, tile.row * STEP_H + START_H, tile.column * STEP_W + START_W);
  }

  // Returns the first piece of the window of a tile's cell. Those past the tile's last are given its first.
  __device__ static int corner(u32 cell) {
    const int at = (cell / (TILE_H * TILE_W) * STEP_D * BOX_H + cell / TILE_W % TILE_H * STEP_H) * BOX_W + cell % TILE_W * STEP_W;
    return cell < CELLS ? at * (PIECES | 1) : 0;
  }
};

// Stores some channels of one of a tile's cells, after the standard epilogue.
template <int LANES> __device__ inline void finish(const Job& job, const Tile& tile, int phase, u32 cell, int channel, f32 (&values)[LANES]) {
  const u32 d = (tile.plane + cell / (TILE_H * TILE_W)) * PHASES_D + phase / (PHASES_H * PHASES_W);
  const u32 h = (tile.row + cell / TILE_W % TILE_H) * PHASES_H + phase / PHASES_W % PHASES_H;
  const u32 w = (tile.column + cell % TILE_W) * PHASES_W + phase % PHASES_W;
  if (cell >= CELLS || d >= job.tiled_d || h >= TILED_H || w >= TILED_W) return;
  const u32 at = ((tile.sample * job.tiled_d + d) * TILED_H + h) * TILED_W + w;
  auto add = [&](const T* from) {
    Pack<T, LANES> terms;
    terms.load(from);
    EACH(l, LANES) values[l] = op::rounded<T>(values[l]) + terms[l];
  };
  if (BIAS) add(job.bias + channel);
  if (RESIDUAL) add(job.residual + at * OUT_CHANNELS + channel);
  if (RELU) EACH(l, LANES) values[l] = op::relu(values[l]);
  store(job.result + at * OUT_PITCH + channel, values);
}
