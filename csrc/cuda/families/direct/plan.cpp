// Plans the direct kernel.
#include <algorithm>

#include "cuda/families/direct/params.h"
#include "cuda/families/families.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kSetupInstructions = 110;

// Of a block, in which `busy` of the warps have results, on average.
Demand block_demand(const Correlation& map, int side, const Grid& grid, double busy) {
  const auto& [d, h, w] = map.axes;
  // One load of a warp spans several rows of the source.
  const double span = 1.0 * kWarp * w.stride * element_bytes(map.dtype);
  const double lines = std::min<double>(kWarp, 1 + (kWarp - 1.0) / w.results + span / kLineBytes);
  const double sectors = std::min<double>(kWarp, span / kSectorBytes) * std::min(h.taps, h.stride);
  const double cells = 1.0 * d.taps * side * side;
  return {.setup = kSetupInstructions,
          .fmas = cells,
          .accesses = cells,
          .moves = 2 * cells,
          .branches = 2.0 * d.taps,
          .waits = 1.0 * d.taps + ceil_div(grid.shared_bytes / 4, grid.threads),
          .wavefronts = busy * tap_count(map) * lines,
          .sectors = busy * sectors * d.taps};
}

const char* refusal(const Task& task) {
  const Correlation& map = task.map;
  const auto& [d, h, w] = map.axes;
  if (map.dtype == DType::kFloat64) return "it has no float64 kernels";
  if (map.channels_last) return "it is for NCDHW";
  if (task.weight_sums || task.bias_sums) return "it makes neither dw nor db";
  if (map.result.share > 1) return "dx would sum over a multiplier";
  if (d.input_dilation > 1 || h.input_dilation > 1 || w.input_dilation > 1)
    return "it does not upsample";
  if (w.stride < 3 || w.taps > 2 * w.stride || h.taps > 2 * h.stride) {
    return "it is for strides of 3 or more along W, and windows that hardly overlap";
  }
  if (w.taps > 1 && w.dilation > 1) return "it has no dilation along W";
  if (std::max(h.taps, w.taps) > std::ranges::max(kDirectSides) || tap_count(map) > kMaxChain) {
    return "the kernel is too large";
  }
  if (std::max(map.source.channel, map.result.channel) > kMaxIndex) return "a channel is too large";
  return nullptr;
}

std::optional<Launch> best_launch(const Task& task, const Device& device) {
  if (refusal(task) != nullptr) return std::nullopt;
  const Correlation& map = task.map;
  const auto& [d, h, w] = map.axes;
  const int* const side = std::ranges::lower_bound(kDirectSides, std::max(h.taps, w.taps));
  const auto volume = static_cast<int>(map.result.channel);

  std::optional<Launch> best;
  for (int threads = kWarp; threads <= std::min(kMaxThreads, round_up(volume, kWarp));
       threads += kWarp) {
    const int parts = ceil_div(volume, threads);
    if (map.batch > kMaxIndex / parts / map.filters) continue;
    const Grid grid{map.batch * map.filters * parts, threads,
                    d.taps * direct_plane_floats(*side) * 4};
    consider(
        {.family = &kDirect,
         .task = task,
         .params = DirectParams{map, volume, Divider(parts), Divider(map.filters),
                                Divider(map.source.share), Divider(w.results), Divider(h.results)},
         .instance = static_cast<int>(side - std::begin(kDirectSides)),
         .grid = grid},
        block_demand(map, *side, grid, 1.0 * volume / parts / kWarp), direct_registers(*side),
        device, best);
  }
  return best;
}

void plan(const Task& task, const Search& search, std::vector<Launch>& found) {
  // It leans on L1 for what the march kernel reads once.
  if (!search.is_thorough && std::ranges::count(found, &kMarch, &Launch::family) > 0) return;
  if (auto launch = best_launch(cropped(task), search.device)) found.push_back(std::move(*launch));
}

void describe(const Launch& launch, LaunchDescription& out) {
  out.details = concat("up to ", kDirectSides[launch.instance], " taps a side");
}

void run(const Launch& launch, const Call& call) {
  with_narrow_type(launch, [&]<typename T>(T) {
    launch_direct<T>(launch.instance, launch.as<DirectParams>(), call);
  });
}

}  // namespace

const Family kDirect{"direct", refusal, plan, describe, run};

}  // namespace dwconv3d::cuda
