// Packing and unpacking. The unit of work is a chunk: L values of a Transfer's index i with all
// their phases. Small steps are sorted into phases by shuffles; any other step goes through square
// transposes, L phases at a time.
#pragma once

#include "cpu/simd/memory.h"
#include "cpu/simd/shuffle.h"
#include "cpu/tiled/kernels/interface.h"
#include "cpu/tiled/kernels/strided.h"

namespace dwconv3d::cpu {

// The two directions share their loops. Const T packs, const Scratch unpacks.
template <typename S, typename T, typename Scratch>
class Copier {
 public:
  static void run(const Transfer& transfer, T* tensor, const T* end, Scratch* scratch) {
    tensor += transfer.offset;
    scratch += transfer.position;
    switch (transfer.shuffled_step()) {
      case 1:
        return interleaved<1>(transfer, tensor, end, scratch);
      case 2:
        return interleaved<2>(transfer, tensor, end, scratch);
      case 3:
        return interleaved<3>(transfer, tensor, end, scratch);
      case 4:
        return interleaved<4>(transfer, tensor, end, scratch);
      case 6:
        return interleaved<6>(transfer, tensor, end, scratch);
      case 8:
        return interleaved<8>(transfer, tensor, end, scratch);
      default:
        if constexpr (kPacks) {
          if (transfer.phase_positions) return transposed<true>(transfer, tensor, end, scratch);
        }
        return transposed<false>(transfer, tensor, end, scratch);
    }
  }

 private:
  using Floats = typename S::Floats;
  static constexpr int L = S::kLanes;
  static constexpr bool kPacks = std::is_const_v<T>;

  static constexpr bool kIsBFloat16 = std::is_same_v<const T, const BFloat16>;
  using Words = typename S::Words;

  // Pairs of bfloat16, as they are.
  DWCONV3D_INLINE static void move_pairs(T* tensor, Floats& v) {
    if constexpr (kPacks) {
      std::memcpy(&v, tensor, sizeof(v));
    } else {
      std::memcpy(tensor, &v, sizeof(v));
    }
  }

  // Between N vectors' worth of consecutive elements and their N phases.
  template <int N>
  DWCONV3D_INLINE static void move_phases(T* tensor, Floats (&phases)[N]) {
    constexpr bool kPairs = kIsBFloat16 && N % 2 == 0;
    constexpr int kVectors = kPairs ? N / 2 : N;
    Floats v[kVectors];
    if constexpr (!kPacks) {
      DWCONV3D_UNROLL
      for (int p = 0; p < kVectors; ++p) {
        v[p] = kPairs ? join_pairs<S>(phases[2 * p % N], phases[(2 * p + 1) % N]) : phases[p];
      }
      interleave<S>(v);
    }
    DWCONV3D_UNROLL
    for (int p = 0; p < kVectors; ++p) {
      kPairs ? move_pairs(tensor + 2 * p * L, v[p])
             : move<S, true>(tensor + p * L, L, nullptr, v[p]);
    }
    if constexpr (kPacks) {
      deinterleave<S>(v);
      DWCONV3D_UNROLL
      for (int p = 0; p < kVectors; ++p) {
        if constexpr (kPairs) split_pairs<S>(v[p], phases[2 * p], phases[2 * p + 1]);
        if constexpr (!kPairs) phases[p] = v[p];
      }
    }
  }

  // Packing keeps only the lanes in `masks`, if it has any.
  template <int N>
  DWCONV3D_INLINE static void chunk(T* tensor, Scratch* scratch, int64_t pitch,
                                    const Words* masks = nullptr) {
    Floats v[N];
    DWCONV3D_UNROLL
    for (int p = 0; p < N && !kPacks; ++p) v[p] = load<S>(scratch + p * pitch);
    move_phases<N>(tensor, v);
    if constexpr (kPacks) {
      DWCONV3D_UNROLL
      for (int p = 0; p < N; ++p) {
        store<S>(scratch + p * pitch, masks ? Floats(Words(v[p]) & masks[p]) : v[p]);
      }
    }
  }

