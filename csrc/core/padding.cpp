#include "core/padding.h"

namespace dwconv3d {

PaddedCopy padded_copy(const Problem& problem) {
  const bool channels_last = problem.layout == Layout::kNDHWC;
  PaddedCopy copy{.outer = problem.batch * (channels_last ? 1 : problem.channels),
                  .inner = channels_last ? problem.channels : 1,
                  .axes = {}};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes[a];
    const bool is_copied = axis.mode != PaddingMode::kZeros;
    copy.axes[a] = {static_cast<int>(axis.input), static_cast<int>(is_copied ? axis.padding : 0),
                    static_cast<int>(is_copied ? axis.padding_after() : 0), axis.mode};
  }
  return copy;
}

Problem on_padded_copy(Problem problem) {
  for (Axis& axis : problem.axes) {
    if (axis.mode == PaddingMode::kZeros) continue;
    axis.input += axis.padding + axis.padding_after();
    axis.padding = 0;
    axis.mode = PaddingMode::kZeros;
  }
  return problem;
}

}  // namespace dwconv3d
