// Padding other than zeros: which elements it repeats, and the padded copy for kernels that cannot
// read through it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.h"

namespace dwconv3d {

// The element that stands at `index` of an axis. It lies outside the axis for zeros, for the state,
// and beyond the most padding that the mode allows.
template <typename Index>
constexpr Index element_behind(Index index, Index size, PaddingMode mode) {
  // Without branches, as kernels ask in their loops.
  const bool replicates = mode == PaddingMode::kReplicate, reflects = mode == PaddingMode::kReflect;
  const Index slope = replicates ? 0 : reflects ? -1 : 1;
  const Index before = mode == PaddingMode::kCircular ? size : 0;
  const Index after = (1 - slope) * (size - 1) - before;
  return index >= 0 && index < size ? index : slope * index + (index < 0 ? before : after);
}

// An axis of a padded copy, whose positions count from the start of the padding.
struct PaddedAxis {
  int size = 1;  // without the padding
  int before = 0;
  int after = 0;
  PaddingMode mode = PaddingMode::kZeros;

  constexpr int padded() const { return before + size + after; }
  constexpr int element(int position) const {
    return element_behind(position - before, size, mode);
  }

  // The first position from `from` on that holds the element, or -1.
  constexpr int next_position(int element, int from) const {
    if (mode == PaddingMode::kReplicate) {
      const int first = element == 0 ? 0 : before + element;
      const int last = element == size - 1 ? padded() - 1 : before + element;
      return from <= last ? std::max(from, first) : -1;
    }
    const bool reflects = mode == PaddingMode::kReflect;
    const int low = before + (reflects ? -element : element - size);
    const int high = before + (reflects ? 2 * (size - 1) - element : element + size);
    if (from <= low) return low;
    if (from <= before + element) return before + element;
    return from <= high && high < padded() ? high : -1;
  }

  constexpr bool repeats(int element) const {
    return next_position(element, next_position(element, 0) + 1) >= 0;
  }
};

// An input and its padded copy, both as [outer][D][H][W][inner]. Zeros stay implicit.
struct PaddedCopy {
  int64_t outer = 1;
  int64_t inner = 1;
  PaddedAxis axes[3];

  constexpr int64_t elements() const {
    return outer * inner * axes[0].padded() * axes[1].padded() * axes[2].padded();
  }
};

PaddedCopy padded_copy(const Problem& problem);

// The same convolution, of the padded copy.
Problem on_padded_copy(Problem problem);

}  // namespace dwconv3d
