// Four lanes in the compiler's vector extensions: NEON on AArch64, SSE2 on baseline x86-64.
#pragma once

#include "cpu/simd/prelude.h"

namespace dwconv3d::cpu {

struct Portable {
  static constexpr int kLanes = 4;
#ifdef __aarch64__
  static constexpr int kRegisters = 32;
#else
  static constexpr int kRegisters = 16;
#endif
  // Whether there are `load_first` and `store_first`, for the first lanes of a vector.
  static constexpr bool kHasMasks = false;

  using Floats = float __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Shorts = uint16_t __attribute__((vector_size(8)));

  // Between 16 bits a lane and the upper halves of 32.
  DWCONV3D_INLINE static Floats from_bfloat16(Shorts v) {
    return Floats(__builtin_convertvector(v, Words) << 16);
  }
  DWCONV3D_INLINE static Shorts upper_halves(Words v) {
    return __builtin_convertvector(v >> 16, Shorts);
  }

#ifdef __aarch64__
  DWCONV3D_INLINE static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  DWCONV3D_INLINE static Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
  DWCONV3D_INLINE static Floats from_half(Shorts v) { return vcvt_f32_f16(float16x4_t(v)); }
  DWCONV3D_INLINE static Shorts to_half(Floats v) { return Shorts(vcvt_f16_f32(v)); }
#else
  DWCONV3D_INLINE static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  DWCONV3D_INLINE static Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }

  // These two are the conversions of scalar.h, with selects for branches.
  DWCONV3D_INLINE static Floats from_half(Shorts v) {
    using Ints = int32_t __attribute__((vector_size(16)));
    const Words word = __builtin_convertvector(v, Words), magnitude = word & 0x7fff;
    const Floats subnormal = __builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24F;
    Words bits = (magnitude << 13) + (112U << 23);
    bits = magnitude >= 0x7c00 ? bits | 0x7f800000 : bits;
    bits = magnitude < 0x400 ? Words(subnormal) : bits;
    return Floats(bits | ((word & 0x8000) << 16));
  }

  DWCONV3D_INLINE static Shorts to_half(Floats v) {
    const Words bits = Words(v) & 0x7fffffff;
    const auto size = Floats(bits);
    Words magnitude = (bits - (112U << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
    magnitude = size < 0x1p-14F ? Words(size + 0.5F) - 0x3f000000 : magnitude;
    magnitude = size >= 65520.0F ? Words{} + 0x7c00 : magnitude;
    magnitude = bits > 0x7f800000 ? Words{} + 0x7e00 : magnitude;
    return upper_halves((magnitude << 16) | (Words(v) & 0x80000000));
  }
#endif
};

}  // namespace dwconv3d::cpu
