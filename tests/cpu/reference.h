// A layer as its definition gives it: one loop over every product.
#pragma once

#include <cstdlib>
#include <utility>
#include <vector>

#include "core/pass.h"

namespace dwconv3d::cpu::testing {

// What `index` of the fine side stands for, which for zeros lies outside it.
inline int64_t repeated(const Axis& axis, int64_t index) {
  const int64_t last = axis.input - 1;
  if (axis.mode == PaddingMode::kReplicate) return std::clamp<int64_t>(index, 0, last);
  if (axis.mode == PaddingMode::kReflect) return last - std::abs(last - std::abs(index));
  return axis.mode == PaddingMode::kCircular ? floor_mod(index, axis.input) : index;
}

// With the state as the first planes of the input.
inline Problem joined_with_state(Problem problem) {
  Axis& depth = problem.axes[0];
  if (depth.mode != PaddingMode::kState) return problem;
  depth.input += std::exchange(depth.padding, 0);
  depth.mode = PaddingMode::kZeros;
  return problem;
}

// Calls `f(index in x, index in the weight, index in y)`.
template <typename F>
void for_each_product(const Problem& p, const F& f) {
  const Strides in = dense_strides(p.layout, p.channels, p.size(false));
  const Strides out = dense_strides(p.layout, p.filters(), p.size(true));
  std::array<std::vector<std::array<int64_t, 3>>, 3> terms;
  for (int64_t a = 2, tap_pitch = 1; a >= 0; tap_pitch *= p.axes[a--].kernel) {
    const Axis& axis = p.axes[a];
    for (int64_t coarse = 0; coarse < (p.transposed ? axis.input : axis.output); ++coarse) {
      for (int64_t tap = 0; tap < axis.kernel; ++tap) {
        const int64_t fine =
            repeated(axis, coarse * axis.stride + tap * axis.dilation - axis.padding);
        if (fine < 0 || fine >= (p.transposed ? axis.output : axis.input)) continue;
        terms[a].push_back({(p.transposed ? coarse : fine) * in.axes[a], tap * tap_pitch,
                            (p.transposed ? fine : coarse) * out.axes[a]});
      }
    }
  }
  for (int64_t index = 0; index < p.batch * p.filters(); ++index) {
    const int64_t n = index / p.filters(), filter = index % p.filters();
    const int64_t x = n * in.sample + filter / p.multiplier * in.channel;
    const int64_t weight = filter * p.taps(), y = n * out.sample + filter * out.channel;
    for (const auto& d : terms[0]) {
      for (const auto& h : terms[1]) {
        for (const auto& w : terms[2]) {
          f(x + d[0] + h[0] + w[0], weight + d[1] + h[1] + w[1], y + d[2] + h[2] + w[2]);
        }
      }
    }
  }
}

// Of an element of y.
inline int64_t filter_of(const Problem& p, int64_t index) {
  return (p.layout == Layout::kNDHWC ? index : index / p.output_volume()) % p.filters();
}

}  // namespace dwconv3d::cpu::testing
