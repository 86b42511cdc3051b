#include "cuda/common/launch.cuh"
#include "cuda/families/resident/kernel.cuh"

namespace dwconv3d::cuda {

template <typename T>
void launch_resident(int instance, const ResidentParams& params, const Call& call) {
  with_index<kResidentRowCount>(instance, [&](auto index) {
    launch(resident<decltype(index)::value, T>, call, params, call.buffers);
  });
}

template void launch_resident<float>(int, const ResidentParams&, const Call&);
template void launch_resident<Half>(int, const ResidentParams&, const Call&);
template void launch_resident<BFloat16>(int, const ResidentParams&, const Call&);

}  // namespace dwconv3d::cuda
