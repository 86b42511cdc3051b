// The march kernel's worker.
//
// A thread owns a small tile of one filter's results at every depth tap. It reads its window of the
// source plane once and uses each cell for all depth taps: into the accumulators, and against the
// partner into the weight gradient. Every index is a constant once the loops are unrolled.
#pragma once

#include "cuda/families/march/kernel/boundary.cuh"
#include "cuda/families/march/kernel/epilogue.cuh"
#include "cuda/families/march/kernel/patch.cuh"
#include "cuda/families/march/kernel/schedule.cuh"

namespace dwconv3d::cuda {

template <int kIndex, typename T>
class Stencil {
 public:
  static constexpr Spec kSpec = specs::kList[kIndex];

  // Converts the block's weights into shared memory, as [filter][depth tap][row][column].
  template <typename Rows>
  DWCONV3D_INLINE static void share_weights(const MarchParams& p, Rows& rows) {
    rows.for_each([&](int filter, int kd, int kh, const auto& taps) {
      const int first = filter * kWeightPitch + kd * kWeightPlane + kh * kTapColumns;
#pragma unroll
      for (int kw = 0; kw < kTapColumns; ++kw) store_float(p.weights + (first + kw) * 4, taps[kw]);
    });
  }

  DWCONV3D_INLINE Stencil(const MarchParams& p, const Assignment& job, const Place& place,
                          const Corner& source, const Corner& result, float bias) {
    if (!kSums) bias_ = bias;
    place_tile(p, place, result);
    place_window(p, place, source);
    weights_at_ = p.weights + place.filter * kWeightPitch * 4;
    if (!kWeightsInRegisters) weights_at_ = opaque(weights_at_);
    if constexpr (kSums) {
      const bool sums_bias = job.tap_chunk == p.bias.tap_chunk;
      bias_flags_ = !sums_bias ? 0 : p.bias.source_taps != 0 ? p.bias.source_taps : kHasPartner;
    }

#pragma unroll
    for (int kd = 0; kd < kDepthTaps; ++kd) {
      if constexpr (kResult && kWeightsInRegisters) load_weights(kd);
      for_tile([&](int i, int j) {
        accumulators_[kd][i][j] = bias_;
        partners_[kd][i][j] = 0;
      });
#pragma unroll
      for (float& sum : sums_[kd]) sum = 0;
    }
  }

  DWCONV3D_INLINE void tick(const MarchParams& p, const Stages& stages, int flags) {
    if constexpr (kSums) advance_partners(p, stages.partner, flags);
    if ((flags & kActiveTaps) != 0) [[likely]] {
      meet_source(p, stages, flags);
    } else {
#pragma unroll
      for (int kd = kDepthTaps - 1; kd >= 0; --kd) skip_tap(kd);
      if constexpr (kStoresEarly) store_result(p, stages.result, flags);
    }
    if constexpr (kResult && !kStoresEarly) store_result(p, stages.result, flags);
  }

  // Called by the whole block, with the stages free for scratch.
  DWCONV3D_INLINE void reduce(const MarchParams& p, const Buffers& buffers, const Assignment& job,
                              Round round) {
    const Place place(p, job, thread_index());
    const int row = place.filter * p.reduction.filter_pitch + place.rank;
    reduce_sums<T, kIndex>(p, buffers, job, round, [&](auto first_tap, auto taps, bool with_bias) {
      if (!place.busy) return;
#pragma unroll
      for (int i = 0; i < taps * kPlaneTaps; ++i) {
        stage_term<kValues>(row, i, sums_[first_tap + i / kPlaneTaps][i % kPlaneTaps]);
      }
      if (with_bias) stage_term<kValues>(row, taps * kPlaneTaps, bias_sum_);
    });
  }

