// The parameters of the march kernel. Offsets and strides are in bytes.
#pragma once

#include "cuda/common/block_order.h"
#include "cuda/common/params.h"

namespace dwconv3d::cuda {

constexpr int kTickBytes = 16;
constexpr int kWidestChunk = 16;

// Every count of threads goes through a SmallDivider.
static_assert(kMaxThreads <= SmallDivider::kMaxDivisor);

// One axis of a tile. In tile t and phase p, cell i is the tensor's element
//   origin + t * step + p + i / run * period + i % run,
// and lies at i / run * run_stride + i % run * stride in shared memory. A run exceeds one cell
// where a stride beyond the kernel leaves gaps, and the period where phases split a dilation.
struct TileAxis {
  int origin;
  int step;
  int cells;
  int size;  // of the tensor
  SmallDivider run;
  int period;
  int run_stride;
  int stride;
  int64_t global_stride;
  bool in_span;          // the axis lies within a span of neighbouring bytes
  SmallDivider threads;  // or else this many threads copy along it
  bool wraps;            // and fill its cells outside the tensor from the other end
};

// How workers lie along the rows or columns of a tile.
struct WorkerAxis {
  int group_stride;  // from one worker to the next of the same phase
  int cell_stride;   // between a worker's own cells
};

// The part of one plane of a tensor that a block keeps in shared memory, and how it is copied.
//
// A team of threads copies each span, a chunk a thread at a time. Each thread then moves on along
// the span or, if `steps_rows`, down the rows. With a `shift_mask`, the tile lies in shared memory
// at its global address modulo 16, so that 16-byte chunks serve any alignment.
struct Tile {
  TileAxis channel;
  TileAxis column;
  TileAxis row;
  int sample_stride;
  int64_t global_sample_stride;
  uint32_t global_plane_stride;
  int planes_apart;  // from a sample to the next that the same worker takes
  Divider share;     // filters for each channel
  int offset;        // within its pipeline stage
  int bytes;
  WorkerAxis worker_rows;
  WorkerAxis worker_columns;

  int chunk_bytes;
  int shift_mask;
  bool ragged;     // spans may start or end inside a chunk
  bool overhangs;  // and so may the whole tensor
  int64_t tensor_bytes;
  SmallDivider team;
  bool steps_rows;
  Divider step_rows;
  int steps;
  uint32_t global_step;
  int shared_step;
};

// The source's tile in the state, where channels and samples lie further apart by these gaps.
struct StateTile {
  int64_t channel_gap;
  int64_t sample_gap;
  int planes_apart;
  int64_t tensor_bytes;
};

// Along H or W; see spec.h. The worker whose first result would be `last` moves back by `shift`,
// and owns the results from `seam` on.
struct PlaneFold {
  int before;  // which fold the first worker has, or -1
  int after;
  int last;
  int shift;
  int seam;
};

// Along H or W. A dilation is split either among a block's workers or into the phases of items.
struct PlaneSplit {
  SmallDivider workers;
  SmallDivider worker_phases;
  Divider item_phases;
  Divider tiles;
};

// Along D. See schedule.cuh.
struct DepthSplit {
  int tap_chunks;
  int chunk_taps;
  Divider parts;
  int part_planes;
  int item_samples;    // that a worker takes one after another
  int worker_samples;  // the same over all items
  Divider period;      // ticks from one sample to the next
  Divider stride;
  Divider input_dilation;
  Divider dilation;
  int stride_pattern;  // a bit at every multiple of the stride
};

// Where the bias gradient comes from.
struct BiasSum {
  int tap_chunk;    // -1 for none
  int source_taps;  // a source plane joins when it meets one of these depth taps; 0 for the partner
};

// A block owns a group of filters and a chunk of depth taps, and works through the items
// slot, slot + slots, ... An item is one tile of the plane, over a part of the depth, in some
// samples.
struct MarchParams {
  Correlation map;  // along D, a padding other than zeros counts as part of the tensor
  Tile source;
  Tile result;  // and the partner

  // A worker's index has these coordinates, fastest first: sibling, inner filter, column, row,
  // outer filter, sample. Siblings are the filters that add to one result, as for dx with a
  // multiplier. They take a power of two of a warp's lanes, and the other two filter coordinates
  // count their sets.
  int siblings;
  int sibling_bits;
  SmallDivider inner_filters;
  PlaneSplit w;
  PlaneSplit h;
  SmallDivider outer_filters;
  int samples;
  int filters;

  DepthSplit depth;
  BlockOrder order;
  int groups;
  int slots;
  int items;
  BiasSum bias;
  Reduction reduction;
  bool unrolled_copies;  // the spec's chunks and steps serve

  // Shared memory starts with a ring of lookahead + 1 input stages. Each holds a row of zeros,
  // a source tile and a partner tile. Two result stages follow.
  int lookahead;
  int input_bytes;
  int results;
  int partner_offset;  // of the partner's stage within an input stage
  int weights;
  int ticks;

  // Only for instances with another boundary than zeros.
  PaddedAxis planes;  // of the source, or if they are folded of the result
  StateTile state;
  PlaneFold folds[2];
  int carry;  // in shared memory, where a worker's results wait for the plane that they repeat
};

// In two halves, which compile side by side. `instance` counts into specs::kList.
template <typename T, bool kSums>
void launch_march(int instance, const MarchParams& params, const Call& call);

}  // namespace dwconv3d::cuda
