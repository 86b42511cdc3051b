#include "cpu/tiled/strips.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

int64_t window_position(const Plan& plan, int axis, int64_t cell) {
  if (!plan.packed) {
    return cell * plan.axes[axis].relation.lattices * plan.source.strides.axes[axis] *
           element_bytes(plan.problem.dtype);
  }
  if (axis == kD) return cell % plan.ring * plan.source.plane_pitch * kFloatBytes;
  return (axis == kH ? cell * plan.source.row_pitch : plan.source.column(cell)) * kFloatBytes;
}

int64_t result_position(const Plan& plan, int axis, int64_t result) {
  if (axis == kD) return 0;
  return (axis == kH ? result * plan.result.row_pitch : plan.result.column(result)) * kFloatBytes;
}

int64_t result_offset(const Plan& plan, int axis, int64_t result) {
  return result * plan.axes[axis].relation.lattices * plan.result.strides.axes[axis] *
         element_bytes(plan.problem.dtype);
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

// Under an input dilation only every `period`-th tap meets a source. The first of them in `taps`,
// or else their end.
int64_t first_meeting_tap(const Relation& r, int64_t base, const Interval& taps, int64_t period) {
  if (r.dilation == 1) return taps.begin + floor_mod(-base - taps.begin, r.input_dilation);
  for (int64_t tap = taps.begin; tap < std::min(taps.end, taps.begin + period); ++tap) {
    if ((base + tap * r.dilation) % r.input_dilation == 0) return tap;
  }
  return taps.end;
}

// The multiplier's filters all add to the same dx, as more planes would.
void add_run(const Plan& plan, int axis, int64_t tap, Run run, std::vector<Run>& list) {
  run.weight = plan.axes[axis].relation.weight_index(tap) * plan.lanes() * kFloatBytes;
  for (int64_t copy = 0; copy < (axis == kD ? plan.source.multiplier : 1); ++copy) {
    list.push_back(run);
    run.window += plan.source.member_pitch * kFloatBytes;
    run.weight += plan.filter_pitch * kFloatBytes;
  }
}

}  // namespace

void AxisPieces::update(const Plan& plan, int axis, const Window& window) {
  if (window == window_) return;
  window_ = window;
  pieces_.clear();
  runs_.clear();
  singles_.clear();
  folded_lanes_.clear();
  folded_vectors_ = 0;
  const Tiling& tiling = plan.axes[axis];
  const Walk walk = axis == plan.slide
                        ? plan.walk
                        : Walk{.phases = axis == kD ? 1 : tiling.relation.input_dilation};
  const int64_t period = walk.phases * tiling.lanes;
  pieces_.reserve(window.results);
  runs_.reserve(window.results * tiling.relation.taps / tiling.unit());
  for (int64_t phase = 0; phase < std::min(walk.phases, window.results); ++phase) {
    if (axis != kD && plan.skips_gaps() && tiling.is_gap(window, phase)) continue;
    // A row's last, partial vector is a strip of its own if it goes straight to the tensor.
    const bool has_rest = !plan.staged && window.results % tiling.lanes != 0;
    const int64_t vectors = ceil_div(window.results - phase, period) - (has_rest ? 1 : 0);
    split_evenly(vectors, walk.longest_strip, [&](int64_t first, int64_t count) {
      add(plan, axis, walk, phase + first * period, count);
    });
    if (!has_rest) continue;
    const int64_t missing = tiling.lanes - window.results % tiling.lanes;
    const bool overlaps = vectors > 0 && !plan.kernels->has_masks;
    const int64_t first = vectors * period;
    Piece& rest = add(plan, axis, walk, overlaps ? first - missing : first, 1);
    rest.offsets[0] = result_position(plan, axis, first);
    rest.edge = static_cast<int32_t>(overlaps ? -missing : missing);
  }
  const auto longer = [](const Piece& a, const Piece& b) { return a.count > b.count; };
  if (!std::ranges::is_sorted(pieces_, longer)) std::ranges::stable_sort(pieces_, longer);
}

