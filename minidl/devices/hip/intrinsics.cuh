// The few things that need AMD's own instructions. cuda/intrinsics.cuh says what each function must do.
// There is nothing here for kernels/products.cuh, whose fragments are laid out for NVIDIA's tensor cores.

#define __grid_constant__        // A kernel's arguments are read where they lie in any case.
#define memcpy __builtin_memcpy  // HIP's own is a loop over bytes.

#ifdef __AMDGCN_WAVEFRONT_SIZE__
static_assert(WARP == __AMDGCN_WAVEFRONT_SIZE__, "the kernel was written for another width of wavefront");
#endif

__device__ inline unsigned shuffle(unsigned word, int place_in_warp) { return __shfl(word, place_in_warp, WARP); }

// No kernel starts before the one ahead of it has ended.
__device__ inline void let_next_kernel_start() {}
__device__ inline void await_previous_kernel() {}

__device__ inline void prefetch(const void*) {}

__device__ inline unsigned two_bf16(float low, float high) {
  auto nearest_even = [](float x) {
    const unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return nearest_even(low) | nearest_even(high) << 16;
}

// The instruction that packs two at once rounds towards zero, so each is converted alone.
__device__ inline unsigned two_f16(float low, float high) {
  auto nearest_even = [](float x) { return unsigned(__builtin_bit_cast(unsigned short, _Float16(x))); };
  return nearest_even(low) | nearest_even(high) << 16;
}

__device__ inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

__device__ inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

// A product with the reciprocal would be wrong for the largest and the smallest divisors, so division is exact.
__device__ inline float quick_divide(float a, float b) { return a / b; }
__device__ inline float quick_reciprocal(float a) { return __builtin_amdgcn_rcpf(a); }
__device__ inline float quick_exp2(float a) { return __builtin_amdgcn_exp2f(a); }
__device__ inline float quick_sqrt(float a) { return __builtin_sqrtf(a); }  // The instruction takes subnormals for 0.
