// What an instance of the march kernel fixes at compile time, and what follows from that.
#pragma once

#include "cuda/common/stencil_axis.h"

namespace dwconv3d::cuda {

// A tick has a bit for each depth tap, below its other flags.
constexpr int kMaxDepthTaps = 8;
constexpr int kMaxLookahead = 3;
constexpr int kMaxSteps = 8;

// The narrowest aligned access that has column `first` and the rest of its vector, as far as `end`.
// Columns count from the start of a vector.
struct Access {
  int start;
  int count;
};

constexpr Access vector_access(int first, int end, int vector) {
  const int last = std::min(first - floor_mod(first, vector) + vector, end) - 1;
  int count = 1;
  while (floor_div(first, count) != floor_div(last, count)) count *= 2;
  return {first - floor_mod(first, count), count};
}

// Folding along H or W, for three taps and a padding of one. The result before the tensor meets
// only the first source, at tap 2, and the one after only the last, at tap 0. So the result that
// either repeats (the nearest, or the next) finds that source added to its own cell at that tap.
// The worker at the end of an axis moves back until the last result has a fixed place in its tile.
constexpr int kFolds = 4;

constexpr int last_result(const StencilAxis& axis) { return axis.tile - axis.input_dilation; }

// Which of the first `folds` can reach a tap of result i, or -1.
constexpr int fold_at(const StencilAxis& axis, int i, int tap, int folds) {
  const int from_end = last_result(axis) - i;
  if (folds == 0 || axis.taps != 3 || tap == 1) return -1;
  if (tap == 2) return i <= 1 ? i : -1;
  return folds == kFolds && (from_end == 0 || from_end == 1) ? 2 + from_end : -1;
}

constexpr int folded_cell(const StencilAxis& axis, int tap) {
  return (tap == 2 ? 0 : last_result(axis) / axis.input_dilation) - axis.first();
}

struct Spec {
  Outputs outputs;
  int depth_taps;  // the most at a time
  StencilAxis h;
  StencilAxis w;
  int registers;                 // a cap for the compiler, so that the planner knows the occupancy
  bool streams_weights = false;  // from shared memory, as they would not fit in registers
  // A worker's own columns are one aligned vector, in both tensors. Otherwise it goes by elements,
  // which serves any layout, width and dilation.
  bool vectors = false;
  bool half_only = false;  // in float32, another instance does as well
  bool is_tight = false;   // only on sm_90 does it fit its cap with batches of the usual size
  Boundary boundary = Boundary::kZeros;
  bool folds_after = true;  // an even size under a stride of 2 needs none, and they add products

  constexpr bool maps() const { return boundary == Boundary::kMapped; }
  constexpr bool folds() const { return boundary == Boundary::kFolded; }
  constexpr int plane_folds() const { return !folds() ? 0 : folds_after ? kFolds : kFolds / 2; }
  constexpr bool has_result() const { return outputs != Outputs::kSums; }
  constexpr bool has_sums() const { return outputs != Outputs::kResult; }
  // Whether it can make dx with a multiplier.
  constexpr bool joins_siblings() const { return !vectors; }
  constexpr int plane_taps() const { return h.taps * w.taps; }
  // Whether windows hold every owned element, so that their sum can serve as the bias gradient.
  constexpr bool sees_own() const {
    return !h.has_gaps() && !w.has_gaps() && h.last() >= h.own() - 1 && w.last() >= w.own() - 1;
  }
  constexpr int register_cap(bool on_sm90) const {
    if (!is_tight || on_sm90) return registers;
    return registers <= 168 ? registers * 4 / 3 : 255;
  }
  // Rows of the window that are in registers together. Weights in shared memory have to be read
  // again for each batch of rows.
  constexpr int batch_rows(bool on_sm90 = true) const {
    if (streams_weights && !has_sums()) return h.window();
    const int cells = folds() ? 24 : is_tight && !on_sm90 ? 21 : 45;
    return ceil_div(h.window(), ceil_div(h.window() * w.window(), cells));
  }
  // Ticks by which copies may run ahead. A long tick covers the latency of memory by itself.
  constexpr int lookahead() const {
    const int products = depth_taps * plane_taps() * h.tile * w.tile * (has_result() + has_sums()) /
                         (h.input_dilation * w.input_dilation * w.stride);
    return products >= 700 ? 1 : products >= 350 ? 2 : kMaxLookahead;
  }
  // Chunks of a tile, of 16 bytes, that each thread can copy without a loop.
  constexpr int source_steps(int element_bytes) const {
    const int columns = w.has_gaps() ? w.taps : w.own();
    return std::min(ceil_div(h.window() * columns * element_bytes, 14), kMaxSteps);
  }
  constexpr int result_steps(int element_bytes) const {
    return std::min(ceil_div(h.tile * w.tile * element_bytes, 16), kMaxSteps);
  }
  // Floats that a filter's weights take in shared memory: planes padded to vectors, and an odd
  // count of vectors in all, so that neighbouring filters fall in different banks.
  constexpr int weight_plane() const { return round_up(plane_taps(), 4); }
  constexpr int weight_pitch() const { return (depth_taps * weight_plane() / 4 | 1) * 4; }
  // Of a worker. An odd count of floats puts neighbours in different banks.
  constexpr int carry_bytes() const { return (h.tile * w.tile | 1) * 4; }
  // Rows of weights that a thread loads at a time.
  constexpr int weight_batch() const { return std::min(ceil_div(depth_taps * h.taps, 7), 4); }
  // Depth taps whose sums a block adds up together, which bounds the scratch.
  constexpr int reduced_taps() const { return std::clamp(50 / plane_taps(), 1, depth_taps); }
  constexpr int reduced_values() const { return reduced_taps() * plane_taps() + 1; }
};

}  // namespace dwconv3d::cuda
