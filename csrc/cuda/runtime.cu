#include <algorithm>

#include "cuda/platform_status.h"
#include "cuda/runtime.h"

namespace dwconv3d::cuda {
namespace {

// Compiled like every other kernel, so the driver picks the same architecture's code for it.
__global__ void probe() {}

cudaError_t load(cudaFuncAttributes& code) {
  const cudaError_t status = cudaFuncGetAttributes(&code, reinterpret_cast<const void*>(probe));
  if (status != cudaSuccess) cudaGetLastError();
  return status;
}

}  // namespace

int load_status() {
  cudaFuncAttributes code{};
  return load(code);
}

std::optional<Device> query_current_device(int index) {
  cudaFuncAttributes code{};
  if (load(code) != cudaSuccess) return std::nullopt;

  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), "reading a CUDA device attribute");
    return value;
  };
  // Memory moves data twice a clock, and about 90% of that can be had. Where a device reports no
  // clocks, an H100's balance stands in.
  const int sms = attribute(cudaDevAttrMultiProcessorCount);
  const double bytes = 0.9 * 2 * attribute(cudaDevAttrMemoryClockRate) *
                       attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 /
                       std::max(attribute(cudaDevAttrClockRate), 1);
  const bool plausible = bytes >= sms && bytes <= 128.0 * sms;
  return Device{.architecture = code.ptxVersion,
                .sms = sms,
                .shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                .shared_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                .threads_per_sm = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
                .blocks_per_sm = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
                .bytes_per_cycle = plausible ? static_cast<int>(bytes) : 11 * sms,
                .capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                              attribute(cudaDevAttrComputeCapabilityMinor)};
}

std::vector<int> built_architectures() {
  std::vector<int> architectures{__CUDA_ARCH_LIST__};
  for (int& architecture : architectures) architecture /= 10;
  return architectures;
}

int toolkit_version() { return CUDART_VERSION; }

}  // namespace dwconv3d::cuda
