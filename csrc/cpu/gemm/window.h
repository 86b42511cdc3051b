// The part of the fine tensor that a tile of the im2col matrix covers, as it lies in scratch.
//
// Each axis is split into phases, in which neighbouring columns are neighbouring cells. A row is
// then one offset, whatever the strides and dilations. The layout is [phases][cells], W innermost.
#pragma once

#include <cstddef>
#include <vector>

#include "cpu/gemm/plan.h"

namespace dwconv3d::cpu::gemm {

struct WindowShape {
  WindowShape() = default;
  WindowShape(const Plan& plan, const Extents& row_count, const Extents& column_count);

  int64_t size() const { return phases[0] * phase_pitch[0]; }
  // With room for the last vector, and for the window of any smaller tile.
  int64_t most_cells() const;
  int64_t vectors() const { return volume(columns) / run * ceil_div(run, lanes); }
  double copy_cycles(const Plan& plan) const;

  Extents rows{};
  Extents columns{};
  Extents phases{};
  Extents cells{};
  Extents phase_pitch{};
  Extents cell_pitch{};
  int64_t lanes = 1;
  int64_t run = 1;       // columns that are neighbours in the window
  int run_axis = kAxes;  // the outermost axis within a run
};

class Window {
 public:
  Window(const Plan& plan, std::byte* cells)
      : plan_(plan), cells_(cells), channel_pitch_(plan.window_cells()) {}

  // Moves it to a tile of the matrix. False if none of it lies within `bounds` of the fine tensor.
  bool place(const Box& rows, const Box& columns, const Box& bounds);

  void clear(int64_t channels);
  // From or to the part within the bounds; `tensor` points at their first element.
  void load(const void* tensor, const Operand& operand, int64_t channels);
  void add_to(void* tensor, const Operand& operand, int64_t channels);

  // The window as `in`, and a dense tile of its columns as `out`, which the caller completes.
  Gemm product(int64_t channel) const;

 private:
  // Phases of one axis whose cells enter and leave the bounds together.
  struct Span {
    int64_t first_phase, phases, first_cell, cells;
    int64_t start;  // the first cell's index within the bounds
  };

  void make_tables();
  void copy(Loops::Kernel kernel, void* tensor, const Operand& operand, int64_t channels);
  std::byte* cells_of(int64_t channel) const {
    return cells_ + channel * channel_pitch_ * plan_.cell_bytes();
  }

  const Plan& plan_;
  std::byte* const cells_;
  const int64_t channel_pitch_;
  WindowShape shape_;
  bool has_padding_ = false;
  std::array<std::vector<Span>, kAxes> spans_;
  std::vector<int32_t> rows_, runs_, vectors_, dense_vectors_;
};

}  // namespace dwconv3d::cpu::gemm
