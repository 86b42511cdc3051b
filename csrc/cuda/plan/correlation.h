// A problem's passes, each as one correlation.
#pragma once

#include "core/problem.h"
#include "cuda/common/params.h"

namespace dwconv3d::cuda {

// From x to y, and from dy to dx. The weight gradient can be summed in either.
Correlation forward_map(const Problem& problem);
Correlation backward_map(const Problem& problem);

// Without the outer taps that only ever meet zeros.
Correlation without_idle_taps(Correlation map);

// Whether the map needs instances of this kind.
bool needs(const Correlation& map, Boundary boundary);

int tap_count(const Correlation& map);

// FMAs of one pass, with the taps on padding.
double nominal_fmas(const Correlation& map);

}  // namespace dwconv3d::cuda
