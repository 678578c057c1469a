// The scalar primitives, under the names that they have in the expression table.
// QUICK is set in kernels that handle 16-bit floats, where exact division and exponentials would set the pace.

#pragma once

namespace op {

constexpr f32 LOG2_E = 1.44269504f;
template <class T> constexpr bool is_float = same<T, f32> || same<T, f64>;
template <class T> constexpr bool quick = QUICK && same<T, f32>;

template <class T> __device__ inline T add(T a, T b) { return a + b; }
template <class T> __device__ inline T subtract(T a, T b) { return a - b; }
template <class T> __device__ inline T multiply(T a, T b) { return a * b; }
template <class T> __device__ inline T divide(T a, T b) { return quick<T> ? quick_divide(a, b) : a / b; }
template <class T> __device__ inline T power(T a, T b) { return same<T, f32> ? powf(a, b) : ::pow(f64(a), f64(b)); }
template <class T> __device__ inline T negative(T a) { return -a; }
template <class T> __device__ inline T abs(T a) { return a <= 0 ? T(0) - a : a; }
template <class T> __device__ inline T floor(T a) { return same<T, f32> ? floorf(a) : ::floor(f64(a)); }
template <class T> __device__ inline T sqrt(T a) { return quick<T> ? quick_sqrt(a) : same<T, f32> ? sqrtf(a) : ::sqrt(f64(a)); }
template <class T> __device__ inline T exp(T a) { return quick<T> ? quick_exp2(a * LOG2_E) : same<T, f32> ? expf(a) : ::exp(f64(a)); }
template <class T> __device__ inline T log(T a) { return same<T, f32> ? logf(a) : ::log(f64(a)); }
template <class T> __device__ inline T expm1(T a) { return same<T, f32> ? expm1f(a) : ::expm1(f64(a)); }
template <class T> __device__ inline T log1p(T a) { return same<T, f32> ? log1pf(a) : ::log1p(f64(a)); }
template <class T> __device__ inline T log2(T a) { return same<T, f32> ? log2f(a) : ::log2(f64(a)); }
template <class T> __device__ inline T log10(T a) { return same<T, f32> ? log10f(a) : ::log10(f64(a)); }
template <class T> __device__ inline T arctan2(T a, T b) { return same<T, f32> ? atan2f(a, b) : ::atan2(f64(a), f64(b)); }
template <class T> __device__ inline T sin(T a) { return same<T, f32> ? sinf(a) : ::sin(f64(a)); }
template <class T> __device__ inline T cos(T a) { return same<T, f32> ? cosf(a) : ::cos(f64(a)); }
template <class T> __device__ inline T tanh(T a) { return same<T, f32> ? tanhf(a) : ::tanh(f64(a)); }
template <class T> __device__ inline T sigmoid(T a) { return quick<T> ? quick_reciprocal(1 + quick_exp2(a * -LOG2_E)) : 1 / (1 + exp(-a)); }
// The same of `a * factor`. A constant factor then costs no instruction.
template <class T> __device__ inline T exp(T a, T factor) { return quick<T> ? quick_exp2(a * (factor * LOG2_E)) : exp(a * factor); }
template <class T> __device__ inline T sigmoid(T a, T factor) { return quick<T> ? quick_reciprocal(1 + exp(a, -factor)) : sigmoid(a * factor); }
template <class T> __device__ inline bool less(T a, T b) { return a < b; }
template <class T> __device__ inline bool less_equal(T a, T b) { return a <= b; }
template <class T> __device__ inline bool equal(T a, T b) { return a == b; }
template <class T> __device__ inline T where(bool condition, T a, T b) { return condition ? a : b; }
__device__ inline bool logical_and(bool a, bool b) { return a & b; }
__device__ inline bool logical_or(bool a, bool b) { return a | b; }
__device__ inline bool logical_not(bool a) { return !a; }
__device__ inline bool bit(u8 byte, int number) { return byte >> number & 1; }

template <class T> __device__ inline T bitwise_and(T a, T b) { return a & b; }
template <class T> __device__ inline T bitwise_or(T a, T b) { return a | b; }
template <class T> __device__ inline T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> __device__ inline T invert(T a) { return ~a; }

// As in NumPy, a count that is negative or too large shifts every bit out.
template <class T> __device__ inline T left_shift(T a, T count) { return u64(count) < 8 * sizeof(T) ? T(u64(a) << count) : T(0); }
template <class T> __device__ inline T right_shift(T a, T count) { return u64(count) < 8 * sizeof(T) ? T(a >> count) : T(-(a < 0)); }

// As in NumPy, a NaN wins.
template <class T> __device__ inline T maximum(T a, T b) {
  if constexpr (same<T, f32>) return max_or_nan(a, b);
  else return a > b || a != a ? a : b;
}
template <class T> __device__ inline T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ inline T relu(T a) { return maximum(a, T(0)); }

template <class T> __device__ inline T truncated_remainder(T a, T b) {
  if constexpr (is_float<T>) return same<T, f32> ? fmodf(a, b) : ::fmod(f64(a), f64(b));
  else return b == 0 ? T(0) : T(a % b);
}

// As in Python, the remainder takes the divisor's sign. As in NumPy, an integer divided by zero is zero.
template <class T> __device__ inline T remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <class T> __device__ inline T floor_divide(T a, T b) {
  if (b == 0) return is_float<T> ? T(a / b) : T(0);
  const T rest = truncated_remainder(a, b), whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if constexpr (is_float<T>) return same<T, f32> ? rintf(whole) : ::rint(f64(whole));
  else return whole;
}

template <class Half> __device__ inline f32 rounded(f32 value) {
  if constexpr (same<Half, bf16>) return reinterpret<f32>(two_bf16(0, value));
  else return from_f16(two_f16(value, 0));
}

// Philox-4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
__device__ inline uint4 philox_block(i64 seed, i64 draw, u64 number) {
  u32 a = number, b = number >> 32, c = draw, d = draw >> 32, key0 = seed, key1 = seed >> 32;
  EACH(turn, 10) {
    const u32 left = a, right = c;  // Written as products of 64 bits, these would take half as many instructions again.
    a = __umulhi(right, 0xCD9E8D57u) ^ b ^ key0, b = right * 0xCD9E8D57u;
    c = __umulhi(left, 0xD2511F53u) ^ d ^ key1, d = left * 0xD2511F53u;
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
  return {a, b, c, d};
}

template <class Position> __device__ inline f32 philox(i64 seed, i64 draw, Position position) {
  const uint4 block = philox_block(seed, draw, Unsigned<Position>(position) / 4);  // Unsigned, neighbours are seen to share it.
  const u32 word = position & 2 ? (position & 1 ? block.w : block.z) : (position & 1 ? block.y : block.x);
  return (word >> 8) * 0x1p-24f;
}

}  // namespace op
