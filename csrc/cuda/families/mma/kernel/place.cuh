// Which part of the problem a block, and each of its warps, has.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/families/mma/params.h"
#include "cuda/families/mma/specs.h"

namespace dwconv3d::cuda {

struct MmaBlock {
  int first_filter;
  int filters;
  int tap_tile;
  int slot;
  int phase[3] = {};
  int column_tile;
  int first_item;
  int end_item;

  DWCONV3D_INLINE explicit MmaBlock(const MmaParams& p) {
    const BlockOrder::Place place = p.order.of(block_index());
    const int most = p.groups.value << p.group_bits;
    first_filter = place.group * most;
    filters = smaller(most, p.map.filters - first_filter);
    tap_tile = place.tap_part;
    slot = place.slot;
    int run = slot;
    if (p.phases[0].value * p.phases[1].value * p.phases[2].value > 1) [[unlikely]] {
#pragma unroll
      for (int a = 2; a >= 0; --a) phase[a] = p.phases[a].split(run);
    }
    column_tile = p.tiles[2].split(run);
    first_item = run * p.run;
    end_item = smaller(first_item + p.run, p.items);
  }

  // The tensor's element at the first cell of a tile along axis a. It may lie in the padding.
  DWCONV3D_INLINE int corner(const MmaTile& tile, int a, int index) const {
    return tile.axes[a].origin + index * tile.axes[a].step + phase[a];
  }
};

struct MmaItem {
  int row_tile;
  int part;
  int sample;

  DWCONV3D_INLINE MmaItem(const MmaParams& p, int index) {
    row_tile = p.tiles[1].split(index);
    part = p.tiles[0].split(index);
    sample = index * p.samples.value;
  }
};

// An epilogue makes one afresh from an opaque index, which keeps it out of the main loop's
// registers.
struct MmaWarp {
  int group;
  int column;  // among the warps side by side
  int first_line;
  int rank;  // among the warps of its group
  int lane;

  DWCONV3D_INLINE MmaWarp(const MmaParams& p, int thread) : rank(thread >> 5), lane(thread & 31) {
    group = p.groups.split(rank);
    first_line = rank;
    column = p.column_warps.split(first_line);
    first_line *= kLines;
  }

  // In an mma fragment, a lane holds this row (and that + 8), and this column and the next (and
  // those + 8). The second operand is held transposed.
  DWCONV3D_INLINE int fragment_row() const { return lane >> 2; }
  DWCONV3D_INLINE int fragment_column() const { return 2 * (lane & 3); }

  // Of one of its lines in a tile where it has `chunks` to itself.
  DWCONV3D_INLINE int offset(const MmaParams& p, const MmaTile& tile, int line, int chunks) const {
    int sample = first_line + line;
    line = p.lines.split(sample);
    return group * tile.group_pitch + sample * tile.sample_pitch + line * tile.line_pitch +
           column * chunks * kChunkBytes;
  }
};

// In a tile whose lines own kRows rows each.
template <int kRows>
DWCONV3D_INLINE int row_offset(const MmaTile& tile, unsigned row) {
  return static_cast<int>(row / kRows * tile.line_pitch + row % kRows * tile.row_pitch);
}

}  // namespace dwconv3d::cuda
