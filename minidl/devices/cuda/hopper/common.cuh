// What Hopper's kernels share: boxes in shared memory, barriers for the copy engine, and the tensor cores' protocol.

#include "intrinsics.cuh"
#include "memory.cuh"
#include "primitives.cuh"
#include "reductions.cuh"

using T = ELEMENT;

constexpr int SIDE = 64, PARTS = SIDE / 16;  // One instruction multiplies a part of the inner axis.
constexpr int GROUP = 4;                     // The tensor cores take a group of warps, each with 16 of a box's rows.
constexpr int LANES = 8, PIECES = SIDE / LANES, ROWS_AT_ONCE = WARP / PIECES;  // A thread moves a piece of 16 bytes.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The pieces of 16 bytes in each row are permuted by the row's number, so that a column of them lies in all the banks.
struct alignas(1024) Box {
  T elements[SIDE][SIDE];
  __device__ T* piece(u32 row, u32 number) { return &elements[row][(number ^ row % 8) * LANES]; }
};

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A barrier completes a phase when all its arrivals and expected bytes have come. The phase before the first is complete.
struct Barrier {
  u64 state;
  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  __device__ void arrive_in_block(int rank) {
    asm volatile("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];}"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
  }
  __device__ void await(int parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Whether this is the one thread that acts for its warp.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

// An operand is TRANSPOSED if neighbours in memory are not along the inner axis.
// Returns how the tensor cores find 16 steps of the inner axis in neighbouring boxes. Distances count 16 bytes.
template <bool TRANSPOSED> __device__ inline u64 descriptor(const Box* boxes, int part) {
  constexpr u32 NEXT_BOX = sizeof(Box) / 16, NEXT_EIGHT_ROWS = 8 * SIDE * sizeof(T) / 16, PERMUTED = 1 << 30;
  const u32 start = shared_address(boxes) % (1 << 18) / 16 + part * (TRANSPOSED ? 2 * NEXT_EIGHT_ROWS : 2);
  return u64(PERMUTED | NEXT_EIGHT_ROWS) << 32 | (start + ((TRANSPOSED ? NEXT_BOX : 1) << 16));
}

// Lets the copy engine and the tensor cores see what this thread has done to shared memory.
__device__ inline void let_copy_engine_see() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products are started in batches, and run while their warps go on.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the LATEST batches. The compiler is told that the sums change here, so that it reads none earlier.
template <int LATEST, int N> __device__ inline void await_products(f32 (&sums)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
  EACH(i, N) asm volatile("" : "+f"(sums[i]));
}

// Writes a warp's rows of a box, from its sums in the order that the tensor cores gave them, two to a word.
__device__ inline void leave_in(Box& box, const u32 (&words)[4 * PARTS]) {
  const u32 row = threadIdx.x / WARP % GROUP * 16 + threadIdx.x % 16;
  EACH(n, PARTS)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(box.piece(row, 2 * n + threadIdx.x % WARP / 16))),
                 "r"(words[4 * n]), "r"(words[4 * n + 1]), "r"(words[4 * n + 2]), "r"(words[4 * n + 3]) : "memory");
}