AxisPieces::Piece& AxisPieces::add(const Plan& plan, int axis, const Walk& walk, int64_t result,
                                   int64_t count) {
  const size_t first_run = runs_.size(), first_single = singles_.size();
  const Tiling& tiling = plan.axes[axis];
  const Relation& r = tiling.relation;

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

  const int64_t period = r.input_dilation / std::gcd(r.dilation, r.input_dilation);
  const int64_t step = std::max(walk.tap_step, period);
  const int64_t begin = first_meeting_tap(r, base, taps, period);
  for (int64_t start = begin; start < std::min(taps.end, begin + step); start += period) {
    const auto add_taps = [&](int64_t first, int64_t size) {
      const int64_t tap = start + first * step;
      const int64_t cell = (base + tap * r.dilation) / r.input_dilation,
                    last_cell = cell + (count + size - 2) * cell_step;
      Run run{window_position(plan, axis, cell), 0, static_cast<uint8_t>(size),
              cell < window_.inner.begin, last_cell >= window_.inner.end};
      if (!plan.packed && r.maps_sources()) {
        // The sweep takes such padding for zeros, and single taps bring what it repeats. Lines,
        // planes and strips along the channels need only another window.
        const auto behind = [&](int64_t i) {
          return window_position(plan, axis, tiling.cell_behind(window_, i));
        };
        const bool maps_first = behind(cell) != run.window;
        if (cell == last_cell) {
          if (maps_first) run = {behind(cell), 0, 1};
        } else {
          if (maps_first) add_run(plan, axis, tap, {behind(cell), 0, 1}, singles_);
          if (run.pads_last) {
            const Run last{.window = behind(last_cell),
                           .weight = 0,
                           .taps = 1,
                           .result = static_cast<uint8_t>(count - 1)};
            add_run(plan, axis, tap + (size - 1) * step, last, singles_);
          }
        }
      }
      add_run(plan, axis, tap, run, runs_);
    };
    split_evenly(ceil_div(taps.end - start, step), walk.longest_run, add_taps);
  }
  if (r.folds && window_.is_at_edge) add_folded_taps(plan, axis, walk, result, count);
  if (runs_.size() > first_run) runs_.back().ends_list = true;
  if (singles_.size() > first_single) singles_.back().ends_list = true;
  const std::array offsets{result_position(plan, axis, result), result_offset(plan, axis, result)};
  return pieces_.emplace_back(
      Piece{offsets, 0, count, first_run, runs_.size(), first_single, singles_.size()});
}

void AxisPieces::add_folded_taps(const Plan& plan, int axis, const Walk& walk, int64_t result,
                                 int64_t count) {
  const Tiling& tiling = plan.axes[axis];
  const int64_t period = walk.phases * tiling.lanes, first = window_.first_result + result;
  // Taps share a folded vector as long as they need different lanes of it.
  struct Vector {
    int64_t index, tap, position;
    uint32_t lanes;
  };
  std::vector<Vector> vectors;
  std::vector<Run>& list = count == 1 ? runs_ : singles_;
  tiling.relation.for_folded_taps([&](int64_t target, int64_t tap, int64_t source) {
    const int64_t offset = target - first, index = offset / period,
                  lane = offset % period / walk.phases;
    if (offset < 0 || index >= count || offset % walk.phases != 0 ||
        result + offset >= window_.results)
      return;
    const int64_t cell = source - window_.first_source;
    Run run{.window = window_position(plan, axis, cell),
            .weight = 0,
            .taps = 1,
            .result = static_cast<uint8_t>(index)};
    if (tiling.lanes == 1) return add_run(plan, axis, tap, run, list);

    auto vector = std::ranges::find_if(vectors, [&](const Vector& each) {
      return each.index == index && each.tap == tap && (each.lanes >> lane & 1) == 0;
    });
    if (vector == vectors.end()) {
      const int64_t position = plan.source.member_pitch - ++folded_vectors_ * tiling.lanes;
      vector = vectors.insert(vector, {index, tap, position, 0});
      run.window = position * kFloatBytes;
      add_run(plan, axis, tap, run, list);
    }
    vector->lanes |= 1U << lane;
    folded_lanes_.push_back({cell, vector->position + lane});
  });
}

void PlaneStrips::find_patterns(const Plan& plan) {
  patterns_.clear();
  lines_.clear();
  patterns_.reserve(across_.pieces().size());  // so that the lines' pointers stay valid
  size_t taps_in_all = 0;
  for (const AxisPieces::Piece& line : across_.pieces()) {
    const std::span<const Run> taps = across_.runs_of(line);
    const std::span<const Run> known = patterns_.empty() ? taps : patterns_.back().taps;
    int64_t shift = taps.empty() || known.empty() ? 0 : taps[0].window - known[0].window;
    const auto is_shifted = [shift](const Run& a, const Run& b) {
      return a.window == b.window + shift && a.weight == b.weight;
    };
    if (patterns_.empty() || !std::ranges::equal(taps, known, is_shifted)) {
      patterns_.push_back({taps, {}});
      taps_in_all += taps.size();
      shift = 0;
    }
    lines_.push_back({&patterns_.back(), shift});
  }
  cross_taps_.resize(taps_in_all * plan.planes_per_sweep);
}

void PlaneStrips::select(std::span<const Run> planes, size_t band, size_t bands) {
  CrossTap* next = cross_taps_.data();
  for (Pattern& pattern : patterns_) {
    std::span<const Run> taps = pattern.taps;
    if (bands > 1) {
      taps = taps.first(taps.size() * (band + 1) / bands).subspan(taps.size() * band / bands);
    }
    pattern.selected.begin = next;
    for (const Run& plane : planes) {
      for (const Run& tap : taps) *next++ = {plane.window + tap.window, plane.weight + tap.weight};
    }
    pattern.selected.end = next;
  }
}

