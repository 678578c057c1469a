// The few things that need NVIDIA's own instructions. No toolkit header is included, which halves compile time.

// The word that another thread of the warp holds.
__device__ inline unsigned shuffle(unsigned word, int place_in_warp) { return __shfl_sync(~0u, word, place_in_warp); }

// A kernel that is launched `early` may start once every block of the one before has allowed it. It must wait for that
// kernel before it reads any of its results.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to bring an address into the L2 cache. It is only a hint.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Two floats rounded to 16 bits each, `low` in the low half.
__device__ inline unsigned two_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
#else
  auto nearest_even = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return nearest_even(low) | nearest_even(high) << 16;
#endif
}

__device__ inline unsigned two_f16(float low, float high) {
  unsigned both;
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}" : "=r"(both) : "f"(low), "f"(high));
  return both;
}

__device__ inline float from_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The larger of two floats, or NaN if either is.
__device__ inline float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return a > b || a != a ? a : b;
#endif
}

// Within two units in the last place, at a tenth of the exact functions' instructions.
__device__ inline float quick_divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

__device__ inline float quick_reciprocal(float a) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(a));
  return reciprocal;
}

// A result below the normal range is 0.
__device__ inline float quick_exp2(float a) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(a));
  return power;
}

__device__ inline float quick_sqrt(float a) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(a));
  return root;
}

// The rest is for kernels/products.cuh and kernels/few_channels.cuh, and needs Ampere or later.

__device__ inline void* dynamic_shared() {
  extern __shared__ uint4 dynamic_pieces[];
  return dynamic_pieces;
}

// Starts to copy 16 bytes into shared memory, or to write zeros there without reading anything.
__device__ inline void start_copy(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A warp loads a matrix of 8 × 8 halves for each word. Thread 8 n + r gives the address of row r of matrix n, and thread
// 4 r + c gets columns 2 c and 2 c + 1 of row r of each matrix, or of its transpose.
template <bool TRANSPOSED> __device__ inline void load_fragment(unsigned (&words)[4], const void* row) {
#define LOAD(how)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory")
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
#undef LOAD
}

template <bool TRANSPOSED> __device__ inline void load_fragment(unsigned (&words)[2], const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (TRANSPOSED) asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
}

// A warp adds the product of 16 × 16 and 16 × 8 halves to its sums. The words of `a` are its quarters, down and then
// across, and `b0` and `b1` the other's halves, transposed. Thread 4 r + c has the sums of columns 2 c and 2 c + 1 in rows r and r + 8.
template <bool BF16> __device__ inline void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MULTIPLY(type)                                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (BF16) MULTIPLY("bf16");
  else MULTIPLY("f16");
#undef MULTIPLY
}
