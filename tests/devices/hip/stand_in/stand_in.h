// Stand-ins for the HIP runtime, MIOpen and rocBLAS, built as one library. They compute on the host, and refuse any call
// that the real ones would refuse or mishandle. They were written from those libraries' headers and behaviour.
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <mutex>
#include <set>
#include <vector>

using Work = std::function<void()>;

struct Stream {
  int gpu;
  std::vector<Work>* captured = nullptr;
};

extern std::recursive_mutex turn;
extern thread_local int current_gpu;

// Work runs only when the host waits for it, so a missing wait shows. `arithmetic` is dropped on a GPU that only plans.
void submit(Stream* stream, Work work, bool arithmetic);
bool is_on_gpu(const void* start, size_t bytes, int gpu);

#define API extern "C" int
#define TAKE_TURN std::lock_guard<std::recursive_mutex> guard(turn)
#define REQUIRE(condition, status) \
  if (!(condition)) return fprintf(stderr, "stand-in: %s needs %s\n", __func__, #condition), status

// The objects of a kind that have been made and not yet destroyed.
template <class T> inline std::set<const T*> live;
template <class T> bool is_live(const T* object) { return live<T>.count(object); }

template <class T> int create(T** made, T value) {
  TAKE_TURN;
  live<T>.insert(*made = new T(value));
  return 0;
}

template <class T> int destroy(T* object, int status) {
  TAKE_TURN;
  REQUIRE(live<T>.erase(object), status);
  delete object;
  return 0;
}

enum class Type { f16, bf16, f32, f64 };

inline size_t size_of(Type type) { return type == Type::f64 ? 8 : type == Type::f32 ? 4 : 2; }

inline double get(Type type, const void* array, int64_t at) {
  if (type == Type::bf16) return __builtin_bit_cast(float, uint32_t(((const uint16_t*)array)[at]) << 16);
  if (type == Type::f16) return float(((const _Float16*)array)[at]);
  return type == Type::f32 ? ((const float*)array)[at] : ((const double*)array)[at];
}

inline void put(Type type, void* array, int64_t at, double value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, float(value));
  if (type == Type::bf16) ((uint16_t*)array)[at] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  else if (type == Type::f16) ((_Float16*)array)[at] = float(value);
  else if (type == Type::f32) ((float*)array)[at] = value;
  else ((double*)array)[at] = value;
}
