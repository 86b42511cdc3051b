// What a block of the mma kernel asks of an SM.
#include <algorithm>

#include "cuda/families/mma/plan/layout.h"

namespace dwconv3d::cuda {
namespace {

// Of a block without its weights and sums; of a weight; of a team's sums; and of the move from one
// item to the next.
constexpr int kBlockInstructions = 420, kWeightInstructions = 20, kTeamInstructions = 120;
constexpr int kItemInstructions = 70;
constexpr int kPaddingInstructions = 15;  // to find what a piece of padding stands for

// Of one plane.
Demand copy_demand(const MmaParams& p, const MmaTile& tile, int batch, bool drain) {
  const MmaAxis &h = tile.axes[1], &w = tile.axes[2];
  const double batches = p.pieces;
  const auto mean = [](const MmaAxis& axis, int tiles) {
    const int cells = axis.end - axis.first;
    return std::min<double>(cells,
                            (axis.size + std::max(0, cells - axis.step) * (tiles - 1.0)) / tiles);
  };
  const double filters = 1.0 * p.map.filters / p.filter_tiles;
  const double columns = mean(w, p.tiles[2].value), rows = mean(h, p.tiles[1].value);
  const double bytes = 2 * filters * p.samples.value * rows * columns;

  // The neighbouring bytes that a warp asks for, and the alignment of their start.
  const bool last = p.map.channels_last;
  const bool is_dense = last ? p.filter_tiles == 1 : p.tiles[2].value == 1;
  const double span = 2 * (last ? filters : columns) * (is_dense ? (last ? columns : rows) : 1);
  const double request = std::min(1.0 * kWarp * tile.piece_bytes, span);
  const bool on_sectors = last && (p.map.filters | p.groups.value << p.group_bits) % 16 == 0;
  const double waste = on_sectors ? 0 : kSectorBytes - tile.piece_bytes;
  const double gaps = last ? 1 : w.stride / 2.0;
  const bool is_staged = drain || tile.piece_bytes == 2;
  return {.copies = batches * batch * (1 + is_staged),
          .branches = batches / 2,
          .waits = !drain && is_staged ? batches : 0,
          .wavefronts = bytes / request * (1 + (on_sectors ? 0 : request) / kLineBytes) +
                        is_staged * bytes / std::min(kWarp * tile.piece_bytes, kLineBytes),
          .sectors = gaps * bytes * (1 + waste / request) / kSectorBytes,
          .spans = bytes / span};
}

}  // namespace

Demand block_demand(const MmaSpec& spec, const MmaParams& p, int threads) {
  const int warps = threads / kWarp, strips = spec.strips();
  const double sums = spec.has_sums(), results = spec.has_result(), passes = sums + results;
  const double cells = spec.h.tile * strips;
  const double depth_taps = 1.0 * spec.d.taps / spec.d.stride;

  double products = 0, loads = 0;
  for (int i = 0; i < spec.h.tile; ++i) {
    const int rows = spec.tap_rows(i), pairs = rows / 2, halves = ceil_div(spec.chunks, 2);
    products += pairs * spec.chunks + rows % 2 * halves;
    loads += pairs * spec.window_chunks() +
             rows % 2 * std::min(strips * halves / spec.w.input_dilation, spec.window_chunks());
  }
  products *= depth_taps;
  const double bands = spec.streams_bands * results * 2 * products * spec.w.input_dilation;
  Demand source = copy_demand(p, p.source, spec.source_steps(), false);
  source.add({.mmas = passes * products * strips,
              .accesses = passes * loads + bands,
              .moves = sums * 4 * products * spec.w.input_dilation,
              .wavefronts = warps * (4 * passes * loads + bands)},
             1);
  if (spec.maps()) source.moves += kPaddingInstructions * p.pieces;
  if (p.edge_cell >= 0)
    source.add({.accesses = 2, .moves = 2, .wavefronts = 2.0 * warps}, spec.source_steps());
  Demand plane{.accesses = cells * (2 * results + sums / 2),
               .moves = cells * (3 * results + 2 * sums * depth_taps),
               .wavefronts = warps * 2 * passes * cells};
  if (spec.has_result()) plane.add(copy_demand(p, p.result, spec.result_steps(), true), 1);
  if (spec.has_sums()) plane.add(copy_demand(p, p.result, spec.result_steps(), false), 1);

  const MmaAxis& d = p.source.axes[0];
  const int parts = p.tiles[0].value * p.phases[0].value, planes = p.result.axes[0].end;
  const int halo = std::max(0, d.end - d.step / p.source.plane_step);
  const double sources = std::min<double>(
      d.end,
      (1.0 * d.size * p.phases[0].value / p.source.plane_step + (parts - 1.0) * halo) / parts);
  const double ticks =
      ((p.run - 1) * p.result.planes + planes - 1) * spec.d.stride + spec.d.taps + 1;
  Demand block{.setup = kBlockInstructions + p.results / 8.0 / threads,
               .moves = (p.run - 1.0) * kItemInstructions,
               .barriers = ticks,
               .overlapped_waits = ticks / spec.lookahead(),
               .wavefronts = 1.0 * p.results / kLineBytes};
  block.add(source, p.run * sources);
  block.add(plane, p.run * planes);

  const int filters = p.groups.value << p.group_bits;
  if (spec.has_result()) {
    const int weights = ceil_div(filters * spec.d.taps * spec.h.taps, threads);
    block.setup += weights * spec.w.taps * kWeightInstructions + !spec.streams_bands * products * 2;
    block.waits += ceil_div(weights, spec.weight_batch()) - 1;
  }
  if (spec.has_sums()) {
    const int teams = filters * ceil_div(spec.taps() + 1, kTeamValues) << p.reduction.team_bits;
    block.setup += 4 * products * spec.d.stride + ceil_div(teams, threads) * kTeamInstructions;
  }
  return block;
}

}  // namespace dwconv3d::cuda
