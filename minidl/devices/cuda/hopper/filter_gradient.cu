// The gradient of a 3×3 filter on Hopper's tensor cores.
//
// A block sums all nine taps of 64 outputs and 64 inputs, over one split of the tiles. A tile of the output's gradient is
// one strip wide and TILE_H tall, and it and the patch of the input under it are fetched once for all the taps. Each group
// of warps has a row of the filter, whose three windows lie one pixel apart, and so are one matrix.

$constants
$common
$geometry
$patch

constexpr int KERNEL = 3, THREADS = KERNEL * GROUP * WARP, SUMS = KERNEL * SIDE * SIDE / (GROUP * WARP);
constexpr int TILES_H = TILED_H / TILE_H, TILES_W = TILED_W / STRIP, FILTER_SIZE = OUT_CHANNELS * TAPS * IN_CHANNELS;
constexpr int AHEAD = STAGES - 2;  // Of the other two stages, one is being multiplied and one may still be.
constexpr bool A_TRANSPOSED = true, B_TRANSPOSED = true;

struct Job {
  const T *images, *gradient;
  T* result;
  f32* partials;
  u32 tiles, splits;
};

struct Stage {
  Patch<BOX_H, BOX_W> window;
  Patch<TILE_H, STRIP> gradient;

  // Starts to fetch a tile, if there is one, as one batch of copies.
  __device__ void fetch(const Job& job, u32 number, int first_in, int first_out) {
    if (number < job.tiles) {
      const int image = number / (TILES_H * TILES_W), row = number / TILES_W % TILES_H * TILE_H, column = number % TILES_W * STRIP;
      window.fetch<THREADS, WINDOWED_H, WINDOWED_W, IN_CHANNELS>(
          job.images + image * (WINDOWED_H * WINDOWED_W * IN_CHANNELS) + first_in, row + START_H, column + START_W, SIDE, threadIdx.x);
      gradient.fetch<THREADS, TILED_H, TILED_W, OUT_CHANNELS>(
          job.gradient + image * (TILED_H * TILED_W * OUT_CHANNELS) + first_out, row, column, SIDE, threadIdx.x);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
};
static_assert(STAGES * sizeof(Stage) == SHARED_BYTES);

// Starts `sums = a @ b`, or with `adds`, `sums += a @ b`.
__device__ inline void start_product(f32 (&sums)[SUMS], u64 a, u64 b, int adds) {
  $instruction
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) correlate(const __grid_constant__ Job job) {
  extern __shared__ Stage stages[];
  let_next_kernel_start();
  const int first_in = blockIdx.x % (IN_CHANNELS / SIDE) * SIDE, first_out = blockIdx.x / (IN_CHANNELS / SIDE) * SIDE;
  const u32 tap_row = shuffle(threadIdx.x / (GROUP * WARP), 0);  // The compiler then knows that a warp agrees on it.
  EACH(n, AHEAD) stages[n].fetch(job, blockIdx.y + n * job.splits, first_in, first_out);
  f32 sums[SUMS];
#pragma unroll 1
  for (u32 turn = 0, number = blockIdx.y; number < job.tiles; ++turn, number += job.splits) {
    asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
    let_copy_engine_see();
    __syncthreads();
    const Stage& stage = stages[turn % STAGES];
    const u32 gradient = shared_address(&stage.gradient) / 16, window = shared_address(&stage.window) / 16 + tap_row * BOX_W * PIECES;
    begin_products();
    EACH(step, TILE_H / 2) {
      const u64 a = stage.gradient.descriptor<true>(gradient + step * 2 * STRIP * PIECES);
      start_product(sums, a, stage.window.descriptor<true>(window + step * 2 * BOX_W * PIECES), step || turn);
    }
    end_products();
    stages[(turn + AHEAD) % STAGES].fetch(job, number + AHEAD * job.splits, first_in, first_out);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }
  await_products<0>(sums);
  const u32 lane = threadIdx.x % WARP, output = first_out + threadIdx.x / WARP % GROUP * 16 + lane / 4;
  f32* const own = job.partials + blockIdx.y * FILTER_SIZE + (output * TAPS + tap_row * KERNEL) * IN_CHANNELS + first_in + lane % 4 * 2;
  EACH(tap, KERNEL) EACH(piece, PIECES) EACH(half, 2) {
    const int n = (tap * PIECES + piece) * 4 + half * 2;
    const f32 pair[2] = {sums[n], sums[n + 1]};
    store(own + (half * 8 * TAPS + tap) * IN_CHANNELS + piece * LANES, pair);
  }
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  await_previous_kernel();
  merge_splits<MERGE_THREADS, MERGE_COLUMNS, MERGE_AHEAD>((const Sum<f32>*)job.partials, job.splits, FILTER_SIZE, job.result);
}
