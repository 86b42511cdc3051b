#include "cpu/backend.h"

#include <limits>
#include <utility>

#include "core/error.h"
#include "core/pass.h"
#include "core/recent.h"
#include "cpu/family.h"
#include "cpu/isa.h"
#include "cpu/memory.h"

namespace dwconv3d::cpu {
namespace {

using Mask = std::optional<GradientMask>;

// The last takes any request.
constexpr Planner* kPlanners[] = {tiled::plan, gemm::plan};

// Below this, planning another family would cost more than it could gain.
constexpr double kSmallCycles = 100000;

Problem simplified(Problem problem, const Mask& mask) {
  // db alone is the sum of dy, whatever the layer, so it need not visit the input's positions.
  if (mask && !mask->input && !mask->weight) {
    problem.channels = problem.filters();
    problem.multiplier = 1;
    problem.transposed = false;
    for (Axis& axis : problem.axes) axis = {.input = axis.output, .output = axis.output};
  }
  // Single voxels are channels-last too.
  if (problem.input_volume() == 1 && problem.output_volume() == 1) problem.layout = Layout::kNDHWC;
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
      choice = {std::move(plan), std::move(before)};
    }
    if (cycles < kSmallCycles) break;
  }
  return choice;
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
  choice->plan->run(args, threads);
}

void backward(const Problem& problem, const BackwardArgs& args, const Threads& threads) {
  const auto choice = remembered_choice(problem, args.mask());
  prepare_result(problem, args.grad_input, problem.channels * problem.input_volume());
  choice->plan->run(args, threads);
}

PlanDescription describe(const Problem& problem, const Mask& mask) {
  PlanDescription out;
  if (problem.batch == 0) return out;
  const auto choice = remembered_choice(problem, mask);
  out = {.launches = choice->plan->describe(), .refusals = choice->refusals};
  for (LaunchDescription& launch : out.launches)
    launch.details += concat(" isa=", name(active_isa()));
  return out;
}

}  // namespace dwconv3d::cpu
