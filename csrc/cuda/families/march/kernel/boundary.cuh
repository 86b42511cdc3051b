// Where a worker stands along H or W, if the padding is not zeros.
#pragma once

#include "cuda/families/march/kernel/item.cuh"
#include "cuda/families/march/specs.h"

namespace dwconv3d::cuda {

// The tile's cell that holds what lies at `index` of the source, or -1 for a zero. `corner` is the
// element at the tile's first cell.
DWCONV3D_INLINE int mapped_cell(const TileAxis& tile, PaddingMode mode, int corner, int index) {
  const int element = element_behind(index, tile.size, mode);
  const int cell = (tile.wraps ? index : element) - corner;
  return within(element, tile.size) && within(cell, tile.cells) ? cell : -1;
}

// See spec.h.
template <int kCount>
struct FoldingWorker {
  int shift = 0;
  int first = 0;  // the results that it owns
  int end = 0;
  float folds[kFolds] = {};  // 1 for those that it has

  FoldingWorker() = default;

  // Its tile would start at result `origin`.
  DWCONV3D_INLINE FoldingWorker(const PlaneFold& fold, int origin, int results) {
    const bool is_last = kCount == kFolds && origin == fold.last;
    shift = is_last ? fold.shift : 0;
    first = is_last ? fold.seam : 0;
    end = is_last ? results : fold.seam;
#pragma unroll
    for (int i = 0; i < kFolds; ++i) {
      const bool has = (origin == 0 && fold.before == i) || (is_last && fold.after == i);
      folds[i] = as_float(opaque(has ? as_word(1.0F) : 0));
    }
  }

  DWCONV3D_INLINE bool owns(int result) const { return result >= first && result < end; }

  // What a tap of result i multiplies, given cell(index). A fold that the worker does not have adds
  // zero times a cell of the result's own window, which cannot spread a NaN.
  template <typename Cell>
  DWCONV3D_INLINE float operand(const StencilAxis& axis, int i, int tap, Cell cell) const {
    const int fold = fold_at(axis, i, tap, kCount);
    if (fold < 0) return cell(axis.cell(i, tap));
    const float added = cell(folded_cell(axis, tap));
    if (!axis.meets(i, tap)) return folds[fold] * added;
    return multiply_add(folds[fold], added, cell(axis.cell(i, tap)));
  }
};

// The last cell of the window that a tap of result i needs, or -1 if it has no product.
DWCONV3D_INLINE constexpr int last_cell(const StencilAxis& axis, int i, int tap, int folds) {
  return larger(axis.meets(i, tap) ? axis.cell(i, tap) : -1,
                fold_at(axis, i, tap, folds) >= 0 ? folded_cell(axis, tap) : -1);
}

}  // namespace dwconv3d::cuda
