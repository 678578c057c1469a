// The second kernel of a split reduction: it merges the blocks' partial results, and writes the outputs.
//
// Each reduction has its own row of blocks in the grid. The kernel depends on their types alone, so few are compiled.

$constants

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"

struct Job {
  void* pointers[POINTERS];  // for each reduction, its partial results and then its outputs
  int splits, width;
};

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) merge(const __grid_constant__ Job job) {
  await_previous_kernel();
  $merges
}
