// The parameters of the resident kernel, and its instances. Pitches in shared memory are in bytes.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/common/params.h"
#include "cuda/common/stencil_axis.h"

namespace dwconv3d::cuda {

// Each is the W axis of an instance, whose tile is a whole row. It serves shorter rows, and any
// filter whose taps fall on its own.
constexpr StencilAxis kResidentRows[] = {
    unit(7, 4), unit(5, 8), unit(7, 8), unit(15, 8), unit(5, 16), unit(19, 16), upsampled(5, 2, 16),
};
constexpr int kResidentRowCount = sizeof(kResidentRows) / sizeof(StencilAxis);
// In a longer row of taps, those that the filter lacks are worth a branch.
constexpr int kDenseTaps = 7;
constexpr int kResidentThreads = 512;  // at most
constexpr int resident_registers(const StencilAxis& w) {
  return w.taps > 15 ? 128 : w.tile > 8 ? 96 : w.taps > kDenseTaps ? 80 : 72;
}
// Of a vector in global memory, for an instance's rows of `cells`.
constexpr int resident_vector_cells(int cells, int element_bytes) {
  return cells * element_bytes < 16 ? cells : 16 / element_bytes;
}

// The rows of a block's part of a tensor. In shared memory they are float32, in chunks of four
// cells, as [chunk][filter][sample][plane][row].
struct ResidentTensor {
  Divider height;
  Divider depth;
  int rows;  // of the block
  int offset;
  int sample_pitch;
  int filter_pitch;
  int chunk_pitch;
  bool vectors;  // its rows in global memory are whole, aligned vectors
};

// A block's index is its tile of the filters, and then of the samples, which is also its slot.
struct ResidentParams {
  Correlation map;
  Divider filter_tiles;
  int filters;
  Divider inner_filters;  // that lanes take in turn: 1 in NCDHW
  Divider samples;
  ResidentTensor source;
  ResidentTensor result;  // and the partner
  int loads;              // the most rows of those or of the weight
  Divider strides[2];     // of D and H
  Divider dilations[2];
  int input_dilation_bits[2];

  // Shared memory starts with the rows of taps, as [filter][depth tap][row].
  Divider tap_rows;
  Divider depth_taps;
  uint32_t tap_mask;  // the instance's taps that the filter has

  // A team of 2^team_bits lanes makes a row of dw. Its first 2^row_bits lanes take neighbouring
  // rows of the partner, and the next ones the next sample.
  int team_bits;
  int row_bits;

  // A warp takes jobs in turn: rows of dw, then rows of the result, then the db of a filter.
  int result_jobs;
  int bias_jobs;  // the first of each kind
  int jobs;
  bool partner_is_dy;
  Reduction reduction;
};

template <typename T>
void launch_resident(int instance, const ResidentParams& params, const Call& call);

}  // namespace dwconv3d::cuda
