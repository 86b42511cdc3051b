#include "cuda/plan/plan.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/families/families.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

// Launches that together give some of the results asked for.
using Option = std::vector<Launch>;

double cycles_of(const Option& option) {
  double cycles = 0;
  for (const Launch& launch : option) cycles += launch.estimate.cycles;
  return cycles;
}

void sort_options(std::vector<Option>& options) {
  std::ranges::stable_sort(options, {}, cycles_of);
}

// A quick search stops at a launch that leaves the rest no hope. Any takes a few microseconds.
constexpr double kLeastCycles = 16000;

// Each of two launches moves a source and a result, and rarely in under 1.3 times their floor.
bool beats_unfused(const Launch& launch, const Device& device) {
  const double bytes = 2 * Task{.map = launch.task.map, .result = true}.bytes();
  return launch.estimate.cycles < kLeastCycles + 1.3 * bytes / device.bytes_per_cycle;
}

bool beats_general(const Launch& launch, const Device& device) {
  const Task& task = launch.task;
  const double fmas = nominal_fmas(task.map) * (task.result + task.weight_sums);
  const double floor = std::max(task.bytes() / device.bytes_per_cycle,
                                fmas / (rates_of(device.capability).fma * device.sms));
  return launch.estimate.cycles < kLeastCycles + 3 * floor;
}