  // It touches no other element of the tensor.
  template <int N>
  [[gnu::noinline]] static void partial_chunk(T* tensor, int elements, const T* end,
                                              Scratch* scratch, int64_t pitch) {
    Floats v[N] = {};
    if constexpr (!kPacks) {
      DWCONV3D_UNROLL
      for (int p = 0; p < N; ++p) v[p] = load<S>(scratch + p * pitch);
      interleave<S>(v);
    }
    DWCONV3D_UNROLL
    for (int p = 0; p < N; ++p) {
      if (elements > p * L) move<S, false>(tensor + p * L, lanes_of(elements - p * L), end, v[p]);
    }
    if constexpr (kPacks) {
      deinterleave<S>(v);
      DWCONV3D_UNROLL
      for (int p = 0; p < N; ++p) store<S>(scratch + p * pitch, v[p]);
    }
  }

  // A row's last chunk is moved whole if it can be. Packing masks what lies beyond the row, and
  // unpacking overshoots into rows that it has yet to write.
  template <int N>
  [[gnu::noinline]] static void interleaved(const Transfer& t, T* tensor, const T* end,
                                            Scratch* scratch) {
    const int64_t elements = (t.lanes - 1) * N + t.last_phases;
    const int64_t whole = elements / (N * L) * (N * L);
    const auto rest = static_cast<int>(elements - whole);
    const int64_t chunk_pitch = t.chunk_pitch, phase_pitch = t.phase_pitch;
    const Loop rows = t.inner;
    Words masks[N];
    DWCONV3D_UNROLL
    for (int p = 0; p < N; ++p) masks[p] = first_lanes<S>((rest + N - 1 - p) / N);

    for (int64_t a = 0; a < t.outer.count; ++a) {
      T* row = tensor + a * t.outer.stride;
      Scratch* const first = scratch + a * t.outer.pitch;
      const T* const limit =
          kPacks ? end : row + (rows.stride == elements ? rows.count * elements : 0);
      for (int64_t b = 0; b < rows.count; ++b) {
        T* from = row + b * rows.stride;
        Scratch* to = first + b * rows.pitch;
        for (T* const stop = from + whole; from != stop; from += N * L, to += chunk_pitch) {
          chunk<N>(from, to, phase_pitch);
        }
        if (rest == 0) continue;
        if (limit - from >= N * L) [[likely]] {
          chunk<N>(from, to, phase_pitch, masks);
        } else {
          partial_chunk<N>(from, rest, end, to, phase_pitch);
        }
      }
    }
  }

  // Where the phases of a chunk lie in scratch.
  template <bool kListed>
  struct Phases {
    Scratch* first;
    int64_t pitch;
    const int32_t* positions;

    DWCONV3D_INLINE Scratch* at(int64_t p) const {
      return first + (kListed ? positions[p] : p * pitch);
    }
  };

  // L rows of the tensor, for L phases from `p` on, or for 2 L as pairs.
  template <bool kPairs, typename Where>
  DWCONV3D_INLINE static void square(T* tensor, Pitch& step, const Where& phases, int64_t p) {
    Floats v[L];
    if constexpr (!kPacks) {
      DWCONV3D_UNROLL
      for (int i = 0; i < L; ++i) {
        v[i] = kPairs
                   ? join_pairs<S>(load<S>(phases.at(p + 2 * i)), load<S>(phases.at(p + 2 * i + 1)))
                   : load<S>(phases.at(p + i));
      }
      transpose<S>(v);
    }
    Strided<S, T> rows(reinterpret_cast<typename Strided<S, T>::Byte*>(tensor + p), step);
    DWCONV3D_UNROLL
    for (int i = 0; i < L; ++i) {
      kPairs ? move_pairs(rows.at(i), v[i]) : move<S, true>(rows.at(i), L, nullptr, v[i]);
    }
    if constexpr (kPacks) {
      transpose<S>(v);
      DWCONV3D_UNROLL
      for (int i = 0; i < L; ++i) {
        Floats odd;
        if constexpr (kPairs) split_pairs<S>(v[i], v[i], odd);
        store<S>(phases.at(p + (kPairs ? 2 * i : i)), v[i]);
        if constexpr (kPairs) store<S>(phases.at(p + 2 * i + 1), odd);
      }
    }
  }

