// The compiled kernels, as plain C++ sees them. Each file in this folder instantiates a few.
#pragma once

#include "cuda/params/common.h"

namespace dwconv3d::cuda {

// Not included, so that a change to one family does not rebuild the others.
struct DirectParams;
struct FinishParams;
struct FlatParams;
struct GeneralParams;
struct MarchParams;
struct PointwiseParams;
struct WideParams;

struct Call {
  Grid grid;
  Buffers buffers;
  Queue queue;
};

// `instance` counts into specs::kList, kGeneralStrips, kDirectSides or kPointwiseWidths.

// In two halves, which compile side by side.
template <typename T, bool kSums>
void launch_march(int instance, const MarchParams& params, const Call& call);

template <typename T>
void launch_wide(const WideParams& params, const Call& call);

template <typename T>
void launch_flat(const FlatParams& params, const Call& call);

template <typename T>
void launch_pointwise(int instance, bool channels_last, bool backward,
                      const PointwiseParams& params, const Call& call);

template <typename T>
void launch_direct(int instance, const DirectParams& params, const Call& call);

template <typename T>
void launch_general(int instance, const GeneralParams& params, const Call& call);

template <typename T>
void launch_finish(const FinishParams& params, const Call& call, void* grad_weight,
                   void* grad_bias);

}  // namespace dwconv3d::cuda