 private:
  static constexpr bool kResult = kSpec.has_result(), kSums = kSpec.has_sums();
  static constexpr bool kWeightsInRegisters = !kSpec.streams_weights;
  static constexpr int kDepthTaps = kSpec.depth_taps, kPlaneTaps = kSpec.plane_taps();
  static constexpr int kRows = kSpec.h.tile, kColumns = kSpec.w.tile;
  static constexpr int kTapRows = kSpec.h.taps, kTapColumns = kSpec.w.taps;
  static constexpr int kWindowRows = kSpec.h.window(), kWindowColumns = kSpec.w.window();
  static constexpr int kBatchRows = kSpec.batch_rows(kArchitecture == 90),
                       kValues = kSpec.reduced_values();
  static constexpr int kWeightPlane = kSpec.weight_plane(), kWeightPitch = kSpec.weight_pitch();
  // Beside sums, results leave as soon as they are done, so that the first tap can have their
  // registers. Otherwise the compiler moves both round at every tick.
  static constexpr bool kStoresEarly = kResult && kSums;
  static constexpr bool kSumsSource = kSums && kSpec.sees_own();

  static constexpr bool kMaps = kSpec.maps(), kFolding = kSpec.folds();
  static constexpr int kPlaneFolds = kSpec.plane_folds();

  using Window = float[kWindowRows][kWindowColumns];
  // What each tap of each result multiplies. Most are the same cells of the window.
  using Operands = float[kRows][kTapRows][kColumns][kTapColumns];

