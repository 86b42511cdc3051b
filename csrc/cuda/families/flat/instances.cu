#include "cuda/common/launch.cuh"
#include "cuda/families/flat/kernel.cuh"

namespace dwconv3d::cuda {

template <typename T>
void launch_flat(int instance, const FlatParams& params, const Call& call) {
  with_index<kFlatSideCount>(instance, [&](auto index) {
    constexpr int kSide = kFlatSides[decltype(index)::value];
    const bool sums = call.buffers.weight_sums != nullptr;
    launch(sums ? flat<T, kSide, true> : flat<T, kSide, false>, call, params, call.buffers);
  });
}

template void launch_flat<float>(int, const FlatParams&, const Call&);
template void launch_flat<Half>(int, const FlatParams&, const Call&);
template void launch_flat<BFloat16>(int, const FlatParams&, const Call&);

}  // namespace dwconv3d::cuda
