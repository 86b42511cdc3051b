// What a layout of the general kernel costs, by the planner's model.
#pragma once

#include "cuda/families/general/plan/layout.h"

namespace dwconv3d::cuda {

// Of one of the `slots` blocks on each tile.
Demand general_demand(const Product& product, const GeneralLayout& layout, int slots);

}  // namespace dwconv3d::cuda
