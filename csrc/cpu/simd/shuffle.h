// Rearrangements of vectors in registers. Each is built from two-input shuffles with constant
// indices, for which the compiler picks the instructions.
#pragma once

#include "cpu/simd/prelude.h"

namespace dwconv3d::cpu {

// Lane i of the result is lane `Pattern::at(i, L)` of a followed by b.
template <typename S, typename Pattern, int... kLane>
DWCONV3D_INLINE typename S::Floats shuffle(typename S::Floats a, typename S::Floats b,
                                           std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(kLane)...);
#else
  constexpr typename S::Words kIndices{Pattern::at(kLane)...};
  return __builtin_shuffle(a, b, kIndices);
#endif
}

template <typename S, template <int, int> typename Pattern, int kPart>
DWCONV3D_INLINE typename S::Floats shuffle(typename S::Floats a, typename S::Floats b) {
  return shuffle<S, Pattern<S::kLanes, kPart>>(a, b, std::make_integer_sequence<int, S::kLanes>{});
}

namespace pattern {

template <int L, int kPart>
struct Unzip {
  static consteval int at(int i) { return 2 * i + kPart; }
};

template <int L, int kPart>
struct Zip {
  static consteval int at(int i) { return i % 2 * L + i / 2 + kPart * L / 2; }
};

// A third of three vectors takes two shuffles: from the first two, then from the last.
template <int L, int kPart>
struct UnzipThreeFirst {
  static consteval int at(int i) { return (3 * i + kPart) % (2 * L); }
};

template <int L, int kPart>
struct UnzipThreeLast {
  static consteval int at(int i) { return 3 * i + kPart < 2 * L ? i : 3 * i + kPart - L; }
};

template <int L, int kPart>
struct ZipThreeFirst {
  static consteval int at(int i) { return (kPart * L + i) % 3 % 2 * L + (kPart * L + i) / 3; }
};

template <int L, int kPart>
struct ZipThreeLast {
  static consteval int at(int i) { return (kPart * L + i) % 3 < 2 ? i : L + (kPart * L + i) / 3; }
};

// The steps of a transpose: single lanes and pairs inside each group of four, then whole groups.
template <int L, int kPart>
struct ZipSingles {
  static consteval int at(int i) { return i % 2 * L + i / 4 * 4 + i % 4 / 2 + 2 * kPart; }
};

template <int L, int kPart>
struct ZipPairs {
  static consteval int at(int i) { return i % 4 / 2 * L + i / 4 * 4 + i % 2 + 2 * kPart; }
};

template <int L, int kPart>
struct UnzipGroups {
  static consteval int at(int i) { return (i / 4 * 2 + kPart) * 4 + i % 4; }
};

}  // namespace pattern

// From N vectors of consecutive elements to N phases: afterwards v[p] holds elements p, p + N, ...
template <typename S, int N>
DWCONV3D_INLINE void deinterleave(typename S::Floats (&v)[N]) {
  using namespace pattern;
  if constexpr (N == 3) {
    const typename S::Floats a = v[0], b = v[1], c = v[2];
    v[0] = shuffle<S, UnzipThreeLast, 0>(shuffle<S, UnzipThreeFirst, 0>(a, b), c);
    v[1] = shuffle<S, UnzipThreeLast, 1>(shuffle<S, UnzipThreeFirst, 1>(a, b), c);
    v[2] = shuffle<S, UnzipThreeLast, 2>(shuffle<S, UnzipThreeFirst, 2>(a, b), c);
  } else if constexpr (N > 1) {
    static_assert(N % 2 == 0);
    typename S::Floats even[N / 2], odd[N / 2];
    DWCONV3D_UNROLL
    for (int i = 0; i < N; i += 2) {
      even[i / 2] = shuffle<S, Unzip, 0>(v[i], v[i + 1]);
      odd[i / 2] = shuffle<S, Unzip, 1>(v[i], v[i + 1]);
    }
    deinterleave<S>(even);
    deinterleave<S>(odd);
    DWCONV3D_UNROLL
    for (int i = 0; i < N; ++i) v[i] = i % 2 == 0 ? even[i / 2] : odd[i / 2];
  }
}

