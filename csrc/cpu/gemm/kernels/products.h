// Matrix products over rows that tables of offsets pick out. Each keeps a block of up to four rows
// by several vectors, or by several other rows, in registers.
#pragma once

#include "cpu/gemm/kernels/interface.h"
#include "cpu/simd/memory.h"

namespace dwconv3d::cpu {

template <typename S, typename Real>
class Multiplier {
 public:
  static void multiply(const Gemm& gemm) {
    const Gemm g = gemm;  // a copy, which stores cannot alias
    // Short sums are mostly stores, and a load waits long for a store that it overlaps in part.
    // So long rows go one at a time, and the rows of a block lie far apart.
    if (g.in.row_count <= 2 && g.vectors > kShortRow) {
      for (int row = 0; row < g.out.row_count; ++row) {
        multiply_rows<1, kWidth<1>>(g, row, 1, add_dense_rows(g, row));
      }
      return;
    }
    const int blocks = g.out.row_count / kMostRows, rest = blocks * kMostRows;
    if (blocks > 0) multiply_rows<kMostRows, kWidth<kMostRows>>(g, 0, blocks, 0);
    if (g.out.row_count - rest == 1) multiply_rows<1, kWidth<1>>(g, rest, 1, 0);
    if (g.out.row_count - rest == 2) multiply_rows<2, kWidth<2>>(g, rest, 1, 0);
    if (g.out.row_count - rest == 3) multiply_rows<3, kWidth<3>>(g, rest, 1, 0);
  }

  static void dot(const Gemm& gemm) {
    const Gemm g = gemm;
    int row = 0;
    for (; row + kMostRows <= g.out.row_count; row += kMostRows) {
      dot_rows<kMostRows, kWidth<kMostRows>>(g, row, 0);
    }
    if (g.out.row_count - row == 1) dot_rows<1, kWidth<1>>(g, row, 0);
    if (g.out.row_count - row == 2) dot_rows<2, kWidth<2>>(g, row, 0);
    if (g.out.row_count - row == 3) dot_rows<3, kWidth<3>>(g, row, 0);
  }

 private:
  using V = Vector<S, Real>;
  static constexpr int L = kLanesOf<S, Real>;
  static constexpr int kMostRows = 4;
  // A block needs its sums, one vector for each of its columns, and one more.
  template <int kRows>
  static constexpr int kWidth = kRows == 1 ? 8 : std::min((S::kRegisters - 1) / (kRows + 1), 6);

  template <int... kLane>
  DWCONV3D_INLINE static V first_lanes(V v, int count, std::integer_sequence<int, kLane...>) {
    return V{kLane...} < static_cast<Real>(count) ? v : V{};
  }
  // Zeros in place of the other lanes, even of NaNs.
  DWCONV3D_INLINE static V first_lanes(V v, int count) {
    return first_lanes(v, count, std::make_integer_sequence<int, L>{});
  }

  template <int kDistance, int... kLane>
  DWCONV3D_INLINE static Real total(V v, std::integer_sequence<int, kLane...> lanes) {
#ifdef __clang__
    v += __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
    v += __builtin_shuffle(v, decltype(v < v){(kLane ^ kDistance)...});
#endif
    if constexpr (kDistance > 1) return total<kDistance / 2>(v, lanes);
    return v[0];
  }

  // One or two rows of `in`, if all whole vectors follow each other. Returns how many it took.
  static int add_dense_rows(const Gemm& g, int row) {
    const int count = g.whole_vectors, length = count * L;
    if (count == 0 || g.in.vectors[count - 1] != length - L ||
        g.out.vectors[count - 1] != length - L)
      return 0;
    Real* const out = static_cast<Real*>(g.out.data) + g.out.rows[row];
    for (int i = 0; i < g.in.row_count; ++i) {
      const Real* const in = static_cast<const Real*>(g.in.data) + g.in.rows[i];
      const V scalar =
          static_cast<const Real*>(g.scalars)[row * g.out.scalar_pitch + i * g.in.scalar_pitch] -
          V{};
      _Pragma("GCC unroll 4") for (int k = 0; k < length; k += L)
          store<S>(out + k, S::fma(scalar, load<S>(in + k), load<S>(out + k)));
    }
    return count;
  }

  // The `blocks` blocks from `row` on, for the vectors from `first` on.
  template <int kRows, int kVectors>
  [[gnu::noinline]] static void multiply_rows(const Gemm& g, int row, int blocks, int first) {
    for (; first + kVectors <= g.vectors; first += kVectors) {
      for (int i = 0; i < blocks; ++i) multiply_block<kRows, kVectors>(g, row + i, blocks, first);
    }
    if constexpr (kVectors > 1) {
      if (first < g.vectors) multiply_rows<kRows, (kVectors + 1) / 2>(g, row, blocks, first);
    }
  }

