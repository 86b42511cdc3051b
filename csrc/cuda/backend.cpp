#include "cuda/backend.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "core/error.h"
#include "cuda/instances/launchers.h"
#include "cuda/params/specs.h"

namespace dwconv3d::cuda {
namespace {

std::atomic<int> forced_plan{-1};

// Planning takes about a millisecond, so a shape pays for it once.
class PlanCache {
 public:
  std::shared_ptr<const Plan> get(const Question& question) {
    const int forced = forced_plan.load(std::memory_order_relaxed);
    const Key key = key_of(question, forced);
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    }
    const std::vector<Plan> plans = make_plans(question);
    require(forced < static_cast<int>(plans.size()), "plan ", forced, " was forced, but there are ",
            plans.size());
    auto plan = std::make_shared<const Plan>(plans[std::max(forced, 0)]);
    const std::lock_guard lock(mutex_);
    if (plans_.size() >= kCapacity) plans_.clear();
    return plans_[key] = std::move(plan);
  }

 private:
  static constexpr size_t kCapacity = 4096;
  using Key = std::pair<std::array<int64_t, 29>, Device>;

  static Key key_of(const Question& question, int forced) {
    const Problem& p = question.problem;
    const auto& [d, h, w] = p.axes;
    const auto& mask = question.gradients;
    // clang-format off
    return {{p.batch, p.channels, p.multiplier,
             d.input, d.output, d.kernel, d.stride, d.dilation, d.padding,
             h.input, h.output, h.kernel, h.stride, h.dilation, h.padding,
             w.input, w.output, w.kernel, w.stride, w.dilation, w.padding,
             p.transposed, static_cast<int>(p.layout), static_cast<int>(p.dtype),
             static_cast<int>(p.parameter_dtype),
             mask ? mask->input + 2 * mask->weight + 4 * mask->bias : -1,
             question.alignment, question.tensor_cores, forced},
            question.device};
    // clang-format on
  }

  std::mutex mutex_;
  std::map<Key, std::shared_ptr<const Plan>> plans_;
};

std::shared_ptr<const Plan> plan_for(const Problem& problem, std::optional<GradientMask> gradients,
                                     const Device& device,
                                     std::initializer_list<const void*> activations) {
  static PlanCache cache;
  uintptr_t bits = 16;
  for (const void* tensor : activations) bits |= reinterpret_cast<uintptr_t>(tensor);
  const auto alignment = static_cast<int>(bits & (~bits + 1));
  return cache.get({problem, gradients, device, alignment, tensor_cores_enabled()});
}

}  // namespace

void run_launch(const Launch& launch, const Buffers& buffers, const Queue& queue) {
  const Call call{launch.grid, buffers, queue};
  with_type(launch.task.map.dtype, [&]<typename T>(T) {
    if (const auto* direct = std::get_if<DirectParams>(&launch.params)) {
      launch_direct<T>(launch.instance, *direct, call);
    } else if constexpr (std::is_same_v<T, double>) {
      fail("float64 runs on the direct kernels alone");
    } else if (const auto* march = std::get_if<MarchParams>(&launch.params)) {
      (march->lanes == 1 ? launch_march<T, 1> : launch_march<T, kLaneGroup>)(launch.instance,
                                                                             *march, call);
    } else if (const auto* wide = std::get_if<WideParams>(&launch.params)) {
      launch_wide<T>(*wide, call);
    } else if (const auto* flat = std::get_if<FlatParams>(&launch.params)) {
      launch_flat<T>(*flat, call);
    } else {
      launch_pointwise<T>(launch.instance, launch.task.map.channels_last, !launch.task.from_input,
                          std::get<PointwiseParams>(launch.params), call);
    }
  });
}

void forward(const Problem& problem, const ForwardArgs& args, const Context& context) {
  const auto plan = plan_for(problem, std::nullopt, context.device, {args.input, args.output});
  run_launch(
      plan->launches.front(),
      {.source = args.input, .weight = args.weight, .bias = args.bias, .result = args.output},
      {context.stream, context.device.shared_per_block});
}

void backward(const Problem& problem, const BackwardArgs& args, const Context& context) {
  const auto plan = plan_for(problem, args.mask(), context.device,
                             {args.grad_output, args.input, args.grad_input});
  const Queue queue{context.stream, context.device.shared_per_block};
  Buffers sums{};
  if (plan->workspace_bytes > 0) {
    sums.weight_sums = context.allocate(plan->workspace_bytes);
    sums.bias_sums = static_cast<char*>(sums.weight_sums) + plan->bias_sums_offset;
  }

  for (const Launch& launch : plan->launches) {
    const Task& task = launch.task;
    run_launch(launch,
               {.source = task.from_input ? args.input : args.grad_output,
                .partner = task.from_input ? args.grad_output : args.input,
                .weight = task.result ? args.weight : nullptr,
                .result = task.result ? args.grad_input : nullptr,
                .weight_sums = launch.weight_slots > 0 ? sums.weight_sums : nullptr,
                .bias_sums = launch.bias_slots > 0 ? sums.bias_sums : nullptr},
               queue);
  }
  if (plan->workspace_bytes == 0) return;
  with_type(problem.dtype, [&]<typename T>(T) {
    launch_finish<T>(plan->finish, {plan->finish_grid, sums, queue}, args.grad_weight,
                     args.grad_bias);
  });
}

bool tensor_cores_enabled() {
  const char* const setting = std::getenv("DWCONV3D_TENSOR_CORES");
  const std::string_view text = setting != nullptr ? setting : "";
  require(text.empty() || text == "0" || text == "1", "DWCONV3D_TENSOR_CORES must be 0 or 1, got '",
          text, "'");
  return text == "1";
}

void force_plan(int index) {
  require(index >= -1, "a plan's index must be -1 or more, got ", index);
  forced_plan = index;
}

}  // namespace dwconv3d::cuda