void PlaneStrips::list_members(const Plan& plan, int64_t channels, float* filters) {
  const Side &source = plan.source, &result = plan.result;
  const int64_t width = plan.member_channels(), bytes = element_bytes(plan.problem.dtype);
  members_.clear();
  for (int64_t input = 0; input * width < channels; ++input) {
    const int64_t first_source = input * source.multiplier;
    const auto missing = static_cast<int32_t>(std::max<int64_t>((input + 1) * width - channels, 0));
    for (int64_t copy = 0; copy < result.multiplier; ++copy) {
      const int64_t member = input * result.multiplier + copy;
      members_.push_back({.runs = nullptr,
                          .cross_taps = nullptr,
                          .window = plan.packed
                                        ? first_source * source.member_pitch * kFloatBytes
                                        : first_source * width * source.strides.channel * bytes,
                          .weights = filters + member * source.multiplier * plan.filter_pitch,
                          .offsets = {member * result.member_pitch * kFloatBytes,
                                      member * width * result.strides.channel * bytes},
                          .edge = plan.staged ? 0 : missing});
    }
  }
}

void PlaneStrips::assign(const Plan& plan, int64_t channels, const Window& h, const Window& w,
                         float* filters) {
  along_.update(plan, plan.slide, plan.slide == kH ? h : w);
  across_.update(plan, kH + kW - plan.slide, plan.slide == kH ? w : h);
  find_patterns(plan);
  list_members(plan, channels, filters);

  groups_.clear();
  strips_.clear();
  singles_.clear();
  strips_.reserve(members_.size() * of_a_member());  // so that the groups' spans stay valid
  if (h.is_at_edge || w.is_at_edge) singles_.reserve(strips_.capacity());
  plan.along_channels ? group_by_channels(plan) : group_by_length(plan);
}

void PlaneStrips::group_by_length(const Plan& plan) {
  // The ring keeps each member apart, whereas an unpacked sweep streams through whole positions.
  const size_t adjacent = !plan.packed && plan.family == Family::kLanes ? members_.size() : 1;
  const std::span<const AxisPieces::Piece> pieces = along_.pieces();
  for (auto begin = pieces.begin(), end = begin; begin != pieces.end(); begin = end) {
    while (end != pieces.end() && end->count == begin->count) ++end;
    const size_t first = strips_.size();
    for (size_t member = 0; member < members_.size(); member += adjacent) {
      add(plan, {begin, end}, std::span(members_).subspan(member, adjacent));
    }
    groups_.push_back({begin->count, std::span(strips_).subspan(first)});
  }
}

// Each piece is one position, and a strip stands for several members.
void PlaneStrips::group_by_channels(const Plan& plan) {
  const int64_t count = std::ssize(members_), longest = plan.sweeps().longest_strip;
  const auto add_group = [&](int64_t length, std::span<const Strip> firsts) {
    const size_t first = strips_.size();
    add(plan, along_.pieces(), firsts);
    groups_.push_back({length, std::span(strips_).subspan(first)});
  };
  const int64_t whole = count / longest;
  for (int64_t i = 0; i * longest < count; ++i) {
    members_[i] = members_[i * longest];
    members_[i].edge = members_[std::min((i + 1) * longest, count) - 1].edge;
  }
  if (whole > 0) add_group(longest, std::span(members_).first(whole));
  if (count % longest > 0) add_group(count % longest, std::span(members_).subspan(whole, 1));
}

// In the order of memory, if the strips lie along W.
void PlaneStrips::add(const Plan& plan, std::span<const AxisPieces::Piece> pieces,
                      std::span<const Strip> members) {
  static constexpr CrossTaps kNone;
  const bool along_w = plan.slide == kW;
  const size_t rows = along_w ? lines_.size() : pieces.size();
  const size_t columns = along_w ? pieces.size() : lines_.size();
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      const AxisPieces::Piece& piece = pieces[along_w ? column : row];
      const AxisPieces::Piece& across = across_.pieces()[along_w ? row : column];
      const Line& line = lines_[along_w ? row : column];
      const std::span<const Run> runs = along_.runs_of(piece);
      for (const Strip& member : members) {
        strips_.push_back({.runs = runs.data(),
                           .cross_taps = runs.empty() ? &kNone : &line.pattern->selected,
                           .window = member.window + line.window,
                           .weights = member.weights,
                           .offsets = {member.offsets[0] + piece.offsets[0] + across.offsets[0],
                                       member.offsets[1] + piece.offsets[1] + across.offsets[1]},
                           .edge = member.edge + piece.edge + across.edge});
        if (piece.first_single == piece.last_single) continue;
        Strip& singles = singles_.emplace_back(strips_.back());
        singles.runs = along_.singles_of(piece);
        singles.cross_taps = &line.pattern->selected;
        strips_.back().singles = &singles;
      }
    }
  }
}

SlideSteps slide_steps(const Plan& plan) {
  if (plan.along_channels) return {0, plan.filter_pitch * kFloatBytes, 0, 0};
  const Tiling& tiling = plan.axes[plan.slide];
  const Relation& r = tiling.relation;
  const int64_t period = plan.walk.phases * tiling.lanes;
  return {
      .window_pitch = window_position(plan, plan.slide, period / r.input_dilation * r.stride),
      .weight_pitch = plan.walk.tap_step * r.tap_step * r.tap_pitch * plan.lanes() * kFloatBytes,
      .result_pitch = result_position(plan, plan.slide, period),
      .result_stride = result_offset(plan, plan.slide, period)};
}

}  // namespace dwconv3d::cpu::tiled
