// Long sums, for the weight and bias gradients.
#pragma once

#include "cpu/simd/memory.h"

namespace dwconv3d::cpu {

// A tile that owns dy beyond every window may have rows of any length, and any number of them.
template <typename S>
void add_rows(const float* data, int64_t rows, int64_t pitch, int64_t length, float* sum) {
  constexpr int64_t kChain = 64;
  typename S::Floats total{}, recent{};
  int64_t parts = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < length;) {
      // A sum for each piece of a row keeps the chains short, and lets the processor overlap them.
      typename S::Floats part{};
      const int64_t end = length < i + kChain * S::kLanes ? length : i + kChain * S::kLanes;
      for (; i < end; i += S::kLanes) part += load<S>(data + row * pitch + i);
      recent += part;
      if (++parts % kChain != 0) continue;
      const auto before = total;
      total += recent;
      recent -= total - before;
    }
  }
  store<S>(sum, load<S>(sum) + (total + recent));
}

// Kahan's summation, with the partial sum as its compensation term.
template <typename S, typename Real>
void fold(void* partial_sums, void* total_sums, int64_t length) {
  auto* const partials = static_cast<Real*>(partial_sums);
  auto* const totals = static_cast<Real*>(total_sums);
  for (int64_t i = 0; i < length; i += kLanesOf<S, Real>) {
    const auto partial = load<S>(partials + i), before = load<S>(totals + i);
    const auto after = before + partial;
    store<S>(totals + i, after);
    // Past an infinity there is nothing to compensate, and the difference would be a NaN.
    store<S>(partials + i, after * 0 == 0 ? partial - (after - before) : Vector<S, Real>{});
  }
}

}  // namespace dwconv3d::cpu
