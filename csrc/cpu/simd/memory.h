// Loads and stores of whole and partial vectors, converting to and from the type of sums.
#pragma once

#include "cpu/simd/prelude.h"

namespace dwconv3d::cpu {

// What sums of T run in, and a vector of that.
template <typename T>
using Sum = std::conditional_t<sizeof(T) == 8, double, float>;
template <typename S, typename T>
using Vector = std::conditional_t<sizeof(T) == 8, typename S::Doubles, typename S::Floats>;
template <typename S, typename T>
constexpr int kLanesOf = sizeof(T) == 8 ? S::kLanes / 2 : S::kLanes;

// A vector as it lies in a tensor of T.
template <typename S, typename T>
using Stored = std::conditional_t<sizeof(T) == 2, typename S::Shorts, Vector<S, T>>;

template <typename S, typename T>
DWCONV3D_INLINE Vector<S, T> decode(Stored<S, T> v) {
  if constexpr (std::is_same_v<T, Half>) {
    return S::from_half(v);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return S::from_bfloat16(v);
  } else {
    return v;
  }
}

// The upper half of each word is the nearest bfloat16. In integers, because AVX-512's own
// conversion flushes subnormals.
template <typename S>
DWCONV3D_INLINE typename S::Words round_to_bfloat16(typename S::Floats v) {
  using Words = typename S::Words;
  const auto bits = Words(v);
  const Words rounded = bits + 0x7fff + ((bits >> 16) & 1);
  // All ones are a NaN too.
  if constexpr (!S::kHasMasks) return rounded | Words(v != v);  // NOLINT(misc-redundant-expression)
  return v == v ? rounded : ~Words{};                           // NOLINT(misc-redundant-expression)
}

template <typename S, typename T>
DWCONV3D_INLINE Stored<S, T> encode(Vector<S, T> v) {
  if constexpr (std::is_same_v<T, Half>) {
    return S::to_half(v);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return S::upper_halves(round_to_bfloat16<S>(v));
  } else {
    return v;
  }
}

template <typename S, typename T>
DWCONV3D_INLINE Vector<S, T> load(const T* from) {
  Stored<S, T> v;
  std::memcpy(&v, from, sizeof(v));
  return decode<S, T>(v);
}

// Keeps a loaded vector in a register for its several uses, where GCC would load it again for each.
template <typename S, typename V>
DWCONV3D_INLINE V keep(V v) {
#if defined(__x86_64__) && !defined(__clang__)
  asm("" : "+v"(v));
#endif
  return v;
}

template <typename S, typename T>
DWCONV3D_INLINE void store(T* to, Vector<S, T> v) {
  const Stored<S, T> stored = encode<S, T>(v);
  std::memcpy(to, &stored, sizeof(stored));
}

// Two vectors' worth of bfloat16 travel through shuffles as one vector of pairs.
template <typename S>
DWCONV3D_INLINE void split_pairs(typename S::Floats pairs, typename S::Floats& even,
                                 typename S::Floats& odd) {
  even = typename S::Floats(typename S::Words(pairs) << 16);
  odd = typename S::Floats(typename S::Words(pairs) & 0xffff0000);
}

template <typename S>
DWCONV3D_INLINE typename S::Floats join_pairs(typename S::Floats even, typename S::Floats odd) {
  return typename S::Floats((round_to_bfloat16<S>(even) >> 16) |
                            (round_to_bfloat16<S>(odd) & 0xffff0000));
}

template <typename S, typename T>
[[gnu::noinline, gnu::cold]] typename S::Floats load_at_end(const T* from, int count) {
  T padded[S::kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load<S>(padded);
}

// All bits set in the first `count` lanes.
template <typename S>
DWCONV3D_INLINE typename S::Words first_lanes(int count) {
  static_assert(S::kLanes <= 16);
  static constexpr int32_t kRamp[32] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                        -1, -1, -1, -1, -1, -1, -1, -1};
  typename S::Words bits;
  std::memcpy(&bits, kRamp + 16 - count, sizeof(bits));
  return bits;
}

// The first `count` lanes, from none to all, and zeros. Memory up to `end` may be read.
template <typename S, typename T>
DWCONV3D_INLINE typename S::Floats load_first(const T* from, int count,
                                              [[maybe_unused]] const T* end) {
  if constexpr (S::kHasMasks) {
    Stored<S, T> v;
    S::load_first(from, count, v);
    return decode<S, T>(v);
  } else {
    if (end - from < S::kLanes) return load_at_end<S>(from, count);
    return typename S::Floats(typename S::Words(load<S>(from)) & first_lanes<S>(count));
  }
}

template <typename S, typename T>
DWCONV3D_INLINE void store_first(T* to, int count, typename S::Floats v) {
  if constexpr (S::kHasMasks) {
    S::store_first(to, count, encode<S, T>(v));
  } else if (count == S::kLanes) {
    store<S>(to, v);
  } else {
    T whole[S::kLanes];
    store<S>(whole, v);
    int done = 0;
    DWCONV3D_UNROLL
    for (int piece = S::kLanes / 2; piece > 0; piece /= 2) {
      if ((count & piece) == 0) continue;
      std::memcpy(to + done, whole + done, piece * sizeof(T));
      done += piece;
    }
  }
}

// Loads `v` if T is const, and else stores it: all of it, or its first `count` lanes.
template <typename S, bool kWhole, typename T>
DWCONV3D_INLINE void move(T* data, int count, const std::remove_const_t<T>* end,
                          typename S::Floats& v) {
  if constexpr (std::is_const_v<T>) {
    v = kWhole ? load<S>(data) : load_first<S>(data, count, end);
  } else if constexpr (kWhole) {
    store<S>(data, v);
  } else {
    store_first<S>(data, count, v);
  }
}

}  // namespace dwconv3d::cpu
