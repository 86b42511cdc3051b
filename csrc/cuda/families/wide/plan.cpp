// Plans the wide kernel.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/families/families.h"
#include "cuda/families/wide/params.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kMaxStep = 32;
// With fewer factors in a plane, a step is all loading and the general kernel does better.
constexpr int kLeastFactors = 7;

WideAxis wide_axis(const AxisMap& map, bool sums, int most_taps) {
  WideAxis axis{map, 0, 0, 0, 0, 0, 0};
  if (sums) {
    std::swap(axis.results, axis.taps);
    std::swap(axis.stride, axis.dilation);
  }
  const int common = std::gcd(axis.stride, axis.dilation);
  axis.out_phases = axis.dilation / common * map.input_dilation;
  axis.tap_phases = axis.stride / common * map.input_dilation;
  const int taps = ceil_div(axis.taps, axis.tap_phases);
  axis.tap_tiles = ceil_div(taps, most_taps);
  axis.tap_tile = ceil_div(taps, axis.tap_tiles);
  return axis;
}

int outputs_in_phase(const WideAxis& axis) { return ceil_div(axis.results, axis.out_phases); }

void try_block(const Task& task, const Device& device, WideParams p, int planes, int rows,
               int columns, std::optional<Launch>& best) {
  WideAxis &d = p.axes[0], &h = p.axes[1], &w = p.axes[2];
  d.out_tile = planes;
  h.out_tile = rows * kWideTile;
  w.out_tile = columns * kWideTile;
  const bool sums = task.weight_sums;
  const auto batch = static_cast<double>(task.map.batch);
  double owners = task.map.filters * (sums ? 1 : batch), boxes = sums ? batch : 1;
  for (WideAxis& axis : p.axes) {
    axis.out_tiles = ceil_div(outputs_in_phase(axis), axis.out_tile);
    owners *= static_cast<double>(axis.out_tiles) * axis.out_phases;
    boxes *= static_cast<double>(axis.tap_tiles) * axis.tap_phases / axis.input_dilation;
  }
  const double slots =
      sums ? std::min({boxes, 1.0 * task.max_slots, 1 + 16 * device.sms / owners}) : 1;
  p.slots = static_cast<int>(slots);
  if (owners * p.slots > kMaxIndex) return;

  const int window_rows = h.out_tile + h.tap_tile - 1, window_columns = w.out_tile + w.tap_tile - 1;
  p.pitch = round_up(window_columns, 4) * 4;
  p.tile_pitch = skewed(kWideTile * p.pitch, columns * 16);
  p.plane_pitch = skewed(ceil_div(window_rows, kWideTile) * p.tile_pitch, rows * columns * 16);
  p.factor_pitch = round_up(w.tap_tile, 4) * 4;
  p.factors = planes * p.plane_pitch;
  const Grid grid{static_cast<int64_t>(owners) * p.slots, round_up(planes * rows * columns, kWarp),
                  p.factors + h.tap_tile * p.factor_pitch};

  constexpr int kSetupInstructions = 900, kCells = kWideTile * kWideTile;
  const int warps = grid.threads / kWarp;
  const double rounds = std::ceil(boxes / p.slots), steps = rounds * d.tap_tile;
  const double fmas = 1.0 * kCells * h.tap_tile * w.tap_tile;
  const double reads = ceil_div(h.tap_tile, 4) * 7 * ceil_div(w.tap_tile, 8) * 3 +
                       h.tap_tile * ceil_div(w.tap_tile, 4);
  const double loads =
      (steps + rounds * (planes - 1)) * window_rows * ceil_div(window_columns, kWarp) +
      steps * h.tap_tile * ceil_div(w.tap_tile, kWarp);
  // In NDHWC, each lane's element lies in a line and a sector of its own.
  const double scattered = task.map.channels_last * (loads + warps * kCells) * kWarp;
  const Demand block{.setup = kSetupInstructions,
                     .fmas = steps * fmas,
                     .accesses = steps * reads,
                     .moves = steps * kCells * 6,  // of compensated sums
                     .copies = 2 * loads / warps,  // a load and a store
                     .branches = steps * ceil_div(h.tap_tile, 4) * (3 + floor_div(w.tap_tile, 8)),
                     .barriers = 2 * steps,
                     .waits = steps + loads / warps / 4,
                     .wavefronts = steps * warps * reads * 3 + 2 * loads + scattered / 2,
                     .sectors = scattered / 2};
  consider({.family = &kWide,
            .task = task,
            .params = p,
            .grid = grid,
            .weight_slots = sums ? p.slots : 0},
           block, kWideRegisters, device, best);
}

const char* refusal(const Task& task) {
  const Correlation& map = task.map;
  if (map.dtype == DType::kFloat64) return "it has no float64 kernels";
  if (task.result == task.weight_sums) return "it makes one of y, dx and dw at a time";
  if (task.result && map.result.share > 1) return "dx would sum over a multiplier";
  for (const AxisMap& axis : map.axes) {
    if (axis.stride * axis.input_dilation > kMaxStep || axis.dilation > kMaxStep) {
      return "a stride or dilation is above 32";
    }
    if (axis.input_dilation > 1 && (task.weight_sums || axis.dilation > 1)) {
      return "it upsamples only for y and dx, and without a dilation";
    }
  }
  const auto taps = [](const AxisMap& a) { return ceil_div(a.taps, a.stride * a.input_dilation); };
  if (taps(map.axes[1]) * taps(map.axes[2]) < kLeastFactors) {
    return "a plane has fewer than seven taps after its strides";
  }
  return nullptr;
}

std::optional<Launch> best_launch(const Task& task, const Device& device) {
  if (refusal(task) != nullptr) return std::nullopt;
  const Correlation& map = task.map;
  const AxisMap &h = map.axes[1], &w = map.axes[2];

  // A plane of factors is one float32 chain.
  constexpr int kMostRows = 24, kMostColumns = 32, kMostPlanes = 64;
  static_assert(kMostRows * kMostColumns <= kMaxChain);
  WideParams p{};
  p.map = map;
  p.axes[0] = wide_axis(map.axes[0], task.weight_sums, kMostPlanes);
  p.axes[1] = wide_axis(h, task.weight_sums, kMostRows);
  p.axes[2] = wide_axis(w, task.weight_sums, kMostColumns);

  std::optional<Launch> best;
  const auto choices = [&](int i, int tile, int most) {
    return tile_choices(ceil_div(outputs_in_phase(p.axes[i]), tile), most);
  };
  for (const int columns : choices(2, kWideTile, 16)) {
    for (const int rows : choices(1, kWideTile, 16)) {
      for (const int planes : choices(0, 1, kMaxThreads / (rows * columns))) {
        try_block(task, device, p, planes, rows, columns, best);
      }
    }
  }
  return best;
}

void plan(const Task& task, const Search& search, std::vector<Launch>& found) {
  if (auto launch = best_launch(cropped(task), search.device)) found.push_back(std::move(*launch));
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& [d, h, w] = launch.as<WideParams>().axes;
  out.details = concat(d.out_tile, "x", h.out_tile, "x", w.out_tile);
}

void run(const Launch& launch, const Call& call) {
  with_narrow_type(launch, [&]<typename T>(T) { launch_wide<T>(launch.as<WideParams>(), call); });
}

}  // namespace

const Family kWide{"wide", refusal, plan, describe, run};

}  // namespace dwconv3d::cuda
