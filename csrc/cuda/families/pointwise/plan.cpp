// Plans the pointwise kernels.
#include <algorithm>

#include "cuda/families/families.h"
#include "cuda/families/pointwise/params.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

bool is_pointwise(const Correlation& map) {
  return map.order.per_filter == 1 &&
         std::all_of(std::begin(map.axes), std::end(map.axes),
                     [](const AxisMap& axis) { return axis.is_identity(); });
}

// The bias gradient alone is a sum over dy, whatever the layer.
bool is_bias_only(const Task& task) { return !task.result && !task.weight_sums; }

// For a bias gradient, a thread takes several filters, which keeps more loads in flight.
int multiplier_of(const Task& task) {
  if (!is_bias_only(task)) return task.map.source.share * task.map.result.share;
  int filters = kQuad;
  while (task.map.filters % filters != 0) --filters;
  return filters;
}

const char* refusal(const Task& task) {
  if (task.map.dtype == DType::kFloat64) return "it has no float64 kernels";
  if (!is_bias_only(task) && !is_pointwise(task.map)) return "it is for 1x1x1 at stride 1";
  if (multiplier_of(task) > std::ranges::max(kPointwiseWidths)) return "the multiplier is above 8";
  if (task.from_input && (task.weight_sums || task.bias_sums))
    return "it makes dw and db only while it reads dy";
  return nullptr;
}

std::optional<Launch> best_launch(const Task& task, const Device& device) {
  if (refusal(task) != nullptr) return std::nullopt;
  const Correlation& map = task.map;
  const bool sums = task.weight_sums || task.bias_sums;
  PointwiseParams p{};
  p.multiplier = multiplier_of(task);
  const int* const width = std::ranges::lower_bound(kPointwiseWidths, p.multiplier);

  const int bytes = element_bytes(map.dtype);
  const int64_t volume = int64_t{map.axes[0].sources} * map.axes[1].sources * map.axes[2].sources;
  p.samples = map.channels_last ? 1 : map.batch;
  p.positions = map.channels_last ? map.batch * volume : volume;
  p.channels = map.filters / p.multiplier;
  p.vectors = task.alignment >= kQuad * bytes &&
              (map.channels_last ? p.multiplier : p.positions) % kQuad == 0;
  p.float_parameters = map.float_parameters;
  p.lanes = !map.channels_last ? 1 : p.channels <= 64 ? p.channels : 32;
  const int64_t quads = p.samples * ceil_div<int64_t>(p.positions, kQuad);
  p.ranks = static_cast<int>(std::min<int64_t>(kMaxThreads / p.lanes, quads));

  Grid grid{0, round_up(p.lanes * p.ranks, kWarp), 0};
  p.reduction = plan_reduction(p.lanes, p.ranks, 2 * *width, grid.threads);
  if (sums) grid.shared_bytes = p.reduction.scratch_bytes;
  const int registers = pointwise_registers(*width, !task.from_input);
  const int resident = device.resident_blocks(grid, registers);
  const int64_t groups = ceil_div(p.channels, p.lanes);
  const auto rounds = ceil_div<int64_t>(quads, p.ranks);
  // One wave of blocks, or as many more as keep the chains of sums short.
  const int64_t least = sums ? ceil_div<int64_t>(rounds, kMaxChain / kQuad) : 1;
  const int64_t slots = std::clamp(int64_t{resident} * device.sms / groups, least, rounds);
  if (slots > kMaxIndex / groups) return std::nullopt;
  p.slots = static_cast<int>(slots);
  p.reduction.is_final = sums && slots == 1;
  grid.blocks = slots * groups;

  constexpr int kSetupInstructions = 300;
  const auto turns = static_cast<double>(ceil_div(rounds, slots));
  std::optional<Launch> launch;
  consider({.family = &kPointwise,
            .task = task,
            .params = p,
            .instance = static_cast<int>(width - std::begin(kPointwiseWidths)),
            .grid = grid,
            .weight_slots = task.weight_sums ? p.slots : 0,
            .bias_slots = task.bias_sums ? p.slots : 0,
            .is_final = p.reduction.is_final},
           {.setup = kSetupInstructions * (1.0 + sums),
            .copies = turns * (*width + 1) * (p.vectors ? 1 : kQuad),
            .waits = 1 + turns},
           registers, device, launch);
  return launch;
}

void plan(const Task& task, const Search& search, std::vector<Launch>& found) {
  if (auto launch = best_launch(task, search.device)) found.push_back(std::move(*launch));
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& p = launch.as<PointwiseParams>();
  out.details = concat(p.lanes, "c", p.vectors ? ", vectors" : "");
}

void run(const Launch& launch, const Call& call) {
  with_narrow_type(launch, [&]<typename T>(T) {
    launch_pointwise<T>(launch.instance, launch.task.map.channels_last, !launch.task.from_input,
                        launch.as<PointwiseParams>(), call);
  });
}

}  // namespace

const Family kPointwise{"pointwise", refusal, plan, describe, run};

}  // namespace dwconv3d::cuda
