// A pass over a problem, in one form for both back ends and all four directions.
//
// A pass reads a source (x, or dy) and writes a result (y, or dx). Towards the coarse side it is a
// correlation with the layer's stride. Towards the fine side it is one with the flipped kernel, and
// the layer's stride becomes an input dilation.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/padding.h"

namespace dwconv3d {

// Tap t joins result r with source s where
//   s * input_dilation == r * stride + t * dilation - pad.
// At most one of `stride` and `input_dilation` exceeds 1. `pad` may be negative.
//
// Sources outside the tensor are padding in `mode`. In dx, it is the results outside that were
// padding, and they are folded: added to those that they repeat. A whole circular axis needs no
// folding, since its dx is the circular correlation of dy.
template <typename Index>
struct PassAxis {
  Index sources = 1;
  Index results = 1;
  Index taps = 1;
  Index stride = 1;
  Index input_dilation = 1;
  Index dilation = 1;
  Index pad = 0;
  Index first_tap = 0;  // tap t is element first_tap + t * tap_step of the layer's kernel
  Index tap_step = 1;   // -1 for a flipped kernel
  PaddingMode mode = PaddingMode::kZeros;
  bool folds = false;

  constexpr bool maps_sources() const { return mode != PaddingMode::kZeros && !folds; }
  constexpr Index source_behind(Index source) const {
    return folds ? source : element_behind(source, sources, mode);
  }
  // The sources outside the tensor that windows reach.
  constexpr Index sources_before() const { return std::max<Index>(pad, 0) / input_dilation; }
  constexpr Index sources_after() const {
    const Index last = floor_div((results - 1) * stride + span() - 1 - pad, input_dilation);
    return std::max<Index>(last - (sources - 1), 0);
  }
  // The results outside the tensor that are folded into it.
  constexpr Index folded_before() const { return folds ? span() - 1 - pad : 0; }
  constexpr Index folded_after() const {
    return folds ? std::max<Index>((sources - 1) * input_dilation + pad + 1 - results, 0) : 0;
  }
  // Whether a result's own window holds every source that the padding brings to it.
  constexpr bool repeats_within_windows() const {
    const Index most = folds ? std::max(folded_before(), folded_after())
                             : std::max(sources_before(), sources_after());
    return mode != PaddingMode::kCircular &&
           most * (mode == PaddingMode::kReflect ? 2 : 1) < span();
  }

  constexpr Index span() const { return (taps - 1) * dilation + 1; }
  constexpr bool is_unstrided() const { return stride == 1 && input_dilation == 1; }
  constexpr bool is_identity() const {
    return taps == 1 && is_unstrided() && pad == 0 && results == sources;
  }

  // Without the outer taps that only ever meet zeros. One tap always stays.
  constexpr PassAxis cropped() const {
    if (mode != PaddingMode::kZeros) return *this;
    const Index first =
        std::clamp<Index>(ceil_div(pad - (results - 1) * stride, dilation), 0, taps - 1);
    const Index last =
        std::clamp(floor_div((sources - 1) * input_dilation + pad, dilation), first, taps - 1);
    PassAxis axis = *this;
    axis.taps = last - first + 1;
    axis.pad -= first * dilation;
    axis.first_tap += first * tap_step;
    if (axis.taps == 1) axis.dilation = 1;
    return axis;
  }
};

// Axis `a` (0 is D) of the pass from x to y, or else of that from dy to dx.
template <typename Index>
constexpr PassAxis<Index> pass_axis(const Problem& problem, int a, bool from_input) {
  const Axis& layer = problem.axes[a];
  PassAxis<Index> axis{.sources = static_cast<Index>(from_input ? layer.input : layer.output),
                       .results = static_cast<Index>(from_input ? layer.output : layer.input),
                       .taps = static_cast<Index>(layer.kernel),
                       .stride = static_cast<Index>(layer.stride),
                       .dilation = static_cast<Index>(layer.kernel > 1 ? layer.dilation : 1),
                       .pad = static_cast<Index>(layer.padding),
                       .mode = layer.mode};
  if (from_input == problem.transposed) {
    std::swap(axis.stride, axis.input_dilation);
    axis.pad = axis.span() - 1 - axis.pad;
    axis.first_tap = axis.taps - 1;
    axis.tap_step = -1;
    const bool wraps =
        layer.mode == PaddingMode::kCircular && layer.output * layer.stride == layer.input;
    axis.folds = layer.mode != PaddingMode::kZeros && !wraps;
  }
  return axis;
}

// Of a dense activation tensor, in elements.
struct Strides {
  int64_t sample = 0;
  int64_t channel = 0;
  std::array<int64_t, 3> axes{};  // D, H, W
};

constexpr Strides dense_strides(Layout layout, int64_t channels,
                                const std::array<int64_t, 3>& size) {
  const bool channels_last = layout == Layout::kNDHWC;
  Strides strides;
  int64_t step = channels_last ? channels : 1;
  for (int a = 2; a >= 0; --a) {
    strides.axes[a] = step;
    step *= size[a];
  }
  strides.channel = channels_last ? 1 : step;
  strides.sample = channels_last ? step : step * channels;
  return strides;
}

}  // namespace dwconv3d
