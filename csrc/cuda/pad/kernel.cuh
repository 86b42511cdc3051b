// Makes a padded copy of x, or folds a padded dx, where no family reads through the padding.
//
// A team of threads owns a row of the result at a time. Its members spread over the channels, in
// NDHWC, and then along W, so that no element needs a division.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/pad/params.h"

namespace dwconv3d::cuda {

struct PadParams {
  PaddedCopy copy;
  int64_t rows;  // of the result
  int inner_bits;
  int team_bits;
};

// Its repeats are added in float64, in a fixed order, and rounded once.
template <typename T>
DWCONV3D_INLINE Bits<kBytesOf<T>> folded(const PaddedCopy& copy, const void* source, int64_t first,
                                         int plane, int row, int column) {
  const PaddedAxis &d = copy.axes[0], &h = copy.axes[1], &w = copy.axes[2];
  const auto at = [&](int z, int y, int x) {
    return first + ((int64_t{z} * h.padded() + y) * w.padded() + x) * copy.inner;
  };
  if (!d.repeats(plane) && !h.repeats(row) && !w.repeats(column)) {
    return global_load<kBytesOf<T>>(
        element_at<T>(source, at(d.before + plane, h.before + row, w.before + column)));
  }
  double sum = 0;
#pragma unroll 1
  for (int z = d.next_position(plane, 0); z >= 0; z = d.next_position(plane, z + 1)) {
#pragma unroll 1
    for (int y = h.next_position(row, 0); y >= 0; y = h.next_position(row, y + 1)) {
#pragma unroll 1
      for (int x = w.next_position(column, 0); x >= 0; x = w.next_position(column, x + 1))
        sum += load_value<T>(source, at(z, y, x));
    }
  }
  if constexpr (kBytesOf<T> == 2) {
    return {{pack<T>(sum)}};
  } else {
    const auto value = static_cast<Sum<T>>(sum);
    return to_bits<T, 1>(&value);
  }
}

template <typename T, bool kFolds>
DWCONV3D_KERNEL(96)
pad(DWCONV3D_PARAM PadParams p, DWCONV3D_PARAM Buffers buffers) {
  const PaddedCopy& copy = p.copy;
  const PaddedAxis &d = copy.axes[0], &h = copy.axes[1], &w = copy.axes[2];
  const int teams = thread_count() >> p.team_bits, width = kFolds ? w.size : w.padded();
  const int member = thread_index() & ((1 << p.team_bits) - 1), spread = 1 << p.inner_bits;
#pragma unroll 1
  for (int64_t index = int64_t{block_index()} * teams + (thread_index() >> p.team_bits);
       index < p.rows; index += int64_t{block_count()} * teams) {
    int64_t outer = index;
    const int row = take_coordinate(outer, kFolds ? h.size : h.padded());
    const int plane = take_coordinate(outer, kFolds ? d.size : d.padded());
    const int z = d.element(plane);
    const bool in_state = !kFolds && z < 0;
    const int64_t planes = in_state ? outer * d.before + plane : outer * d.size + z;
    const int64_t first = copy.inner * (kFolds ? outer * d.padded() * h.padded() * w.padded()
                                               : (planes * h.size + h.element(row)) * w.size);
    const void* const source = in_state ? buffers.state : buffers.source;
#pragma unroll 1
    for (int x = member >> p.inner_bits; x < width; x += 1 << (p.team_bits - p.inner_bits)) {
#pragma unroll 1
      for (int64_t i = member & (spread - 1); i < copy.inner; i += spread) {
        global_store(element_at<T>(buffers.result, (index * width + x) * copy.inner + i),
                     kFolds ? folded<T>(copy, source, first + i, plane, row, x)
                            : global_load<kBytesOf<T>>(
                                  element_at<T>(source, first + w.element(x) * copy.inner + i)));
      }
    }
  }
}

}  // namespace dwconv3d::cuda
