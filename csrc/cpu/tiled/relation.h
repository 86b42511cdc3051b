// One axis of a pass, and its division into tiles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "core/pass.h"

namespace dwconv3d::cpu::tiled {

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool contains(int64_t i) const { return begin <= i && i < end; }
  bool operator==(const Interval&) const = default;
};

// A cropped axis.
struct Relation : PassAxis<int64_t> {
  int64_t tap_pitch = 1;  // between neighbouring elements of this axis in a filter
  // A dilated axis without a stride can be taken as this many interleaved undilated ones.
  int64_t lattices = 1;
  int64_t folded_taps = 0;  // of all its results

  // A stride above the kernel's span skips sources.
  double share_read() const {
    return std::min(1.0, static_cast<double>(span()) / static_cast<double>(stride));
  }
  // Of one result. A dilation that shares a factor with the input's gathers them in fewer phases.
  int64_t most_taps() const {
    return ceil_div(taps, input_dilation / std::gcd(dilation, input_dilation));
  }
  // Results that no tap reaches, as for dx under a stride beyond the kernel.
  bool has_gaps() const { return span() < input_dilation && !folds; }
  int64_t weight_index(int64_t tap) const { return (first_tap + tap * tap_step) * tap_pitch; }

  // Calls use(result, tap, source) for each product of a result outside the tensor, with the result
  // that it is folded into.
  template <typename Use>
  void for_folded_taps(Use use) const {
    for (int64_t i = -folded_before(); i < folded_after(); ++i) {
      const int64_t outside = i < 0 ? i : results + i;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t fine = outside + tap * dilation - pad, source = fine / input_dilation;
        if (fine >= 0 && fine % input_dilation == 0 && source < sources)
          use(element_behind(outside, results, mode), tap, source);
      }
    }
  }
};

// Turns the dilation into lattices, if that leaves each lattice a result.
void split_into_lattices(Relation& relation);

// A tile along one axis. Its results count from 0, and so do the cells of its window of sources.
struct Window {
  int64_t results = 0;
  int64_t cells = 0;
  int64_t shift = 0;  // minus the relation's pad, in these coordinates
  Interval data{};    // the cells that are not zeros
  Interval inner{};   // those of them that lie in the tensor
  Interval owned{};   // and that this tile alone adds to the bias gradient
  // A tile that meets other padding than zeros knows where it lies. The others can share tables.
  bool is_at_edge = false;
  int64_t first_result = 0;
  int64_t first_source = 0;

  bool operator==(const Window&) const = default;
};

struct Segment {
  Window window;
  int64_t first_result = 0;  // in the tensors, where a window's steps are `lattices` long
  int64_t first_source = 0;
};

struct Tiling {
  Relation relation;
  int64_t lanes = 1;  // results in a vector; above 1 only along W
  int64_t tile = 1;   // a multiple of `unit()`, unless one tile holds everything
  bool owns_sources = false;

  int64_t unit() const { return lanes * relation.input_dilation; }
  int64_t lattice_results() const;
  int64_t segments() const;
  Segment segment(int64_t index) const;
  int64_t most_cells() const;
  bool is_gap(const Window& window, int64_t result) const;
  // The cell that another repeats, which may lie beyond the window.
  int64_t cell_behind(const Window& window, int64_t cell) const {
    if (window.inner.contains(cell) || !relation.maps_sources()) return cell;
    return relation.source_behind(window.first_source + cell) - window.first_source;
  }

  // Chooses tiles of about equal size, as few as keep them within `limit` results or one unit.
  void limit_tile(int64_t limit);
};

}  // namespace dwconv3d::cpu::tiled
