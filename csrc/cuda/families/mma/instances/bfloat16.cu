#include "cuda/families/mma/instances/launcher.cuh"

namespace dwconv3d::cuda {
template void launch_mma<BFloat16>(int, const MmaParams&, const Call&);
}
