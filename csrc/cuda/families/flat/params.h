// The parameters of the flat kernel, and its launcher.
#pragma once

#include "cuda/common/params.h"

namespace dwconv3d::cuda {

constexpr int kFlatSides[] = {2, 4, 7};  // of each instance's planes
constexpr int kFlatSideCount = sizeof(kFlatSides) / sizeof(int);
constexpr int flat_registers(int side, bool sums) {
  return side > 4 ? (sums ? 255 : 128) : sums ? 128 : 80;
}
// Samples between two barriers.
constexpr int flat_batch(int side) { return side > 2 ? 1 : 4; }

// A block takes the batches slot, slot + slots, ...
struct FlatParams {
  Correlation map;
  int filters;  // in a block
  int slots;
  int span_bytes;  // of the block's filters in one sample
  int weights;     // their offset in shared memory
  Reduction reduction;
};

template <typename T>
void launch_flat(int instance, const FlatParams& params, const Call& call);

}  // namespace dwconv3d::cuda