// The inverse of `deinterleave`.
template <typename S, int N>
DWCONV3D_INLINE void interleave(typename S::Floats (&v)[N]) {
  using namespace pattern;
  if constexpr (N == 3) {
    const typename S::Floats a = v[0], b = v[1], c = v[2];
    v[0] = shuffle<S, ZipThreeLast, 0>(shuffle<S, ZipThreeFirst, 0>(a, b), c);
    v[1] = shuffle<S, ZipThreeLast, 1>(shuffle<S, ZipThreeFirst, 1>(a, b), c);
    v[2] = shuffle<S, ZipThreeLast, 2>(shuffle<S, ZipThreeFirst, 2>(a, b), c);
  } else if constexpr (N > 1) {
    typename S::Floats even[N / 2], odd[N / 2];
    DWCONV3D_UNROLL
    for (int i = 0; i < N; ++i) (i % 2 == 0 ? even : odd)[i / 2] = v[i];
    interleave<S>(even);
    interleave<S>(odd);
    DWCONV3D_UNROLL
    for (int i = 0; i < N; i += 2) {
      v[i] = shuffle<S, Zip, 0>(even[i / 2], odd[i / 2]);
      v[i + 1] = shuffle<S, Zip, 1>(even[i / 2], odd[i / 2]);
    }
  }
}

// The last steps of a transpose, once each group of 16 bytes has been transposed with `rows`
// others.
template <typename S, int N>
DWCONV3D_INLINE void transpose_groups(typename S::Floats (&v)[N], int rows) {
  DWCONV3D_UNROLL
  for (int distance = rows; distance < N; distance *= 2) {
    DWCONV3D_UNROLL
    for (int pair = 0; pair < N / 2; ++pair) {
      const int i = pair + pair / distance * distance;
      const auto a = v[i], b = v[i + distance];
      v[i] = shuffle<S, pattern::UnzipGroups, 0>(a, b);
      v[i + distance] = shuffle<S, pattern::UnzipGroups, 1>(a, b);
    }
  }
}

template <typename S>
DWCONV3D_INLINE void transpose(typename S::Doubles (&v)[S::kLanes / 2]) {
  using namespace pattern;
  using Floats = typename S::Floats;
  constexpr int L = S::kLanes / 2;
  Floats bits[L];
  DWCONV3D_UNROLL
  for (int i = 0; i < L; i += 2) {
    bits[i] = shuffle<S, ZipPairs, 0>(Floats(v[i]), Floats(v[i + 1]));
    bits[i + 1] = shuffle<S, ZipPairs, 1>(Floats(v[i]), Floats(v[i + 1]));
  }
  transpose_groups<S>(bits, 2);
  DWCONV3D_UNROLL
  for (int i = 0; i < L; ++i) v[i] = typename S::Doubles(bits[i]);
}

template <typename S>
DWCONV3D_INLINE void transpose(typename S::Floats (&v)[S::kLanes]) {
  using namespace pattern;
  constexpr int L = S::kLanes;
  DWCONV3D_UNROLL
  for (int i = 0; i < L; i += 4) {
    const auto a = shuffle<S, ZipSingles, 0>(v[i], v[i + 1]);
    const auto b = shuffle<S, ZipSingles, 1>(v[i], v[i + 1]);
    const auto c = shuffle<S, ZipSingles, 0>(v[i + 2], v[i + 3]);
    const auto d = shuffle<S, ZipSingles, 1>(v[i + 2], v[i + 3]);
    v[i] = shuffle<S, ZipPairs, 0>(a, c);
    v[i + 1] = shuffle<S, ZipPairs, 1>(a, c);
    v[i + 2] = shuffle<S, ZipPairs, 0>(b, d);
    v[i + 3] = shuffle<S, ZipPairs, 1>(b, d);
  }
  transpose_groups<S>(v, 4);
}

}  // namespace dwconv3d::cpu
