#include "cuda/families/mma/instances/launcher.cuh"

namespace dwconv3d::cuda {
template void launch_mma<Half>(int, const MmaParams&, const Call&);
}
