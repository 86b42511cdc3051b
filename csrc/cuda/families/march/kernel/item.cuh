// Which part of the problem a block, and each of its workers, has at a time.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/families/march/params.h"

namespace dwconv3d::cuda {

// What a block keeps for all its items.
struct Assignment {
  int first_filter;
  int filters;
  int tap_chunk;
  int slot;

  DWCONV3D_INLINE Assignment(const MarchParams& p, int block) {
    const BlockOrder::Place place = p.order.of(block);
    first_filter = place.group * p.filters;
    filters = smaller(p.filters, p.map.filters - first_filter);
    tap_chunk = place.tap_part;
    slot = place.slot;
  }
};

struct Item {
  int phase[3] = {};
  int tile_w;
  int tile_h;
  int depth_part;
  int sample_part;

  DWCONV3D_INLINE Item(const MarchParams& p, int index) {
    if (p.w.item_phases.value * p.h.item_phases.value * p.depth.dilation.value > 1) {
      phase[2] = p.w.item_phases.split(index);
      phase[1] = p.h.item_phases.split(index);
      phase[0] = p.depth.dilation.split(index);
    }
    tile_w = p.w.tiles.split(index);
    tile_h = p.h.tiles.split(index);
    depth_part = p.depth.parts.split(index);
    sample_part = index;
  }
};

// The tensor's element at a tile's first cell. It may lie in the padding.
struct Corner {
  int channel;
  int row;
  int column;

  DWCONV3D_INLINE Corner(const Tile& tile, const Assignment& job, const Item& item)
      : channel(tile.share.quotient(job.first_filter)),
        row(tile.row.origin + item.tile_h * tile.row.step + item.phase[1]),
        column(tile.column.origin + item.tile_w * tile.column.step + item.phase[2]) {}
};

DWCONV3D_INLINE int sibling_of(const MarchParams& p, int worker) {
  return worker & ((1 << p.sibling_bits) - 1);
}

// A worker's place in its block.
struct Place {
  int filter;
  int sample;
  int rank;  // among the workers of its filter
  int row_group;
  int row_phase;
  int column_group;
  int column_phase;
  bool busy;

  DWCONV3D_INLINE Place(const MarchParams& p, const Assignment& job, int worker) {
    const int sibling = sibling_of(p, worker);
    worker >>= p.sibling_bits;
    filter = p.inner_filters.split(worker);
    column_group = p.w.workers.split(worker);
    row_group = p.h.workers.split(worker);
    filter += p.outer_filters.split(worker);
    filter = filter * p.siblings + smaller(sibling, p.siblings - 1);
    busy = worker < p.samples && filter < job.filters && sibling < p.siblings;
    // Idle workers read what the first sample's do, and store nothing.
    sample = busy ? worker : 0;
    rank = (sample * p.h.workers.value + row_group) * p.w.workers.value + column_group;
    column_phase = p.w.worker_phases.split(column_group);
    row_phase = p.h.worker_phases.split(row_group);
  }

  // Of its channel's part of a tile, within a pipeline stage.
  DWCONV3D_INLINE int channel_offset(const Tile& tile) const {
    return tile.offset + sample * tile.sample_stride +
           tile.share.quotient(filter) * tile.channel.stride;
  }

  // Of its first cell.
  DWCONV3D_INLINE int offset(const Tile& tile) const {
    return channel_offset(tile) + row_group * tile.worker_rows.group_stride +
           row_phase * tile.row.stride + column_group * tile.worker_columns.group_stride +
           column_phase * tile.column.stride;
  }
};

// The pipeline stages that a tick works on, with their tiles' shifts.
struct Stages {
  int source;
  int partner;
  int result;
};

}  // namespace dwconv3d::cuda
