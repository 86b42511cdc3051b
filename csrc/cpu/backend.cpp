#include "cpu/backend.h"

#include <limits>
#include <utility>

#include "core/error.h"
#include "core/pass.h"
#include "core/recent.h"
#include "cpu/family.h"
#include "cpu/isa.h"
#include "cpu/memory.h"
#include "cpu/padding.h"

namespace dwconv3d::cpu {
namespace {

using Mask = std::optional<GradientMask>;

// The last takes any request that pads with zeros.
constexpr Planner* kPlanners[] = {tiled::plan, gemm::plan};

// Below this, planning another family would cost more than it could gain.
constexpr double kSmallCycles = 100000;
constexpr double kCopyCycles = 2;  // for each element of a padded copy, in memory that is new

Problem simplified(Problem problem, const Mask& mask) {
  // db alone is the sum of dy, whatever the layer, so it need not visit the input's positions.
  if (mask && !mask->input && !mask->weight) {
    problem.channels = problem.filters();
    problem.multiplier = 1;
    problem.transposed = false;
    for (Axis& axis : problem.axes) axis = {.input = axis.output, .output = axis.output};
  }
  // Single voxels are channels-last too.
  if (problem.input_volume() == 1 && problem.output_volume() == 1 && problem.pads_with_zeros())
    problem.layout = Layout::kNDHWC;
  // Samples lie like planes, and along an axis without a kernel they can share a tile.
  Axis& depth = problem.axes[0];
  const bool adjacent = problem.layout == Layout::kNDHWC || problem.filters() == 1;
  if (adjacent && pass_axis<int64_t>(problem, 0, true).is_identity()) {
    depth.input = depth.output *= std::exchange(problem.batch, 1);
  }
  return problem;
}

struct Choice {
  std::unique_ptr<FamilyPlan> plan;
  std::map<std::string, std::string> refusals;  // of the families before the chosen one
  std::optional<PaddedCopy> copy;               // if the plan works on one
};

Choice choose(const Problem& problem, const Mask& mask, const Kernels& kernels) {
  const Request request{simplified(problem, mask), mask, kernels};
  Choice choice;
  std::map<std::string, std::string> refusals;
  double cycles = std::numeric_limits<double>::infinity();
  for (Planner* const planner : kPlanners) {
    auto before = refusals;
    if (auto plan = planner(request, cycles, refusals)) {
      cycles = plan->cycles();
      choice = {std::move(plan), std::move(before), std::nullopt};
    }
    if (cycles < kSmallCycles) break;
  }
  if (request.problem.pads_with_zeros() || cycles < kSmallCycles) return choice;
  Choice padded = choose(on_padded_copy(problem), mask, kernels);
  padded.copy = padded_copy(problem);
  const int copies = mask ? mask->input + mask->weight : 1;
  const double copying = kCopyCycles * copies * static_cast<double>(padded.copy->elements());
  return std::move(padded.plan->cycles() + copying < cycles ? padded : choice);
}

std::unique_ptr<char[]> allocate_copy(const PaddedCopy& copy, DType dtype) {
  const int64_t bytes = copy.elements() * element_bytes(dtype);
  auto memory = allocate<char>(bytes, "a padded copy");
  advise_huge_pages(memory.get(), bytes);
  return memory;
}

// Planning costs as much as a small layer. A thread's own cache has no lock for a forked child to
// find held.
std::shared_ptr<const Choice> remembered_choice(const Problem& problem, const Mask& mask) {
  constexpr size_t kRemembered = 1024;
  thread_local RecentCache<std::tuple<Problem, Mask, Isa>, Choice> cache(kRemembered);
  const Isa isa = active_isa();
  return cache.get({problem, mask, isa}, [&] { return choose(problem, mask, kernels_for(isa)); });
}

void prepare_result(const Problem& problem, void* data, int64_t sample_elements) {
  if (data == nullptr) return;
  advise_huge_pages(data, problem.batch * sample_elements * element_bytes(problem.dtype));
}

}  // namespace

void forward(const Problem& problem, const ForwardArgs& args, const Threads& threads) {
  const auto choice = remembered_choice(problem, std::nullopt);
  prepare_result(problem, args.output, problem.filters() * problem.output_volume());
  if (!choice->copy) return choice->plan->run(args, threads);
  const auto input = allocate_copy(*choice->copy, problem.dtype);
  pad(*choice->copy, problem.dtype, args.input, args.state, input.get(), threads);
  choice->plan->run(ForwardArgs{input.get(), args.weight, args.bias, args.output}, threads);
}

void backward(const Problem& problem, const BackwardArgs& args, const Threads& threads) {
  const auto choice = remembered_choice(problem, args.mask());
  prepare_result(problem, args.grad_input, problem.channels * problem.input_volume());
  if (!choice->copy) return choice->plan->run(args, threads);
  const PaddedCopy& copy = *choice->copy;
  const auto input = args.grad_weight != nullptr ? allocate_copy(copy, problem.dtype) : nullptr;
  const auto dx = args.grad_input != nullptr ? allocate_copy(copy, problem.dtype) : nullptr;
  if (input) pad(copy, problem.dtype, args.input, nullptr, input.get(), threads);
  choice->plan->run(BackwardArgs{args.grad_output, input.get(), args.weight, dx.get(),
                                 args.grad_weight, args.grad_bias},
                    threads);
  if (dx) fold(copy, problem.dtype, dx.get(), args.grad_input, threads);
}

PlanDescription describe(const Problem& problem, const Mask& mask) {
  PlanDescription out;
  if (problem.batch == 0) return out;
  const auto choice = remembered_choice(problem, mask);
  out = {.launches = choice->plan->describe(),
         .refusals = choice->refusals,
         .pads = choice->copy.has_value()};
  for (LaunchDescription& launch : out.launches)
    launch.details += concat(" isa=", name(active_isa()));
  return out;
}

}  // namespace dwconv3d::cpu
