// What an instance of the mma kernel fixes at compile time.
#pragma once

#include <algorithm>

#include "cuda/common/stencil_axis.h"

namespace dwconv3d::cuda {

// The two sides of a product. A chunk is a row of one of ldmatrix's matrices.
constexpr int kLines = 16;
constexpr int kChunkCells = 8;
constexpr int kChunkBytes = 16;

// That a thread clears at a time. A stage is a multiple of it.
constexpr int kZeroBytes = 128;

// Each axis has the most taps that the instance takes. A line has `h.tile` rows of `w.tile` strips.
struct MmaSpec {
  Outputs outputs;
  StencilAxis d;
  StencilAxis h;
  StencilAxis w;
  int chunks;                  // in the window of a strip
  int registers;               // a cap for the compiler, so that the planner knows the occupancy
  bool streams_bands = false;  // from shared memory, as they would not fit in registers
  int most_steps = 8;          // of a thread's copies; fewer take fewer registers
  bool is_tight = false;       // only on sm_90 do its sums fit their cap without skips_rows()
  Boundary boundary = Boundary::kZeros;

  constexpr bool maps() const { return boundary == Boundary::kMapped; }
  constexpr bool has_result() const { return outputs != Outputs::kSums; }
  constexpr bool has_sums() const { return outputs != Outputs::kResult; }
  // From sm_100 on, the compiler takes a few more for sums.
  constexpr int register_cap(bool from_sm100) const {
    return from_sm100 && has_sums() ? 255 : registers;
  }
  constexpr int phases() const { return d.stride * d.input_dilation; }
  constexpr int strips() const { return w.tile; }
  constexpr int window_start(int strip) const { return strip * w.stride / w.input_dilation; }
  constexpr int window_chunks() const { return window_start(strips() - 1) + chunks; }

  // The rows of taps that meet row i of a line.
  constexpr int first_tap_row(int i) const { return floor_mod(h.lead() - i, h.input_dilation); }
  constexpr int tap_rows(int i) const {
    return ceil_div(h.taps - first_tap_row(i), h.input_dilation);
  }

  // A row of taps in shared memory has a word for each pair of taps that a band can hold, and zero.
  constexpr int band_words() const { return w.taps + w.input_dilation + 1; }
  constexpr int band_bytes() const { return d.taps * h.taps * band_words() * 4; }
  constexpr int taps() const { return d.taps * h.taps * w.taps; }
  // Ticks by which copies run ahead. Long ticks cover the latency of memory sooner.
  constexpr int lookahead() const { return outputs == Outputs::kResult && taps() <= 27 ? 3 : 2; }
  // Rows that a thread copies, of the source and of the result or partner.
  constexpr int source_steps() const {
    const int rows = (kLines - 1) * h.own() + h.window();
    const int threads = std::max(ceil_div(rows, most_steps), strips() > 2 ? 3 : 4);
    return ceil_div(rows, round_up(threads, h.own()));
  }
  constexpr int result_steps() const { return std::min(4 * h.tile, most_steps); }
  // Whether it has copies of single cells, which serve any width or channel count. They cannot run
  // ahead, so they are worth having only beside much arithmetic.
  constexpr bool copies_cells() const { return std::max(h.taps, w.taps) > 5 || taps() > 45; }
  // Whether those can also serve the result alone. A transposed layer's width is often odd.
  constexpr bool mixes_copies() const { return copies_cells() && w.input_dilation > 1; }
  // Whether dw stops at the filter's last row. The branches also keep the compiler from starting
  // more products than it has registers for.
  constexpr bool skips_rows(bool on_sm90) const {
    return chunks > 2 || h.taps > 7 || (is_tight && !on_sm90);
  }
  // Rows of weights that a thread loads at a time.
  constexpr int weight_batch() const { return w.taps > 7 ? 1 : 2; }
};

}  // namespace dwconv3d::cuda
