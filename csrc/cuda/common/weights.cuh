// Brings a block's weights from global memory. The first loads start at once, so that the rest of
// the block's set-up covers the wait.
#pragma once

#include "cuda/common/numbers.cuh"

namespace dwconv3d::cuda {

// A thread takes whole rows of taps, kBatch at a time. A filter has at most kDepth x kRows of them,
// and with kWholePlanes exactly kRows x kColumns taps in a plane.
template <typename T, int kDepth, int kRows, int kColumns, int kBatch, bool kWholePlanes = false>
class WeightRows {
 public:
  // Without a weight, they are all zeros.
  DWCONV3D_INLINE WeightRows(const Correlation& map, const void* weight, int first_filter,
                             int filters)
      : map_(map), weight_(weight), first_filter_(first_filter), filters_(filters) {
    load(0);
  }

  // Hands each row, padded with zeros, to store(filter, depth tap, row, taps).
  template <typename Store>
  DWCONV3D_INLINE void for_each(Store store) {
#pragma unroll 1
    for (int first = 0;;) {
      for_batch(first, [&](int i, int filter, int kd, int kh) {
        float taps[kColumns];
#pragma unroll
        for (int kw = 0; kw < kColumns; ++kw) taps[kw] = rows_[i][kw].value(map_.float_parameters);
        if (filter < filters_) store(filter, kd, kh, taps);
      });
      first += kBatch * thread_count();
      if (first >= filters_ * kDepth * kRows) break;
      load(first);
    }
  }

 private:
  template <typename Body>
  DWCONV3D_INLINE void for_batch(int first, Body body) const {
    constexpr unsigned kFilterRows = kDepth * kRows;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, first += thread_count()) {
      if (i > 0 && first >= filters_ * kDepth * kRows) break;
      const unsigned row = first + thread_index();
      body(i, row / kFilterRows, row % kFilterRows / kRows, row % kRows);
    }
  }

  DWCONV3D_INLINE void load(int first) {
    const AxisMap &d = map_.axes[0], &h = map_.axes[1], &w = map_.axes[2];
    for_batch(first, [&](int i, int filter, int kd, int kh) {
      const bool exists =
          filter < filters_ && kd < d.taps && (kWholePlanes || kh < h.taps) && weight_ != nullptr;
      const int start = exists ? map_.order.at(first_filter_ + filter, kd, kh, 0) : 0;
#pragma unroll
      for (int kw = 0; kw < kColumns; ++kw) {
        rows_[i][kw] = {};
        rows_[i][kw].load(weight_, start + kw * map_.order.stride[2], map_.float_parameters,
                          exists && (kWholePlanes || kw < w.taps));
      }
    });
  }

  const Correlation& map_;
  const void* weight_;
  int first_filter_;
  int filters_;
  PendingParameter<T> rows_[kBatch][kColumns];
};

}  // namespace dwconv3d::cuda
