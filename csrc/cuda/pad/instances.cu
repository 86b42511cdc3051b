#include <bit>

#include "cuda/common/launch.cuh"
#include "cuda/pad/kernel.cuh"

namespace dwconv3d::cuda {

template <typename T>
void launch_pad(const PaddedCopy& copy, bool folds, const Buffers& buffers, const Queue& queue) {
  const auto extent = [&](int a) { return folds ? copy.axes[a].size : copy.axes[a].padded(); };
  const auto bits = [](int64_t count) {
    return static_cast<int>(
        std::bit_width(static_cast<unsigned>(std::min<int64_t>(count, kWarp) - 1)));
  };
  const PadParams params{copy, copy.outer * extent(0) * extent(1), bits(copy.inner),
                         bits(int64_t{extent(2)} << bits(copy.inner))};
  const int64_t blocks = ceil_div<int64_t>(params.rows, kMaxThreads >> params.team_bits);
  const Grid grid{std::min<int64_t>(blocks, 1 << 20), kMaxThreads, 0};
  launch(folds ? pad<T, true> : pad<T, false>, {grid, buffers, queue}, params, buffers);
}

template void launch_pad<float>(const PaddedCopy&, bool, const Buffers&, const Queue&);
template void launch_pad<double>(const PaddedCopy&, bool, const Buffers&, const Queue&);
template void launch_pad<Half>(const PaddedCopy&, bool, const Buffers&, const Queue&);
template void launch_pad<BFloat16>(const PaddedCopy&, bool, const Buffers&, const Queue&);

}  // namespace dwconv3d::cuda
