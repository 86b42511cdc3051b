// The element types, and the step from a run-time dtype to a C++ type.
#pragma once

#include <array>
#include <cstdint>

namespace dwconv3d {

enum class DType : uint8_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

// Storage only: each back end has its own conversions.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls `body` with a value of the C++ type of `dtype`.
template <typename Body>
constexpr decltype(auto) with_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat64) return body(double{});
  if (dtype == DType::kFloat16) return body(Half{});
  return body(BFloat16{});
}

constexpr int element_bytes(DType dtype) {
  return with_type(dtype, [](auto element) { return static_cast<int>(sizeof element); });
}

constexpr const char* name(DType dtype) {
  constexpr std::array kNames{"float32", "float64", "float16", "bfloat16"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace dwconv3d
