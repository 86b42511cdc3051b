// What the tiled family's kernels do, in terms that need no instruction set. The planner is
// compiled once and describes work with these structs; the rest of this folder is compiled for each
// set.
//
// Scratch is float32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/loop.h"

namespace dwconv3d::cpu {

// A copy between a tensor and scratch. Inside the two loops, tensor element `i * step + phase` is
// lane `i % L` of the vector at `i / L * chunk_pitch + phase * phase_pitch`. One description thus
// covers plain rows, polyphase rows, interleaved channels, transposes and broadcasts (step 0).
// Packing sets the missing lanes of a vector to zero.
struct Transfer {
  int64_t offset = 0;    // in the tensor
  int64_t position = 0;  // in scratch
  Loop outer{};
  Loop inner{};
  int64_t lanes = 1;  // the range of i
  int64_t step = 1;
  int64_t phases = 1;
  int64_t last_phases = 1;  // those that the last i has
  int64_t chunk_pitch = 0;
  int64_t phase_pitch = 0;
  // If set, it takes the place of `phase * phase_pitch`, to skip the halo between two rows.
  const int32_t* phase_positions = nullptr;

  // The step, if it is one of those with shuffles of their own, or else 0 for transposes.
  int shuffled_step() const {
    const bool has_shuffles = step == phases && (step <= 4 || step == 6 || step == 8);
    return has_shuffles && phase_positions == nullptr ? static_cast<int>(step) : 0;
  }
};

// From here on, offsets and pitches count bytes.

// Taps along one axis whose windows overlap, so that one loaded vector serves them all.
struct Run {
  int64_t window;  // of the first tap, for a strip's first result
  int64_t weight;  // of the first tap
  uint8_t taps;
  // Whether the first and the last vector are padding, which an unpacked window does not hold.
  bool pads_first = false;
  bool pads_last = false;
  bool ends_list = false;
  uint8_t result = 0;  // of the strip, that a single tap reaches
};

// A tap along the two axes across a strip.
struct CrossTap {
  int64_t window;
  int64_t weight;
};

struct CrossTaps {
  CrossTap* begin = nullptr;
  CrossTap* end = nullptr;
};

// Evenly spaced vectors of results along the sliding axis. Their taps are every pair of a run and a
// cross tap.
struct Strip {
  const Run* runs;  // not empty, unless the cross taps are
  const CrossTaps* cross_taps;
  int64_t window;
  float* weights;
  std::array<int64_t, 2> offsets;  // of the first result, in scratch and in a tensor
  // If positive, so many of the last lanes lie outside the tensor. If negative, so many of the
  // first are also in the vector before, which is how a row ends where there are no masks.
  int32_t edge;
  // At an edge whose padding is not zeros: the same strip, with runs of one tap for one result.
  const Strip* singles = nullptr;
};

// Where a sweep finds a strip's inputs or leaves its results. That is the tensor itself if a vector
// is contiguous there, and else scratch.
template <typename Byte>
struct Port {
  Byte* data = nullptr;
  ptrdiff_t pitch = 0;  // from one result of the strip to the next
  bool in_tensor = false;
  DType dtype = DType::kFloat32;
  const char* end = nullptr;  // of the tensor
};

// Four addresses, which are only hints and may lie outside any tensor.
struct Prefetch {
  uintptr_t first;
  uintptr_t step;
};

// Strips of one length, in one plane of results.
struct Sweep {
  const char* window = nullptr;  // packed, or else the source tensor
  ptrdiff_t window_pitch = 0;    // from one result of the strip to the next
  ptrdiff_t weight_pitch = 0;    // from one tap of a run to the next
  ptrdiff_t gradients = 0;       // from a weight to the partial sum of its gradient
  ptrdiff_t bias = 0;            // from a strip's weights; 0 for none
  Port<const char> inputs;       // x at the results' positions, for the weight gradient
  Port<const char> earlier;      // sums over other planes, in scratch; may be null
  Port<char> results;

  std::span<const Strip> strips;

  // A sweep uses up a few before each strip.
  const Prefetch* prefetches = nullptr;
  const Prefetch* prefetches_end = nullptr;
  ptrdiff_t prefetches_per_strip = 0;
};

// What a sweep computes: y or dx, the weight gradient, or both from one pass over the window.
enum class Products : uint8_t { kResults, kGradients, kBoth };

constexpr int kMaxStrip = 16;

struct Sweeps {
  int longest_strip = 0;
  int longest_run = 0;
  std::array<void (*)(Sweep&), kMaxStrip + 1> by_count{};
};

struct Mover {
  // Reads may overshoot a row, but never `end`.
  void (*pack)(const Transfer&, const void* tensor, const void* end, float* scratch) = nullptr;
  void (*unpack)(const Transfer&, void* tensor, const float* scratch) = nullptr;
};

}  // namespace dwconv3d::cpu
