// The order of a marching kernel's blocks, which decides what those that run together share in L2.
#pragma once

#include "cuda/common/divider.h"

namespace dwconv3d::cuda {

// A block's index has these coordinates, fastest first, and then the further groups of filters.
struct BlockOrder {
  Divider inner_groups;
  Divider tap_parts;
  Divider slots;

  struct Place {
    int group;
    int tap_part;
    int slot;
  };

  DWCONV3D_HOST_DEVICE constexpr Place of(int block) const {
    const int inner = inner_groups.split(block), tap_part = tap_parts.split(block);
    const int slot = slots.split(block);
    return {block * inner_groups.value + inner, tap_part, slot};
  }
};

}  // namespace dwconv3d::cuda
