// What the sorts move. An item is a key that sorts as the value should, and then the value's position in its row. No two
// are equal, so any sort of them is stable.

using T = ELEMENT;
using Key = Unsigned<T>;
constexpr u32 TILE = THREADS * ITEMS;

template <class K> struct Ordered {
  u64 both;
  __device__ static Ordered of(K key, u32 position) { return {u64(key) << 32 | position}; }
  __device__ u32 position() const { return both; }
  __device__ u32 byte(u32 number) const { return u8(both >> (32 + 8 * number)); }
  __device__ bool operator<(Ordered other) const { return both < other.both; }
};

template <> struct alignas(16) Ordered<u64> {
  u64 key, place;
  __device__ static Ordered of(u64 key, u32 position) { return {key, position}; }
  __device__ u32 position() const { return place; }
  __device__ bool operator<(Ordered other) const { return key < other.key || (key == other.key && place < other.place); }
};

using Item = Ordered<Key>;

__device__ inline u32 least(u32 a, u32 b) { return a < b ? a : b; }

// Both zeros have one key, and every NaN the last.
__device__ inline Key key_of(Key bits) {
  constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (FRACTION_BITS == 0) return SIGNED ? bits ^ SIGN : bits;
  const Key size = bits & (SIGN - 1), infinity = Key(SIGN - 1) >> FRACTION_BITS << FRACTION_BITS;
  return size > infinity ? Key(-1) : Key(bits & SIGN ? SIGN - size : SIGN + size);
}

__device__ inline Item item_of(Key bits, bool descending, u32 position) {
  return Item::of(descending ? Key(~key_of(bits)) : key_of(bits), position);
}
