// AVX2 with FMA and F16C. simd/portable.h documents the members.
#pragma once

#include "cpu/simd/prelude.h"

namespace dwconv3d::cpu {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  static constexpr bool kHasMasks = false;  // none for 16 bits, and slow stores before Zen 4

  using Floats = float __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Shorts = long long __attribute__((vector_size(16)));

  DWCONV3D_INLINE static Floats fma(Floats a, Floats b, Floats c) {
#ifdef __clang__
    return _mm256_fmadd_ps(a, b, c);
#else
    // GCC would overwrite a dead factor in place of the sum, and then need spare registers.
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "xm"(b));
    return c;
#endif
  }
  DWCONV3D_INLINE static Doubles fma(Doubles a, Doubles b, Doubles c) {
#ifdef __clang__
    return _mm256_fmadd_pd(a, b, c);
#else
    asm volatile("vfmadd231pd %2, %1, %0" : "+x"(c) : "x"(a), "xm"(b));
    return c;
#endif
  }

  // The broadcast is part of a load, which leaves one shuffle in place of a widening and a shift.
  DWCONV3D_INLINE static Floats from_bfloat16(Shorts v) {
    constexpr Words kUpperHalves{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
    return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(v), __m256i(kUpperHalves)));
  }
  DWCONV3D_INLINE static Shorts upper_halves(Words v) {
    const auto lower = __m256i(v >> 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(lower), _mm256_extracti128_si256(lower, 1));
  }
  DWCONV3D_INLINE static Floats from_half(Shorts v) { return _mm256_cvtph_ps(v); }
  DWCONV3D_INLINE static Shorts to_half(Floats v) {
    return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  }
};

}  // namespace dwconv3d::cpu
