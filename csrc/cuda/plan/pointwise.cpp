// Plans the pointwise kernels.
#include <algorithm>

#include "cuda/plan/correlation.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {
namespace {

bool is_pointwise(const Correlation& map) {
  return map.order.per_filter == 1 &&
         std::all_of(std::begin(map.axes), std::end(map.axes),
                     [](const AxisMap& axis) { return axis.is_identity(); });
}

}  // namespace

std::optional<Launch> pointwise_launch(const Task& task, const Device& device) {
  const Correlation& map = task.map;
  // The bias gradient alone is a sum over dy, whatever the layer.
  const bool bias_only = !task.result && !task.weight_sums;
  const bool sums = task.weight_sums || task.bias_sums;
  if (map.dtype == DType::kFloat64 || (task.from_input && sums)) return std::nullopt;
  if (!bias_only && !is_pointwise(map)) return std::nullopt;

  PointwiseParams p{};
  p.multiplier = bias_only ? 1 : map.source.share * map.result.share;
  const int* const width =
      std::lower_bound(std::begin(kPointwiseWidths), std::end(kPointwiseWidths), p.multiplier);
  if (width == std::end(kPointwiseWidths)) return std::nullopt;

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
  const int resident = device.resident_blocks(grid, pointwise_registers(*width));
  const int64_t groups = ceil_div(p.channels, p.lanes);
  const auto rounds = ceil_div<int64_t>(quads, p.ranks);
  // One wave of blocks, or as many more as keep the chains of sums short.
  const int64_t least = sums ? ceil_div<int64_t>(rounds, kMaxChain / kQuad) : 1;
  const int64_t slots = std::clamp(int64_t{resident} * device.sms / groups, least, rounds);
  if (slots > kMaxIndex / groups) return std::nullopt;
  p.slots = static_cast<int>(slots);
  p.reduction.is_final = sums && slots == 1;
  grid.blocks = slots * groups;

  const int narrow_passes = task.from_input ? 1 : task.result + task.weight_sums;
  const double quad_bytes = 1.0 * kQuad * bytes * (p.multiplier + narrow_passes);
  const double together = std::min<double>(resident, static_cast<double>(grid.blocks) / device.sms);
  const double traffic = quad_bytes * static_cast<double>(quads) * p.channels;
  return Launch{
      .task = task,
      .params = p,
      .instance = static_cast<int>(width - std::begin(kPointwiseWidths)),
      .grid = grid,
      .weight_slots = task.weight_sums ? p.slots : 0,
      .bias_slots = task.bias_sums ? p.slots : 0,
      .is_final = p.reduction.is_final,
      .estimate = {.cycles = kModel.launch_gap + traffic / device.bytes_per_cycle,
                   .useful_share = static_cast<double>(quads) * p.channels * p.multiplier /
                                   (static_cast<double>(rounds * groups) * grid.threads * *width),
                   .bytes_in_flight = together * p.lanes * p.ranks * kQuad * bytes *
                                      (p.multiplier + task.weight_sums),
                   .resident = resident}};
}

}  // namespace dwconv3d::cuda
