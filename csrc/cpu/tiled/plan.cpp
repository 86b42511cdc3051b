#include "cpu/tiled/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/error.h"
#include "cpu/isa.h"
#include "cpu/tiled/cost.h"
#include "cpu/tiled/scratch.h"

namespace dwconv3d::cpu::tiled {
namespace {

constexpr int64_t kSummaryLimit = 16384 * kFloatsPerKiB;  // for all tasks together
constexpr double kMaxTasks = 256;

// A sweep takes as many planes as keep its weights and window in the first-level cache.
constexpr int64_t kSweepTaps = 64;
constexpr int64_t kCachedFilters = 40 * kFloatsPerKiB;
constexpr int64_t kSharedVectors = 512;  // of tiny volumes and their filters, in one tile
constexpr int64_t kSharedTaps = 4096;    // in its scratch, where those on padding count too

constexpr int64_t kMaxFolded = 16;  // results at either end of an axis

bool can_fold(const Relation& r) {
  return r.folds && r.repeats_within_windows() && r.taps <= kMaxTerms &&
         std::max(r.folded_before(), r.folded_after()) <= kMaxFolded;
}

// Axes without a kernel join the next one, which lengthens its rows.
std::array<Relation, 3> relate_axes(const Problem& problem, bool forward) {
  std::array<Relation, 3> axes;
  int64_t tap_pitch = 1;
  for (const int a : {kW, kH, kD}) {
    axes[a] = {pass_axis<int64_t>(problem, a, forward).cropped(), tap_pitch};
    if (axes[a].results == 1) axes[a].stride = 1;
    if (can_fold(axes[a])) axes[a].for_folded_taps([&](auto...) { ++axes[a].folded_taps; });
    tap_pitch *= problem.axes[a].kernel;
  }
  for (const int a : {kH, kD}) {
    if (!axes[kW].is_identity() || !axes[a].is_identity()) break;
    axes[kW].results = axes[kW].sources *= axes[a].sources;
    axes[a].results = axes[a].sources = 1;
  }
  // The march costs too much for small planes, so D then joins H, or takes a spare axis's place.
  auto& [d, h, w] = axes;
  const int64_t small_plane = problem.layout == Layout::kNDHWC ? 8 : w.is_identity() ? 512 : 64;
  const auto is_spare = [](const Relation& r) { return r.is_identity() && r.sources == 1; };
  if (std::max(h.sources * w.sources, h.results * w.results) <= small_plane &&
      d.mode != PaddingMode::kState) {
    if (is_spare(w)) std::swap(h, w);
    if (is_spare(h)) {
      std::swap(d, h);
    } else if (d.is_identity() && h.is_identity()) {
      h.results = h.sources *= d.sources;
      d.results = d.sources = 1;
    }
  }
  split_into_lattices(d);
  split_into_lattices(h);
  return axes;
}

Side address(const Plan& plan, bool source) {
  const Problem& problem = plan.problem;
  const bool output = source == plan.pass.has_value();
  Side side{.multiplier = output ? problem.multiplier : 1};
  std::array<int64_t, 3> size{};
  for (const int a : {kD, kH, kW}) {
    size[a] = source ? plan.axes[a].relation.sources : plan.axes[a].relation.results;
  }
  side.strides = dense_strides(problem.layout, problem.channels * side.multiplier, size);
  side.plane_stride = side.strides.axes[kD] * plan.axes[kD].relation.lattices;
  return side;
}

// Taps share window vectors when they are as far apart as the results of a strip.
Walk choose_walk(const Tiling& axis, const Sweeps& sweeps) {
  const Relation& r = axis.relation;
  Walk walk{.longest_strip = sweeps.longest_strip, .phases = r.input_dilation};
  const int64_t common = std::gcd(r.dilation, r.input_dilation), gap = r.dilation / common;
  const int64_t shared = std::gcd(gap, r.stride), phases = r.input_dilation * (gap / shared);
  if (axis.lanes == 1 && (phases == r.input_dilation || axis.tile >= 4 * phases)) {
    walk.longest_run = sweeps.longest_run;
    walk.phases = phases;
    walk.tap_step = r.stride / shared * (r.input_dilation / common);
  }
  return walk;
}

// The most cells by which the windows of an axis pass either end of the data.
int64_t overhang(const Relation& r) { return std::max(r.sources_before(), r.sources_after()); }

// An unpacked sweep makes one pass over whole or masked vectors, and knows no padding but a run's
// first and last vector.
bool can_skip_packing(const Plan& plan) {
  const Relation &w = plan.axes[kW].relation, &slide = plan.axes[plan.slide].relation;
  const bool rows = plan.family == Family::kRows;
  // A row's last vector can overlap the one before it.
  const bool whole = rows ? (w.results - 1) % plan.axes[kW].tile + 1 >= plan.lanes()
                          : plan.problem.channels % plan.lanes() == 0;
  return !plan.staged && plan.source.multiplier == 1 && plan.has_one_sweep() &&
         (whole || plan.kernels->has_masks) &&
         (!rows || (w.stride == 1 && overhang(w) == 0 && !w.folds)) && slide.lattices == 1 &&
         overhang(slide) <= slide.stride;
}

// False if the plan is unpacked, and cannot be with strips along either axis.
bool choose_slide(Plan& plan) {
  const bool rows = plan.family == Family::kRows;
  const auto slide_along = [&](int axis) {
    plan.slide = axis;
    plan.walk = choose_walk(plan.axes[axis], plan.sweeps());
    return plan.packed || can_skip_packing(plan);
  };
  const auto cycles = [&](int axis) {
    return product_cycles(plan, plan.axes[axis], choose_walk(plan.axes[axis], plan.sweeps()));
  };
  // Lanes prefer W, along which their strips are contiguous. The other axis may meet less padding.
  const int best = (rows ? 1 : 1.15) * cycles(kH) < cycles(kW) ? kH : kW, other = kH + kW - best;
  return slide_along(best) ||
         (!rows && plan.axes[other].tile >= 4 * plan.axes[other].unit() && slide_along(other));
}

// Whether the vectors of a strip along W, in a channels-last tensor, share a few cache sets.
bool is_crowded(const Plan& plan) {
  const int64_t step = plan.source.strides.axes[kW] * plan.axes[kW].relation.stride;
  return plan.problem.layout == Layout::kNDHWC &&
         step * element_bytes(plan.problem.dtype) % 512 == 0;
}

// Under a stride, strips along W share few loads, so those along the channels lose little. Intel's
// AVX-512 cores load two vectors a cycle, and gain more from the order than they lose.
bool gains_from_channel_strips(const Plan& plan) {
  const Relation &h = plan.axes[kH].relation, &w = plan.axes[kW].relation;
  const Problem& problem = plan.problem;
  if (problem.layout != Layout::kNDHWC || h.stride * w.stride < 4 || w.taps > w.stride + 1) {
    return false;
  }
  if (plan.lanes() == 16 && is_intel()) {
    return problem.channels * element_bytes(problem.dtype) >= 128;
  }
  return problem.channels >= 64 && problem.channels % plan.lanes() == 0 &&
         (is_crowded(plan) || w.taps <= w.stride);
}

// Packing pays when it saves many conversions, or makes many loads of a vector hit the cache.
bool gains_from_packing(const Plan& plan) {
  const Relation &d = plan.axes[kD].relation, &h = plan.axes[kH].relation;
  int64_t most_loads = plan.problem.dtype == DType::kFloat32 ? 9 : 8;
  if (is_crowded(plan) && d.input_dilation * h.input_dilation == 1) most_loads = 5;
  return d.taps * h.taps > most_loads * d.stride * h.stride;
}

bool gains_from_prefetches(const Plan& plan, const Limits& limits) {
  const Relation &d = plan.axes[kD].relation, &h = plan.axes[kH].relation,
                 &w = plan.axes[kW].relation;
  const Strides &source = plan.source.strides, &result = plan.result.strides;
  // Planes of a few elements would ask for each cache line many times over.
  if (std::max(source.axes[kD], result.axes[kD]) < 8) return false;
  const auto bytes = static_cast<double>(plan.problem.batch * (source.sample + result.sample) *
                                         element_bytes(plan.problem.dtype));
  const auto cached = static_cast<double>(limits.cached_bytes);
  // A strided sweep over the tensor itself is one long stream of loads. If it takes whole cache
  // lines at once, the hardware keeps up with it from the last-level cache, though not from memory.
  // Intel's does from there too if the loads are in order, and prefetches only get in its way.
  const bool whole_lines = plan.along_channels || (!plan.packed && plan.lanes() == 16);
  const bool one_stream = whole_lines && plan.groups == 1 && d.stride * h.stride * w.stride >= 4;
  // It also keeps up with the few whole rows that a large stride takes from each channel.
  const bool few_rows = plan.problem.layout == Layout::kNCDHW && !plan.pass && h.stride >= 4;
  if (!one_stream && !few_rows) return bytes > cached;
  if (plan.along_channels && is_intel()) return false;
  return bytes * d.share_read() * h.share_read() * w.share_read() > 4 * cached;
}

int64_t count_tiles(const Plan& plan) {
  int64_t tiles = plan.problem.batch;
  for (const Tiling& axis : plan.axes) tiles *= axis.segments();
  return tiles;
}

// Cuts an axis until there are `tasks`, or the halo has grown to `largest_halo` of a tile.
void cut_for_tasks(Plan& plan, int a, int64_t tasks, double largest_halo) {
  Tiling& axis = plan.axes[a];
  const int64_t cuts = ceil_div(tasks, plan.groups * count_tiles(plan));
  if (cuts == 1) return;
  const double least = std::ceil(halo_ratio(axis) * static_cast<double>(axis.tile) / largest_halo);
  const int64_t tile =
      std::max({ceil_div(axis.tile, cuts), a == plan.slide ? 8 * axis.unit() : 1,
                static_cast<int64_t>(std::min(least, static_cast<double>(axis.tile)))});
  axis.limit_tile(std::min(tile, axis.tile));
}

// Enough tasks to balance many threads, but none so short that its set-up shows.
void choose_tasks(Plan& plan, const Limits& limits) {
  const Cost cost = estimate(plan);
  const auto wanted =
      static_cast<int64_t>(std::clamp(cost.total / limits.task_cycles, 1.0, kMaxTasks));
  // A few tasks are worth 30% more work, and a few dozen 5%.
  const double halo_for_all_work = cost.total / cost.packing;
  plan.axes[kD].limit_tile(limits.tile_extent);
  cut_for_tasks(plan, kD, std::min<int64_t>(wanted, 4), 0.3 * halo_for_all_work);
  cut_for_tasks(plan, kH, std::min<int64_t>(wanted, 4), 0.3 * halo_for_all_work);
  cut_for_tasks(plan, kD, std::min<int64_t>(wanted, 32), 0.05 * halo_for_all_work);
  plan.tiles = count_tiles(plan);
  plan.parts = std::min(plan.tiles, ceil_div(wanted, plan.groups));
  if (plan.has_gradients()) {
    plan.parts =
        std::clamp<int64_t>(kSummaryLimit / plan.groups / plan.summary_floats(), 1, plan.parts);
  }
}

// In NDHWC a group should be a few whole cache lines long, or hold all of a few channels where
// positions do not start on a line. Large kernels have time to fetch, unless strided, and need the
// cache for their windows; unpacked sweeps have no ring to keep there, and stream best through
// whole positions, as long as the filters stay near the first-level cache. So does a dx that is
// mostly zeros. In NCDHW only tiny volumes share a tile, whose set-up would outweigh their work.
int64_t group_members(const Plan& plan) {
  const Problem& problem = plan.problem;
  const int64_t lanes = plan.lanes();
  const int64_t vectors = ceil_div(problem.channels, lanes);
  const auto evenly = [&](int64_t most) {
    return ceil_div(vectors, ceil_div(vectors, std::max<int64_t>(most, 1)));
  };
  if (plan.family == Family::kRows) return problem.layout == Layout::kNCDHW ? 1 : problem.channels;
  if (problem.layout == Layout::kNCDHW) {
    const int64_t volume = std::max(problem.input_volume(), problem.output_volume());
    int64_t filter = plan.has_gradients() ? 2 : 1;
    for (const Tiling& axis : plan.axes) filter *= axis.relation.taps;
    const int64_t most = std::min(kSharedVectors / (volume + filter), kSharedTaps / problem.taps());
    return evenly(most / problem.multiplier);
  }
  const int64_t bytes = element_bytes(problem.dtype);
  int64_t channels = problem.channels * bytes % 64 == 0 || problem.channels > 128 ? 64 : 128;
  if (problem.taps() >= 125) {
    const bool strided = problem.axes[kH].stride * problem.axes[kW].stride >= 4;
    channels = problem.taps() > 1024 ? 32 / bytes : strided ? 32 : 64 / bytes;
  }
  if (!plan.packed || plan.skips_gaps()) {
    const bool cached = problem.channels * (problem.taps() + 1) <= kCachedFilters;
    channels = cached ? 512 : 256 / bytes;
  }
  return evenly(channels / lanes);
}

// Single lanes are copied only within scratch.
bool has_lanes_to_repeat(const Tiling& w) {
  return !w.relation.maps_sources() || w.relation.repeats_within_windows() ||
         (w.segments() == 1 && w.segment(0).window.inner.size() == w.relation.sources);
}

// All but the tasks, which only the chosen family needs.
std::optional<Plan> plan_tile(Plan plan, Family family, bool packed, const Limits& limits) {
  const Problem& problem = plan.problem;
  const bool rows = family == Family::kRows;
  plan.family = family;
  plan.packed = packed;
  plan.axes[kW].lanes = rows ? plan.lanes() : 1;
  plan.members = group_members(plan);
  plan.group_channels = plan.members * plan.member_channels();
  plan.groups = ceil_div(problem.channels, plan.group_channels);
  plan.staged = rows ? plan.axes[kW].relation.input_dilation * plan.result.strides.axes[kW] > 1
                     : problem.layout == Layout::kNCDHW || plan.result.multiplier > 1;
  if (!choose_tile(plan, limits.tile_extent) || !choose_slide(plan)) return std::nullopt;
  if (rows && !has_lanes_to_repeat(plan.axes[kW])) return std::nullopt;
  plan.along_channels =
      !plan.packed && !rows && limits.along_channels.value_or(gains_from_channel_strips(plan));
  if (plan.along_channels) {
    plan.slide = kW;
    plan.walk = {.phases = plan.axes[kW].relation.input_dilation};
  }
  return plan;
}

std::optional<Plan> plan_family(const Plan& common, Family family, const Limits& limits) {
  if (limits.family && limits.family != family) return std::nullopt;
  if (!common.has_gradients() && !limits.packed.value_or(gains_from_packing(common))) {
    if (auto plan = plan_tile(common, family, false, limits)) return plan;
  }
  return plan_tile(common, family, true, limits);
}

// A band has some of the taps across the strips, whichever axis those take.
int64_t count_bands(const Relation& h, const Relation& w, int64_t sweep_taps) {
  return std::max(ceil_div(h.taps, std::max<int64_t>(sweep_taps / w.taps, 1)),
                  ceil_div(w.taps, std::max<int64_t>(sweep_taps / h.taps, 1)));
}

const char* broken_limit(const Problem& problem, const Pass& pass,
                         const std::array<Relation, 3>& axes) {
  const auto& [d, h, w] = axes;
  if (problem.dtype == DType::kFloat64) return "it has no float64 kernels";
  if (std::max(h.taps, w.taps) > kMaxTerms) return "a line has too many taps for one float32 sum";
  if (std::ranges::any_of(axes, [](const Relation& r) { return r.folds && !can_fold(r); }) ||
      (h.folded_taps + w.folded_taps > 0 &&
       (h.taps + h.folded_taps) * (w.taps + w.folded_taps) > kMaxTerms)) {
    return "it cannot fold this padding";
  }
  const int64_t planes = (d.taps + d.folded_taps) * (pass ? problem.multiplier : 1);
  if (std::max(planes * count_bands(h, w, kMaxTerms), d.input_dilation) > kMaxTerms) {
    return "a result has too many planes of taps for one float32 sum";
  }
  return nullptr;
}

}  // namespace

Products Plan::products() const {
  if (!has_weight_gradient()) return Products::kResults;
  return has_results() ? Products::kBoth : Products::kGradients;
}

int64_t Plan::summary_floats() const {
  return family == Family::kLanes ? filter_floats() : filter_floats() / lanes();
}

// The ring, a plane of results and one of inputs, and the parameters.
int64_t Plan::scratch_floats() const {
  return ring * source.plane_pitch + 2 * result.plane_pitch + parameter_floats();
}

std::optional<Plan> make_plan(const Problem& problem, const Pass& pass, const Kernels& kernels,
                              const Limits& limits) {
  Plan common{.kernels = &kernels, .problem = problem, .pass = pass};
  const std::array<Relation, 3> relations = relate_axes(problem, !pass);
  if (broken_limit(problem, pass, relations) != nullptr) return std::nullopt;
  const auto& [d, h, w] = relations;
  const bool owns = common.has_bias_gradient();
  common.axes = {{{.relation = d, .owns_sources = owns},
                  {.relation = h, .owns_sources = owns},
                  {.relation = w, .owns_sources = owns}}};
  common.source = address(common, true);
  common.result = address(common, false);
  if (common.has_state())
    common.state_strides =
        dense_strides(problem.layout, problem.channels, {d.pad, h.sources, w.sources});
  const int64_t planes =
      d.sources + (d.maps_sources() ? d.sources_before() + d.sources_after() : 0);
  common.ring = std::min(ceil_div(d.span(), d.input_dilation), ceil_div(planes, d.lattices));
  common.filter_pitch = (problem.taps() + 1) * kernels.lanes;
  common.planes_per_sweep = std::max<int64_t>(kSweepTaps / (h.most_taps() * w.most_taps()), 1);
  common.bands = count_bands(h, w, limits.sweep_taps);

  std::optional<Plan> plan = plan_family(common, Family::kRows, limits);
  const std::optional<Plan> lanes = plan_family(common, Family::kLanes, limits);
  if (lanes && (!plan || estimate(*lanes).total < estimate(*plan).total)) plan = lanes;
  if (!plan) return plan;
  choose_tasks(*plan, limits);
  plan->prefetches = gains_from_prefetches(*plan, limits);
  return plan;
}

const char* refusal(const Problem& problem, const Pass& pass) {
  const char* const limit = broken_limit(problem, pass, relate_axes(problem, !pass));
  return limit != nullptr ? limit : "no tile fits its scratch memory";
}

LaunchDescription describe(const Plan& plan) {
  const auto& [d, h, w] = plan.axes;
  const int64_t tasks = plan.groups * plan.parts;
  const int64_t scratch = ceil_div(plan.scratch_floats(), kFloatsPerKiB);
  return {plan.family == Family::kRows ? "rows" : "lanes",
          result_names(!plan.pass, plan.pass && plan.pass->input, plan.has_weight_gradient(),
                       plan.has_bias_gradient()),
          concat("tile=", d.tile, 'x', h.tile, 'x', w.tile, " channels=", plan.group_channels,
                 " strips=", plan.along_channels ? 'C' : "DHW"[plan.slide],
                 plan.packed ? "" : " unpacked", " tasks=", tasks, " scratch=", scratch, "KiB"),
          {{"tasks", tasks},
           {"scratch_kib", scratch},
           {"channels", plan.group_channels},
           {"tile_height", h.tile},
           {"tile_width", w.tile},
           {"cycles", estimate(plan).total}}};
}

}  // namespace dwconv3d::cpu::tiled
