// How a pass is cut into tasks and laid out in scratch. A plan depends on the problem and the
// processor, never on the thread count, and it fixes the order of every sum.
#pragma once

#include <array>
#include <optional>

#include "core/description.h"
#include "cpu/kernels.h"
#include "cpu/tiled/relation.h"

namespace dwconv3d::cpu::tiled {

constexpr int64_t kFloatBytes = 4, kFloatsPerKiB = 256;
constexpr int kD = 0, kH = 1, kW = 2;
// A result is a float32 sum of its sweeps' float32 sums; this bounds the length of both.
constexpr int64_t kMaxTerms = 1024;

// No mask means the forward pass.
using Pass = std::optional<GradientMask>;

// What the lanes of a vector hold.
enum class Family : uint8_t {
  kRows,   // neighbours along W, of one channel
  kLanes,  // neighbouring channels, at one position
};

// The source or the result: its tensor's strides, and the scratch for one depth plane of a tile. A
// member is one channel in the rows family, and one vector of channels in the lanes family. Rows
// lie as [H][phase of W][member][W], lanes as [member][H][W][lane].
struct Side {
  int64_t multiplier = 1;  // this tensor's channels for each of the input's
  Strides strides{};
  int64_t plane_stride = 0;  // along D within a lattice

  int64_t phases = 1;  // into which rows are split, so that a strided row is dense
  int64_t column_pitch = 0;
  int64_t phase_pitch = 0;
  int64_t row_pitch = 0;
  int64_t member_pitch = 0;
  int64_t plane_pitch = 0;

  int64_t column(int64_t w) const {
    return phases == 1 ? w * column_pitch : w % phases * phase_pitch + w / phases;
  }
};

// How strips cover an axis.
struct Walk {
  int64_t longest_strip = 1;
  int64_t longest_run = 1;
  int64_t phases = 1;    // results before the second of the first strip, in vectors
  int64_t tap_step = 1;  // between the taps of a run
};

struct Plan {
  const Kernels* kernels = nullptr;
  Problem problem{};
  Pass pass{};
  Family family = Family::kRows;
  std::array<Tiling, 3> axes{};
  int slide = kH;  // the axis of the strips; the other of H and W is that of the lines
  Walk walk{};

  int64_t group_channels = 1;  // input channels that a task handles together
  int64_t members = 1;         // of a whole group, on the input's side
  Side source{};
  Side result{};
  Strides state_strides{};
  int64_t ring = 1;          // source planes in scratch
  int64_t filter_pitch = 0;  // a vector for each tap, then one for the bias
  int64_t planes_per_sweep = 1;
  int64_t bands = 1;  // sweeps that share a plane's taps, where those are too many for one sum
  bool prefetches = false;
  bool packed = true;           // sources pass through the ring
  bool along_channels = false;  // unpacked strips, in place of the sliding axis
  bool staged = false;          // results and inputs pass through scratch, to be shuffled

  int64_t groups = 1;
  int64_t tiles = 1;  // of each group, over all samples
  int64_t parts = 1;  // tasks for each group

  bool has_results() const { return !pass || pass->input; }
  bool has_weight_gradient() const { return pass && pass->weight; }
  bool has_bias_gradient() const { return pass && pass->bias; }
  bool has_gradients() const { return has_weight_gradient() || has_bias_gradient(); }
  // Gaps in dx are zeros, which need no sweep.
  bool skips_gaps() const {
    return pass && (axes[kH].relation.has_gaps() || axes[kW].relation.has_gaps());
  }
  bool has_one_sweep() const {
    const Relation& d = axes[kD].relation;
    return bands == 1 && (d.taps + d.folded_taps) * source.multiplier <= planes_per_sweep;
  }
  bool has_state() const { return axes[kD].relation.mode == PaddingMode::kState; }
  Side state() const {
    Side side = source;
    side.strides = state_strides;
    return side;
  }
  // Where a vector lies along W, a folded tap has a vector of its own at the end of each row of
  // sources: zeros, but for the lanes that it reaches. The last two vectors may overlap.
  int64_t folded_vectors() const {
    return family == Family::kRows ? 2 * axes[kW].relation.folded_taps : 0;
  }
  Products products() const;
  const Sweeps& sweeps() const {
    if (along_channels) return kernels->channel_sweeps[static_cast<int>(problem.dtype)];
    return packed ? kernels->sweeps_for(products()) : kernels->sweeps_for(problem.dtype);
  }

  int64_t lanes() const { return kernels->lanes; }
  int64_t member_channels() const { return family == Family::kLanes ? lanes() : 1; }
  int64_t filter_floats() const { return members * problem.multiplier * filter_pitch; }
  // The weights, and two levels of gradient sums.
  int64_t parameter_floats() const { return (has_gradients() ? 3 : 1) * filter_floats(); }
  // A task's share of dw and db: as in scratch for lanes, and summed over the lanes for rows.
  int64_t summary_floats() const;
  int64_t scratch_floats() const;
};

// Tests change these to reach, on small problems, what only large ones would.
struct Limits {
  std::optional<Family> family;        // or the cheaper one
  std::optional<bool> packed;          // false is only a wish
  std::optional<bool> along_channels;  // and so is true
  int64_t tile_extent = 256;           // vectors along any axis
  double task_cycles = 50000;          // below which a task's set-up shows
  int64_t cached_bytes = 2 << 20;      // tensors this small gain nothing from prefetches
  int64_t sweep_taps = kMaxTerms;
};

std::optional<Plan> make_plan(const Problem& problem, const Pass& pass, const Kernels& kernels,
                              const Limits& limits = {});

// Why there is none.
const char* refusal(const Problem& problem, const Pass& pass);

LaunchDescription describe(const Plan& plan);

}  // namespace dwconv3d::cpu::tiled
