#include "cuda/families/march/plan/boundary.h"

#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

using enum PaddingMode;

PlaneFold fold_of(const StencilAxis& axis, const AxisMap& map) {
  const int inward = map.mode == kReflect ? 1 : 0, origin = axis.result_origin(map);
  PlaneFold fold{map.folded_before() > 0 ? inward : -1, -1, -axis.tile - 1, 0, map.results};
  if (map.folded_after() == 0) return fold;
  fold.after = 2 + inward;
  fold.last = origin + (map.results - 1 - origin) / axis.tile * axis.tile;
  fold.shift = fold.last + last_result(axis) - (map.results - 1);
  fold.seam = std::max(std::min(fold.last, map.results - 1 - inward), 0);
  return fold;
}

bool can_fold_plane(const StencilAxis& axis, const AxisMap& map) {
  if (map.dilation > 1) return false;
  if (!map.folds) return true;
  if (axis.taps != 3 || map.mode == kCircular || map.folded_before() > 1 || map.folded_after() > 1)
    return false;
  // The first fold's result must stay with the first worker, at its place.
  const PlaneFold fold = fold_of(axis, map);
  return fold.before < 0 || fold.after < 0 ||
         (fold.last == 0 ? fold.shift == 0 : fold.before < fold.seam);
}

// A worker has one carry, so the planes that repeat each other must not interleave with others.
bool can_fold_depth(const AxisMap& d) {
  const bool is_narrow = d.folded_before() <= 1 && d.folded_after() <= 1 && d.results > 2;
  return !d.folds ||
         (d.dilation == 1 && (d.mode == kReplicate || (d.mode == kReflect && is_narrow)));
}

bool holds_padding(const AxisMap& map, const TileAxis& axis, const Tile& tile, int tiles,
                   bool is_stepped) {
  if (axis.period != 1) return false;
  if (!map.maps_sources()) return true;
  if (axis.wraps) {
    return !axis.in_span && !is_stepped && (axis.size * axis.global_stride & tile.shift_mask) == 0;
  }
  const bool is_whole = tiles == 1 && axis.origin <= 0 && axis.origin + axis.cells >= axis.size;
  return is_whole || map.repeats_within_windows();
}

bool fit_state(const BlockShape& shape, MarchParams& p) {
  Tile& tile = p.source;
  const int64_t plane = tile.global_plane_stride, gap = (p.planes.before - p.planes.size) * plane;
  const int volumes = p.map.channels_last ? 1 : tile.channel.size;
  p.state = {.channel_gap = p.map.channels_last ? 0 : gap,
             .sample_gap = volumes * gap,
             .planes_apart = volumes * p.planes.before * shape.samples,
             .tensor_bytes = tile.tensor_bytes + p.map.batch * volumes * gap};
  tile.overhangs |= tile.ragged && p.state.tensor_bytes % kWidestChunk != 0;
  // Both tensors' tiles must lie alike in shared memory.
  return (((tile.channel.cells > 1 ? p.state.channel_gap : 0) |
           (shape.samples > 1 ? p.state.sample_gap : 0)) &
          tile.shift_mask) == 0;
}

}  // namespace

bool has_boundary_for(const Spec& spec, const Correlation& map) {
  if (!spec.folds_after && map.axes[1].folded_after() + map.axes[2].folded_after() > 0)
    return false;
  return needs(map, spec.boundary) &&
         (!spec.folds() || (can_fold_depth(map.axes[0]) && can_fold_plane(spec.h, map.axes[1]) &&
                            can_fold_plane(spec.w, map.axes[2])));
}

void pad_depth(const Correlation& map, MarchParams& p) {
  p.map = map;
  AxisMap& d = p.map.axes[0];
  if (map.folds()) {
    p.planes = {d.results, d.folded_before(), d.folded_after(), d.mode};
    d.results = p.planes.padded();
    d.pad += p.planes.before;
  } else if (d.maps_sources()) {
    p.planes = {d.sources, d.sources_before(), d.sources_after(), d.mode};
    d.sources = p.planes.padded();
    d.pad -= p.planes.before * d.input_dilation;
  } else {
    p.planes = {.size = d.sources};
  }
}

void wrap_tile(const Correlation& map, const BlockShape& shape, Tile& tile) {
  tile.row.wraps = map.axes[1].mode == kCircular && shape.h.tiles > 1;
  tile.column.wraps = map.axes[2].mode == kCircular && shape.w.tiles > 1;
  tile.row.in_span &= !tile.row.wraps;
}

bool fit_boundary(const Spec& spec, const BlockShape& shape, MarchParams& p) {
  const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
  if (spec.folds()) {
    // The last worker can take a result only from one of its own block.
    const auto fit = [](const StencilAxis& axis, const AxisMap& map, const TileAxis& tile,
                        PlaneFold& fold) {
      fold = fold_of(axis, map);
      return fold.seam >= fold.last || (fold.last - tile.origin) % tile.step != 0;
    };
    return fit(spec.h, h, p.result.row, p.folds[0]) && fit(spec.w, w, p.result.column, p.folds[1]);
  }
  const Tile& tile = p.source;
  return holds_padding(h, tile.row, tile, shape.h.tiles, tile.steps_rows) &&
         holds_padding(w, tile.column, tile, shape.w.tiles, false) &&
         (!p.map.has_state() || fit_state(shape, p));
}

bool keeps_folds_whole(const MarchParams& p, int planes) {
  const int all = p.planes.padded(), inward = p.planes.mode == kReflect ? 2 : 1;
  const auto holds = [&](int padding, int part) {
    return padding == 0 || part >= padding + inward;
  };
  return !p.map.axes[0].folds || planes >= all ||
         (holds(p.planes.before, planes) && holds(p.planes.after, (all - 1) % planes + 1));
}

}  // namespace dwconv3d::cuda
