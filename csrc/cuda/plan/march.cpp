// Searches the march kernel's tilings for a task.
#include <algorithm>
#include <array>
#include <utility>

#include "cuda/plan/correlation.h"
#include "cuda/plan/launch.h"
#include "cuda/plan/march_cost.h"
#include "cuda/plan/tile.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kMaxDilation = 32;
constexpr int kMaxDepthStride = 8;
constexpr int kMaxTicks = 192;
// Items that a block adds into its slot: a second float32 chain, on top of each item's own.
constexpr int kMaxRounds = 128;
// Tensor cores truncate each product against the running sum, so their chains end sooner. With the
// emulator's poor rounding, equal terms over this many planes lose about 1.7e-5 at worst.
constexpr int kMaxTensorPlanes = 24;

// Whether the kernel's 32-bit plane indices and byte offsets can hold the tensor.
bool addressable(const Correlation& map, const View& view, int filters) {
  const int64_t bytes = element_bytes(map.dtype);
  return map.batch <= kMaxIndex / (view.sample / view.axes[0]) &&
         view.axes[0] + (filters - 1) * std::min(view.channel, kMaxIndex) <= kMaxIndex / bytes;
}

bool matches(const PlaneAxis& axis, const AxisMap& map) {
  return axis.taps == map.taps && axis.stride == map.stride &&
         axis.input_dilation == map.input_dilation;
}

bool suits(const Spec& spec, const Task& task) {
  const AxisMap &d = task.map.axes[0], &w = task.map.axes[2];
  if (spec.has_sums() != task.weight_sums || (task.result && !spec.has_result())) return false;
  if (!matches(spec.h, task.map.axes[1])) return false;
  if (spec.engine == Engine::kTensor) {
    if (w.taps < 5 || w.taps > spec.w.taps || !w.is_unstrided() || !d.is_unstrided()) return false;
  } else if (!matches(spec.w, w)) {
    return false;
  }
  if (spec.engine == Engine::kDense) return d.taps == spec.slots;
  return d.taps <= spec.slots || spec.makes == Makes::kSums;
}

bool marchable(const Task& task) {
  const Correlation& map = task.map;
  for (const AxisMap& axis : map.axes) {
    if (axis.dilation > kMaxDilation || (axis.dilation > 1 && !axis.is_unstrided())) return false;
  }
  return map.axes[0].stride * map.axes[0].input_dilation <= kMaxDepthStride &&
         (!task.result || map.result.share == 1) && addressable(map, map.source, 1) &&
         addressable(map, map.result, 1);
}

// Whether every source element is owned by one worker at one tick, so that windows can sum dy.
bool covers_source(const Spec& spec, const MarchParams& p) {
  const AxisMap& d = p.map.axes[0];
  const int start = p.bias_tap * d.dilation - d.pad;
  const auto covers = [](const PlaneAxis& axis, const TileAxis& tile, const AxisMap& map,
                         int tiles) {
    const int own = tile.origin + (tile.gap_origin - axis.first()) * map.dilation;
    return own <= 0 && own + tiles * tile.step >= tile.size;
  };
  return spec.sees_own() && p.bias_tap >= 0 && start <= 0 &&
         start + d.results * d.stride > (d.sources - 1) * d.input_dilation &&
         covers(spec.h, p.source.h, p.map.axes[1], p.tiles[0]) &&
         covers(spec.w, p.source.w, p.map.axes[2], p.tiles[1]);
}

// Keeps the cheapest tiling of one instance for each size of block.
class Search {
 public:
  Search(int instance, int lanes, const Task& task, const Device& device)
      : instance_(instance),
        spec_(specs::kList[instance]),
        tensor_(spec_.engine == Engine::kTensor),
        task_(task),
        device_(device) {
    const AxisMap& d = task.map.axes[0];
    p_.map = task.map;
    p_.lanes = lanes;
    p_.element_bytes = element_bytes(task.map.dtype);
    p_.tap_chunks = ceil_div(d.taps, spec_.slots);
    p_.chunk_taps = ceil_div(d.taps, p_.tap_chunks);
    p_.first_slot = spec_.has_result() ? spec_.slots - d.taps : 0;
    p_.bias_tap = std::min(floor_div(d.pad, d.dilation), d.taps - d.stride);
  }

