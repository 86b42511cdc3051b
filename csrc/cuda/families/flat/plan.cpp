// Plans the flat kernel.
#include <algorithm>
#include <numeric>

#include "cuda/families/families.h"
#include "cuda/families/flat/params.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

// Every span must start and end on 16 bytes, which takes a multiple of this many filters.
int filter_unit(const Correlation& map) {
  return 16 / std::gcd(16, static_cast<int>(map.source.channel) * element_bytes(map.dtype));
}

void try_block(const Task& task, const Device& device, int filters, int rounds,
               std::optional<Launch>& best) {
  const Correlation& map = task.map;
  const int planes = filters * map.axes[0].sources, inputs = task.weight_sums ? 2 : 1;
  const int side = map.axes[2].sources, batch = flat_batch(side);
  const auto slots = ceil_div<int64_t>(map.batch, int64_t{rounds} * batch);
  const int64_t blocks = slots * ceil_div(map.filters, filters);
  if (blocks > kMaxIndex || (task.weight_sums && slots > task.max_slots)) return;
  const int stage_bytes = batch * planes * side * side * element_bytes(map.dtype);
  FlatParams p{map, filters, static_cast<int>(slots), stage_bytes / batch,
               (1 + 2 * inputs) * stage_bytes};
  Grid grid{blocks, round_up(planes, 2 * kWarp), p.weights + filters * 27 * 4};
  if (task.weight_sums) {
    p.reduction = plan_reduction(filters, map.axes[0].sources, 28, grid.threads);
    p.reduction.is_final = slots == 1;
    grid.shared_bytes = std::max(grid.shared_bytes, p.reduction.scratch_bytes);
  }

  constexpr int kSetupInstructions = 300;
  const double fmas = 3.0 * batch * (3 * side - 2) * (3 * side - 2);
  const double cells = (3.0 + inputs) * batch * side * side, bytes = (inputs + 1.0) * stage_bytes;
  const double accesses = side % 2 == 0 ? cells / 4 : cells;
  Demand block{.setup = 1.0 * kSetupInstructions * inputs, .waits = 1};
  block.add({.fmas = inputs * fmas,
             .fused_fmas = task.weight_sums * 2 * fmas,
             .accesses = accesses,
             .moves = cells * (element_bytes(map.dtype) == 2),
             .copies = std::max(bytes / 16 / grid.threads, (inputs + 1.0) * batch),
             .branches = 2 * batch + bytes / 32 / grid.threads,
             .barriers = 2,
             .overlapped_waits = 1,
             .wavefronts =
                 (side % 2 == 0 ? cells / 2 : cells) * grid.threads / kWarp + bytes / kLineBytes,
             .sectors = bytes / kSectorBytes},
            rounds);
  consider({.family = &kFlat,
            .task = task,
            .params = p,
            .instance = static_cast<int>(std::ranges::find(kFlatSides, side) - kFlatSides),
            .grid = grid,
            .weight_slots = task.weight_sums ? p.slots : 0,
            .bias_slots = task.bias_sums ? p.slots : 0,
            .is_final = p.reduction.is_final},
           block, flat_registers(side, task.weight_sums), device, best);
}

const char* refusal(const Task& task) {
  const Correlation& map = task.map;
  const bool plain_k3 = std::ranges::all_of(map.axes, [](const AxisMap& a) {
    return a.taps == 3 && a.is_unstrided() && a.dilation == 1 && a.pad == 1 &&
           a.sources == a.results;
  });
  if (!plain_k3 || map.order.per_filter != 27 || map.source.share * map.result.share > 1 ||
      map.axes[1].sources != map.axes[2].sources || map.channels_last ||
      std::ranges::count(kFlatSides, map.axes[2].sources) == 0) {
    return "it is for plain 3x3x3 on planes of 2x2, 4x4 or 7x7 in NCDHW";
  }
  if (map.dtype == DType::kFloat64) return "it has no float64 kernels";
  if (!task.result) return "it makes dw only together with dx";
  if (map.axes[0].sources > kMaxThreads)
    return "a channel has more planes than a block has threads";
  if (task.alignment < 16 || map.filters % filter_unit(map) != 0) {
    return "samples do not start on 16 bytes";
  }
  return nullptr;
}

std::optional<Launch> best_launch(const Task& task, const Device& device) {
  if (refusal(task) != nullptr) return std::nullopt;
  const Correlation& map = task.map;
  const int depth = map.axes[0].sources, unit = filter_unit(map);
  std::optional<Launch> best;
  for (int threads = 2 * kWarp; threads <= kMaxThreads; threads += 2 * kWarp) {
    const int filters = std::min(map.filters, threads / depth / unit * unit);
    const int side = map.axes[2].sources, batch = flat_batch(side);
    const auto needed = static_cast<int>(std::min(ceil_div<int64_t>(map.batch, batch), kMaxIndex));
    for (const int rounds :
         tile_choices(needed, filters > 0 ? kMaxChain / batch / side / side : 0)) {
      try_block(task, device, filters, rounds, best);
    }
  }
  return best;
}

void plan(const Task& task, const Search& search, std::vector<Launch>& found) {
  if (auto launch = best_launch(task, search.device)) found.push_back(std::move(*launch));
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& p = launch.as<FlatParams>();
  out.details = concat(p.filters, "c x ", ceil_div<int64_t>(p.map.batch, p.slots), "n");
}

void run(const Launch& launch, const Call& call) {
  with_narrow_type(launch, [&]<typename T>(T) {
    launch_flat<T>(launch.instance, launch.as<FlatParams>(), call);
  });
}

}  // namespace

const Family kFlat{"flat", refusal, plan, describe, run};

}  // namespace dwconv3d::cuda
