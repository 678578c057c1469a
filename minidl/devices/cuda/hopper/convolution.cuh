// A convolution on Hopper's tensor cores inside a generated kernel: its output, or its input's gradient.
//
// A block stays in 64 channels of the result, and keeps their whole filter in shared memory. Its TEAMS groups of warps
// each take tile after tile, one strip wide and TILE_H tall. A team fetches the patch under its tile, multiplies the
// filter by each tap's window, and hands the result to the nest. The teams take turns at the tensor cores, so one
// multiplies while the others wait for memory or run the nest.
//
// The channels are the rows of the product, which reads less shared memory than the other way round.
// A strided convolution's data gradient has a phase for each pixel within a stride, and a tile has one phase's pixels.

#define HAS_PRODUCTS

namespace hopper {

$constants
$common
$geometry
$patch

constexpr int TEAM = GROUP * WARP, TEAMS = THREADS / TEAM;
constexpr int CHUNKS = (IN_CHANNELS - 1) / SIDE + 1, PHASES = PHASES_H * PHASES_W;
constexpr int TILES_H = (TILED_H - 1) / (TILE_H * PHASES_H) + 1, TILES_W = (TILED_W - 1) / (STRIP * PHASES_W) + 1;
constexpr int POINTS = TILE_H * STRIP * PIECES / TEAM, SUMS = POINTS * LANES;  // of a thread
constexpr bool A_TRANSPOSED = BY_DATA, B_TRANSPOSED = false;

using Window = Patch<BOX_H, BOX_W>;
using Tap = Patch<SIDE / STRIP, STRIP>;  // It has a pixel for each of 64 outputs.

struct Shared {
  Tap filter[TAPS][CHUNKS];
  Window windows[TEAMS][CHUNKS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Starts `sums = a @ b`, or with `adds`, `sums += a @ b`.
__device__ inline void start_product(f32 (&sums)[SUMS], u64 a, u64 b, int adds) {
  $instruction
}

// A thread's point `u` is one piece of a pixel in the tile's row 2 u or 2 u + 1.
struct Tile {
  int image, row, column, phase;
  bool exists;

  __device__ Tile(u32 number, u32 pixels)
      : image(number / (PHASES * TILES_W * TILES_H)),
        row(number / (PHASES * TILES_W) % TILES_H * TILE_H),
        column(number / PHASES % TILES_W * STRIP),
        phase(number % PHASES),
        exists(image < pixels / (TILED_H * TILED_W)) {}

  __device__ int down(int u) const { return (row + threadIdx.x / (STRIP * PIECES) % 2 + 2 * u) * PHASES_H + phase / PHASES_W; }
  __device__ int across() const { return (column + threadIdx.x / PIECES % STRIP) * PHASES_W + phase % PHASES_W; }
  __device__ int pixel(int u) const { return (image * TILED_H + down(0)) * TILED_W + across() + u * 2 * PHASES_H * TILED_W; }

  __device__ bool holds(int u) const {
    const bool in_rows = ((TILES_H - 1) * TILE_H + 2 * u + 2) * PHASES_H <= TILED_H || down(u) < TILED_H;
    return exists && in_rows && (TILED_W % (STRIP * PHASES_W) == 0 || across() < TILED_W);
  }
};

struct Team {
  const T* images;
  u32 pixels, number;

  __device__ static Shared& shared() {
    extern __shared__ Shared dynamic[];
    return dynamic[0];
  }

  __device__ Team(const T* images, const T* filter, u32 pixels, u32 first_channel, u32 first_row_tile)
      : images(images), pixels(pixels), number(shuffle(threadIdx.x / TEAM, 0)) {  // The compiler then knows that a warp agrees.
    constexpr int ROWS = BY_DATA ? IN_CHANNELS : OUT_CHANNELS, COLUMNS = BY_DATA ? OUT_CHANNELS : IN_CHANNELS;
    fetch(first_row_tile);
    EACH(chunk, CHUNKS) EACH(tap, TAPS) {
      const int output = BY_DATA ? chunk * SIDE : first_channel, input = BY_DATA ? first_channel : chunk * SIDE;
      shared().filter[tap][chunk].fetch<THREADS, ROWS / STRIP, STRIP, TAPS * COLUMNS>(
          filter + tap * COLUMNS + input, output / STRIP, 0, COLUMNS - input, threadIdx.x);
    }
    await_patch();
    __syncthreads();
    if (number == TEAMS - 1) pass_turn();
  }

  __device__ Tile tile(u32 row_tile) const { return {row_tile * TEAMS + number, pixels}; }

  // These are barriers of the team's, and of it and the one before it. Barrier 0 is the block's.
  __device__ void meet() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + number), "n"(TEAM) : "memory"); }
  __device__ void await_turn() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + TEAMS + number), "n"(2 * TEAM) : "memory"); }
  __device__ void pass_turn() const { asm volatile("bar.arrive %0, %1;" ::"r"(1 + TEAMS + (number + 1) % TEAMS), "n"(2 * TEAM) : "memory"); }

  __device__ void fetch(u32 row_tile) const {
    const Tile next = tile(row_tile);
    if (!next.exists) return;
    const T* const image = images + next.image * (WINDOWED_H * WINDOWED_W * IN_CHANNELS);
    EACH(chunk, CHUNKS) shared().windows[number][chunk].fetch<TEAM, WINDOWED_H, WINDOWED_W, IN_CHANNELS>(
        image + chunk * SIDE, next.row + START_H, next.column + START_W, IN_CHANNELS - chunk * SIDE, threadIdx.x % TEAM);
  }

  // This also waits for the thread's own loads, so the nest issues those after it.
  __device__ static void await_patch() {
    await_copies();
    let_copy_engine_see();
  }

  template <int PHASE> __device__ void multiply(f32 (&sums)[SUMS], u32 phase) const {
    if constexpr (PHASE + 1 < PHASES) if (phase != PHASE) return multiply<PHASE + 1>(sums, phase);
    // The shuffle keeps the compiler from working out all the descriptors before the loop, and running out of registers.
    const u32 filter = shuffle(shared_address(shared().filter) / 16, 0);
    const u32 windows = filter + (sizeof shared().filter + number * sizeof shared().windows[0]) / 16;
    bool adds = false;
    begin_products();
    EACH(tap, TAPS) if (OFFSETS[PHASE * TAPS + tap] >= 0) EACH(step, (IN_CHANNELS + 15) / 16) {
      const int chunk = step / PARTS, part = step % PARTS;
      const u32 a = filter + (tap * CHUNKS + chunk) * sizeof(Tap) / 16 + part * (BY_DATA ? 16 * PIECES : 2);
      const u32 b = windows + chunk * sizeof(Window) / 16 + OFFSETS[PHASE * TAPS + tap] * PIECES + part * 2;
      start_product(sums, Tap::descriptor<BY_DATA>(a), Window::descriptor<false>(b), adds);
      adds = true;
    }
    end_products();
    pass_turn();
    await_products<0>(sums);
  }

  // Gives each thread the convolution at its points. They are transposed on the way, through the patch's memory.
  __device__ void convolve(const Tile& tile, Pack<T, LANES> (&points)[POINTS]) const {
    f32 sums[SUMS];
    await_turn();
    multiply<0>(sums, tile.phase);
    meet();
    Window& spare = shared().windows[number][0];
    const u32 thread = threadIdx.x % TEAM, lane = thread % WARP;
    uint4* const to = spare.piece(lane / 16 * STRIP + lane % 8, thread / WARP * 2 + lane / 8 % 2);
    EACH(u, POINTS) {
      u32 words[4];
      EACH(i, 4) words[i] = two_halves<T>(sums[u * LANES + 2 * i], sums[u * LANES + 2 * i + 1]);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(shared_address(to + u * TEAM)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
    }
    meet();
    EACH(u, POINTS) points[u].load((const T*)(spare.piece(thread / PIECES, thread % PIECES) + u * TEAM));
    meet();
  }
};

}  // namespace hopper
