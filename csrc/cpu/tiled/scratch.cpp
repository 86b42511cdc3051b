#include "cpu/tiled/scratch.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

// Only a problem that fits no other way may pass the first.
constexpr int64_t kUsualScratch = 4096 * kFloatsPerKiB;
constexpr int64_t kScratchLimit = 8192 * kFloatsPerKiB;
// Bounds the terms that one plane adds to a float32 partial sum.
constexpr int64_t kMaxTileVectors = 2048;
constexpr int64_t kLineFloats = 16;

// An odd number of cache lines, so that the same place in each plane falls in its own cache set.
int64_t stagger(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

bool lay_out(const Plan& plan, Side& side, int64_t rows, int64_t columns, int64_t stride,
             int64_t more_vectors) {
  const int64_t members = plan.members * side.multiplier;
  side.phases = plan.family == Family::kRows ? stride : 1;
  // Checked by division first, since absurd strides and paddings would overflow the products.
  if (std::max(columns, side.phases) > kScratchLimit / members / std::max<int64_t>(rows, 1))
    return false;
  if (plan.family == Family::kRows) {
    side.column_pitch = 1;
    side.member_pitch =
        round_up(ceil_div(columns, side.phases), plan.lanes()) + more_vectors * plan.lanes();
    side.phase_pitch = members * side.member_pitch;
    side.row_pitch = side.phases * side.phase_pitch;
    if (side.row_pitch % (8 * kLineFloats) == 0) side.row_pitch += kLineFloats;
    side.plane_pitch = stagger(rows * side.row_pitch);
  } else {
    side.column_pitch = plan.lanes();
    side.row_pitch = columns * plan.lanes();
    side.member_pitch = stagger(rows * side.row_pitch);
    side.plane_pitch = stagger(members * side.member_pitch);
  }
  return true;
}

// False if scratch would pass its limit.
bool lay_out(Plan& plan) {
  const Tiling &h = plan.axes[kH], &w = plan.axes[kW];
  return lay_out(plan, plan.source, h.most_cells(), w.most_cells(), w.relation.stride,
                 plan.folded_vectors()) &&
         lay_out(plan, plan.result, h.tile, w.tile, w.relation.input_dilation, 0) &&
         plan.scratch_floats() <= kScratchLimit;
}

}  // namespace

double halo_ratio(const Tiling& axis) {
  const Relation& r = axis.relation;
  const int64_t halo = round_up(std::max<int64_t>(r.span() - r.stride, 0), axis.lanes);
  return static_cast<double>(halo) / static_cast<double>(axis.tile * r.stride);
}

// Shrinks the tile until its planes fit the cache, or its halo would cost more than the misses.
bool choose_tile(Plan& plan, int64_t largest_extent) {
  Tiling &h = plan.axes[kH], &w = plan.axes[kW];
  const bool rows = plan.family == Family::kRows;
  // Tiles without a halo can be small for free, so they aim at the first-level cache.
  const bool has_halo =
      h.relation.span() > h.relation.stride || w.relation.span() > w.relation.stride;
  const int64_t cached_kib = rows ? 128 : std::max<int64_t>(16 * plan.lanes(), 128);
  const int64_t target = (has_halo ? cached_kib : (rows ? 32 : 64)) * kFloatsPerKiB;
  // Sweeps that go straight to x and dx want a plane of each in the cache, and the next two.
  const int64_t planes =
      !rows && has_halo && !plan.staged && plan.products() == Products::kBoth ? 4 : 1;
  // Short rows waste memory bandwidth, and for the rows family so do short strips along H.
  const int64_t long_row = rows ? 512 : 64, least_height = rows ? 8 : 1;

  // Filters that take half the usual scratch would squeeze the tile down to single results.
  const int64_t budget =
      2 * plan.parameter_floats() > kUsualScratch ? kScratchLimit : kUsualScratch;

  w.limit_tile(largest_extent * w.lanes);
  h.limit_tile(std::min(largest_extent, kMaxTileVectors / ceil_div(w.tile, w.lanes)));
  while (true) {
    const bool possible = lay_out(plan);
    const bool fits = possible && plan.scratch_floats() <= budget;
    if (fits && plan.ring * plan.source.plane_pitch + planes * plan.result.plane_pitch <= target)
      return true;
    const bool h_shrinks =
        h.tile > h.unit() && (!fits || (halo_ratio(h) < 0.25 && h.tile > least_height));
    const bool w_shrinks =
        w.tile > w.unit() && (!fits || (halo_ratio(w) < 0.125 && w.tile > 16 * w.unit()));
    if (!h_shrinks && !w_shrinks) return possible;
    const bool prefers_w = (w.tile > long_row || !fits) && halo_ratio(w) < halo_ratio(h);
    Tiling& axis = w_shrinks && (!h_shrinks || prefers_w) ? w : h;
    axis.limit_tile(axis.tile * 3 / 4);
  }
}

}  // namespace dwconv3d::cpu::tiled
