// The parameters of the mma kernel. Strides in tensors and pitches in shared memory are in bytes.
#pragma once

#include "cuda/common/block_order.h"
#include "cuda/common/params.h"

namespace dwconv3d::cuda {

// In tile t and phase p of a dilation, cell i is the tensor's element
//   origin + t * step + p + i * dilation.
// Cells from `first` to `end` are copied; the others stay zeros.
struct MmaAxis {
  int origin;
  int step;
  int size;  // of the tensor
  int first;
  int end;
  int stride;  // in the tensor
};

// Index i outside an axis stands for element `slope * i + before`, or `+ after`.
struct MmaPadding {
  int slope;
  int before;
  int after;
};

// A box of one plane in shared memory, as [group][sample][row][column][channel of the group].
struct MmaTile {
  MmaAxis axes[3];
  int plane_step;  // between the planes of an item
  int planes;      // from the start of an item to the start of the next
  Divider share;
  int channel_stride;
  int64_t sample_stride;

  // The threads that copy it, and the steps from one of a thread's rows or pieces to the next.
  int piece_bytes;
  int piece_cells;  // along W
  SmallDivider column_threads;
  SmallDivider row_threads;
  int step_rows;
  int piece_columns;
  int step_pitch;
  int piece_pitch;

  int row_pitch;
  int line_pitch;  // of the rows that a line owns
  int sample_pitch;
  int group_pitch;
  int bytes;
};

// A block owns some groups of filters and a tile of the columns, and works through a run of items.
// An item is a tile of the rows over a part of the depth, in some samples side by side.
struct MmaParams {
  Correlation map;  // the task's, but simplified: its axes may have other strides and places
  MmaTile source;
  MmaTile result;  // and the partner

  BlockOrder order;
  int filter_tiles;
  int tap_tiles;

  // A slot's index has these coordinates, fastest first, and then the run of items.
  Divider phases[3];
  Divider tiles[3];  // only that along W; the others belong to an item's index
  int run;
  int items;

  // A warp's index has these, fastest first, and then its lines.
  SmallDivider groups;
  SmallDivider column_warps;
  int group_bits;             // a group has 2^group_bits filters
  SmallDivider inner_groups;  // 1 in NCDHW
  SmallDivider samples;
  SmallDivider lines;  // of a sample

  int pieces;      // of a row, for each thread
  int band_shift;  // the tap that joins a window's first column to its first result

  // The bias gradient sums the partner, or else these planes and rows of each window.
  bool sums_bias;
  int own_plane;
  int own_planes;
  int own_row;
  Reduction reduction;

  // Shared memory starts with a ring of lookahead + 1 stages, each a source and a partner tile. Two
  // result tiles and the bands follow.
  int stage_bytes;
  int results;
  int bands;

  // Only for instances with another boundary than zeros.
  MmaPadding padding[3];
  int edge_cell;    // of a row's first piece, that the column before it repeats; or -1
  int channel_gap;  // by which channels lie further apart in the state than in the source
  int64_t sample_gap;
};

template <typename T>
void launch_mma(int instance, const MmaParams& params, const Call& call);

}  // namespace dwconv3d::cuda
