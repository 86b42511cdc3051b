#include "cuda/backend.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "core/recent.h"

namespace dwconv3d::cuda {
namespace {

std::atomic<int> forced_plan{-1};

// Planning takes some tenths of a millisecond, so a shape pays for it once.
std::shared_ptr<const Plan> remembered_plan(const PlanRequest& request) {
  constexpr size_t kRemembered = 4096;
  static RecentCache<std::pair<PlanRequest, int>, Plan> cache(kRemembered);
  const int forced = forced_plan.load(std::memory_order_relaxed);
  return cache.get({request, forced}, [&] {
    if (forced < 0) return choose_plan(request);
    const std::vector<Plan> plans = make_plans(request);
    require(forced < static_cast<int>(plans.size()), "plan ", forced, " was forced, but there are ",
            plans.size());
    return plans[forced];
  });
}

std::shared_ptr<const Plan> plan_for(const Problem& problem, std::optional<GradientMask> gradients,
                                     const Context& context,
                                     std::initializer_list<const void*> activations) {
  uintptr_t bits = 16;
  for (const void* tensor : activations) bits |= reinterpret_cast<uintptr_t>(tensor);
  const auto alignment = static_cast<int>(bits & (~bits + 1));
  const std::optional<bool> setting = tensor_core_switch();
  PlanRequest request{problem, gradients, context.device, alignment, setting.value_or(true)};
  // A forced index counts the plans that the device is admitted to.
  if (forced_plan >= 0 && !setting && element_bytes(problem.dtype) == 2 &&
      context.device.has_tensor_cores()) {
    request.tensor_cores = context.admits_tensor_cores(problem.dtype);
  }
  auto plan = remembered_plan(request);
  if (!setting && std::ranges::any_of(plan->launches, &Launch::on_tensor_cores) &&
      !context.admits_tensor_cores(problem.dtype)) {
    request.tensor_cores = false;
    plan = remembered_plan(request);
  }
  return plan;
}

}  // namespace

void forward(const Problem& problem, const ForwardArgs& args, const Context& context) {
  run_plan(*plan_for(problem, std::nullopt, context, {args.input, args.state, args.output}), args,
           context);
}

void backward(const Problem& problem, const BackwardArgs& args, const Context& context) {
  run_plan(
      *plan_for(problem, args.mask(), context, {args.grad_output, args.input, args.grad_input}),
      args, context);
}

std::optional<bool> tensor_core_switch() {
  const char* const setting = std::getenv("DWCONV3D_TENSOR_CORES");
  const std::string_view text = setting != nullptr ? setting : "";
  if (text.empty()) return std::nullopt;
  require(text == "0" || text == "1", "DWCONV3D_TENSOR_CORES must be 0 or 1, got '", text, "'");
  return text == "1";
}

void force_plan(int index) {
  require(index >= -1, "a plan's index must be -1 or more, got ", index);
  forced_plan = index;
}

}  // namespace dwconv3d::cuda