Option joined(Option first, const Option& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

int sum_bytes(const Problem& problem) { return problem.dtype == DType::kFloat64 ? 8 : 4; }

// The workspace may take the larger of 4 MB and 5% of the tensors' bytes, and one dw more, which
// only large filters need.
int max_slots(const Problem& problem, const GradientMask& mask) {
  const int64_t inputs = problem.channels * problem.input_volume() * (mask.input + mask.weight);
  const int64_t tensors = problem.batch * (inputs + problem.filters() * problem.output_volume()) *
                          element_bytes(problem.dtype);
  // A separate bias launch takes up to an eighth.
  const int64_t budget = std::max<int64_t>(4'000'000, tensors / 20) / 8 * 7;
  const int64_t slot = problem.filters() * (problem.taps() + 1);
  return static_cast<int>(
      std::clamp<int64_t>(budget / (slot * sum_bytes(problem)) + (problem.taps() > 125), 1, 4096));
}

PlanRequest padded(PlanRequest request) {
  request.problem = on_padded_copy(request.problem);
  return request;
}

class Planner {
 public:
  Planner(const PlanRequest& request, bool thorough)
      : request_(request),
        search_{request.device, request.tensor_cores && request.device.has_tensor_cores(),
                thorough},
        mask_(request.gradients.value_or(GradientMask{true, false, false})),
        max_slots_(max_slots(request.problem, mask_)) {}

  // There may be none, if the padding is not zeros.
  std::vector<Option> options() const {
    const bool forward = !request_.gradients;
    std::vector<Option> results{{}}, sums{{}}, options;
    if (mask_.input && (mask_.weight || mask_.bias))
      options = options_for(task(false, true, mask_.weight, mask_.bias));
    const bool is_quick = !search_.is_thorough && !options.empty();
    if (is_quick && options[0].size() == 1 && beats_unfused(options[0][0], request_.device))
      return options;
    if (mask_.weight) {
      sums = weight_options(is_quick ? options : std::vector<Option>{});
      if (sums.empty()) return options;
    } else if (mask_.bias) {
      sums = {{bias_launch()}};
    }
    if (mask_.input) results = options_for(task(forward, true, false));
    if (results.empty()) return options;

    // Each half's alternatives go with the other half's best. Tensor cores also go together.
    for (const Option& option : results) options.push_back(joined(option, sums.front()));
    for (size_t i = 1; i < sums.size(); ++i) options.push_back(joined(results.front(), sums[i]));
    const auto first_on_tensor_cores = [](const std::vector<Option>& list) {
      return std::find_if(list.begin(), list.end(), [](const Option& option) {
        return !option.empty() && option.front().on_tensor_cores();
      });
    };
    const auto result = first_on_tensor_cores(results), sum = first_on_tensor_cores(sums);
    if (result != results.end() && sum != sums.end() && result != results.begin() &&
        sum != sums.begin()) {
      options.push_back(joined(*result, *sum));
    }
    sort_options(options);
    return options;
  }

  Option general_option() const {
    const auto launch = [&](const Task& task) {
      return plain_general_launch(cropped(task), request_.device);
    };
    Option option;
    if (mask_.input) option.push_back(launch(task(!request_.gradients, true, false)));
    if (mask_.weight)
      option.push_back(launch(task(!request_.problem.transposed, false, true, false)));
    if (mask_.bias) option.push_back(launch(task(true, false, false, true)));
    return option;
  }

 private:
  Task task(bool from_input, bool result, bool weight_sums) const {
    return task(from_input, result, weight_sums, weight_sums && mask_.bias);
  }

  Task task(bool from_input, bool result, bool weight_sums, bool bias_sums) const {
    return {.map = from_input ? forward_map(request_.problem) : backward_map(request_.problem),
            .from_input = from_input,
            .result = result,
            .weight_sums = weight_sums,
            .bias_sums = bias_sums,
            .max_slots = max_slots_,
            .alignment = request_.alignment};
  }

  // Without what has no hope against the `fused` options. The partner on the fine side goes first,
  // so that the general kernel knows what it has to beat.
  std::vector<Option> weight_options(const std::vector<Option>& fused) const {
    const bool transposed = request_.problem.transposed;
    bool is_settled = !fused.empty() && beats_general(fused[0][0], request_.device);
    std::vector<Option> sums = options_for(task(transposed, false, true), is_settled, fused);
    is_settled |= !sums.empty() && beats_general(sums[0][0], request_.device);
    std::ranges::move(options_for(task(!transposed, false, true), is_settled, fused),
                      std::back_inserter(sums));
    sort_options(sums);
    return sums;
  }

  // The pointwise kernel adds up its source, and the general one its partner.
  Launch bias_launch() const {
    if (!request_.problem.pads_with_zeros()) return Planner(padded(request_), false).bias_launch();
    std::vector<Launch> found;
    kPointwise.plan(task(false, false, false, true), search_, found);
    return found.empty() ? plain_general_launch(task(true, false, false, true), request_.device)
                         : found.front();
  }

  std::vector<Launch> launches_for(const Task& task, bool is_settled,
                                   const std::vector<Option>& fused) const {
    std::vector<Launch> found;
    const bool has_zeros = request_.problem.pads_with_zeros();
    if (has_zeros) kPointwise.plan(task, search_, found);
    // The others make db only together with dw.
    if (found.empty() && (task.weight_sums || !task.bias_sums)) {
      for (const Family* family : kTunedFamilies) {
        if (!has_zeros && !family->has_padding_modes) continue;
        Search search = search_;
        search.has_fused = std::ranges::any_of(
            fused, [&](const Option& each) { return each[0].family == family; });
        if (!family->is_on_tensor_cores || search.tensor_cores) family->plan(task, search, found);
      }
    }

    // The general kernel sums over the coarse side, which no tap misses for its stride.
    const bool coarse_partner = task.from_input != request_.problem.transposed;
    for (const Launch& launch : found) is_settled |= beats_general(launch, request_.device);
    if (has_zeros && !is_settled && (task.result || coarse_partner))
      kGeneral.plan(task, search_, found);
    return found;
  }

  std::vector<Option> options_for(const Task& task, bool is_settled = false,
                                  const std::vector<Option>& fused = {}) const {
    std::vector<Option> options;
    for (const Launch& launch : launches_for(task, is_settled, fused)) {
      options.push_back({launch});
      if (task.bias_sums && launch.bias_slots == 0) options.back().push_back(bias_launch());
    }
    sort_options(options);
    return options;
  }

  const PlanRequest& request_;
  Search search_;
  GradientMask mask_;
  int max_slots_;
};

// A thread has one batch of slots, as long as a block's elements still fill a sector.
FinishPart finish_part(int64_t count, int slots) {
  const unsigned batches = ceil_div(slots, kFinishBatch);
  const unsigned columns = std::max(kMaxThreads / std::bit_ceil(batches), 8U);
  return {static_cast<int>(count), slots, std::countr_zero(columns),
          slots > 0 ? static_cast<int>(ceil_div<int64_t>(count, columns)) : 0};
}

Plan finish_plan(const Problem& problem, Option launches) {
  Plan plan{.launches = std::move(launches)};
  FinishParams& finish = plan.finish;
  int weight_slots = 0, bias_slots = 0;
  finish.float_parameters = problem.parameter_dtype != problem.dtype;
  for (const Launch& launch : plan.launches) {
    if (launch.is_final) continue;
    bias_slots += launch.bias_slots;
    if (launch.weight_slots == 0) continue;
    weight_slots = launch.weight_slots;
    const Correlation& map = launch.task.map;
    finish.cropped = tap_count(map) < problem.taps();
    for (int i = 0; i < 3; ++i) {
      const AxisMap& axis = map.axes[i];
      finish.kernel[i] = static_cast<int>(problem.axes[i].kernel);
      finish.count[i] = axis.taps;
      finish.first[i] = axis.first_tap - (axis.tap_step < 0 ? axis.taps - 1 : 0);
    }
  }

  finish.weight = finish_part(problem.filters() * problem.taps(), weight_slots);
  finish.bias = finish_part(problem.filters(), bias_slots);
  plan.bias_sums_offset = int64_t{finish.weight.count} * weight_slots * sum_bytes(problem);
  plan.workspace_bytes =
      plan.bias_sums_offset + problem.filters() * bias_slots * sum_bytes(problem);
  plan.finish_grid = {finish.weight.blocks + finish.bias.blocks, kMaxThreads, kMaxThreads * 8};
  return plan;
}

// Of the copies of x and dx, each of which is read and written once, at a third of the bandwidth.
double copy_cycles(const PlanRequest& request) {
  const int copies = request.gradients ? request.gradients->input + request.gradients->weight : 1;
  const auto elements = static_cast<double>(padded_copy(request.problem).elements());
  return copies * (kLeastCycles + 6 * elements * element_bytes(request.problem.dtype) /
                                      request.device.bytes_per_cycle);
}

}  // namespace

