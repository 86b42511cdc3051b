// What the vector kernels do, in terms that need no instruction set. The code in tiled/ is compiled
// once and describes work with these structs; the code in kernels/ is compiled for each set.
//
// Scratch is float32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/kernels/gemm_interface.h"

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
  // If set, scratch skips `gap` floats after every `wrap` phases: the halo between two rows.
  int64_t wrap = 0;
  int64_t gap = 0;

  // The step, if it is one of those with shuffles of their own, or else 0 for transposes.
  int shuffled_step() const {
    return step == phases && wrap == 0 && (step <= 4 || step == 8) ? static_cast<int>(step) : 0;
  }
};

// Taps along one axis whose windows overlap, so that one loaded vector serves them all.
struct Run {
  int64_t window;  // of the first tap, for a strip's first result
  int32_t weight;  // of the first tap
  uint8_t taps;
  // Whether the first and the last vector are padding, which an unpacked window does not hold.
  bool pads_first;
  bool pads_last;
};

// Evenly spaced results along one axis, and the taps that reach data from them.
struct Strip {
  int64_t offset;    // of the first result, in a tensor
  int32_t position;  // and in scratch
  int32_t lanes;     // that exist in the tensor
  int32_t count;
  int32_t first_run;
  int32_t last_run;
};

// Where a sweep finds a strip's inputs or leaves its results. That is the tensor itself if a vector
// is contiguous there, and else scratch.
template <typename Void>
struct Port {
  Void* data = nullptr;
  ptrdiff_t stride = 0;  // from one result of the strip to the next
  DType dtype = DType::kFloat32;
  bool in_tensor = false;
  int32_t lanes = 0;          // that exist in the tensor
  const void* end = nullptr;  // of the tensor
};

constexpr int kPrefetchBatch = 4;

// One strip along the sliding axis, repeated for each line along the other axis of a plane. The
// taps of a result are the product of three lists: the strip's runs, the planes and the line's
// runs.
struct Sweep {
  const void* window = nullptr;  // packed, or else the source tensor
  ptrdiff_t window_pitch = 0;    // from one result of the strip to the next
  float* weights = nullptr;
  ptrdiff_t weight_pitch = 0;   // from one tap of a run to the next
  ptrdiff_t gradients = 0;      // from a weight to the partial sum of its gradient
  const float* bias = nullptr;  // may be null
  Port<const void> inputs;      // x at the results' positions, for the weight gradient
  Port<const void> earlier;     // sums over other planes, in scratch; may be null
  Port<void> results;

  std::span<const Run> runs;
  std::span<const Run> planes;
  std::span<const Strip> lines;
  const Run* line_runs = nullptr;

  // Both counts are multiples of kPrefetchBatch.
  std::span<const uintptr_t> prefetches;
  size_t prefetches_per_line = 0;
};

// What a sweep computes: y or dx, the weight gradient, or both from one pass over the window.
enum class Products : uint8_t { kResults, kGradients, kBoth };

constexpr int kMaxStrip = 16;

struct Sweeps {
  int longest_strip = 0;
  int longest_run = 0;
  std::array<void (*)(const Sweep&), kMaxStrip + 1> by_count{};
};

struct Mover {
  // Reads may overshoot a row, but never `end`.
  void (*pack)(const Transfer&, const void* tensor, const void* end, float* scratch) = nullptr;
  void (*unpack)(const Transfer&, void* tensor, const float* scratch) = nullptr;
};

struct Kernels {
  int lanes = 0;
  bool has_masks = false;                   // without which unpacked sweeps take whole vectors only
  std::array<Sweeps, 3> sweeps{};           // by Products
  std::array<Sweeps, 4> unpacked_sweeps{};  // by DType: results alone, from tensor to tensor
  std::array<Mover, 4> movers{};            // by DType; none for float64

  // Adds to the vector `sum` the vectors of `rows` rows of `length` floats.
  void (*add_rows)(const float* data, int64_t rows, int64_t pitch, int64_t length,
                   float* sum) = nullptr;
  std::array<GemmKernels, 4> gemms{};  // by DType

  const Sweeps& sweeps_for(Products products) const { return sweeps[static_cast<int>(products)]; }
  const Sweeps& sweeps_for(DType dtype) const { return unpacked_sweeps[static_cast<int>(dtype)]; }
  const Mover& mover_for(DType dtype) const { return movers[static_cast<int>(dtype)]; }
  const GemmKernels& gemm_for(DType dtype) const { return gemms[static_cast<int>(dtype)]; }
};

extern const Kernels kAvx512Kernels;  // x86-64 only
extern const Kernels kAvx2Kernels;    // x86-64 only
extern const Kernels kPortableKernels;

}  // namespace dwconv3d::cpu
