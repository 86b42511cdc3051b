#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/families/mma/kernel/mma.cuh"

namespace dwconv3d::cuda {

template <typename T>
void launch_mma(int instance, const MmaParams& params, const Call& call) {
  with_index<kMmaSpecCount>(instance, [&](auto index) {
    launch(mma<decltype(index)::value, T>, call, params, call.buffers);
  });
}

}  // namespace dwconv3d::cuda
