#include "cpu/gemm/window.h"

#include <algorithm>
#include <cstring>

namespace dwconv3d::cpu::gemm {
namespace {

constexpr int64_t kLine = 16;  // cells that fill at least a cache line

// Each entry of `table` becomes `count` entries, of which the i-th lies `offset(i)` further.
template <typename Offset>
void expand(std::vector<int32_t>& table, int64_t count, const Offset& offset) {
  const int64_t before = std::ssize(table);
  table.resize(before * count);
  for (int64_t i = 1; i < count; ++i) {
    const auto step = static_cast<int32_t>(offset(i));
    for (int64_t k = 0; k < before; ++k) table[i * before + k] = table[k] + step;
  }
}

// A step may be huge where there is no second element to take it to.
void add_axis(Loops& loops, int64_t count, int64_t step, int64_t stride, int64_t pitch) {
  if (count > 1) loops.add(count, step * stride, pitch);
}

}  // namespace

WindowShape::WindowShape(const Plan& plan, const Extents& row_count, const Extents& column_count)
    : rows(row_count), columns(column_count), lanes(plan.gemm().lanes) {
  int64_t pitch = 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    phases[a] = std::min(rows[a], plan.period[a]);
    cells[a] = columns[a];
    if (rows[a] > phases[a]) cells[a] += (rows[a] - 1) / phases[a] * plan.shift[a];
    if (run_axis == a + 1 && (pitch == run || columns[a] == 1)) {
      run *= columns[a];
      run_axis = a;
    }
    cell_pitch[a] = pitch;
    pitch *= cells[a];
  }
  // Phases start on a vector, and in different cache sets.
  pitch = round_up(pitch, lanes);
  if (pitch % (4 * kLine) == 0) pitch += kLine;
  for (int a = kAxes - 1; a >= 0; --a) {
    phase_pitch[a] = pitch;
    pitch *= phases[a];
  }
}

int64_t WindowShape::most_cells() const { return size() + (volume(phases) + 1) * kLine; }

double WindowShape::copy_cycles(const Plan& plan) const {
  Extents strides = plan.operands[kFine].strides;
  for (int64_t a = kAxes - 1, pitch = 1; plan.result == kFine && a >= 0; --a) {
    strides[a] = pitch;
    pitch *= plan.ranges[kFine].tile[a];
  }
  Loops loops;
  for (int a = 0; a < kAxes; ++a) {
    const auto add = [&](int64_t count, Role role, int64_t pitch) {
      const int64_t step = plan.ranges[role].step[a];
      add_axis(loops, std::min(count, ceil_div(plan.ranges[kFine].size[a], step)), step, strides[a],
               pitch);
    };
    add(phases[a], kByRow, phase_pitch[a]);
    add(cells[a], kByColumn, cell_pitch[a]);
  }
  if (plan.result != kFine) {
    loops.add(plan.channel_tile, plan.operands[kFine].channel_stride, most_cells());
  }
  const auto channels = static_cast<double>(plan.result == kFine ? 1 : plan.channel_tile);
  return loops.cycles(static_cast<int>(lanes)) / channels +
         static_cast<double>(ceil_div(size(), lanes));
}

bool Window::place(const Box& rows, const Box& columns, const Box& bounds) {
  const bool reshaped = rows.size != shape_.rows || columns.size != shape_.columns;
  if (reshaped) {
    shape_ = WindowShape(plan_, rows.size, columns.size);
    rows_.clear();
  }
  has_padding_ = false;
  for (int a = 0; a < kAxes; ++a) {
    const int64_t row_step = plan_.ranges[kByRow].step[a], step = plan_.ranges[kByColumn].step[a];
    const int64_t phases = shape_.phases[a], cells = shape_.cells[a];
    int64_t start =
        rows.first[a] * row_step + columns.first[a] * step - plan_.padding[a] - bounds.first[a];
    std::vector<Span>& spans = spans_[a];
    spans.clear();
    if (start >= 0 && start + (phases - 1) * row_step + (cells - 1) * step < bounds.size[a]) {
      spans.push_back({0, phases, 0, cells, start});
      continue;
    }
    has_padding_ = true;
    for (int64_t phase = 0; phase < phases; ++phase, start += row_step) {
      const int64_t first = start < 0 ? ceil_div(-start, step) : 0;
      const int64_t count = std::min(cells, ceil_div(bounds.size[a] - start, step)) - first;
      if (count <= 0) continue;
      if (!spans.empty() && spans.back().first_cell == first && spans.back().cells == count) {
        ++spans.back().phases;
      } else {
        spans.push_back({phase, 1, first, count, start + first * step});
      }
    }
    if (spans.empty()) return false;
  }
  if (rows_.empty()) make_tables();
  return true;
}

