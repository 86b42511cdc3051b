// The launchers of the kernels that make a padded copy of x, and fold a padded dx.
#pragma once

#include "core/padding.h"
#include "cuda/common/params.h"

namespace dwconv3d::cuda {

// From the source and the state to the result; or, if it `folds`, from a padded source.
template <typename T>
void launch_pad(const PaddedCopy& copy, bool folds, const Buffers& buffers, const Queue& queue);

}  // namespace dwconv3d::cuda
