// Writes `rows` into x from the row `start` on, and drops those that fall outside it. A thread moves one piece of a row.
//
// If y has the buffer of x, the threads cover only `rows`. Otherwise they cover y, and copy the rest of it from x.

#include "intrinsics.cuh"
#include "memory.cuh"

using Piece = Pack<u8, PIECE_BYTES>;

struct Job {
  const u8 *x, *rows;
  const i64* start;
  u8* y;
  i64 matrices, size, count, pieces;  // A matrix of x has `size` rows, and one of `rows` has `count`.
};

extern "C" __global__ void __launch_bounds__(THREADS) overwrite(const __grid_constant__ Job job) {
  const bool in_place = job.x == job.y;
  const u32 at = blockIdx.x * THREADS + threadIdx.x, covered = in_place ? job.count : job.size;
  const u32 line = at / u32(job.pieces), column = at % u32(job.pieces), matrix = line / covered;
  const i64 start = *job.start < -job.count ? -job.count : *job.start > job.size ? job.size : *job.start;
  const i64 row = line % covered + (in_place ? start : 0), new_row = row - start;
  if (matrix >= job.matrices || row < 0 || row >= job.size) return;
  const i64 target = ((matrix * job.size + row) * job.pieces + column) * PIECE_BYTES;
  const i64 source = ((matrix * job.count + new_row) * job.pieces + column) * PIECE_BYTES;
  Piece piece;
  piece.load(0 <= new_row && new_row < job.count ? job.rows + source : job.x + target);
  piece.store(job.y + target);
}
