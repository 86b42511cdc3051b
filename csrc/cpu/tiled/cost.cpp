#include "cpu/tiled/cost.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

constexpr double kStepCycles = 300;  // the march's own work for one plane
constexpr double kRowCycles = 6;     // to start copying a row

double real(int64_t count) { return static_cast<double>(count); }

// One member's share of a tensor, in one sample.
struct Extent {
  double planes;
  double rows;     // in a plane
  double vectors;  // in a row

  double all() const { return planes * rows * vectors; }
};

Extent extent_of(const Plan& plan, const Side& side, int64_t Relation::* size) {
  const auto& [d, h, w] = plan.axes;
  return {real(d.relation.*size * side.multiplier), real(h.relation.*size),
          real(side.phases * ceil_div(w.relation.*size, side.phases * w.lanes))};
}

double transfer_cycles(const Plan& plan, const Side& side, const Extent& extent) {
  if (plan.family == Family::kRows) {
    const int64_t step = side.phases * side.strides.axes[kW];
    return extent.all() * (step <= 4 ? 3 : 7) + extent.planes * extent.rows * kRowCycles;
  }
  if (plan.problem.layout == Layout::kNDHWC) return extent.all() * 3;
  // Transposes follow a stream for each lane. They suffer when the planes outgrow the first-level
  // cache, and again when all streams fall into the same cache sets.
  const double plane = extent.rows * extent.vectors;
  const bool aliased = side.strides.channel * element_bytes(plan.problem.dtype) % 4096 == 0;
  return extent.all() * (6 + (plane > 256 ? (aliased ? 6 : 3) : 0) + (plane > 1024 ? 3 : 0));
}

}  // namespace

// The largest of the FMA itself, its latency in a short strip, and its loads; then the loop's cost.
double product_cycles(const Plan& plan, const Tiling& axis, const Walk& walk) {
  const double strip =
      real(std::min(walk.longest_strip, ceil_div(axis.tile, walk.phases * axis.lanes)));
  const double run =
      std::clamp(real(axis.relation.taps) / real(walk.tap_step), 1.0, real(walk.longest_run));
  const double unaligned = plan.family == Family::kRows ? 1.2 : 1;
  return unaligned * std::max({0.5, 3 / strip, 0.7 * (strip + 2 * run) / (strip * run)}) +
         0.5 / (strip * run);
}

Cost estimate(const Plan& plan) {
  const Extent sources = extent_of(plan, plan.source, &Relation::sources);
  const Extent results = extent_of(plan, plan.result, &Relation::results);
  const double passes = plan.products() == Products::kBoth ? 2 : 1;
  double products = passes * results.all() * real(plan.source.multiplier);
  for (const Tiling& axis : plan.axes)
    products *= real(axis.relation.taps) / real(axis.relation.input_dilation);

  const double packing = transfer_cycles(plan, plan.source, sources);
  const double total = packing + passes * transfer_cycles(plan, plan.result, results) +
                       products * product_cycles(plan, plan.axes[plan.slide], plan.walk) +
                       results.planes * kStepCycles;
  const double members =
      real(plan.problem.batch * ceil_div(plan.problem.channels, plan.member_channels()));
  return {members * packing, members * total};
}

}  // namespace dwconv3d::cpu::tiled
