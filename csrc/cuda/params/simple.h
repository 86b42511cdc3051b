// The parameters of the wide, flat, pointwise and finishing kernels.
#pragma once

#include "cuda/params/common.h"

namespace dwconv3d::cuda {

// One axis of the wide kernel, which computes out[o] = sum over t of
//   factor[t] * source[(o * out_step + t * tap_step - pad) / input_dilation].
// Taken out_phases and tap_phases apart, outputs and taps both walk the source in equal steps.
// When upsampling, only one phase of the taps meets each phase of the outputs.
struct WideAxis {
  int sources;
  int outputs;
  int taps;
  int out_step;
  int tap_step;
  int pad;
  int input_dilation;
  int out_phases;
  int tap_phases;
  int out_tile;
  int tap_tile;
  int out_tiles;
  int tap_tiles;
};

constexpr int kWideTile = 4;  // a thread's outputs along H and W
constexpr int kWideRegisters = 168;

// For a result, the factors are the weights. For sums they are the partner, and the outputs are
// the weight's taps. Offsets into shared memory are in bytes.
struct WideParams {
  Correlation map;
  WideAxis axes[3];
  int slots;
  int pitch;
  int tile_pitch;  // between the rows of two threads
  int plane_pitch;
  int factor_pitch;
  int factors;
};

constexpr int kFlatSide = 7;
constexpr int kFlatCells = kFlatSide * kFlatSide;
constexpr int flat_registers(bool sums) { return sums ? 255 : 128; }

// A block takes the samples slot, slot + slots, ...
struct FlatParams {
  Correlation map;
  int filters;  // in a block
  int slots;
  int stage_bytes;
  int weights;  // their offset in shared memory
  Reduction reduction;
};

constexpr int kPointwiseWidths[] = {1, 4, 8};  // the largest multiplier of each instance
constexpr int kPointwiseWidthCount = sizeof(kPointwiseWidths) / sizeof(int);
constexpr int kQuad = 4;  // positions that a thread takes at a time
constexpr int pointwise_registers(int width, bool backward) {
  return width > 4 ? 168 : width == 1 ? 64 : backward ? 96 : 80;
}

// The narrow tensor has `channels`, the wide one `multiplier` times as many. Channels-last tensors
// count as one long sample.
struct PointwiseParams {
  int64_t samples;
  int64_t positions;
  int channels;
  int multiplier;
  int lanes;  // channels in a block
  int ranks;  // threads on each of them
  int slots;
  Reduction reduction;
  bool vectors;
  bool float_parameters;
};

constexpr int kFinishBatch = 8;  // slots that a thread loads at a time

// dw or db.
struct FinishPart {
  int count;
  int slots;
  int column_bits;  // a block has 2^column_bits of its elements
  int blocks;
};

struct FinishParams {
  int kernel[3];
  int first[3];  // the taps that slots hold; the others only ever meet padding
  int count[3];
  bool cropped;  // there are such others
  FinishPart weight;
  FinishPart bias;
  bool float_parameters;
};

}  // namespace dwconv3d::cuda
