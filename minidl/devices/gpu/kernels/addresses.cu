// Lists the address of every matrix of a product's three operands, for a library that takes only one axis of a stack.
//
// A thread takes one matrix, whose number counts through the AXES axes of the stack. The table holds all the addresses
// of `a`, then those of `b`, then those of `y`.

#include "intrinsics.cuh"
#include "memory.cuh"

struct Axis {
  i64 size, strides[3];  // The strides are in bytes.
};

struct Job {
  i64* table;
  i64 count, starts[3];
  Axis axes[AXES];  // The outermost comes first.
};

extern "C" __global__ void __launch_bounds__(THREADS) addresses(const Job job) {
  const i64 matrix = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (matrix >= job.count) return;
  for (int operand = 0; operand < 3; ++operand) {
    i64 address = job.starts[operand], rest = matrix;
    for (int axis = AXES - 1; axis >= 0; --axis) {
      address += rest % job.axes[axis].size * job.axes[axis].strides[operand];
      rest /= job.axes[axis].size;
    }
    job.table[operand * job.count + matrix] = address;
  }
}
