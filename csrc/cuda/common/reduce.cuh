// Adds up the sums of a block's threads through shared memory, in a fixed order.
//
// The scratch is at the start of shared memory, and has room for kValues terms in each row.
#pragma once

#include "cuda/common/numbers.cuh"

namespace dwconv3d::cuda {

template <int kValues>
DWCONV3D_INLINE void stage_term(int row, int value, float term, bool wanted = true) {
  store_float(row * scratch_row_bytes(kValues) + value * 4, term, wanted);
}

// Called by the whole block after stage_term(), for the first `values` of each filter. It calls
// store(filter, value, sum, wanted), where `wanted` holds once for each. A barrier must follow
// before the scratch is reused.
template <int kValues, typename Store>
DWCONV3D_INLINE void reduce_terms(const Reduction& r, int filters, int values, Store store) {
  constexpr int kRowBytes = scratch_row_bytes(kValues), kTeams = ceil_div(kValues, kTeamValues);
  const int team = 1 << r.team_bits, member = thread_index() & (team - 1);
  barrier();
#pragma unroll 1
  for (int first = 0; first < filters * kTeams; first += thread_count() >> r.team_bits) {
    // A team has the values lowest, lowest + kTeams, ... of a filter.
    const unsigned index = first + (thread_index() >> r.team_bits);
    const int filter = index / kTeams, lowest = index % kTeams;
    const auto exists = [&](int i) { return filter < filters && lowest + i * kTeams < values; };

    float sums[kTeamValues] = {};
    int at = (filter * r.filter_pitch + member) * kRowBytes + lowest * 4;
#pragma unroll 1
    for (int rank = 0; rank < r.ranks; rank += kRankBatch * team) {
#pragma unroll
      for (int j = 0; j < kRankBatch; ++j, at += team * kRowBytes) {
#pragma unroll
        for (int i = 0; i < kTeamValues; ++i) {
          const bool wanted = exists(i) && rank + j * team + member < r.ranks;
          const Bits<4> term = shared_load_or_any<4>(at + i * kTeams * 4, wanted);
          if (wanted) sums[i] += as_float(term.word[0]);
        }
      }
    }
#pragma unroll 1
    for (int lanes = team / 2; lanes > 0; lanes /= 2) {
#pragma unroll
      for (float& sum : sums) sum += shuffle_xor(sum, lanes);
    }
#pragma unroll
    for (int i = 0; i < kTeamValues; ++i) {
      store(filter, lowest + i * kTeams, sums[i], exists(i) && member == 0);
    }
  }
}

// Stores an element of dw or db: as the gradient itself if the sum is final, and else in a slot.
template <typename T>
DWCONV3D_INLINE void store_sum(const Reduction& r, bool float_parameters, void* sums, int index,
                               float sum, bool wanted) {
  const bool narrow = kBytesOf<T> == 2 && r.is_final && !float_parameters;
  char* const to = step_address(static_cast<char*>(sums), index, narrow ? 2 : 4);
  if constexpr (kBytesOf<T> == 2) global_store(to, to_bits<T, 1>(&sum), wanted && narrow);
  global_store(to, to_bits<float, 1>(&sum), wanted && !narrow);
}

// Taps that only ever meet padding have no sums, so a block that stores dw itself zeroes it first.
template <typename T>
DWCONV3D_INLINE void zero_cropped_taps(const Correlation& map, const Reduction& r, void* sums,
                                       int first_filter, int filters) {
  const int per_filter = map.order.per_filter;
  if (!r.is_final || map.axes[0].taps * map.axes[1].taps * map.axes[2].taps == per_filter) return;
#pragma unroll 1
  for (int i = thread_index(); i < filters * per_filter; i += thread_count()) {
    store_sum<T>(r, map.float_parameters, sums, first_filter * per_filter + i, 0, true);
  }
}

// The start of a slot of `count` sums, or null without such sums.
DWCONV3D_INLINE void* slot_of(void* sums, int slot, int count) {
  return sums == nullptr ? nullptr : static_cast<float*>(sums) + int64_t{slot} * count;
}

}  // namespace dwconv3d::cuda
