// What a call asks of a back end: sizes, types and pointers, with no framework in sight.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>

#include "core/dtype.h"

namespace dwconv3d {

enum class Layout : uint8_t { kNCDHW, kNDHWC };

constexpr const char* name(Layout layout) { return layout == Layout::kNCDHW ? "NCDHW" : "NDHWC"; }

// What lies outside the input of a plain convolution. The operators' codes are the first four. With
// kState, the padding before D is a tensor of its own, and there is none after.
enum class PaddingMode : uint8_t { kZeros, kReplicate, kReflect, kCircular, kState };

// One spatial axis. Tap t joins position o on the coarse side with position
// `o * stride + t * dilation - padding` on the fine side, where both exist. The fine side is the
// input of a plain convolution and the output of a transposed one.
struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;                     // before
  PaddingMode mode = PaddingMode::kZeros;  // zeros wherever no tap meets padding

  // As much as the last window of a plain convolution reads.
  int64_t padding_after() const {
    return std::max<int64_t>((output - 1) * stride + (kernel - 1) * dilation + 1 - padding - input,
                             0);
  }
  auto operator<=>(const Axis&) const = default;
};

// Filter `c * multiplier + j` joins input channel c with the output channel of its own index.
// Activations are dense in `layout`; weights are dense as (filter, kD, kH, kW).
struct Problem {
  int64_t batch = 1;
  int64_t channels = 1;
  int64_t multiplier = 1;
  std::array<Axis, 3> axes{};  // D, H, W
  bool transposed = false;
  Layout layout = Layout::kNCDHW;
  DType dtype = DType::kFloat32;
  // Of weight, bias and their gradients: `dtype`, or float32 beside a 16-bit `dtype`. Kernels then
  // round the parameters to `dtype` on load, and store their gradients unrounded.
  DType parameter_dtype = DType::kFloat32;

  int64_t filters() const { return channels * multiplier; }
  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  std::array<int64_t, 3> size(bool output) const {
    if (output) return {axes[0].output, axes[1].output, axes[2].output};
    return {axes[0].input, axes[1].input, axes[2].input};
  }
  int64_t input_volume() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t output_volume() const { return axes[0].output * axes[1].output * axes[2].output; }
  bool pads_with_zeros() const {
    return std::ranges::all_of(axes,
                               [](const Axis& axis) { return axis.mode == PaddingMode::kZeros; });
  }
  auto operator<=>(const Problem&) const = default;
};

struct GradientMask {
  bool input = true;
  bool weight = true;
  bool bias = true;

  auto operator<=>(const GradientMask&) const = default;
};

// Pointers are aligned to their element and no further. Outputs arrive uninitialised.
struct ForwardArgs {
  const void* input = nullptr;
  const void* weight = nullptr;
  const void* bias = nullptr;  // may be null
  void* output = nullptr;
  const void* state = nullptr;  // shaped like the input, but as deep as the padding before D
};

// A null gradient is not wanted. `input` may be null without `grad_weight`, and `weight` without
// `grad_input`.
struct BackwardArgs {
  const void* grad_output = nullptr;
  const void* input = nullptr;
  const void* weight = nullptr;
  void* grad_input = nullptr;
  void* grad_weight = nullptr;
  void* grad_bias = nullptr;

  GradientMask mask() const {
    return {grad_input != nullptr, grad_weight != nullptr, grad_bias != nullptr};
  }
};

}  // namespace dwconv3d
