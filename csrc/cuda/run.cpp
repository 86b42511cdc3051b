#include "cuda/run.h"

#include "cuda/pad/params.h"

namespace dwconv3d::cuda {
namespace {

DType dtype_of(const Plan& plan) { return plan.launches.front().task.map.dtype; }

void* allocate_copy(const Plan& plan, const PaddedCopy& copy, const Context& context) {
  return context.allocate(copy.elements() * element_bytes(dtype_of(plan)));
}

void run_pad(const Plan& plan, const PaddedCopy& copy, bool folds, const Buffers& buffers,
             const Context& context) {
  with_type(dtype_of(plan),
            [&]<typename T>(T) { launch_pad<T>(copy, folds, buffers, context.queue()); });
}

// The input as the launches read it.
const void* padded_input(const Plan& plan, const void* input, const void* state,
                         const Context& context) {
  if (!plan.copy || input == nullptr) return input;
  void* const padded = allocate_copy(plan, *plan.copy, context);
  run_pad(plan, *plan.copy, false, {.source = input, .result = padded, .state = state}, context);
  return padded;
}

}  // namespace

void run_launch(const Launch& launch, const Buffers& buffers, const Queue& queue) {
  launch.family->run(launch, {launch.grid, buffers, queue});
}

void run_plan(const Plan& plan, const ForwardArgs& args, const Context& context) {
  run_launch(plan.launches.front(),
             {.source = padded_input(plan, args.input, args.state, context),
              .weight = args.weight,
              .bias = args.bias,
              .result = args.output,
              .state = args.state},
             context.queue());
}

void run_plan(const Plan& plan, const BackwardArgs& args, const Context& context) {
  const Queue queue = context.queue();
  const Buffers gradients{.weight_sums = args.grad_weight, .bias_sums = args.grad_bias};
  Buffers slots{};
  if (plan.workspace_bytes > 0) {
    slots.weight_sums = context.allocate(plan.workspace_bytes);
    slots.bias_sums = static_cast<char*>(slots.weight_sums) + plan.bias_sums_offset;
  }
  const void* const input = padded_input(plan, args.input, nullptr, context);
  const bool folds = plan.copy && args.grad_input != nullptr;
  void* const grad_input = folds ? allocate_copy(plan, *plan.copy, context) : args.grad_input;

  for (const Launch& launch : plan.launches) {
    const Task& task = launch.task;
    const Buffers& sums = launch.is_final ? gradients : slots;
    run_launch(launch,
               {.source = task.from_input ? input : args.grad_output,
                .partner = task.from_input ? args.grad_output : input,
                .weight = task.result ? args.weight : nullptr,
                .result = task.result ? grad_input : nullptr,
                .weight_sums = launch.weight_slots > 0 ? sums.weight_sums : nullptr,
                .bias_sums = launch.bias_slots > 0 ? sums.bias_sums : nullptr},
               queue);
  }
  if (folds)
    run_pad(plan, *plan.copy, true, {.source = grad_input, .result = args.grad_input}, context);
  if (plan.workspace_bytes == 0) return;
  with_type(dtype_of(plan), [&]<typename T>(T) {
    launch_finish<T>(plan.finish, {plan.finish_grid, slots, queue}, args.grad_weight,
                     args.grad_bias);
  });
}

}  // namespace dwconv3d::cuda
