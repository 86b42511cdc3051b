#include "cpu/tiled/strips.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

int64_t window_position(const Plan& plan, int axis, int64_t cell) {
  if (!plan.packed)
    return cell * plan.axes[axis].relation.lattices * plan.source.strides.axes[axis];
  if (axis == kD) return cell % plan.ring * plan.source.plane_pitch;
  return axis == kH ? cell * plan.source.row_pitch : plan.source.column(cell);
}

int64_t result_position(const Plan& plan, int axis, int64_t result) {
  if (axis == kD) return 0;
  return axis == kH ? result * plan.result.row_pitch : plan.result.column(result);
}

int64_t result_offset(const Plan& plan, int axis, int64_t result) {
  return result * plan.axes[axis].relation.lattices * plan.result.strides.axes[axis];
}

// Calls `f(first, size)` for the fewest equal pieces of `count` things with at most `limit` each.
template <typename F>
void split_evenly(int64_t count, int64_t limit, const F& f) {
  for (int64_t first = 0, pieces = ceil_div(count, limit); pieces > 0; --pieces) {
    const int64_t size = ceil_div(count - first, pieces);
    f(first, size);
    first += size;
  }
}

}  // namespace

void Strips::update(const Plan& plan, int axis, const Window& window) {
  if (window == window_) return;
  window_ = window;
  strips_.clear();
  runs_.clear();
  const Tiling& tiling = plan.axes[axis];
  const Walk walk = axis == plan.slide
                        ? plan.walk
                        : Walk{.phases = axis == kD ? 1 : tiling.relation.input_dilation};
  const int64_t period = walk.phases * tiling.lanes;
  strips_.reserve(window.results);
  runs_.reserve(window.results * tiling.relation.taps / tiling.lanes);
  for (int64_t phase = 0; phase < std::min(walk.phases, window.results); ++phase) {
    // A row's last, partial vector is a strip of its own if it goes straight to the tensor.
    const bool has_rest = !plan.staged && window.results % tiling.lanes != 0;
    const int64_t vectors = ceil_div(window.results - phase, period) - (has_rest ? 1 : 0);
    split_evenly(vectors, walk.longest_strip, [&](int64_t first, int64_t count) {
      add_strip(plan, axis, walk, phase + first * period, count);
    });
    if (has_rest) {
      add_strip(plan, axis, walk, vectors * period, 1);
      strips_.back().lanes = static_cast<int32_t>(window.results % tiling.lanes);
    }
  }
}

void Strips::add_strip(const Plan& plan, int axis, const Walk& walk, int64_t result,
                       int64_t count) {
  const Tiling& tiling = plan.axes[axis];
  const Relation& r = tiling.relation;
  const auto first_run = static_cast<int32_t>(runs_.size());

  // Tap t takes the first result to cell (base + t * dilation) / input_dilation, and the last
  // `reach` further.
  const int64_t base = result * r.stride + window_.shift;
  const int64_t cell_step = walk.phases * tiling.lanes * r.stride / r.input_dilation;
  const int64_t reach =
      ((count - 1) * cell_step + (tiling.lanes - 1) * r.stride) * r.input_dilation;
  const Interval taps{
      std::max<int64_t>(0,
                        ceil_div(window_.data.begin * r.input_dilation - reach - base, r.dilation)),
      std::min(r.taps,
               floor_div((window_.data.end - 1) * r.input_dilation - base, r.dilation) + 1)};
  // The multiplier's filters all add to the same dx, as more planes would.
  const int64_t copies = axis == kD ? plan.source.multiplier : 1;

  for (int64_t start = taps.begin; start < std::min(taps.end, taps.begin + walk.tap_step);
       ++start) {
    const auto add_run = [&](int64_t first, int64_t size) {
      const int64_t tap = start + first * walk.tap_step, scaled = base + tap * r.dilation;
      if (scaled % r.input_dilation != 0) return;
      const int64_t cell = scaled / r.input_dilation,
                    last_cell = cell + (count + size - 2) * cell_step;
      const int64_t window = window_position(plan, axis, cell);
      const int64_t weight = r.weight_index(tap) * plan.lanes();
      for (int64_t copy = 0; copy < copies; ++copy) {
        runs_.push_back({window + copy * plan.source.member_pitch,
                         static_cast<int32_t>(weight + copy * plan.filter_pitch),
                         static_cast<uint8_t>(size), cell < window_.data.begin,
                         last_cell >= window_.data.end});
      }
    };
    split_evenly(ceil_div(taps.end - start, walk.tap_step), walk.longest_run, add_run);
  }
  strips_.push_back({result_offset(plan, axis, result),
                     static_cast<int32_t>(result_position(plan, axis, result)),
                     static_cast<int32_t>(plan.lanes()), static_cast<int32_t>(count), first_run,
                     static_cast<int32_t>(runs_.size())});
}

SlideSteps slide_steps(const Plan& plan) {
  const Tiling& tiling = plan.axes[plan.slide];
  const Relation& r = tiling.relation;
  const int64_t period = plan.walk.phases * tiling.lanes;
  return {.window_pitch = window_position(plan, plan.slide, period / r.input_dilation * r.stride),
          .weight_pitch = plan.walk.tap_step * r.tap_step * r.tap_pitch * plan.lanes(),
          .result_pitch = result_position(plan, plan.slide, period),
          .result_stride = result_offset(plan, plan.slide, period)};
}

}  // namespace dwconv3d::cpu::tiled