Plan choose_plan(const PlanRequest& request) {
  std::vector<Option> options = Planner(request, false).options();
  const bool may_copy = !request.problem.pads_with_zeros();
  if (!may_copy || (!options.empty() && cycles_of(options.front()) < copy_cycles(request)))
    return finish_plan(request.problem, std::move(options.at(0)));
  Plan plan = choose_plan(padded(request));
  plan.copy = padded_copy(request.problem);
  if (options.empty() ||
      cycles_of(plan.launches) + copy_cycles(request) < cycles_of(options.front()))
    return plan;
  return finish_plan(request.problem, std::move(options.front()));
}

std::vector<Plan> make_plans(const PlanRequest& request) {
  std::vector<Plan> plans{choose_plan(request)};
  const Planner planner(request, true);
  Plan general = finish_plan(request.problem, Planner(padded(request), true).general_option());
  if (!request.problem.pads_with_zeros()) general.copy = padded_copy(request.problem);
  const std::string first = describe(plans.front()).text(), last = describe(general).text();
  for (Option& option : planner.options()) {
    Plan plan = finish_plan(request.problem, std::move(option));
    const std::string text = describe(plan).text();
    if (text != first && text != last) plans.push_back(std::move(plan));
  }
  if (last != first) plans.push_back(general);
  return plans;
}

}  // namespace dwconv3d::cuda
