// AVX-512 F, BW, DQ and VL. simd/portable.h documents the members.
#pragma once

#include "cpu/simd/prelude.h"

namespace dwconv3d::cpu {

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr bool kHasMasks = true;

  using Floats = float __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Shorts = long long __attribute__((vector_size(32)));

  DWCONV3D_INLINE static Floats fma(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }
  DWCONV3D_INLINE static Doubles fma(Doubles a, Doubles b, Doubles c) {
    return _mm512_fmadd_pd(a, b, c);
  }

  DWCONV3D_INLINE static Floats from_bfloat16(Shorts v) {
    const Words spread = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return Floats(
        _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(spread), _mm512_castsi256_si512(v)));
  }
  DWCONV3D_INLINE static Shorts upper_halves(Words v) {
    const Words odd = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x40004 + 0x30001;
    const __m512i gathered = _mm512_permutexvar_epi16(__m512i(odd), __m512i(v));
    return Shorts{gathered[0], gathered[1], gathered[2], gathered[3]};
  }
  // The all-lanes mask costs nothing, and avoids false warnings from GCC 12's unmasked forms.
  DWCONV3D_INLINE static Floats from_half(Shorts v) { return _mm512_maskz_cvtph_ps(0xffff, v); }
  DWCONV3D_INLINE static Shorts to_half(Floats v) {
    return _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }

  DWCONV3D_INLINE static void load_first(const void* from, int count, Floats& v) {
    v = _mm512_maskz_loadu_ps(mask(count), from);
  }
  DWCONV3D_INLINE static void load_first(const void* from, int count, Shorts& v) {
    v = _mm256_maskz_loadu_epi16(mask(count), from);
  }
  DWCONV3D_INLINE static void store_first(void* to, int count, Floats v) {
    _mm512_mask_storeu_ps(to, mask(count), v);
  }
  DWCONV3D_INLINE static void store_first(void* to, int count, Shorts v) {
    _mm256_mask_storeu_epi16(to, mask(count), v);
  }

 private:
  DWCONV3D_INLINE static __mmask16 mask(int count) { return (1U << count) - 1; }
};

}  // namespace dwconv3d::cpu
