// Writes `rows` into y at their places, and drops those that fall outside it. A thread moves one piece of a row.
//
// Unless y has the buffer of x, `copy` fills it first.

#include "intrinsics.cuh"
#include "memory.cuh"

struct Job {
  const u8 *x, *rows;
  const i64* places;
  u8* y;
  i64 matrices, size, count, pieces;  // A matrix of x has `size` rows, and one of `rows` has `count`.
  i64 run;                            // This many rows follow each other from each place on.
};

extern "C" __global__ void __launch_bounds__(THREADS) copy(const __grid_constant__ Job job) {
  const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * COPIED_BYTES;
  if (at >= job.matrices * job.size * job.pieces * PIECE_BYTES) return;
  Pack<u8, COPIED_BYTES> piece;
  piece.load(job.x + at);
  piece.store(job.y + at);
}

extern "C" __global__ void __launch_bounds__(THREADS) overwrite(const __grid_constant__ Job job) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x, line = at / u32(job.pieces), column = at % u32(job.pieces);
  const u32 matrix = line / u32(job.count), new_row = line % u32(job.count);
  const i64 place = job.places[new_row / u32(job.run)], step = new_row % u32(job.run);
  if (matrix >= job.matrices || place < -step || place >= job.size - step) return;
  Pack<u8, PIECE_BYTES> piece;
  piece.load(job.rows + i64(at) * PIECE_BYTES);
  piece.store(job.y + ((matrix * job.size + place + step) * job.pieces + column) * PIECE_BYTES);
}
