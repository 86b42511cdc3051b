#include "call.h"

#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/validate.h"
#include "cuda/probe.h"
#include "machine.h"

namespace emulator {

using namespace dwconv3d;

namespace {

// Each fault is another GPU.
cuda::TensorCoreTrust& trust() {
  static std::map<std::pair<int, MmaFault>, cuda::TensorCoreTrust> known;
  return known[{settings().device_index, settings().mma_fault}];
}

// A probe runs whole grids, and waits as a real copy does.
bool admits_tensor_cores(DType dtype, const cuda::Context& context) {
  const auto copy = [](void* to, const void* from, int64_t bytes) {
    require(!settings().capturing, "a capture cannot be waited for");
    std::memcpy(to, from, bytes);
  };
  auto chosen = std::exchange(settings().choose_blocks, nullptr);
  const bool admitted =
      trust().admits(dtype, context,
                     {[] { return settings().capturing; }, copy,
                      [](const std::string& text) { warnings().push_back(text); }});
  settings().choose_blocks = std::move(chosen);
  return admitted;
}

}  // namespace

std::vector<std::string>& warnings() {
  static std::vector<std::string> texts;
  return texts;
}

cuda::PlanRequest read_request(const int64_t* fields) {
  const auto take = [&](int count) {
    fields += count;
    return Ints(fields - count, fields);
  };
  Request call{take(5), take(5), take(3), take(6), take(3)};
  call.transposed = fields[0] != 0;
  call.layout = fields[1] != 0 ? Layout::kNDHWC : Layout::kNCDHW;
  fields += 2;
  call.padding_mode = take(3);
  call.has_state = fields[0] != 0;
  call.dtype = static_cast<DType>(fields[1]);
  call.parameter_dtype = static_cast<DType>(fields[2]);
  cuda::PlanRequest request{make_problem(call), std::nullopt, settings().device};
  if (const int64_t bits = fields[3]; bits >= 0) {
    request.gradients = {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
  }
  request.tensor_cores = cuda::tensor_core_switch().value_or(!trust().is_refused());
  return request;
}

void run_call(const cuda::PlanRequest& request, void* const* tensors, void* workspace) {
  std::vector<std::vector<char>> memory;
  const auto allocate = [&](int64_t bytes) -> void* {
    return memory.emplace_back(bytes, '\xff').data();
  };
  const int index = settings().device_index;
  const cuda::Context probing{.device = request.device, .allocate = allocate, .index = index};
  const cuda::Context context{
      request.device, nullptr,
      [&](int64_t bytes) { return workspace != nullptr ? workspace : allocate(bytes); },
      [&](DType dtype) { return admits_tensor_cores(dtype, probing); }, index};
  if (request.gradients) {
    cuda::backward(request.problem,
                   {tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], tensors[5]},
                   context);
  } else {
    cuda::forward(request.problem, {tensors[0], tensors[1], tensors[2], tensors[3], tensors[4]},
                  context);
  }
}

}  // namespace emulator
