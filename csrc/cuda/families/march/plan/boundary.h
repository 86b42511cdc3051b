// What the march kernel needs to read through padding other than zeros, or to fold it.
#pragma once

#include "cuda/families/march/plan/layout.h"

namespace dwconv3d::cuda {

bool has_boundary_for(const Spec& spec, const Correlation& map);

// Sets p.map, with the padding along D inside it, and p.planes.
void pad_depth(const Correlation& map, MarchParams& p);

// Before the copies are shared out: has them wrap round a circular axis that is cut into tiles.
void wrap_tile(const Correlation& map, const BlockShape& shape, Tile& tile);

// Once they are: completes the parameters. False if a worker would miss a cell that it needs.
bool fit_boundary(const Spec& spec, const BlockShape& shape, MarchParams& p);

// Whether parts of the depth of this many planes hold a folded plane with those that it repeats.
bool keeps_folds_whole(const MarchParams& p, int planes);

}  // namespace dwconv3d::cuda
