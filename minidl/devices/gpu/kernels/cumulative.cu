// Running totals by the primitive COMBINE along the middle axis of (outer, length, inner), in a fixed order.
//
// A team of a block's threads walks down one part of a line. Each thread takes ITEMS neighbours at a time, and the team
// combines its threads' totals in shared memory. Where there are too few lines to fill the GPU, a line has several parts.
// A first launch then gives each part's total, and the last starts each part from the running total of those before it.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"

using T = ELEMENT;

struct Job {
  const T *x, *before;  // `before` has the running totals of the parts, if there are several.
  T *y, *totals;        // A launch writes one of these.
  u32 lines, length, inner, team, parts, part_length;
};

extern "C" __global__ void __launch_bounds__(THREADS) running_totals(const __grid_constant__ Job job) {
  __shared__ T table[THREADS];
  // Neighbouring threads read neighbouring memory: along a line if that is contiguous, and otherwise across lines.
  const u32 teams = THREADS / job.team, apart = job.inner == 1 ? 1 : teams, member = threadIdx.x / apart % job.team;
  const u32 line = blockIdx.x * teams + (job.inner == 1 ? threadIdx.x / job.team : threadIdx.x % teams), part = blockIdx.y;
  const u32 outer = line / job.inner, column = line % job.inner, top = outer * job.length * job.inner + column;
  const u32 own_total = (outer * job.parts + part) * job.inner + column, first = part * job.part_length;
  const u32 end = job.length - first < job.part_length ? job.length : first + job.part_length;
  const bool exists = line < job.lines;
  bool has_carry = job.before && part > 0;
  T carry = has_carry && exists ? job.before[own_total - job.inner] : T(0);
  for (u32 step = first; step < end; step += job.team * ITEMS) {
    // Whatever lies beyond the end reaches only later results, and only the last part can have any.
    const u32 start = step + member * ITEMS;
    const bool is_vector = job.inner == 1 && exists && start + ITEMS <= end && top * sizeof(T) % 16 == 0;
    T values[ITEMS];
    if (is_vector) {
      Pack<T, ITEMS> pack;
      pack.load(job.x + top + start);
      EACH(n, ITEMS) values[n] = pack[n];
    } else EACH(n, ITEMS) values[n] = exists && start + n < end ? job.x[top + (start + n) * job.inner] : T(0);
    EACH(n, ITEMS - 1) values[n + 1] = COMBINE(values[n], values[n + 1]);
    T total = has_carry && member == 0 ? COMBINE(carry, values[ITEMS - 1]) : values[ITEMS - 1];
    for (u32 distance = 1;; distance *= 2) {
      __syncthreads();
      table[threadIdx.x] = total;
      __syncthreads();
      if (distance >= job.team) break;
      if (member >= distance) total = COMBINE(table[threadIdx.x - distance * apart], total);
    }
    if (member > 0) carry = table[threadIdx.x - apart];
    if (has_carry || member > 0) EACH(n, ITEMS) values[n] = COMBINE(carry, values[n]);
    if (job.y && is_vector) store(job.y + top + start, values);
    else if (job.y && exists) EACH(n, ITEMS) if (start + n < end) job.y[top + (start + n) * job.inner] = values[n];
    carry = table[threadIdx.x + (job.team - 1 - member) * apart], has_carry = true;
  }
  if (job.totals && exists && member == 0) job.totals[own_total] = carry;
}
