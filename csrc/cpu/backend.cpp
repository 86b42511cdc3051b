#include "cpu/backend.h"

#include "core/error.h"
#include "cpu/direct.h"
#include "cpu/isa.h"
#include "cpu/memory.h"
#include "cpu/tiled/execute.h"

namespace dwconv3d::cpu {
namespace {

// db alone is the sum of dy, whatever the layer, so it need not visit the input's positions.
Problem simplified(Problem problem, const std::optional<GradientMask>& mask) {
  if (!mask || mask->input || mask->weight) return problem;
  problem.channels = problem.filters();
  problem.multiplier = 1;
  problem.transposed = false;
  for (Axis& axis : problem.axes) axis = {.input = axis.output, .output = axis.output};
  return problem;
}

std::optional<tiled::Plan> plan_for(const Problem& problem, const tiled::Pass& pass) {
  return tiled::make_plan(problem, pass, kernels_for(active_isa()));
}

void prepare_result(const Problem& problem, void* data, int64_t sample_elements) {
  if (data == nullptr) return;
  advise_huge_pages(data, problem.batch * sample_elements * element_bytes(problem.dtype));
}

}  // namespace

void forward(const Problem& problem, const ForwardArgs& args, const Threads& threads) {
  const auto plan = plan_for(problem, std::nullopt);
  prepare_result(problem, args.output, problem.filters() * problem.output_volume());
  if (!plan) return direct::forward(problem, args, threads);
  tiled::execute(
      *plan,
      {.source = args.input, .weight = args.weight, .bias = args.bias, .result = args.output},
      threads);
}

void backward(const Problem& layer, const BackwardArgs& args, const Threads& threads) {
  const Problem problem = simplified(layer, args.mask());
  const auto plan = plan_for(problem, args.mask());
  prepare_result(problem, args.grad_input, problem.channels * problem.input_volume());
  if (!plan) return direct::backward(problem, args, threads);
  tiled::execute(*plan,
                 {.source = args.grad_output,
                  .input = args.input,
                  .weight = args.weight,
                  .result = args.grad_input,
                  .grad_weight = args.grad_weight,
                  .grad_bias = args.grad_bias},
                 threads);
}

std::string describe(const Problem& problem, const std::optional<GradientMask>& mask) {
  const auto plan = plan_for(simplified(problem, mask), mask);
  return plan ? concat(tiled::describe(*plan), " isa=", name(active_isa())) : "direct";
}

}  // namespace dwconv3d::cpu
