// Plans the direct kernels.
#include <algorithm>
#include <bit>

#include "cuda/plan/correlation.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {
namespace {

int direct_instance(const Correlation& map) {
  for (int instance = 1; instance < kDirectSpecCount; ++instance) {
    const DirectSpec& spec = kDirectSpecs[instance];
    if (std::all_of(std::begin(map.axes), std::end(map.axes), [&](const AxisMap& axis) {
          return axis.taps == spec.taps && axis.input_dilation == spec.input_dilation &&
                 axis.dilation == spec.dilation;
        })) {
      return instance;
    }
  }
  return 0;
}

}  // namespace

Launch direct_launch(const Task& task, const Device& device) {
  const Correlation& map = task.map;
  const int64_t enough = int64_t{32} * device.sms;
  Launch launch{.task = task, .params = DirectParams{map, 1, 1}};
  launch.grid.threads = kMaxThreads;
  launch.estimate.cycles = kModel.launch_gap + nominal_fmas(map) / device.sms / 4;
  if (task.result) {
    launch.instance = direct_instance(map);
    launch.grid.blocks =
        std::min(ceil_div<int64_t>(map.batch * map.result.sample, kMaxThreads), 8 * enough);
    return launch;
  }

  const int64_t sums = int64_t{map.filters} * (task.weight_sums ? tap_count(map) : 1);
  const int64_t positions =
      map.batch * map.axes[0].results * map.axes[1].results * map.axes[2].results;
  const unsigned team = std::clamp(map.axes[2].results / 4, 1, kMaxThreads);
  const auto slots = static_cast<int>(std::min({ceil_div<int64_t>(positions, 8 * kMaxThreads),
                                                ceil_div(enough, sums), int64_t{task.max_slots}}));
  launch.params = DirectParams{map, slots, static_cast<int>(std::bit_floor(team))};
  launch.grid.blocks = sums * slots;
  launch.grid.shared_bytes = kMaxThreads * 8;
  (task.weight_sums ? launch.weight_slots : launch.bias_slots) = slots;
  return launch;
}

}  // namespace dwconv3d::cuda
