// Just enough of CUDA to run a kernel on the host. Each thread of a block is a fibre, so barriers work.
#include <ucontext.h>

// <math.h> would bring in much of C++'s library, and loading that takes longer than compiling a kernel.
#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
extern "C" {
UNARY(cos) UNARY(erf) UNARY(exp) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(rint) UNARY(sin) UNARY(sqrt) UNARY(tanh)
UNARY(expm1) UNARY(log1p) UNARY(log2) UNARY(log10) BINARY(atan2) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(pow)
}
#undef UNARY
#undef BINARY
#define memcpy __builtin_memcpy
#define memset __builtin_memset

#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)

struct uint2 { unsigned x, y; } __attribute__((aligned(8)));
struct uint4 { unsigned x, y, z, w; } __attribute__((aligned(16)));
static struct { unsigned x, y; } threadIdx, blockIdx;

inline float quick_exp2(float a) { return __builtin_exp2f(a); }
inline void let_next_kernel_start() {}
inline void prefetch(const void*) {}
inline void await_previous_kernel() {}
inline float quick_reciprocal(float a) { return 1 / a; }
inline float quick_divide(float a, float b) { return a / b; }
inline float quick_sqrt(float a) { return sqrtf(a); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

// Only one fibre runs at a time, so nothing needs to be atomic.
template <class T> T atomicCAS(T* target, T expected, T value) {
  const T old = *target;
  if (old == expected) *target = value;
  return old;
}
template <class T> void atomicAdd(T* target, T value) { *target += value; }
template <class T> void atomicOr(T* target, T value) { *target |= value; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
template <class T> void atomicMax(T* target, T value) { *target = *target < value ? value : *target; }

inline unsigned one_bf16(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
inline unsigned one_f16(float x) {
  const _Float16 half = x;
  unsigned short bits;
  memcpy(&bits, &half, 2);
  return bits;
}
inline float from_f16(unsigned short bits) {
  _Float16 half;
  memcpy(&half, &bits, 2);
  return half;
}
inline unsigned two_bf16(float low, float high) { return one_bf16(low) | one_bf16(high) << 16; }
inline unsigned two_f16(float low, float high) { return one_f16(low) | one_f16(high) << 16; }

namespace fibres {
constexpr int MOST = 1024, STACK = 1 << 17;
static void *scheduler[5], *threads[MOST][5];
static bool finished[MOST];
static void (*kernel)();

// setcontext makes a system call each time, so it only starts a fibre, and these switch between them.
__attribute__((noinline)) static void resume(void** place) { __builtin_longjmp(place, 1); }
__attribute__((noinline)) static void pass(void** from, void** to) {
  if (!__builtin_setjmp(from)) resume(to);
}

static void thread() {
  while (true) {
    pass(threads[threadIdx.x], scheduler);
    kernel();
    finished[threadIdx.x] = true;
  }
}

__attribute__((noinline)) static void start(char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, thread, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void run(void (*body)(), unsigned width, unsigned height, unsigned count, bool barriers, char* stacks) {
  kernel = body;
  for (threadIdx.x = 0; barriers && threadIdx.x < count; ++threadIdx.x) start(stacks + threadIdx.x * STACK);
  for (blockIdx.y = 0; blockIdx.y < height; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < width; ++blockIdx.x) {
      memset(finished, 0, sizeof finished);
      do
        for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x)
          if (!barriers) kernel();
          else if (!finished[threadIdx.x]) pass(scheduler, threads[threadIdx.x]);
      while (barriers && !finished[0]);
    }
}
}  // namespace fibres

inline void __syncthreads() { fibres::pass(fibres::threads[threadIdx.x], fibres::scheduler); }

// Every thread of the block takes part, which is more than a GPU asks.
inline unsigned exchange(unsigned word, unsigned thread) {
  static unsigned words[fibres::MOST];
  words[threadIdx.x] = word;
  __syncthreads();
  word = words[thread];
  __syncthreads();
  return word;
}
#define shuffle(word, place_in_warp) exchange(word, threadIdx.x / WARP * WARP + (place_in_warp))

inline void* dynamic_shared() {
  static uint4 pieces[228 * 64];
  return pieces;
}
inline void start_copy(void* to, const void* from, bool valid) { *(uint4*)to = valid ? *(const uint4*)from : uint4{}; }
inline void await_copies() {}

// Calls `use` with the values that the threads of this one's warp have given.
template <class T, class Use> inline void with_warp(T own, Use use) {
  static T all[fibres::MOST];
  all[threadIdx.x] = own;
  __syncthreads();
  use(all + threadIdx.x / 32 * 32, threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
  __syncthreads();
}

template <bool TRANSPOSED, int N> inline void load_fragment(unsigned (&words)[N], const void* row) {
  with_warp((const unsigned short*)row, [&](const unsigned short** rows, int r, int c) {
    for (int n = 0; n < N; ++n, rows += 8) words[n] = TRANSPOSED ? rows[c][r] | rows[c + 1][r] << 16 : rows[r][c] | rows[r][c + 1] << 16;
  });
}

template <bool BF16> inline void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Halves { float a[8], b[4]; } own;
  for (int n = 0; n < 12; ++n) {
    const unsigned bits = (n < 8 ? a[n / 2] : n < 10 ? b0 : b1) >> n % 2 * 16 << 16;
    (n < 8 ? own.a[n] : own.b[n - 8]) = BF16 ? __builtin_bit_cast(float, bits) : from_f16(bits >> 16);
  }
  with_warp(own, [&](Halves* warp, int r, int c) {
    for (int n = 0; n < 4; ++n)
      for (int k = 0; k < 16; ++k) sums[n] += warp[4 * r + k % 8 / 2].a[k / 8 * 4 + n / 2 * 2 + k % 2] * warp[4 * (c + n % 2) + k % 8 / 2].b[k / 8 * 2 + k % 2];
  });
}

#define EMULATE(name, Jobs)                                                                                        \
  extern "C" void run_##name(unsigned width, unsigned height, unsigned threads, bool barriers, char* stacks, const Jobs* jobs) { \
    static const Jobs* argument;                                                                                   \
    argument = jobs;                                                                                               \
    fibres::run([] { name(*argument); }, width, height, threads, barriers, stacks);                                \
  }