  void run(std::vector<Launch>& launches) {
    const int need_rows = workers_needed(spec_.h, p_.map.axes[1]);
    const int need_columns = workers_needed(spec_.w, p_.map.axes[2]);
    const int worker_threads = tensor_ ? kWarp : 1;
    const int most = kMaxThreads / worker_threads / p_.lanes;
    const int all_groups = ceil_div(p_.map.filters, p_.lanes);
    const std::vector<int> row_choices = tile_choices(need_rows, std::min(most, 32));
    for (const int columns : tile_choices(need_columns, std::min(most, 64))) {
      for (const int rows : row_choices) {
        p_.tiles[0] = ceil_div(need_rows, rows);
        p_.tiles[1] = ceil_div(need_columns, columns);
        // A sliver of a plane is mostly halo.
        if (p_.lanes == 1 && !tensor_ && columns < std::min(need_columns, 4)) continue;
        int tried = 0;
        for (int threads = kWarp; threads <= kMaxThreads; threads += kWarp) {
          const int groups =
              std::min(all_groups, threads / (rows * columns * p_.lanes * worker_threads));
          if (groups > tried) try_workers(groups * p_.lanes, rows, columns);
          tried = groups;
        }
      }
    }
    for (const auto& best : best_) {
      if (best) launches.push_back(*best);
    }
  }

 private:
  void try_workers(int filters, int rows, int columns) {
    const Correlation& map = p_.map;
    if (!addressable(map, map.source, filters) || !addressable(map, map.result, filters)) return;
    p_.workers = filters * rows * columns;
    p_.groups = ceil_div(map.filters, filters);
    if (p_.lanes == 1) {
      p_.column = {1, columns};
      p_.row = {columns, rows};
      p_.filter = {columns * rows, filters};
    } else {
      p_.filter = {1, filters};
      p_.row = {filters, rows};
      p_.column = {filters * rows, columns};
    }
    threads_ = round_up(p_.workers * (tensor_ ? kWarp : 1), kWarp);
    fit_tiles(spec_, task_.alignment, p_);
    const MarchCost cost(spec_, task_, p_, device_);
    for (p_.lookahead = 1; p_.lookahead <= cost.useful_lookahead(); ++p_.lookahead) {
      map_shared_memory();
      if (p_.ticks < device_.shared_per_block) try_splits(cost);
    }
  }

  void try_splits(const MarchCost& cost) {
    const Correlation& map = p_.map;
    const AxisMap& d = map.axes[0];
    const int planes = ceil_div(d.results, d.dilation);
    const auto batch = static_cast<int>(map.batch);
    const int terms =
        spec_.h.tile * spec_.w.tile / (spec_.h.input_dilation * spec_.w.input_dilation);
    int most = (kMaxTicks - p_.chunk_taps) / d.stride;
    if (spec_.has_sums()) most = std::min(most, tensor_ ? kMaxTensorPlanes : kMaxChain / terms);

    // Items of whole samples, then parts of one.
    const int sample_ticks = planes > most ? kMaxTicks : planes * d.stride + p_.chunk_taps;
    const int most_samples = std::min({batch, most / planes, kMaxTicks / sample_ticks});
    for (int samples = most_samples; samples > 1;
         samples = std::min(samples - 1, samples * 3 / 4)) {
      samples = ceil_div(batch, ceil_div(batch, samples));
      try_items(cost, samples, planes);
    }
    const int least = std::min(planes, spec_.skips() ? 1 : 2);
    for (int part = std::min(planes, most); part >= least;
         part = std::min(part - 1, part * 3 / 4)) {
      part = ceil_div(planes, ceil_div(planes, part));
      // Finer parts only add halo once there are many waves.
      if (try_items(cost, 1, part) > int64_t{32} * device_.sms) break;
    }
  }

