#include "cpu/tiled/transfers.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

// The indices `first + i * step`, for i below `count`. In the tensor they are `shift` further on.
struct Progression {
  int64_t first, count, step, shift = 0;
};

// The indices in `range` that lie within `width` after `start`, modulo `period`; and `others`.
struct Selection {
  Interval range;
  int64_t start = 0, width = 1, period = 1;
  std::vector<Progression> others{};

  template <typename F>
  void for_each(const F& f) const {
    for (const Progression& other : others) f(other);
    if (range.size() <= 0) return;
    if (width >= period) return f(Progression{range.begin, range.size(), 1});
    for (int64_t i = 0; i < width; ++i) {
      const int64_t first = range.begin + floor_mod(start + i - range.begin, period);
      if (first < range.end) f(Progression{first, ceil_div(range.end - first, period), period});
    }
  }
};

// Padding that is not read from the tensor joins `repeats`, where cell i lies at position(i).
template <typename Position>
Selection sources_read(const Tiling& tiling, const Window& window, Position position,
                       std::vector<Repeat>& repeats) {
  const Relation& r = tiling.relation;
  repeats.clear();
  if (!tiling.owns_sources && !r.maps_sources())
    return {window.inner, window.shift, r.span(), r.stride};
  Selection read{window.inner};
  for (int64_t cell = window.data.begin; window.is_at_edge && cell < window.data.end; ++cell) {
    const int64_t behind = tiling.cell_behind(window, cell);
    if (behind == cell) continue;
    if (window.inner.contains(behind)) {
      repeats.push_back({position(behind), position(cell)});
    } else {
      read.others.push_back({cell, 1, 1, behind - cell});
    }
  }
  return read;
}

Selection results_with_taps(const Tiling& tiling, const Window& window) {
  const Relation& r = tiling.relation;
  if (r.folds) return {{0, window.results}};
  return {{0, window.results}, 1 - window.shift - r.span(), r.span(), r.input_dilation};
}

Transfer box_transfer(const Plan& plan, const Side& side, int64_t channels, const Progression& h,
                      const Progression& w, const int32_t* positions) {
  const int64_t row_stride = side.strides.axes[kH] * plan.axes[kH].relation.lattices;
  const Loop rows{h.count, h.step * row_stride, h.step * side.row_pitch};
  const Loop copies{side.multiplier, side.strides.channel, side.member_pitch};
  const bool channels_last = plan.problem.layout == Layout::kNDHWC;
  Transfer t{
      .offset = (h.first + h.shift) * row_stride + (w.first + w.shift) * side.strides.axes[kW],
      .position = h.first * side.row_pitch + side.column(w.first),
      .inner = rows};

  if (plan.family == Family::kRows) {
    // In NDHWC the channels are further phases of a row.
    if (!channels_last) t.outer = copies;
    t.lanes = ceil_div(w.count, side.phases);
    t.step = t.phases = side.phases * side.strides.axes[kW];
    t.last_phases = (w.count - (t.lanes - 1) * side.phases) * side.strides.axes[kW];
    t.chunk_pitch = plan.lanes();
    t.phase_pitch = channels_last ? side.member_pitch : side.phase_pitch;
  } else if (channels_last) {
    t.outer = rows;
    t.inner = {w.count, w.step * side.strides.axes[kW], w.step * plan.lanes()};
    t.lanes = channels;
    t.step = t.phases = t.last_phases = side.multiplier;
    t.chunk_pitch = side.multiplier * side.member_pitch;
    t.phase_pitch = side.member_pitch;
  } else {
    t.outer = copies;
    t.lanes = channels;
    t.step = side.multiplier * side.strides.channel;
    t.phases = w.count;
    t.chunk_pitch = side.multiplier * side.member_pitch;
    t.phase_pitch = plan.lanes();
    // Rows that follow each other in the tensor fill the transposes better as one span.
    const bool has_halo = rows.pitch > w.count * plan.lanes();
    if (rows.stride == w.count && (!has_halo || positions != nullptr)) {
      t.inner = {};
      t.phases *= rows.count;
      if (has_halo) t.phase_positions = positions;
    }
    t.last_phases = t.phases;
  }
  return t;
}

// Only where a vector is one position can single columns be left out.
bool selects_columns(const Plan& plan) {
  return plan.family == Family::kLanes && plan.problem.layout == Layout::kNDHWC;
}

// The results for which `wanted(row, column)` holds. Without single columns, it gets the first.
template <typename Wanted>
void assign_spans(std::vector<Span>& spans, const Plan& plan, int64_t channels, const Window& h,
                  const Window& w, const Wanted& wanted) {
  const Strides& strides = plan.result.strides;
  const bool channels_last = plan.problem.layout == Layout::kNDHWC;
  const int64_t columns = selects_columns(plan) ? w.results : 1;
  const int64_t length = w.results / columns * (channels_last ? channels : 1);
  const int64_t row_stride = strides.axes[kH] * plan.axes[kH].relation.lattices;
  spans.clear();
  for (int64_t channel = 0; channel < (channels_last ? 1 : channels); ++channel) {
    for (int64_t row = 0; row < h.results; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        if (!wanted(row, column)) continue;
        const int64_t offset =
            channel * strides.channel + row * row_stride + column * strides.axes[kW];
        if (spans.empty() || spans.back().offset + spans.back().length != offset) {
          spans.push_back({offset, 0});
        }
        spans.back().length += length;
      }
    }
  }
}