  template <int kRows, int kVectors>
  DWCONV3D_INLINE static void multiply_block(const Gemm& g, int row, int row_step, int first) {
    const Real* columns[kVectors];
    V sums[kRows][kVectors];
    DWCONV3D_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = static_cast<const Real*>(g.in.data) + g.in.vectors[first + v];
      asm("" : "+r"(columns[v]));  // or the compiler would add the two offsets for each load
      DWCONV3D_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = V{};
    }

    const Real* scalars = static_cast<const Real*>(g.scalars) + row * g.out.scalar_pitch;
    const int64_t pitch = row_step * g.out.scalar_pitch, step = g.in.scalar_pitch;
    const int32_t *offset = g.in.rows, *const end = offset + g.in.row_count;
    do {
      V values[kVectors];
      DWCONV3D_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = load<S>(columns[v] + *offset);
        if constexpr (kRows > 1) values[v] = keep<S>(values[v]);
      }
      DWCONV3D_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const V scalar = scalars[r * pitch] - V{};
        DWCONV3D_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = S::fma(scalar, values[v], sums[r][v]);
      }
      scalars += step;
    } while (++offset != end);

    if (first + kVectors > g.whole_vectors) {
      DWCONV3D_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int lanes = first + v < g.whole_vectors ? L : g.partial_lanes;
        DWCONV3D_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = first_lanes(sums[r][v], lanes);
      }
    }
    ptrdiff_t offsets[kVectors];
    DWCONV3D_UNROLL
    for (int v = 0; v < kVectors; ++v) offsets[v] = g.out.vectors[first + v];
    DWCONV3D_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Real* const to = static_cast<Real*>(g.out.data) + g.out.rows[row + r * row_step];
      DWCONV3D_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store<S>(to + offsets[v], load<S>(to + offsets[v]) + sums[r][v]);
    }
  }

  // The rows of `out` from `row` on, with those of `in` from `first` on.
  template <int kRows, int kOthers>
  [[gnu::noinline]] static void dot_rows(const Gemm& g, int row, int first) {
    for (; first + kOthers <= g.in.row_count; first += kOthers) {
      dot_block<kRows, kOthers>(g, row, first);
    }
    if constexpr (kOthers > 1) {
      if (first < g.in.row_count) dot_rows<kRows, (kOthers + 1) / 2>(g, row, first);
    }
  }

  template <int kRows, int kOthers>
  DWCONV3D_INLINE static void dot_block(const Gemm& g, int row, int first) {
    const Real *outs[kRows], *ins[kOthers];
    V sums[kRows][kOthers];
    DWCONV3D_UNROLL
    for (int r = 0; r < kRows; ++r) {
      outs[r] = static_cast<const Real*>(g.out.data) + g.out.rows[row + r];
      asm("" : "+r"(outs[r]));
    }
    DWCONV3D_UNROLL
    for (int k = 0; k < kOthers; ++k) {
      ins[k] = static_cast<const Real*>(g.in.data) + g.in.rows[first + k];
      asm("" : "+r"(ins[k]));
      DWCONV3D_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][k] = V{};
    }

    for (int v = 0; v < g.whole_vectors; ++v) add_products<true>(g, v, outs, ins, sums);
    for (int v = g.whole_vectors; v < g.vectors; ++v) add_products<false>(g, v, outs, ins, sums);

    Real* const scalars =
        static_cast<Real*>(g.scalars) + row * g.out.scalar_pitch + first * g.in.scalar_pitch;
    DWCONV3D_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DWCONV3D_UNROLL
      for (int k = 0; k < kOthers; ++k) {
        scalars[r * g.out.scalar_pitch + k * g.in.scalar_pitch] +=
            total<L / 2>(sums[r][k], std::make_integer_sequence<int, L>{});
      }
    }
  }

  template <bool kWhole, int kRows, int kOthers>
  DWCONV3D_INLINE static void add_products(const Gemm& g, int v, const Real* const (&outs)[kRows],
                                           const Real* const (&ins)[kOthers],
                                           V (&sums)[kRows][kOthers]) {
    V others[kOthers];
    DWCONV3D_UNROLL
    for (int k = 0; k < kOthers; ++k) {
      others[k] = load<S>(ins[k] + g.in.vectors[v]);
      if constexpr (!kWhole) others[k] = first_lanes(others[k], g.partial_lanes);
      if constexpr (kRows > 1) others[k] = keep<S>(others[k]);
    }
    DWCONV3D_UNROLL
    for (int r = 0; r < kRows; ++r) {
      V value = load<S>(outs[r] + g.out.vectors[v]);
      value = keep<S>(kWhole ? value : first_lanes(value, g.partial_lanes));
      DWCONV3D_UNROLL
      for (int k = 0; k < kOthers; ++k) sums[r][k] = S::fma(value, others[k], sums[r][k]);
    }
  }
};

}  // namespace dwconv3d::cpu
