// Takes the march kernel's sums from its workers to dw and db, or to the block's slot.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/families/march/kernel/item.cuh"
#include "cuda/families/march/specs.h"

namespace dwconv3d::cuda {

// An item's place among those of its block.
struct Round {
  bool first;
  bool last;
};

// Called by the whole block. stage(first depth tap, taps, with_bias) puts a worker's sums for those
// taps in the scratch, as the values [tap][row][column] and then the bias.
template <typename T, int kIndex, int kFirst = 0, typename Stage>
DWCONV3D_INLINE void reduce_sums(const MarchParams& p, const Buffers& buffers,
                                 const Assignment& job, Round round, Stage stage) {
  constexpr Spec kSpec = specs::kList[kIndex];
  constexpr int kTaps = smaller(kSpec.reduced_taps(), kSpec.depth_taps - kFirst);
  constexpr int kPlaneTaps = kSpec.plane_taps(), kTapColumns = kSpec.w.taps;
  constexpr int kWeights = kTaps * kPlaneTaps, kFilterValues = kSpec.depth_taps * kPlaneTaps + 1;
  const Correlation& map = p.map;
  const int first_tap = job.tap_chunk * p.depth.chunk_taps;
  const int depth_taps = smaller(p.depth.chunk_taps, map.axes[0].taps - first_tap);
  if (kFirst == 0 && round.last)
    zero_cropped_taps<T>(map, p.reduction, buffers.weight_sums, job.first_filter, job.filters);
  void* const weight_sums =
      slot_of(buffers.weight_sums, job.slot, map.filters * map.order.per_filter);
  void* const bias_sums = slot_of(buffers.bias_sums, job.slot, map.filters);

  const auto store = [&](int filter, unsigned value, float sum, bool wanted) {
    const bool is_bias = kFirst == 0 && value == kWeights;
    const int kd = kFirst + value / kPlaneTaps;
    const int kh = value % kPlaneTaps / kTapColumns, kw = value % kTapColumns;
    wanted = wanted && (is_bias || kd < depth_taps);

    // The same thread has the same sum in every round.
    const int place = is_bias ? kFilterValues - 1 : kFirst * kPlaneTaps + value;
    const int total = p.reduction.totals + (filter * kFilterValues + place) * 4;
    if (wanted && !round.first) sum += load_float(total);
    store_float(total, sum, wanted && !round.last);

    filter = wanted ? job.first_filter + filter : 0;
    store_sum<T>(p.reduction, map.float_parameters, is_bias ? bias_sums : weight_sums,
                 is_bias ? filter : map.order.at(filter, first_tap + kd, kh, kw), sum,
                 wanted && round.last);
  };
  const bool with_bias = kFirst == 0 && job.tap_chunk == p.bias.tap_chunk;
  stage(std::integral_constant<int, kFirst>{}, std::integral_constant<int, kTaps>{}, with_bias);
  reduce_terms<kSpec.reduced_values()>(p.reduction, job.filters, kWeights + with_bias, store);

  if constexpr (kFirst + kTaps < kSpec.depth_taps) {
    if (kFirst + kTaps >= depth_taps) return;
    barrier();
    reduce_sums<T, kIndex, kFirst + kTaps>(p, buffers, job, round, stage);
  }
}

}  // namespace dwconv3d::cuda