void Window::make_tables() {
  const WindowShape& s = shape_;
  rows_ = runs_ = {0};
  for (int a = kAxes - 1; a >= 0; --a) {
    expand(rows_, s.rows[a], [&](int64_t i) {
      return i % s.phases[a] * s.phase_pitch[a] +
             i / s.phases[a] * plan_.shift[a] * s.cell_pitch[a];
    });
    if (a < s.run_axis) expand(runs_, s.columns[a], [&](int64_t i) { return i * s.cell_pitch[a]; });
  }
  vectors_.clear();
  dense_vectors_.clear();
  const int64_t whole = s.run / s.lanes * s.lanes;
  for (const auto& [begin, end] : {std::pair{int64_t{0}, whole}, std::pair{whole, s.run}}) {
    for (int64_t run = 0; run < std::ssize(runs_); ++run) {
      for (int64_t column = begin; column < end; column += s.lanes) {
        vectors_.push_back(static_cast<int32_t>(runs_[run] + column));
        dense_vectors_.push_back(static_cast<int32_t>(run * s.run + column));
      }
    }
  }
}

void Window::clear(int64_t channels) {
  for (int64_t channel = 0; channel < channels; ++channel) {
    std::memset(cells_of(channel), 0, shape_.size() * plan_.cell_bytes());
  }
}

void Window::load(const void* tensor, const Operand& operand, int64_t channels) {
  if (has_padding_) clear(channels);
  copy(plan_.kernels->gemm_for(operand.dtype).load, const_cast<void*>(tensor), operand, channels);
}

void Window::add_to(void* tensor, const Operand& operand, int64_t channels) {
  copy(plan_.gemm().add, tensor, operand, channels);
}

// One box for each choice of a span along every axis.
void Window::copy(Loops::Kernel kernel, void* tensor, const Operand& operand, int64_t channels) {
  const Extents& strides = operand.strides;
  const int bytes = element_bytes(operand.dtype);
  std::array<size_t, kAxes> index{};
  for (int next = 0; next >= 0;) {
    Loops loops;
    int64_t offset = 0, position = 0;
    for (int a = 0; a < kAxes; ++a) {
      const Span& span = spans_[a][index[a]];
      offset += span.start * strides[a];
      position += span.first_phase * shape_.phase_pitch[a] + span.first_cell * shape_.cell_pitch[a];
      add_axis(loops, span.phases, plan_.ranges[kByRow].step[a], strides[a], shape_.phase_pitch[a]);
      add_axis(loops, span.cells, plan_.ranges[kByColumn].step[a], strides[a],
               shape_.cell_pitch[a]);
    }
    loops.add(channels, operand.channel_stride, channel_pitch_);
    loops.run(kernel, static_cast<std::byte*>(tensor) + offset * bytes, bytes,
              cells_ + position * plan_.cell_bytes(), plan_.cell_bytes());
    for (next = kAxes - 1; next >= 0 && ++index[next] == spans_[next].size(); --next)
      index[next] = 0;
  }
}

Gemm Window::product(int64_t channel) const {
  return {
      .in = {cells_of(channel), rows_.data(), vectors_.data(), static_cast<int>(rows_.size()), 1},
      .out = {.vectors = dense_vectors_.data(), .scalar_pitch = static_cast<int>(rows_.size())},
      .vectors = static_cast<int>(vectors_.size()),
      .whole_vectors = static_cast<int>(shape_.run / shape_.lanes * std::ssize(runs_)),
      .partial_lanes = static_cast<int>(shape_.run % shape_.lanes)};
}

}  // namespace dwconv3d::cpu::gemm
