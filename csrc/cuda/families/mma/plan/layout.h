// Lays out the mma kernel's tiles for a shape of block, and counts what that asks of an SM.
#pragma once

#include "cuda/families/mma/params.h"
#include "cuda/families/mma/spec.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {

// A block's warps.
struct MmaShape {
  int groups;
  int column_warps;
  int line_warps;

  int threads() const { return groups * column_warps * line_warps * kWarp; }
};

// Sets what no shape changes, for groups of 2^group_bits filters. False if the band of a strip does
// not fit its window, or the tensors do not divide into such groups.
bool place_band(const MmaSpec& spec, const Task& task, int group_bits, MmaParams& p);

int column_warps_needed(const MmaSpec& spec, const MmaParams& p);
int lines_needed(const MmaSpec& spec, const MmaParams& p);

// Sets both tiles, but for their depth. False if the block has too few threads to copy a row.
bool fit_tiles(const MmaSpec& spec, const MmaShape& shape, MmaParams& p);

// Cuts the depth into about that many parts.
void split_depth(const MmaSpec& spec, int parts, MmaParams& p);

// Returns the bytes that a block needs.
int map_shared_memory(const MmaSpec& spec, int threads, MmaParams& p);

// Whether the launch can sum the source as db: each of its elements must have one owner.
bool own_source(const MmaSpec& spec, MmaParams& p);

Demand block_demand(const MmaSpec& spec, const MmaParams& p, int threads);

}  // namespace dwconv3d::cuda
