// The parameters of the wide kernel, and its launcher.
#pragma once

#include "cuda/common/params.h"

namespace dwconv3d::cuda {

// One axis of the wide kernel, whose outputs are the `results`. Taken out_phases and tap_phases
// apart, outputs and taps both walk the source in equal steps. When upsampling, only one phase of
// the taps meets each phase of the outputs.
struct WideAxis : AxisMap {
  int out_phases;
  int tap_phases;
  int out_tile;
  int tap_tile;
  int out_tiles;
  int tap_tiles;
};

constexpr int kWideTile = 4;  // a thread's outputs along H and W
constexpr int kWideRegisters = 168;

// For a result, the factors are the weights. For sums they are the partner, and the outputs are
// the weight's taps. Offsets into shared memory are in bytes.
struct WideParams {
  Correlation map;
  WideAxis axes[3];
  int slots;
  int pitch;
  int tile_pitch;  // between the rows of two threads
  int plane_pitch;
  int factor_pitch;
  int factors;
};

template <typename T>
void launch_wide(const WideParams& params, const Call& call);

}  // namespace dwconv3d::cuda
