// Makes a padded copy of x, or folds a padded dx, where no family reads through the padding.
#pragma once

#include "core/padding.h"
#include "cpu/backend.h"

namespace dwconv3d::cpu {

void pad(const PaddedCopy& copy, DType dtype, const void* input, const void* state, void* padded,
         const Threads& threads);

// An element's repeats are added in float64, in a fixed order, and rounded once.
void fold(const PaddedCopy& copy, DType dtype, const void* padded, void* result,
          const Threads& threads);

}  // namespace dwconv3d::cpu
