#include "cuda/plan/launch.h"

#include <algorithm>
#include <bit>

#include "cuda/finish/params.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {

// In a layer of twice L2's size, a halo is found there only if the tiles that share it run at about
// the same time. With channels last, it matters more that neighbouring filters do.
int inner_groups(const Task& task, const Device& device, int groups) {
  constexpr double kLargeBytesPerSm = 750e3;
  return !task.map.channels_last && task.bytes() > kLargeBytesPerSm * device.sms ? 1 : groups;
}

Reduction plan_reduction(int filters, int ranks, int values, int threads) {
  // Teams are as large as threads go round.
  const int teams = filters * ceil_div(values, kTeamValues), filter_pitch = ranks | 1;
  const unsigned team = std::clamp(std::min(ranks / kRankBatch, threads / teams), 1, kWarp);
  return {.ranks = ranks,
          .filter_pitch = filter_pitch,
          .scratch_bytes = filters * filter_pitch * scratch_row_bytes(values),
          .team_bits = std::countr_zero(std::bit_floor(team))};
}

Task cropped(Task task) {
  task.map = without_idle_taps(task.map);
  return task;
}

double Task::bytes() const {
  auto source = static_cast<double>(map.source.sample + (map.has_state() ? map.state().sample : 0));
  for (const AxisMap& axis : map.axes) source *= std::min(1.0, 1.0 * axis.taps / axis.stride);
  const int others = result + (weight_sums || (bias_sums && from_input));
  const bool reads_source = result || weight_sums || !from_input;
  return (reads_source * source + others * static_cast<double>(map.result.sample)) *
         static_cast<double>(map.batch) * element_bytes(map.dtype);
}

double Task::finish_terms(int slots) const {
  return 1.0 * map.filters * (weight_sums ? map.order.per_filter : 1) *
         round_up(slots, kFinishBatch);
}

void consider(Launch launch, const Demand& block, int registers, const Device& device,
              std::optional<Launch>& best) {
  const int slots = launch.is_final ? 0 : std::max(launch.weight_slots, launch.bias_slots);
  launch.estimate = estimate(
      {block, launch.grid, registers, launch.task.bytes(), launch.task.finish_terms(slots)},
      device);
  if (launch.estimate.cycles < (best ? best->estimate.cycles : kNever)) best = std::move(launch);
}

std::vector<int> tile_choices(int needed, int most) {
  std::vector<int> choices;
  for (const int tiles : {1, 2, 3, 4}) choices.push_back(ceil_div(needed, tiles));
  for (int cap = 1; cap <= most && cap < needed; cap *= 2) {
    choices.push_back(cap);
    choices.push_back(ceil_div(needed, ceil_div(needed, cap)));
  }
  std::erase_if(choices, [&](int count) { return count > most; });
  std::sort(choices.begin(), choices.end());
  choices.erase(std::unique(choices.begin(), choices.end()), choices.end());
  return choices;
}

}  // namespace dwconv3d::cuda
