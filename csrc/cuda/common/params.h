// What planners and kernels agree on, whatever the kernel family. Plain C++.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/pass.h"

namespace dwconv3d::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 256;
constexpr int kSectorBytes = 32;                // the unit of traffic with L2
constexpr int kLineBytes = 128;                 // what L1 or shared memory serves at a time
constexpr int kDefaultSharedBytes = 48 * 1024;  // what a block gets without opting in

// Terms in one float32 sum. Equal terms, the worst case, then lose at most 1.7e-5.
constexpr int kMaxChain = 768;

using AxisMap = PassAxis<int>;

// An activation tensor. Filter f uses channel f / share.
struct View : Strides {
  int share;

  DWCONV3D_HOST_DEVICE int64_t origin(int64_t n, int filter) const {
    return n * sample + filter / share * channel;
  }
};

// Where a tap lies in the weight, which a pass may walk backwards or only in part.
struct TapOrder {
  int per_filter;
  int origin;
  int stride[3];

  DWCONV3D_HOST_DEVICE int at(int filter, int d, int h, int w) const {
    return filter * per_filter + origin + d * stride[0] + h * stride[1] + w * stride[2];
  }
};

struct Correlation {
  int64_t batch;
  int filters;
  AxisMap axes[3];
  View source;
  View result;
  TapOrder order;
  DType dtype;
  bool channels_last;
  bool float_parameters;  // weight and bias are float32 beside a 16-bit dtype

  constexpr bool has_state() const { return axes[0].mode == PaddingMode::kState; }
  constexpr bool maps_sources() const {
    return axes[0].maps_sources() || axes[1].maps_sources() || axes[2].maps_sources();
  }
  constexpr bool folds() const { return axes[0].folds || axes[1].folds || axes[2].folds; }
  // Only the strides that step over the depth differ from the source's.
  constexpr View state() const {
    View view = source;
    view.sample = source.sample / axes[0].sources * axes[0].pad;
    if (!channels_last) view.channel = source.channel / axes[0].sources * axes[0].pad;
    return view;
  }
};

// What an instance can do at the ends of an axis, beside reading zeros: read the sources that the
// padding stands for, the state's included; or fold the results outside into those within.
enum class Boundary : uint8_t { kZeros, kMapped, kFolded };

enum class Outputs : uint8_t { kResult, kSums, kBoth };

// The memory of one launch; what it does not use is null. The partner has the result's shape, and
// a tap's gradient is the sum of partner * source. Blocks leave their sums in slots, each shaped
// like the weight or the bias, in float32 (float64 for float64 tensors).
struct Buffers {
  const void* source = nullptr;
  const void* partner = nullptr;
  const void* weight = nullptr;
  const void* bias = nullptr;
  void* result = nullptr;
  void* weight_sums = nullptr;
  void* bias_sums = nullptr;
  const void* state = nullptr;  // the source's planes before its first
};

// How a block adds up its workers' sums. In its scratch, rank r of filter f has the row
// f * filter_pitch + r. Both pitches are odd, so that a warp's accesses fall in different banks.
constexpr int kTeamValues = 4;  // that a team of threads adds up together
constexpr int kRankBatch = 4;   // and the terms of each that a thread loads at a time
DWCONV3D_HOST_DEVICE constexpr int scratch_row_bytes(int values) { return (values | 1) * 4; }

struct Reduction {
  int ranks;
  int filter_pitch;
  int scratch_bytes;
  int team_bits;  // a team has 2^team_bits threads
  int totals;     // where sums wait between a block's items
  // A block that owns whole filters stores dw and db themselves, in place of a slot.
  bool is_final;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
};

// Where launches go.
struct Queue {
  void* stream;
  int device;
  int shared_limit;  // the most shared memory that a block may opt in to
};

struct Call {
  Grid grid;
  Buffers buffers;
  Queue queue;
};

}  // namespace dwconv3d::cuda
