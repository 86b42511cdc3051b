// Conversions of single elements.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/problem.h"

namespace dwconv3d::cpu {

inline float widen(float value) { return value; }
inline double widen(double value) { return value; }
inline float widen(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

inline float widen(Half value) {
  const uint32_t magnitude = value.bits & 0x7fffU;
  uint32_t bits = (magnitude << 13) + (112U << 23);
  if (magnitude >= 0x7c00) bits |= 0x7f800000;
  if (magnitude < 0x400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(bits | (uint32_t{value.bits & 0x8000U} << 16));
}

// Narrowing rounds to the nearest, ties to even, and keeps NaN and subnormals.

inline void narrow(float value, BFloat16& out) {
  const auto bits = std::bit_cast<uint32_t>(value);
  out.bits = std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

inline void narrow(float value, Half& out) {
  const float size = std::fabs(value);
  const auto bits = std::bit_cast<uint32_t>(size);
  uint32_t magnitude = (bits - (112U << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats just above one half are spaced as float16's subnormals are, so the addition rounds.
  if (size < 0x1p-14F) magnitude = std::bit_cast<uint32_t>(size + 0.5F) - 0x3f000000;
  if (size >= 65520.0F) magnitude = 0x7c00;
  if (std::isnan(value)) magnitude = 0x7e00;
  out.bits = magnitude | (std::signbit(value) ? 0x8000 : 0);
}

inline void narrow(double value, double& out) { out = value; }
inline void narrow(double value, float& out) { out = static_cast<float>(value); }

// An inexact float is given an odd last bit, so that rounding it again equals rounding once.
template <typename T>
  requires(sizeof(T) == 2)
void narrow(double value, T& out) {
  const auto nearest = static_cast<float>(value);
  auto bits = std::bit_cast<uint32_t>(nearest);
  if (std::isfinite(nearest) && nearest != value) {
    bits = (bits - (std::fabs(nearest) > std::fabs(value) ? 1 : 0)) | 1;
  }
  narrow(std::bit_cast<float>(bits), out);
}

inline double load_element(const void* data, DType dtype, int64_t index) {
  return with_type(
      dtype, [&]<typename T>(T) -> double { return widen(static_cast<const T*>(data)[index]); });
}

inline void store_element(void* data, DType dtype, int64_t index, double value) {
  with_type(dtype, [&]<typename T>(T) { narrow(value, static_cast<T*>(data)[index]); });
}

}  // namespace dwconv3d::cpu
