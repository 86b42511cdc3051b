// Where a worker finds its cells of a tile in shared memory.
//
// Tiles hold no padding. A row outside the tensor is read from the stage's zeros, and a column
// outside it is masked as it is converted. Other padding is read from the cells that it repeats.
#pragma once

#include "cuda/families/march/kernel/item.cuh"
#include "cuda/families/march/specs.h"

namespace dwconv3d::cuda {

// kRows x kColumns cells. With vectors, columns kHalo to kHalo + kVector are the worker's own, and
// lie inside the tensor unless all its rows are marked as outside.
template <typename T, int kRows, int kColumns, int kVector, int kHalo, bool kMapped = false>
struct Patch {
  int rows[kRows];
  int columns[kColumns];  // only if kMapped; otherwise they lie evenly
  uint32_t keep[kColumns];

  template <typename Inside>
  DWCONV3D_INLINE void mask_columns(Inside inside) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (mask_of(j) == j) keep[j] = keep_mask<T>(inside(j), half_of(j));
    }
  }

  template <int kFirst = 0>
  DWCONV3D_INLINE void load_row(const Tile& tile, int stage, int i,
                                float (&cells)[kColumns]) const {
    constexpr Access kAccess = vector_access(kFirst - kHalo, kColumns - kHalo, kVector);
    constexpr int kStart = kAccess.start + kHalo, kEnd = smaller(kStart + kAccess.count, kColumns);
    Bits<kAccess.count * kBytesOf<T>> bits;
    if constexpr (kMapped) {
      bits = shared_load_at<kBytesOf<T>>(opaque(rows[i]) + columns[kFirst], stage);
    } else if constexpr (kVector == 1) {
      bits = shared_load_at<kBytesOf<T>>(rows[i], stage + kFirst * tile.worker_columns.cell_stride);
    } else {
      bits = shared_load_at<kAccess.count * kBytesOf<T>, kStart * kBytesOf<T>>(rows[i], stage);
    }
#pragma unroll
    for (int j = kFirst; j < kEnd; ++j) {
      const uint32_t word = bits.word[(j - kStart) * kBytesOf<T> / 4];
      cells[j] = kVector > 1 && kStart == kHalo
                     ? element<T>(bits, j - kStart)
                     : unpack_kept<T>(word, half_of(j), keep[mask_of(j)]);
    }
    if constexpr (kEnd < kColumns) load_row<kEnd>(tile, stage, i, cells);
  }

 private:
  // The half of a word in which a column arrives. A lone element comes in the low one.
  DWCONV3D_INLINE static constexpr int half_of(int j) {
    return kBytesOf<T> == 2 && kVector > 1 && (j != 0 || kHalo % kVector != 1) ? (j + kHalo) % 2
                                                                               : 0;
  }

  // The first column with the same mask: a vector is inside or outside as a whole.
  DWCONV3D_INLINE static constexpr int mask_of(int j) {
    const int first = larger(0, j - floor_mod(j - kHalo, kVector));
    return first + (std::is_same_v<T, BFloat16> ? (j - first) % 2 : 0);
  }
};

}  // namespace dwconv3d::cuda
