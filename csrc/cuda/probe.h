// Tries a device's tensor cores before trusting them: PTX leaves their rounding open.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <string>

#include "cuda/run.h"

namespace dwconv3d::cuda {

// What a probe needs beyond a call's context.
struct ProbeServices {
  std::function<bool()> is_capturing;
  // Between host and device, in either direction, in the context's stream. It waits for the copy.
  std::function<void(void* to, const void* from, int64_t bytes)> copy;
  std::function<void(const std::string&)> warn;
};

// What is known of one device. Any thread may call it.
class TensorCoreTrust {
 public:
  // Probes on the first call for each dtype, but says no without a probe while a graph is captured.
  bool admits(DType dtype, const Context& context, const ProbeServices& services);
  bool is_refused() const { return refused_; }

 private:
  std::array<std::atomic<bool>, 2> passed_{};  // float16, bfloat16
  std::atomic<bool> refused_ = false;
};

}  // namespace dwconv3d::cuda
