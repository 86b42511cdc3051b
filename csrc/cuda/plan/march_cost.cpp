#include "cuda/plan/march_cost.h"

#include <algorithm>

#include "cuda/plan/correlation.h"
#include "cuda/plan/tile.h"

namespace dwconv3d::cuda {
namespace {

constexpr double kSector = 32;
constexpr double kMmaCycles = 1.78;  // of an SM, at 600 TFLOP/s on an H100

// Cells of the tensor in the average tile.
double average_cells(const TileAxis& axis, const AxisMap& map, int tiles) {
  const int extent = axis.end - axis.begin;
  const double halo = std::max(0, extent - axis.step / map.dilation);
  const double cells = (static_cast<double>(axis.size) / map.dilation + halo * (tiles - 1)) / tiles;
  return std::min<double>(cells, extent) *
         (axis.gap_period > 1 ? static_cast<double>(axis.gap_from) / axis.gap_period : 1);
}

MoveCost move_cost(const MarchParams& p, const Tile& tile, const View& view, int warps) {
  const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
  const double filters = static_cast<double>(p.map.filters) / p.groups;
  const double rows = average_cells(tile.h, h, p.tiles[0]);
  const double columns = average_cells(tile.w, w, p.tiles[1]);
  MoveCost cost;
  cost.payload = filters * rows * columns * p.element_bytes;

  // Each run of neighbouring bytes wastes part of a sector, and short runs suit DRAM badly too.
  const bool whole_pixels = !p.map.channels_last || p.groups == 1;
  const bool whole_rows = whole_pixels && w.dilation == 1;
  double run = p.element_bytes * (p.map.channels_last ? filters : 1);
  if (whole_rows) run *= columns;
  if (whole_rows && p.tiles[1] == 1 && h.dilation == 1) run *= rows;
  const int64_t pitch = view.axes[p.map.channels_last ? 2 : 1] * p.element_bytes;
  const double gap = static_cast<double>(view.axes[2] * w.dilation * p.element_bytes) - run;
  const double waste = whole_rows ? kSector : std::clamp(gap, 0.0, kSector);
  const bool on_sectors = pitch % 32 == 0 && run >= kSector;
  const double request = std::min<double>(run, tile.chunk_bytes * kWarp);
  cost.requested = cost.payload * (1 + (on_sectors ? 0 : waste / request));
  cost.traffic = cost.payload * (1 + (on_sectors ? 0.5 : 1) * waste / run);

  const double entries = ceil_div(table_capacity(p, tile), kWarp);
  cost.instructions = entries * (tile.chunk_bytes == 2 ? 50 : 12 + 5.5 * tile.sweep()) +
                      (tile.chunk_bytes == 16 ? 10.0 : 22.0) * warps;
  cost.wavefronts = 2 * entries + 1.3 * cost.payload / std::min(tile.chunk_bytes * kWarp, 128);
  cost.waits = tile.chunk_bytes == 2;
  return cost;
}

int warps_of(const Spec& spec, const MarchParams& p) {
  return spec.engine == Engine::kTensor ? p.workers : ceil_div(p.workers, kWarp);
}

struct RowCost {
  double accesses;
  double wavefronts;
};

// Reading or writing cells first..last of one row, for a thread that owns `own` of them.
RowCost row_cost(const MarchParams& p, int own, int first, int last) {
  if (p.lanes > 1) {
    // Unless groups or rows of workers come in pairs, the halves of a warp meet in the same banks.
    const bool paired = p.filter.count / p.lanes * p.row.count % 2 == 0 || p.column.count == 1;
    const double cells = last - first + 1;
    return {cells, paired ? cells : cells * (1 + 1.0 / p.row.count)};
  }
  const int vector = std::min(own, 16 / p.element_bytes);
  const double vectors = floor_div(last, vector) - floor_div(first, vector) + 1;
  return {vectors, vectors * std::max(1, own * p.element_bytes / 4)};
}

}  // namespace

MarchCost::MarchCost(const Spec& spec, const Task& task, const MarchParams& p, const Device& device)
    : spec_(spec),
      task_(task),
      device_(device),
      source_(move_cost(p, p.source, p.map.source, warps_of(spec, p))),
      result_(move_cost(p, p.result, p.map.result, warps_of(spec, p))) {
  const PlaneAxis &h = spec.h, &w = spec.w;
  const int passes = spec.makes == Makes::kBoth ? 2 : 1;
  const double cells = h.tile * w.tile;
  slot_fmas_ = passes * cells * h.taps * p.map.axes[2].taps / (h.input_dilation * w.input_dilation);
  plane_fmas_ = nominal_fmas(p.map) * (task.result && task.weight_sums ? 2 : 1);
  source_.waits |= device.architecture < 80;
  tensor_bytes_ = static_cast<double>(p.map.batch) * p.element_bytes *
                  static_cast<double>(p.map.source.sample + passes * p.map.result.sample);
  memory_bound_ = tensor_bytes_ / device.bytes_per_cycle >
                  plane_fmas_ / device.sms / (spec.engine == Engine::kTensor ? 512 : 128);

  if (spec.engine == Engine::kTensor) {
    slot_instructions_ = 3.0 * h.taps;
    slot_wavefronts_ = 0;
    source_instructions_ = 4.0 * h.taps;
    source_wavefronts_ = 8.0 * h.taps;
    tick_instructions_ = 70 + (spec.has_result() ? 8 : 4) * spec.slots;
    tick_wavefronts_ = 5;
    return;
  }
  const double converts = p.element_bytes == 2 ? 1 : 0;
  const bool weights_in_shared = spec.engine == Engine::kMasked && spec.has_result();
  const double weight_loads = weights_in_shared ? h.taps * ceil_div(w.taps, 4) : 0;
  slot_instructions_ = slot_fmas_ + weight_loads + (spec.skips() ? h.taps : 0);
  slot_wavefronts_ = weight_loads * (p.lanes > 1 ? 4 : 2);

  const RowCost window = row_cost(p, w.own(), w.first(), w.last());
  const double rows = spec.rolled() ? h.taps * h.tile : h.window();
  source_instructions_ = rows * (window.accesses + 1 + converts * w.window());
  source_wavefronts_ = rows * window.wavefronts;

  const RowCost tile = row_cost(p, w.tile, 0, w.tile - 1);
  const int moved = (spec.has_sums() ? 1 : 0) + (spec.has_result() && spec.skips() ? 1 : 0);
  tick_instructions_ =
      50 + passes * (h.tile * tile.accesses + converts * cells) + moved * cells * (spec.slots - 1);
  tick_wavefronts_ = 1 + passes * h.tile * tile.wavefronts;
}

int MarchCost::useful_lookahead() const {
  return memory_bound_ && !source_.waits ? kMaxLookahead : 1;
}

Estimate MarchCost::estimate(const MarchParams& p, const Grid& grid, int resident) const {
  // The average item along depth: its results, its ticks, and those with a source plane.
  const AxisMap& d = p.map.axes[0];
  const double samples = p.item_samples;
  const double taps = static_cast<double>(d.taps) / p.tap_chunks;
  const double planes = p.item_planes;
  const double span = (planes - 1) * d.stride + taps;
  const double source_planes = static_cast<double>(d.sources) / d.dilation;
  const double reach = (d.results / static_cast<double>(d.dilation) - 1) * d.stride + d.taps;
  const double padding = std::max(0.0, reach - source_planes * d.input_dilation) * taps / d.taps;
  const double heavy =
      samples *
      std::max(0.5, (std::min(span, planes * taps) - padding / p.depth_parts) / d.input_dilation);
  const double ticks = samples * (span - (p.depth_parts == 1 ? padding / 2 : 0));
  const double busy_slots = std::min(samples * planes * taps / d.input_dilation, heavy * taps);
  const double slots = spec_.skips() ? busy_slots : heavy * spec_.slots;

  const bool tensor = spec_.engine == Engine::kTensor;
  const int warps = grid.threads / kWarp;
  const int items = ceil_div(p.items, p.slots);
  const double tiles = samples * planes * ((task_.result ? 1 : 0) + (spec_.has_sums() ? 1 : 0));
  const double sums = spec_.has_sums() ? taps * spec_.h.taps * p.map.axes[2].taps : 0;
  const double entries = table_capacity(p, p.source) + table_capacity(p, p.result);
  const double weight_rows = spec_.has_result() ? p.filter.count * spec_.slots * spec_.h.taps : 0;

  const double instructions =
      warps *
          (slots * slot_instructions_ + heavy * source_instructions_ + ticks * tick_instructions_ +
           450 + sums * (tensor ? 8 : 6) + (sums > 0) * 150 * taps) +
      heavy * source_.instructions + tiles * result_.instructions +
      (entries * 110 + weight_rows * (30 + 6 * spec_.w.taps) + p.results * 0.2) / kWarp;
  Demand demand;
  demand.warps = warps;
  demand.instructions = items * instructions / warps;
  demand.shared = items * (warps * (slots * slot_wavefronts_ + heavy * source_wavefronts_ +
                                    ticks * tick_wavefronts_ + 2 * sums) +
                           heavy * source_.wavefronts + tiles * result_.wavefronts);
  demand.tensor = tensor ? items * warps * slots * 2 * spec_.h.taps * kMmaCycles : 0;
  demand.memory = items *
                  (heavy * source_.traffic + tiles * result_.traffic + 8 * sums * p.filter.count) *
                  device_.sms / device_.bytes_per_cycle;
  demand.waits = source_.waits || (spec_.has_sums() && result_.waits);
  demand.latency = items * (spec_.has_sums() ? ticks : heavy) * kMemoryLatency / p.lookahead;
  demand.startup = kMemoryLatency * (items * 2 + weight_rows / grid.threads / 4);

  Estimate estimate;
  estimate.resident = resident;
  estimate.memory_bound = memory_bound_;
  // Threads read a row of weights each, and in NDHWC each sum is stored to a sector of its own.
  const double parameters = weight_rows * spec_.w.taps * spec_.w.taps * p.element_bytes +
                            sums * p.filter.count * (p.lanes > 1 ? kSector : 8);
  estimate.overfetch = (heavy * source_.requested + tiles * result_.requested + parameters) *
                       p.items * p.groups * p.tap_chunks / tensor_bytes_;
  estimate.instructions = instructions * p.items * p.groups * p.tap_chunks;
  estimate.cycles = launch_cycles(demand, grid.blocks, resident, device_);

  // Slots that are skipped for meeting only padding count as if they had been issued.
  const double worker_items =
      static_cast<double>(p.items) * p.groups * p.tap_chunks * grid.threads / (tensor ? kWarp : 1);
  const double layer_slots = static_cast<double>(p.map.batch) * d.taps *
                             (d.input_dilation > 1 ? d.sources : d.results) / p.tap_chunks;
  const double runs = static_cast<double>(p.items) / (p.tiles[0] * p.tiles[1]) /
                      (p.map.axes[1].dilation * p.map.axes[2].dilation);
  const double issued_slots =
      spec_.skips() ? layer_slots / runs : std::max(slots, layer_slots / runs);
  estimate.useful_share = plane_fmas_ / (worker_items * issued_slots * slot_fmas_);

  const double together =
      std::min<double>(resident, static_cast<double>(grid.blocks) / device_.sms);
  const auto in_flight = [&](const MoveCost& move) {
    return move.waits ? std::min(move.payload, 2.0 * sweep_length(2) * kFetchBatch * grid.threads)
                      : move.payload * p.lookahead;
  };
  const double loads = in_flight(source_) + (spec_.has_sums() ? in_flight(result_) : 0);
  estimate.bytes_in_flight = together * std::max(loads, task_.result ? result_.payload : 0);
  return estimate;
}

}  // namespace dwconv3d::cuda
