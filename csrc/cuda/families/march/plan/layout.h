// Lays out the march kernel's tiles in shared memory, and shares their copies among threads.
#pragma once

#include <bit>

#include "cuda/families/march/params.h"
#include "cuda/families/march/specs.h"

namespace dwconv3d::cuda {

// Workers along H or W: `groups` of one for each of the dilation's phases that a block has.
struct AxisShape {
  int groups = 1;
  int phases = 1;
  int tiles = 1;

  int workers() const { return groups * phases; }
  bool operator==(const AxisShape&) const = default;
};

// A block's workers.
struct BlockShape {
  int filters = 1;
  int samples = 1;
  AxisShape h;
  AxisShape w;
  int siblings = 1;           // of the filters, that add to one result
  int least_threads = kWarp;  // a large tile may need more threads to copy it than it has workers

  int sibling_lanes() const { return static_cast<int>(std::bit_ceil<unsigned>(siblings)); }
  int ranks() const { return samples * h.workers() * w.workers(); }
  int workers() const { return filters / siblings * sibling_lanes() * ranks(); }
  int threads() const { return std::max(round_up(workers(), kWarp), least_threads); }
  bool operator==(const BlockShape&) const = default;
};

// Wavefronts of shared memory for one access of a warp to each tile, on average.
struct BankConflicts {
  double source = 1;
  double result = 1;
};

// Workers that an axis of the plane needs in one phase of its dilation.
int workers_needed(const StencilAxis& axis, const AxisMap& map);

// Whether workers' own columns are aligned vectors that tile the rows of both tensors.
bool has_whole_vectors(const StencilAxis& axis, const Correlation& map, int alignment);

// Sets the workers' digits and both tiles, given p.map. Fails if the block has too few threads to
// copy a tile, the tile is absurdly large, or it lacks cells that its padding repeats.
bool fit_tiles(const Spec& spec, const BlockShape& shape, int alignment, MarchParams& p);

// Pads the tiles' strides to spread a warp's workers over the banks.
BankConflicts spread_over_banks(MarchParams& p);

// Places everything but the ticks, whose offset it returns.
int map_shared_memory(const Spec& spec, int threads, bool several_rounds, MarchParams& p);

}  // namespace dwconv3d::cuda