  // `lanes` rows of the tensor, `count` long, but `last_count` for the last of them.
  template <typename Where>
  DWCONV3D_INLINE static void partial_square(T* tensor, int64_t step, int lanes, int count,
                                             int last_count, const T* end, const Where& phases,
                                             int64_t p) {
    Floats v[L];
    if constexpr (!kPacks) {
      DWCONV3D_UNROLL
      for (int i = 0; i < L; ++i) v[i] = i < count ? load<S>(phases.at(p + i)) : Floats{};
      transpose<S>(v);
    }
    DWCONV3D_UNROLL
    for (int i = 0; i < L; ++i) {
      if constexpr (kPacks) v[i] = Floats{};
      if (i < lanes)
        move<S, false>(tensor + i * step + p, i + 1 < lanes ? count : last_count, end, v[i]);
    }
    if constexpr (kPacks) {
      transpose<S>(v);
      DWCONV3D_UNROLL
      for (int i = 0; i < L; ++i) {
        if (i < count) store<S>(phases.at(p + i), v[i]);
      }
    }
  }

  DWCONV3D_INLINE static int lanes_of(int64_t left) {
    return static_cast<int>(left < 0 ? 0 : (left < L ? left : L));
  }

  template <bool kListed>
  [[gnu::noinline]] static void transposed(const Transfer& transfer, T* tensor, const T* end,
                                           Scratch* scratch) {
    const Transfer t = transfer;  // a copy, which stores cannot alias
    Pitch step{t.step * ptrdiff_t{sizeof(T)}};
    for (int64_t a = 0; a < t.outer.count; ++a) {
      for (int64_t b = 0; b < t.inner.count; ++b) {
        for (int64_t i = 0; i < t.lanes; i += L) {
          T* const rows = tensor + a * t.outer.stride + b * t.inner.stride + i * t.step;
          const Phases<kListed> phases{
              scratch + a * t.outer.pitch + b * t.inner.pitch + i / L * t.chunk_pitch,
              t.phase_pitch, t.phase_positions};
          const int lanes = lanes_of(t.lanes - i);
          const int64_t last_phases = i + L < t.lanes ? t.phases : t.last_phases;
          int64_t p = 0;
          if (lanes == L && last_phases >= L) {
            for (; kIsBFloat16 && p + 2 * L <= last_phases; p += 2 * L)
              square<kIsBFloat16>(rows, step, phases, p);
            // The last square overlaps the one before it.
            for (; p < last_phases; p += L) {
              p = std::min(p, last_phases - L);
              square<false>(rows, step, phases, p);
            }
          }
          for (; p < t.phases; p += L) {
            partial_square(rows, t.step, lanes, lanes_of(t.phases - p), lanes_of(last_phases - p),
                           end, phases, p);
          }
        }
      }
    }
  }
};

template <typename S, typename T>
void pack(const Transfer& transfer, const void* tensor, const void* end, float* scratch) {
  Copier<S, const T, float>::run(transfer, static_cast<const T*>(tensor),
                                 static_cast<const T*>(end), scratch);
}

template <typename S, typename T>
void unpack(const Transfer& transfer, void* tensor, const float* scratch) {
  Copier<S, T, const float>::run(transfer, static_cast<T*>(tensor), nullptr, scratch);
}

template <typename S>
void copy_rows(const float* from, float* to, int64_t rows, int64_t pitch, int64_t length) {
  const int64_t end = rows * pitch;
  if (length == 1) {
    for (int64_t row = 0; row != end; row += pitch) to[row] = from[row];
    return;
  }
  for (int64_t i = 0; i < length; i += S::kLanes) {
    for (int64_t row = 0; row != end; row += pitch) store<S>(to + row + i, load<S>(from + row + i));
  }
}

}  // namespace dwconv3d::cpu