  void map_shared_memory() {
    p_.input_bytes = p_.source.stage_bytes + (spec_.has_sums() ? p_.result.stage_bytes : 0);
    p_.results = (p_.lookahead + 1) * p_.input_bytes;
    int end = p_.results + (spec_.has_result() ? 2 * p_.result.stage_bytes : 0);
    if (spec_.has_sums()) {  // the reduction's scratch lies over the stages
      end = std::max(end, round_up(spec_.h.taps * p_.map.axes[2].taps * (threads_ + 1) * 4, 16));
    }
    const auto take = [&](int bytes) { return std::exchange(end, end + round_up(bytes, 16)); };
    const int filter_bytes =
        tensor_ ? spec_.slots * spec_.h.taps * kBandCells * 2 : spec_.weight_pitch() * 4;
    p_.weights = take(spec_.has_result() ? p_.filter.count * filter_bytes : 0);
    for (Tile* tile : {&p_.source, &p_.result}) {
      tile->table = take(round_up(table_capacity(p_, *tile), kWarp) * kTableEntryBytes);
    }
    p_.ticks = end;
  }

  // Returns the blocks that this split gives.
  int64_t try_items(const MarchCost& cost, int samples, int planes) {
    const Correlation& map = p_.map;
    const AxisMap& d = map.axes[0];
    p_.item_samples = samples;
    p_.item_planes = planes;
    p_.depth_parts = ceil_div(ceil_div(d.results, d.dilation), planes);
    double items = static_cast<double>(ceil_div<int64_t>(map.batch, samples)) * p_.depth_parts *
                   p_.tiles[0] * p_.tiles[1];
    for (const AxisMap& axis : map.axes) items *= axis.dilation;
    if (items * p_.groups * p_.tap_chunks > kMaxIndex) return kMaxIndex;
    p_.items = static_cast<int>(items);
    const int rounds = spec_.has_sums() ? ceil_div(p_.items, task_.max_slots) : 1;
    if (rounds > kMaxRounds) return kMaxIndex;
    p_.slots = ceil_div(p_.items, rounds);

    const int ticks = samples * ((planes - 1) * d.stride + p_.chunk_taps) + p_.lookahead + 1;
    const Grid grid{static_cast<int64_t>(p_.slots) * p_.groups * p_.tap_chunks, threads_,
                    p_.ticks + ticks * kTickBytes};
    const int resident = device_.resident_blocks(grid, spec_.registers);
    if (resident == 0) return grid.blocks;
    Estimate estimate = cost.estimate(p_, grid, resident);
    estimate.cycles *= caution(estimate, grid, device_);

    std::optional<Launch>& best = best_[(threads_ - 1) / 64];
    if (best && best->estimate.cycles <= estimate.cycles) return grid.blocks;
    // Tensor cores add up the partner, and FMA workers the source; either must be dy.
    const bool bias = task_.bias_sums &&
                      (tensor_ ? task_.from_input : !task_.from_input && covers_source(spec_, p_));
    best = Launch{.task = task_,
                  .params = p_,
                  .instance = instance_,
                  .grid = grid,
                  .weight_slots = spec_.has_sums() ? p_.slots : 0,
                  .bias_slots = bias ? p_.slots * p_.tap_chunks : 0,
                  .estimate = estimate};
    return grid.blocks;
  }

  int instance_;
  const Spec& spec_;
  bool tensor_;
  const Task& task_;
  const Device& device_;
  MarchParams p_{};
  int threads_ = 0;
  std::array<std::optional<Launch>, kMaxThreads / 64> best_;
};

}  // namespace

std::vector<Launch> march_launches(const Task& task, const Device& device, bool tensor_cores) {
  std::vector<Launch> launches;
  if (!marchable(task)) return launches;
  const auto search = [&](int lanes) {
    for (int instance = 0; instance < kSpecCount; ++instance) {
      const Spec& spec = specs::kList[instance];
      if (!is_compiled(spec, element_bytes(task.map.dtype), lanes) || !suits(spec, task)) continue;
      if (spec.engine == Engine::kTensor &&
          (!tensor_cores || device.architecture < 80 || task.map.channels_last)) {
        continue;
      }
      Search(instance, lanes, task, device).run(launches);
    }
  };
  if (task.map.channels_last) search(kLaneGroup);
  // Channels-last tensors with few channels are gathered into rows, one element at a time.
  if (launches.empty() || task.map.filters < kLaneGroup * 3 / 4) search(1);
  return launches;
}

}  // namespace dwconv3d::cuda
