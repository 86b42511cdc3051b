// The march kernel's FMA worker.
//
// A thread owns a small tile of one filter's results in every slot. It reads its window of the
// source plane once and uses each cell for all depth taps: into the results, and against the
// partner into the weight gradient. Every index is a constant once the loops are unrolled.
#pragma once

#include "cuda/kernels/schedule.cuh"
#include "cuda/kernels/worker.cuh"
#include "cuda/params/specs.h"

namespace dwconv3d::cuda {

template <int kIndex, int kLanes, typename T>
class Stencil {
  static constexpr Spec kSpec = specs::kList[kIndex];
  static constexpr bool kDense = kSpec.engine == Engine::kDense;
  static constexpr int kSlots = kSpec.slots;
  static constexpr int kRows = kSpec.h.tile, kColumns = kSpec.w.tile;
  static constexpr int kTapRows = kSpec.h.taps, kTapColumns = kSpec.w.taps;
  static constexpr int kWindowRows = kSpec.h.window(), kWindowColumns = kSpec.w.window();
  static constexpr int kOwnRows = kSpec.h.own(), kOwnColumns = kSpec.w.own();
  static constexpr int kFirstRow = kSpec.h.first(), kFirstColumn = kSpec.w.first();
  static constexpr int kWeightPitch = kSpec.weight_pitch();
  static constexpr int kWeightRow = round_up(kTapColumns, 4);
  static constexpr bool kSumsBias = kSpec.has_sums() && kSpec.sees_own();
  static constexpr bool kResultOnly = kSpec.makes == Makes::kResult;

  // A large window does not fit in registers beside the slots, so it slides down, a row of taps or
  // two at a time. A rolled loop reads its rows again for each.
  static constexpr bool kRolled = kSpec.rolled(), kSkips = kSpec.skips();
  static constexpr bool kSlides = kWindowRows * kWindowColumns > 45 && !kDense;
  static constexpr int kPassRows = !kSlides ? kTapRows : kResultOnly && !kRolled ? 2 : 1;
  static_assert(!kRolled || (kResultOnly && kSpec.h.stride == 1 && kPassRows == 1));
  static_assert(kSpec.h.tile % kSpec.h.input_dilation == 0 &&
                kSpec.w.tile % kSpec.w.input_dilation == 0);

  using Window = float[kWindowRows][kWindowColumns];

 public:
  static constexpr bool kResult = kSpec.has_result(), kSums = kSpec.has_sums();

  // The whole block constructs its workers together, ahead of a barrier.
  DWCONV3D_INLINE Stencil(const MarchParams& p, const Buffers& buffers, const Assignment& job)
      : place_(p, thread_index(), kOwnColumns, kColumns) {
    if constexpr (kResult) {
      const int filter = smaller(job.first_filter + place_.filter, p.map.filters - 1);
      if constexpr (kResultOnly) {
        bias_ = load_parameter<T>(buffers.bias, filter, p.map.float_parameters);
      }
      share_weights(p, buffers, job);
    }
  }

  DWCONV3D_INLINE void begin_item(const MarchParams& p) {
    bias_sum_ = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      for_tile([&](int i, int j) {
        results_[slot][i][j] = bias_;
        partners_[slot][i][j] = 0;
      });
#pragma unroll
      for (int kh = 0; kh < kTapRows; ++kh) {
        if constexpr (kDense && kResult) load_weights(p, slot, kh, weights_[slot][kh]);
#pragma unroll
        for (int kw = 0; kw < kTapColumns; ++kw) sums_[slot][kh][kw] = 0;
      }
    }
  }

  template <bool kWithSource>
  DWCONV3D_INLINE void tick(const MarchParams& p, const Stages& stages, int flags) {
    advance_slots(p, stages, flags);
    if constexpr (kWithSource) meet_source(p, stages.source + place_.source, flags);
    if constexpr (kResult) store_result(p, stages.result + place_.result);
  }

