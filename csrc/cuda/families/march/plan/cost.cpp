#include "cuda/families/march/plan/cost.h"

#include <algorithm>

namespace dwconv3d::cuda {
namespace {

// Of an item without its weights, windows and sums; of a row of weights; and of a team's sums.
constexpr int kItemInstructions = 600, kWeightRowInstructions = 10, kTeamInstructions = 90;

// The tensor's elements along an axis of the average tile, with the halo.
double extent(const TileAxis& axis, int tiles) {
  const double kept = static_cast<double>(axis.run.value) / axis.period;
  const double halo = std::max(0.0, axis.cells - axis.step * kept);
  return std::min<double>(axis.cells, (axis.size * kept + halo * (tiles - 1)) / tiles);
}

bool is_synchronous(const Tile& tile, const Device& device) {
  return tile.chunk_bytes == 2 || device.architecture < 80;
}

// Of a worker, along one axis.
double products(const StencilAxis& axis, int folds) {
  const int added = axis.input_dilation > 1 ? folds / 2 : 0;
  return 1.0 * axis.tile * axis.taps / axis.input_dilation + added;
}

// Accesses to shared memory for one row of a worker's window.
int row_accesses(const Spec& spec) {
  const StencilAxis& w = spec.w;
  return spec.vectors ? floor_div(w.last(), w.own()) - floor_div(w.first(), w.own()) + 1
                      : w.window();
}

Demand copy_demand(const MarchParams& p, const Tile& tile, bool drain, int warps,
                   const Device& device) {
  const int element = element_bytes(p.map.dtype);
  const double channels = std::max(1.0, static_cast<double>(tile.channel.size) / p.groups);
  const double rows = extent(tile.row, p.h.tiles.value),
               columns = extent(tile.column, p.w.tiles.value);
  const double payload = p.samples * channels * rows * columns * element;
  const double span = element * (tile.channel.in_span ? channels : 1) *
                      (tile.column.in_span ? columns : 1) * (tile.row.in_span ? rows : 1);

  // Each request for part of a span wastes part of a sector, unless it is aligned to them.
  const double request = std::min<double>(
      {span, 1.0 * tile.team.value * tile.chunk_bytes, 1.0 * kWarp * tile.chunk_bytes});
  const int64_t pitch = p.map.channels_last && !tile.column.in_span ? tile.column.global_stride
                        : tile.row.in_span                          ? tile.global_plane_stride
                                                                    : tile.row.global_stride;
  const bool on_sectors =
      !tile.ragged && tile.chunk_bytes == 16 && pitch % 32 == 0 && request >= kSectorBytes;
  const double waste = on_sectors ? 0 : kSectorBytes - (tile.ragged ? 4 : tile.chunk_bytes);

  Demand copy{.sectors = payload * (1 + waste / request) / kSectorBytes, .spans = payload / span};
  const bool synchronous = !drain && is_synchronous(tile, device);
  const int batch = !drain && tile.chunk_bytes == 2 ? 4 : 2;
  const int steps = round_up(tile.steps, batch);
  if (!p.unrolled_copies) {
    copy.copies = steps * (!drain && tile.overhangs ? 2 : 1);
    copy.branches = 3 + copy.copies / batch;
  }
  copy.wavefronts = payload / std::min<double>(request, kLineBytes) +
                    (drain || synchronous) * payload / std::min(kWarp * tile.chunk_bytes, 128);
  if (synchronous) copy.waits = ceil_div(steps, p.unrolled_copies ? 4 : batch);
  if (drain && tile.ragged) {
    const int rounds = ceil_div(kWidestChunk / element - 1, tile.team.value);
    copy.add({.copies = 2, .branches = 1, .wavefronts = 2.0 * warps}, rounds);
    copy.add({.wavefronts = 2, .sectors = 1}, payload / span);
  }
  return copy;
}

}  // namespace

MarchCost::MarchCost(const Spec& spec, const Task& task, const MarchParams& p,
                     const BankConflicts& conflicts, int threads, const Device& device)
    : spec_(spec), synchronous_(is_synchronous(p.source, device)) {
  const int warps = threads / kWarp;
  const StencilAxis &h = spec.h, &w = spec.w;
  const double cells = h.tile * w.tile;
  source_ = copy_demand(p, p.source, false, warps, device);
  if (spec.has_sums()) partner_ = copy_demand(p, p.result, false, warps, device);
  if (task.result) result_ = copy_demand(p, p.result, true, warps, device);
  const auto access = [&](Demand& step, double count, double wavefronts, double conversions) {
    step.add({.accesses = count, .moves = conversions, .wavefronts = count * wavefronts * warps},
             1);
  };

  // Unrolled copies cost the same at every tick.
  const int bytes = element_bytes(p.map.dtype), passes = spec.has_result() + spec.has_sums();
  tick_ = {.barriers = 1, .wavefronts = 2.0 * warps};
  if (p.unrolled_copies)
    tick_.copies = spec.source_steps(bytes) + passes * spec.result_steps(bytes);

  tap_.fmas = passes * products(h, spec.plane_folds()) * products(w, spec.plane_folds());
  tap_.fused_fmas = passes == 2 ? tap_.fmas : 0;
  if (spec.streams_weights && spec.has_result()) {
    access(tap_, spec.weight_plane() / 4.0,
           std::clamp(p.inner_filters.value * p.siblings / 4, 1, 4), 0);
  }
  source_.branches += spec.depth_taps * ceil_div(h.window(), spec.batch_rows());
  // An idle tap still moves its accumulators on.
  tick_.moves +=
      cells * (spec.depth_taps * spec.has_result() + (spec.depth_taps - 1) * spec.has_sums());
  tap_.moves -= cells * spec.has_result();

  // Whole float32 vectors need neither conversion nor mask.
  const bool bare = spec.vectors && bytes == 4;
  const double own = spec.vectors ? h.tile : cells;
  access(source_, h.window() * row_accesses(spec), conflicts.source,
         h.window() * (w.window() - bare * w.own()));
  if (spec.maps()) source_.moves += h.window() * w.window();
  if (spec.folds())
    source_.moves += spec.plane_folds() * (h.window() + w.window() + spec.plane_folds()) + cells;
  if (spec.has_sums()) access(partner_, own, conflicts.result, !bare * cells);
  if (task.result)
    access(result_, own, conflicts.result, bytes == 4 ? 0 : cells / (1 + spec.vectors));
  access(result_, cells * p.sibling_bits, 1, 3 * cells * p.sibling_bits);

  // Set-up, the weights and the reduction.
  const double taps = spec.depth_taps * spec.plane_taps();
  item_.setup = kItemInstructions + 4 * (h.window() + w.window()) + p.source.offset / 4.0 / threads;
  if (spec.has_result()) {
    const int rounds = ceil_div(p.filters * spec.depth_taps * h.taps, threads);
    item_.setup += rounds * (kWeightRowInstructions + 6 * w.taps);
    item_.waits = ceil_div(rounds, spec.weight_batch()) - 1;
    item_.sectors = p.filters * taps * bytes * w.taps / kSectorBytes;
  }
  if (spec.has_sums()) {
    const Reduction& r = p.reduction;
    const int teams = p.filters * ceil_div(spec.reduced_values(), kTeamValues);
    const int rounds = ceil_div(teams << r.team_bits, threads);
    const int terms = round_up(ceil_div(r.ranks, 1 << r.team_bits), kRankBatch) * kTeamValues;
    item_.setup += taps + ceil_div(spec.depth_taps, spec.reduced_taps()) * rounds *
                              (kTeamInstructions + 3 * terms + 10 * r.team_bits);
    item_.wavefronts = 2 * taps * warps;
    item_.sectors += p.filters * taps * 4 / kSectorBytes;
  }
}

Demand MarchCost::block_demand(const MarchParams& p) const {
  // The longest item along depth: its results, its ticks, and those with a source plane.
  const AxisMap& d = p.map.axes[0];
  const DepthSplit& split = p.depth;
  const double samples = split.item_samples, planes = split.part_planes, parts = split.parts.value;
  const double taps = static_cast<double>(d.taps) / split.tap_chunks;
  const double lattice = static_cast<double>(d.results) / d.dilation;
  const double span = (planes - 1) * d.stride + taps;
  // Times at both ends of a sample that meet only padding, and the products that this saves.
  const double padding = std::clamp(
      (lattice - 1) * d.stride + d.taps - ((d.sources - 1.0) * d.input_dilation + 1) / d.dilation,
      0.0, d.taps - 1.0);
  const double saved = padding * (padding / 2 + 1) / 2 / d.stride * taps / d.taps / parts;
  const double sources =
      samples * std::max(0.5, (std::min(span, planes * taps) - padding * taps / d.taps / parts) /
                                  d.input_dilation);
  const double busy_taps = std::max(sources, samples * (planes * taps - saved) / d.input_dilation);
  const double ticks = (samples - 1) * split.period.value + (planes - 1) * d.stride + 1 +
                       (spec_.has_result() ? spec_.depth_taps : taps) -
                       (spec_.has_sums() ? 0 : padding / 2 / parts);

  Demand item = item_, block;
  item.add(source_, sources);
  item.add(tap_, busy_taps);
  item.add(partner_, samples * planes);
  item.add(result_, samples * planes);
  item.add(tick_, ticks);
  item.overlapped_waits = !synchronous_ * (spec_.has_sums() ? ticks : sources) / p.lookahead;
  block.add(item, ceil_div(p.items, p.slots));
  return block;
}

}  // namespace dwconv3d::cuda