void assign_transfers(std::vector<Transfer>& transfers, const Plan& plan, const Side& side,
                      int64_t channels, const Selection& h, Selection w,
                      const int32_t* positions = nullptr) {
  transfers.clear();
  if (!selects_columns(plan)) w.width = w.period;
  h.for_each([&](const Progression& rows) {
    w.for_each([&](const Progression& columns) {
      transfers.push_back(box_transfer(plan, side, channels, rows, columns, positions));
    });
  });
}

}  // namespace

void PlaneTransfers::assign(const Plan& plan, int64_t channels, const Window& h, const Window& w) {
  const Tiling &along_h = plan.axes[kH], &along_w = plan.axes[kW];
  source_positions.clear();
  if (plan.family == Family::kLanes && plan.problem.layout == Layout::kNCDHW) {
    for (int64_t row = 0; row < h.inner.size(); ++row) {
      for (int64_t column = 0; column < w.inner.size(); ++column) {
        source_positions.push_back(
            static_cast<int32_t>(row * plan.source.row_pitch + column * plan.lanes()));
      }
    }
  }
  const Side& side = plan.source;
  const Selection rows =
      sources_read(along_h, h, [&](int64_t cell) { return cell * side.row_pitch; }, repeated_rows);
  const Selection columns =
      sources_read(along_w, w, [&](int64_t cell) { return side.column(cell); }, repeated_columns);
  const int32_t* const positions = source_positions.empty() ? nullptr : source_positions.data();
  assign_transfers(sources, plan, side, channels, rows, columns, positions);
  if (plan.has_state())
    assign_transfers(state, plan, plan.state(), channels, rows, columns, positions);
  if (plan.has_weight_gradient()) {
    assign_transfers(inputs, plan, plan.result, channels, results_with_taps(along_h, h),
                     results_with_taps(along_w, w));
  }
  if (!plan.has_results()) return;
  if (plan.skips_gaps()) {
    assign_transfers(results, plan, plan.result, channels, results_with_taps(along_h, h),
                     results_with_taps(along_w, w));
    assign_spans(gaps, plan, channels, h, w, [&](int64_t row, int64_t column) {
      return along_h.is_gap(h, row) || (selects_columns(plan) && along_w.is_gap(w, column));
    });
  } else {
    assign_transfers(results, plan, plan.result, channels, {{0, h.results}}, {{0, w.results}});
  }
  if (plan.pass && plan.axes[kD].relation.has_gaps()) {
    assign_spans(plane, plan, channels, h, w, [](int64_t, int64_t) { return true; });
  }
}

void clear_padding(const Plan& plan, const Window& h, const Window& w, float* plane) {
  const Side& side = plan.source;
  // In floats from the start of a row. Packing fills the vector in which the data end.
  const auto floats = [&](int64_t cell) {
    return round_up(ceil_div(cell, side.phases) * side.column_pitch, plan.lanes());
  };
  const int64_t begin = floats(w.inner.begin), end = floats(w.inner.end);
  const int64_t length = plan.folded_vectors() > 0 ? side.member_pitch : floats(w.cells);
  for (int64_t member = 0; member < side.phases * plan.members * side.multiplier; ++member) {
    for (int64_t cell = 0; cell < h.cells; ++cell) {
      float* const row = plane + member * side.member_pitch + cell * side.row_pitch;
      const bool has_data = h.inner.contains(cell);
      std::fill(row, row + (has_data ? begin : length), 0.0F);
      if (has_data) std::fill(row + end, row + length, 0.0F);
    }
  }
}

Transfer filter_transfer(const Plan& plan, int64_t channels, int64_t first, int64_t count) {
  const int64_t m = plan.problem.multiplier;
  const bool rows = plan.family == Family::kRows;
  // With one value each, a channel's filters fill the transposes.
  const bool across = !rows && count == 1;
  return {.position = first * plan.lanes(),
          .outer = {rows     ? channels * m
                    : across ? 1
                             : m,
                    count, plan.filter_pitch},
          .lanes = rows ? plan.lanes() : channels,
          .step = rows ? 0 : m * count,
          .phases = across ? m : count,
          .last_phases = across ? m : count,
          .chunk_pitch = m * plan.filter_pitch,
          .phase_pitch = across ? plan.filter_pitch : plan.lanes()};
}

Transfer summary_transfer(const Plan& plan, int64_t channels, int64_t first, int64_t count) {
  if (plan.family == Family::kLanes) return filter_transfer(plan, channels, first, count);
  return {.position = first,
          .outer = {channels * plan.problem.multiplier, count, plan.filter_pitch / plan.lanes()},
          .lanes = count,
          .chunk_pitch = plan.lanes()};
}

}  // namespace dwconv3d::cpu::tiled