  template <typename Body>
  DWCONV3D_INLINE static void for_tile(Body body) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) body(i, j);
    }
  }

  template <int kCount, typename Holds>
  DWCONV3D_INLINE static uint32_t bits(Holds holds) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) word |= holds(i) ? 1U << i : 0;
    return word;
  }

  // Set-up

  DWCONV3D_INLINE void place_window(const MarchParams& p, const Place& place,
                                    const Corner& corner) {
    constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
    const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
    const int up = h_.shift / kH.input_dilation, back = w_.shift / kW.input_dilation;
    const int top = corner.row + place.row_phase + place.row_group * kH.own() * h.dilation - up;
    const int left =
        corner.column + place.column_phase + place.column_group * kW.own() * w.dilation - back;
    if constexpr (kSumsSource && (kMaps || kFolding)) {
      own_sources_ =
          opaque(bits<kH.own()>([&](int i) {
                   return i >= up && within(top + (i - kSpec.h.first()) * h.dilation, h.sources);
                 }) |
                 bits<kW.own()>([&](int j) {
                   return j >= back && within(left + (j - kSpec.w.first()) * w.dilation, w.sources);
                 }) << 16);
    }
    if constexpr (kMaps) {
      // A streamed chunk is often a single plane, whose set-up shows.
      constexpr PaddingMode kZeros = PaddingMode::kZeros;
      if (h.mode == kZeros && w.mode == kZeros) {
        map_window(p, place, corner, top, left, kZeros, kZeros);
      } else {
        map_window(p, place, corner, top, left, h.mode, w.mode);
      }
    } else {
      mask_window(p, corner,
                  place.offset(p.source) - up * p.source.row.stride - back * p.source.column.stride,
                  top, left);
    }
  }

  DWCONV3D_INLINE void mask_window(const MarchParams& p, const Corner& corner, int offset, int top,
                                   int left) {
    constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
    const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
    const Tile& tile = p.source;
#pragma unroll
    for (int i = 0; i < kWindowRows; ++i) {
      const int down = kH.has_gaps()
                           ? i / kTapRows * tile.row.run_stride + i % kTapRows * tile.row.stride
                           : i * tile.worker_rows.cell_stride;
      const bool inside = within(top + (kH.element(i) - kH.first()) * h.dilation, h.sources) &&
                          (!kSpec.vectors || left - kW.first() < w.sources) &&
                          (!kFolding || top + i >= corner.row);
      window_.rows[i] = opaque(inside ? offset + down : 0);
    }
    window_.mask_columns([&](int j) {
      return within(left + j * w.dilation, w.sources) && (!kFolding || left + j >= corner.column);
    });
  }

  DWCONV3D_INLINE void map_window(const MarchParams& p, const Place& place, const Corner& corner,
                                  int top, int left, PaddingMode rows, PaddingMode columns) {
    const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
    const Tile& tile = p.source;
#pragma unroll
    for (int i = 0; i < kWindowRows; ++i) {
      const int cell = mapped_cell(tile.row, rows, corner.row, top + i * h.dilation);
      window_.rows[i] = opaque(cell >= 0 ? place.channel_offset(tile) + cell * tile.row.stride : 0);
    }
    window_.mask_columns([&](int j) {
      const int cell = mapped_cell(tile.column, columns, corner.column, left + j * w.dilation);
      window_.columns[j] = opaque(larger(cell, 0) * tile.column.stride);
      return cell >= 0;
    });
  }

  DWCONV3D_INLINE void place_tile(const MarchParams& p, const Place& place, const Corner& corner) {
    const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
    int top = corner.row + place.row_phase + place.row_group * kRows * h.dilation;
    int left = corner.column + place.column_phase + place.column_group * kColumns * w.dilation;
    int offset = place.offset(p.result);
    if constexpr (kFolding) {
      h_ = {p.folds[0], top, h.results};
      w_ = {p.folds[1], left, w.results};
      top -= h_.shift;
      left -= w_.shift;
      offset -= h_.shift * p.result.row.stride + w_.shift * p.result.column.stride;
      const bool stores = place.busy && sibling_of(p, thread_index()) == 0;
      own_results_ = opaque(bits<kRows * kColumns>([&](int i) {
        return stores && h_.owns(top + i / kColumns) && w_.owns(left + i % kColumns);
      }));
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      // Results outside the tensor go to rows that nothing drains.
      const bool inside = (kFolding ? h_.owns(top + i) : within(top + i * h.dilation, h.results)) &&
                          (!kSpec.vectors || left < w.results);
      tile_.rows[i] = offset + i * p.result.worker_rows.cell_stride;
      if (kSums) tile_.rows[i] = opaque(inside ? tile_.rows[i] : -p.partner_offset);
    }
    result_at_ = offset;
    const bool has_tile = place.busy && (kSums || sibling_of(p, thread_index()) == 0);
    tile_.mask_columns([&](int j) {
      return has_tile && (kFolding ? w_.owns(left + j) : within(left + j * w.dilation, w.results));
    });
  }

  DWCONV3D_INLINE void load_weights(int kd) {
    load_floats(weights_at_ + kd * kWeightPlane * 4, weights_[kd]);
  }

  // A tick

  // Without a partner this reads stale cells, which no tap will use. A branch round it would cost
  // more, in the moves that the compiler adds.
  DWCONV3D_INLINE void advance_partners(const MarchParams& p, int stage, int flags) {
#pragma unroll
    for (int kd = kDepthTaps - 1; kd > 0; --kd) {
      for_tile([&](int i, int j) { partners_[kd][i][j] = copy_here(partners_[kd - 1][i][j]); });
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) tile_.load_row(p.result, stage, i, partners_[0][i]);
    if ((flags & bias_flags_ & kHasPartner) != 0) {
      keep_branch();
      float sum = 0;
      for_tile([&](int i, int j) { sum += partners_[0][i][j]; });
      bias_sum_ += sum;
    }
  }

  DWCONV3D_INLINE void advance_accumulators(int kd) {
    if constexpr (kResult) {
      for_tile([&](int i, int j) {
        accumulators_[kd][i][j] = kd == 0 ? bias_ : accumulators_[larger(kd - 1, 0)][i][j];
      });
    }
  }

  DWCONV3D_INLINE void skip_tap(int kd) {
    if constexpr (kResult) {
      advance_accumulators(kd);
      for_tile([&](int i, int j) { accumulators_[kd][i][j] = copy_here(accumulators_[kd][i][j]); });
    }
  }

  // The last tap goes first, which folds the move from tap to tap into an FMA.
  DWCONV3D_INLINE void meet_source(const MarchParams& p, const Stages& stages, int flags) {
    Window window;
#pragma unroll
    for (int first = 0; first < kWindowRows; first += kBatchRows) {
      const int end = smaller(first + kBatchRows, kWindowRows);
#pragma unroll
      for (int row = first; row < end; ++row)
        window_.load_row(p.source, stages.source, row, window[row]);
      if (kSumsSource && (flags & bias_flags_ & kActiveTaps) != 0) add_own(window, first, end);
      Operands operands;
      if constexpr (kFolding) fold(window, first, end, operands);
#pragma unroll
      for (int kd = kDepthTaps - 1; kd >= 0; --kd) {
        if (kDepthTaps == 1 || (flags >> kd & 1) != 0) [[likely]] {
          if (first == 0) advance_accumulators(kd);
          if constexpr (kResult && !kWeightsInRegisters) load_weights(kd);
          meet_rows(window, operands, first, end, kd);
        } else if (first == 0) {
          skip_tap(kd);
        }
        if (kStoresEarly && kd == kDepthTaps - 1 && end == kWindowRows) {
          store_result(p, stages.result, flags);
        }
      }
    }
  }

  DWCONV3D_INLINE void add_own(const Window& window, int first, int end) {
    constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
    keep_branch();
    float sums[kW.own()] = {};
#pragma unroll
    for (int row = first; row < end; ++row) {
      if (row + kH.first() < 0 || row + kH.first() >= kH.own()) continue;
#pragma unroll
      for (int j = 0; j < kW.own(); ++j) {
        if (owns_source(row + kH.first())) sums[j] += window[row][j - kW.first()];
      }
    }
#pragma unroll
    for (int j = 0; j < kW.own(); ++j) sums[j] = owns_source(16 + j) ? sums[j] : 0;
#pragma unroll
    for (int j = 1; j < kW.own(); ++j) sums[0] += sums[j];
    bias_sum_ += sums[0];
  }

  // Cells outside the tensor are zeros, unless they are mapped or another worker has them too.
  DWCONV3D_INLINE bool owns_source(int bit) const {
    return !(kMaps || kFolding) || (own_sources_ >> bit & 1) != 0;
  }

  // Calls body(i, kh, j, kw) for the products that the window's rows from `first` to `end`
  // complete.
  template <typename Body>
  DWCONV3D_INLINE static void for_products(int first, int end, Body body) {
    constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int kh = 0; kh < kTapRows; ++kh) {
        const int row = last_cell(kH, i, kh, kPlaneFolds);
        if (row < first || row >= end) continue;
#pragma unroll
        for (int kw = 0; kw < kTapColumns; ++kw) {
#pragma unroll
          for (int j = 0; j < kColumns; ++j) {
            if (last_cell(kW, j, kw, kPlaneFolds) >= 0) body(i, kh, j, kw);
          }
        }
      }
    }
  }

  DWCONV3D_INLINE void fold(const Window& window, int first, int end, Operands& operands) const {
    for_products(first, end, [&](int i, int kh, int j, int kw) {
      constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
      operands[i][kh][j][kw] = h_.operand(kH, i, kh, [&](int row) {
        return w_.operand(kW, j, kw, [&](int column) { return window[row][column]; });
      });
    });
  }

  DWCONV3D_INLINE void meet_rows(const Window& window, const Operands& operands, int first, int end,
                                 int kd) {
    for_products(first, end, [&](int i, int kh, int j, int kw) {
      constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
      const float cell = kFolding ? operands[i][kh][j][kw] : window[kH.cell(i, kh)][kW.cell(j, kw)];
      float& accumulator = accumulators_[kd][i][j];
      float& sum = sums_[kd][kh * kTapColumns + kw];
      if (kResult)
        accumulator = multiply_add(weights_[kd][kh * kTapColumns + kw], cell, accumulator);
      if (kSums) sum = multiply_add(partners_[kd][i][j], cell, sum);
    });
  }

  DWCONV3D_INLINE void store_result(const MarchParams& p, int stage, int flags) {
    if ((flags & kWholeResult) == 0) [[unlikely]] {
      if (kFolding && (flags & (kAddsCarry | kKeepsCarry)) != 0) carry(p, flags);
      if (!(kFolding || kSpec.joins_siblings()) || (flags & kHasResult) == 0) return;
      if (kSpec.joins_siblings()) join_siblings(p);
    }
    // Beside sums, the other siblings keep their columns, for the partner.
    store_tile(p, stage, !kSums || !kSpec.joins_siblings() || sibling_of(p, thread_index()) == 0);
  }

  DWCONV3D_INLINE void carry(const MarchParams& p, int flags) {
    const int first = p.carry + opaque(thread_index()) * kSpec.carry_bytes();
    for_tile([&](int i, int j) {
      float& result = accumulators_[kDepthTaps - 1][i][j];
      const int at = first + (i * kColumns + j) * 4;
      if ((flags & kAddsCarry) != 0) result += load_float(at);
      store_float(at, result, (flags & kKeepsCarry) != 0);
    });
  }

  // Leaves each sibling with the sum of their finished results.
  DWCONV3D_INLINE void join_siblings(const MarchParams& p) {
    auto& results = accumulators_[kDepthTaps - 1];
    const bool exists = sibling_of(p, opaque(thread_index())) < p.siblings;
    for_tile([&](int i, int j) { results[i][j] = exists ? results[i][j] : 0; });
#pragma unroll 1
    for (int lanes = 1; lanes < p.siblings; lanes *= 2) {
      for_tile([&](int i, int j) {
        if (is_reached(i, j)) results[i][j] += shuffle_xor(results[i][j], lanes);
      });
    }
  }

  DWCONV3D_INLINE static constexpr bool is_reached(int i, int j) {
    constexpr StencilAxis kH = kSpec.h, kW = kSpec.w;
    return kH.reached(i) && kW.reached(j);
  }

  DWCONV3D_INLINE void store_tile(const MarchParams& p, int stage, bool wanted) const {
    const Tile& tile = p.result;
    const uint32_t own = kFolding ? opaque(own_results_) : 0;
    int row = result_at_;
#pragma unroll
    for (int i = 0; i < kRows; ++i, row += tile.worker_rows.cell_stride) {
      float values[kColumns];
      const auto is_own = [&](int j) {
        return kFolding ? (own >> (i * kColumns + j) & 1) != 0 : wanted && tile_.keep[j] != 0;
      };
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        values[j] = is_reached(i, j) ? accumulators_[kDepthTaps - 1][i][j] : bias_;
        if constexpr (!kSpec.vectors) {
          shared_store_at(row, stage + j * tile.worker_columns.cell_stride,
                          to_bits<T, 1>(&values[j]), is_own(j));
        }
      }
      if constexpr (kSpec.vectors)
        shared_store(row + stage, to_bits<T, kColumns>(values), is_own(0));
    }
  }

  // Registers; the compiler drops what an instance never reads.
  Patch<T, kWindowRows, kWindowColumns, kSpec.vectors ? kSpec.w.own() : 1, -kSpec.w.first(), kMaps>
      window_;
  Patch<T, kRows, kColumns, kSpec.vectors ? kColumns : 1, 0> tile_;
  FoldingWorker<kPlaneFolds> h_, w_;
  uint32_t own_results_;
  uint32_t own_sources_;  // rows, and from bit 16 on columns
  int result_at_;
  int weights_at_;
  int bias_flags_ = 0;  // of the ticks that add to the bias gradient
  float bias_ = 0;
  float bias_sum_ = 0;
  float weights_[kDepthTaps][kPlaneTaps];
  float sums_[kDepthTaps][kPlaneTaps];
  float accumulators_[kDepthTaps][kRows][kColumns];
  float partners_[kDepthTaps][kRows][kColumns];
};

}  // namespace dwconv3d::cuda