  // Called by the whole block, with the stages free for scratch.
  DWCONV3D_INLINE void reduce(const MarchParams& p, const Buffers& buffers, const Assignment& job,
                              bool accumulate) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int tap = job.tap_chunk * p.chunk_taps + slot - p.first_slot;
      if (slot < p.first_slot || slot - p.first_slot >= p.chunk_taps) continue;
      if (tap >= p.map.axes[0].taps) continue;
#pragma unroll
      for (int i = 0; i < kTapRows * kTapColumns; ++i) {
        stage_term(i, thread_index(), sums_[slot][i / kTapColumns][i % kTapColumns]);
      }
      reduce_taps(p, buffers.weight_sums, job, tap, 1, accumulate);
    }
    if (kSumsBias && buffers.bias_sums != nullptr) {
      reduce_bias(p, buffers.bias_sums, job, bias_sum_, 1, accumulate);
    }
  }

 private:
  template <typename Body>
  DWCONV3D_INLINE static void for_tile(Body body) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) body(i, j);
    }
  }

  // Converts the block's weights into shared memory, as [filter][slot][row][padded column].
  DWCONV3D_INLINE static void share_weights(const MarchParams& p, const Buffers& buffers,
                                            const Assignment& job) {
    load_tap_rows<T, kSlots, kTapRows, kWeightRow>(
        p, buffers.weight, job, [&](int filter, int row, const auto& taps) {
          store_cells<float, 1>(p.weights + (filter * kWeightPitch + row * kWeightRow) * 4, taps,
                                true);
        });
  }

  DWCONV3D_INLINE void load_weights(const MarchParams& p, int slot, int kh,
                                    float (&row)[kTapColumns]) const {
    const int index = place_.filter * kWeightPitch + (slot * kTapRows + kh) * kWeightRow;
    load_cells<float, 1, 4, 0>(p.weights + index * 4, row);
  }

  DWCONV3D_INLINE void advance_slots(const MarchParams& p, const Stages& stages, int flags) {
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) {
      const int from = larger(slot - 1, 0);
      for_tile([&](int i, int j) {
        if (kResult) results_[slot][i][j] = slot == 0 ? bias_ : results_[from][i][j];
        if (kSums) partners_[slot][i][j] = slot == 0 ? 0 : partners_[from][i][j];
      });
    }
    if (kSums && (flags & kHasPartner) != 0) load_partner(p, stages.partner + place_.result);
  }

  DWCONV3D_INLINE void load_partner(const MarchParams& p, int partner) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      load_cells<T, kLanes, kColumns, 0>(partner + i * p.result.pitch, partners_[0][i]);
    }
    // Results leave from the last slot, so with fewer taps than slots planes enter further on.
    // The slots before that are idle; testing for one slot alone would become a dynamic index.
    if constexpr (kResult && !kDense) {
#pragma unroll
      for (int slot = 1; slot < kSlots; ++slot) {
        for_tile([&](int i, int j) {
          float& partner = partners_[slot][i][j];
          partner = slot <= p.first_slot ? partners_[0][i][j] : partner;
        });
      }
    }
  }

  DWCONV3D_INLINE static void load_row(const MarchParams& p, int source, int row,
                                       float (&cells)[kWindowColumns]) {
    const int band = take_digit(row, kOwnRows) * p.source.pitch;
    load_cells<T, kLanes, kOwnColumns, kFirstColumn>(source + band + row * p.source.band_pitch,
                                                     cells);
  }

  // The first row of taps that needs a row of the window, or kTapRows if none does.
  DWCONV3D_INLINE static constexpr int first_use(int row) {
    constexpr PlaneAxis kH = kSpec.h;
    const int reach = (row + kFirstRow) * kH.input_dilation + kH.lead();  // result row * down + tap
    const int tap = reach - smaller(reach / kH.stride, kRows - 1) * kH.stride;
    return smaller(tap, kTapRows);
  }

  DWCONV3D_INLINE void meet_source(const MarchParams& p, int source, int flags) {
    Window window;
    if constexpr (kRolled) {
#pragma unroll 1
      for (int kh = 0; kh < kTapRows; ++kh) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) load_row(p, source, kh + row, window[row]);
        meet_slots(p, window, 0, kh, flags);
      }
    } else {
      float own = 0;
#pragma unroll
      for (int kh = 0; kh < kTapRows; kh += kPassRows) {
#pragma unroll
        for (int row = 0; row < kWindowRows; ++row) {
          if (first_use(row) < kh || first_use(row) >= smaller(kh + kPassRows, kTapRows)) continue;
          load_row(p, source, row, window[row]);
          if constexpr (kSumsBias) {
            if (row + kFirstRow < 0 || row + kFirstRow >= kOwnRows) continue;
#pragma unroll
            for (int j = 0; j < kOwnColumns; ++j) own += window[row][j - kFirstColumn];
          }
        }
        meet_slots(p, window, kh, 0, flags);
      }
      if (kSumsBias && (flags & kJoinsBias) != 0) bias_sum_ += own;
    }
  }

  // Applies kPassRows rows of taps from `first`; the window has slid down by `shift` rows. The last
  // slot goes first, which lets the compiler fold the move between slots into an FMA.
  DWCONV3D_INLINE void meet_slots(const MarchParams& p, const Window& window, int first, int shift,
                                  int flags) {
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) {
      if (kSkips && (flags >> slot & 1) == 0) continue;
#pragma unroll
      for (int kh = first; kh < smaller(first + kPassRows, kTapRows); ++kh) {
        if constexpr (!kDense && kResult) load_weights(p, slot, kh + shift, weights_[slot][kh]);
        meet_row(window, slot, kh);
      }
    }
  }

  DWCONV3D_INLINE void meet_row(const Window& window, int slot, int kh) {
    constexpr PlaneAxis kH = kSpec.h, kW = kSpec.w;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!kH.meets(i, kh)) continue;
#pragma unroll
      for (int kw = 0; kw < kTapColumns; ++kw) {
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          if (!kW.meets(j, kw)) continue;
          const float cell = window[kH.cell(i, kh) - kFirstRow][kW.cell(j, kw) - kFirstColumn];
          float& result = results_[slot][i][j];
          float& sum = sums_[slot][kh][kw];
          if (kResult) result = multiply_add(weights_[slot][kh][kw], cell, result);
          if (kSums) sum = multiply_add(partners_[slot][i][j], cell, sum);
        }
      }
    }
  }

  DWCONV3D_INLINE void store_result(const MarchParams& p, int result) const {
    constexpr PlaneAxis kH = kSpec.h, kW = kSpec.w;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float row[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        row[j] = kH.reached(i) && kW.reached(j) ? results_[kSlots - 1][i][j] : bias_;
      }
      // Threads that only fill the last warp shadow other workers, which spares a branch.
      store_cells<T, kLanes>(result + i * p.result.pitch, row, thread_index() < p.workers);
    }
  }

  // Registers; the compiler drops what an instance never reads.
  Place place_;
  float bias_ = 0;
  float bias_sum_ = 0;
  float weights_[kSlots][kTapRows][kTapColumns];
  float sums_[kSlots][kTapRows][kTapColumns];
  float results_[kSlots][kRows][kColumns];
  float partners_[kSlots][kRows][kColumns];
};

}  // namespace dwconv3d::cuda
