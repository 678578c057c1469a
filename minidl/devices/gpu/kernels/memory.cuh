// Moving N neighbouring elements between memory and registers, in accesses of up to 16 bytes.
// The 16-bit floats are storage only: in registers they are floats.

#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, bf16> || same<T, f16>;

template <int BYTES> struct Word { using type = u64; };
template <> struct Word<1> { using type = u8; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <class T> using Unsigned = typename Word<sizeof(T)>::type;  // The integer that holds a value's bits.

template <class To, class From> __device__ inline To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> __device__ inline u32 two_halves(f32 low, f32 high) {
  return same<T, bf16> ? two_bf16(low, high) : two_f16(low, high);
}

// The lanes that lie inside a shifted row: from `first` to before `end`. Either may be beyond the lanes that there are.
struct Live {
  int first, end;
  __device__ bool has(int lane) const { return first <= lane && lane < end; }
  __device__ bool has_all(int lanes) const { return first <= 0 && lanes <= end; }
};

// Elements are kept in whole words until they are used, so that a load in flight takes the fewest registers.
template <class T, int N> struct Pack {
  static constexpr int BYTES = sizeof(T) * N, WORDS = (BYTES + 3) / 4;
  u32 words[WORDS];

  __device__ void load(const T* from) {
    if constexpr (BYTES == 1) words[0] = *(const u8*)from;
    else if constexpr (BYTES == 2) words[0] = *(const u16*)from;
    else if constexpr (BYTES == 4) words[0] = *(const u32*)from;
    else if constexpr (BYTES == 8) {
      const uint2 two = *(const uint2*)from;
      words[0] = two.x, words[1] = two.y;
    } else EACH(i, WORDS / 4) {
      const uint4 four = ((const uint4*)from)[i];
      words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
    }
  }

  __device__ void load_if(bool valid, const T* from) {
    EACH(i, WORDS) words[i] = 0;
    if (valid) load(from);
  }

  // Loads the accesses that hold a live lane. Each is aligned, so it cannot reach beyond the tensor's last page.
  __device__ void load_live(bool valid, const T* from, Live live) {
    constexpr int PART = BYTES > 16 ? 16 / sizeof(T) : N;
    EACH(i, N / PART) {
      Pack<T, PART> part;
      part.load_if(valid && live.first < (i + 1) * PART && i * PART < live.end, from + i * PART);
      EACH(word, part.WORDS) words[i * part.WORDS + word] = part.words[word];
    }
  }

  __device__ void store(T* to) const {
    if constexpr (BYTES == 1) *(u8*)to = words[0];
    else if constexpr (BYTES == 2) *(u16*)to = words[0];
    else if constexpr (BYTES == 4) *(u32*)to = words[0];
    else if constexpr (BYTES == 8) *(uint2*)to = uint2{words[0], words[1]};
    else EACH(i, WORDS / 4) ((uint4*)to)[i] = uint4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }

  __device__ auto operator[](int i) const {
    const u32 word = words[i * sizeof(T) / 4], shifted = word >> (i * sizeof(T) % 4 * 8);
    if constexpr (same<T, bf16>) return reinterpret<f32>(i % 2 ? word & 0xffff0000u : word << 16);
    else if constexpr (same<T, f16>) return from_f16(shifted);
    else if constexpr (same<T, bool>) return (shifted & 0xff) != 0;
    else if constexpr (sizeof(T) < 4) return T(shifted);
    else if constexpr (sizeof(T) == 4) return reinterpret<T>(word);
    else return reinterpret<T>(u64(words[2 * i + 1]) << 32 | word);
  }

  template <class S> __device__ void fill(const S (&values)[N]) {
    if constexpr (is_half<T>) {
      EACH(i, WORDS) words[i] = two_halves<T>(values[2 * i], N > 1 ? values[(2 * i + 1) % N] : 0);
    } else if constexpr (sizeof(T) < 4) {
      EACH(i, WORDS) words[i] = 0;
      EACH(i, N) words[i * sizeof(T) / 4] |= (u32(T(values[i])) & ((1u << 8 * sizeof(T)) - 1)) << (i * sizeof(T) % 4 * 8);
    } else if constexpr (sizeof(T) == 4) {
      EACH(i, N) words[i] = reinterpret<u32>(T(values[i]));
    } else EACH(i, N) {
      const u64 bits = reinterpret<u64>(T(values[i]));
      words[2 * i] = bits, words[2 * i + 1] = bits >> 32;
    }
  }
};

template <class T> __device__ inline auto load_one(const T* from, bool valid = true) {
  Pack<T, 1> pack;
  pack.load_if(valid, from);
  return pack[0];
}

template <class T, class S, int N> __device__ inline void store(T* to, const S (&values)[N]) {
  Pack<T, N> pack;
  pack.fill(values);
  pack.store(to);
}

template <class T, class S> __device__ inline void store_one(T* to, S value) {
  const S values[1] = {value};
  store(to, values);
}

template <class T, class S, int N> __device__ inline void store(T* to, const S (&values)[N], Live live) {
  if (live.has_all(N)) store(to, values);
  else EACH(lane, N) if (live.has(lane)) store_one(to + lane, values[lane]);
}

__device__ inline void store_bits(u8* to, const bool (&values)[8]) {
  u32 byte = 0;
  EACH(i, 8) byte |= u32(values[i]) << i;
  *to = byte;
}
