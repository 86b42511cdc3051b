// The warps that make y or dx:
//   strip (16 lines x 8 cells) += window (16 lines x 16 cells) * band (16 x 8).
//
// They keep a plane of accumulators for each depth tap. A plane enters at tap 0, moves on at every
// tick, and leaves from the last.
#pragma once

#include "cuda/families/mma/kernel/bands.cuh"

namespace dwconv3d::cuda {

template <int kIndex, typename T>
class ResultWarp {
 public:
  static constexpr MmaSpec kSpec = kMmaSpecs[kIndex];

  DWCONV3D_INLINE ResultWarp(const MmaParams& p, const MmaBlock& block, const MmaWarp& warp,
                             const void* bias)
      : window_(p, warp) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int filter =
          (warp.group << p.group_bits) + ((warp.fragment_column() + i) & ((1 << p.group_bits) - 1));
      pending_bias_[i].load(bias, block.first_filter + filter, p.map.float_parameters,
                            bias != nullptr && filter < block.filters);
      lines_[i] = opaque(warp.offset(p, p.result, warp.fragment_row() + 8 * i, kStrips) +
                         2 * warp.fragment_column());
    }
#pragma unroll
    for (int i = 0; i < kPhases * kChunks; ++i) {
      band_at_[i / kChunks][i % kChunks] =
          opaque(band_offset<kIndex>(p, warp, i / kChunks, i % kChunks));
    }
  }

  // Once the bands are in shared memory.
  DWCONV3D_INLINE void start(const MmaParams& p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) bias_[i] = pending_bias_[i].value(p.map.float_parameters);
    if constexpr (!kStreams) {
#pragma unroll
      for (int i = 0; i < kDepthTaps * kTapRows * kPhases * kChunks; ++i) {
        const int row = i / (kPhases * kChunks), phase = i / kChunks % kPhases;
        bands_[row][phase][i % kChunks] = read_band(row, phase, i % kChunks);
      }
    }
  }

  template <int kPhase>
  DWCONV3D_INLINE void tick(const MmaParams& p, int source, int result, bool has_source) {
    if (!kStreams && is_active<kIndex>(kPhase - 1, kDepthTaps - 1)) watch();
    // Where a loop or no product follows, the planes move on by instructions of their own.
    const auto copied = [](float value) { return copy_here(value); };
    if (kStreams) advance(kPhase, copied);
    if (has_source) [[likely]] {
      if (!kStreams) advance(kPhase, [](float value) { return value; });
#pragma unroll
      for (int first = 0; first < kDepthTaps; first += kDepthBatch) {
        if (first > 0 && first >= p.map.axes[0].taps) break;
#pragma unroll
        for (int i = 0; i < kRows; ++i) meet_source(p, source, kPhase, i, first);
      }
    } else if (!kStreams) {
      advance(kPhase, copied);
    }
    if (is_active<kIndex>(kPhase, kDepthTaps - 1)) store(p, result);
  }

  // Whether a band's zeros may have met a NaN or Inf. The whole warp must ask.
  DWCONV3D_INLINE bool is_spoilt() {
    if (!kStreams) watch();
    return any_lane(is_nan(watch_[0] + watch_[2]));
  }

 private:
  static constexpr int kDepthTaps = kSpec.d.taps, kTapRows = kSpec.h.taps, kRows = kSpec.h.tile;
  static constexpr int kStrips = kSpec.strips(), kChunks = kSpec.chunks;
  static constexpr int kPhases = kSpec.w.input_dilation;  // strips that differ in their bands
  // For sm_120, the compiler has no room for bands beside the sums of an upsampling layer.
  static constexpr bool kStreams =
      kSpec.streams_bands || (kArchitecture >= 120 && kSpec.has_sums() && kRows > 1);
  // Depth taps whose bands are in registers together, as neighbouring strips share them.
  static constexpr int kDepthBatch = kDepthTaps > 11 ? 7 : kDepthTaps;
  static_assert(kDepthTaps % kDepthBatch == 0);

  DWCONV3D_INLINE uint32_t read_band(int row, int phase, int chunk) const {
    constexpr int kRowBytes = kSpec.band_words() * 4;
    return shared_load<4>(band_at_[phase][chunk] + row * kRowBytes).word[0];
  }

  DWCONV3D_INLINE uint32_t band(int row, int phase, int chunk) const {
    if (chunk == kChunks) return 0;
    if constexpr (kStreams) return read_band(row, phase, chunk);
    return bands_[row][phase][chunk];
  }

  template <typename Move>
  DWCONV3D_INLINE void advance(int phase, Move move) {
#pragma unroll
    for (int kd = kDepthTaps - 1; kd >= 0; --kd) {
      if (!is_active<kIndex>(phase, kd)) continue;
#pragma unroll
      for (int i = 0; i < kRows * kStrips * 4; ++i) {
        const int row = i / 4 / kStrips, strip = i / 4 % kStrips;
        accumulators_[kd][row][strip][i % 4] =
            move(kd == 0 ? bias_[i % 2] : accumulators_[larger(kd - 1, 0)][row][strip][i % 4]);
      }
    }
  }

  // For row i of each line, and a batch of depth taps. The last goes first, which folds the move
  // from tap to tap into a product.
  DWCONV3D_INLINE void meet_source(const MmaParams& p, int source, int phase, int i, int first) {
    constexpr MmaSpec kOwn = kSpec;
    const auto meet_rows = [&](int index, bool paired) {
      const int kh = kOwn.first_tap_row(i) + index * kOwn.h.input_dilation;
      const int row = kOwn.h.cell(i, kOwn.first_tap_row(i)) + index;
      window_.for_products(
          p, source, row, paired, 0, kChunks, [&](const Bits<16>& cells, int strip, int chunk) {
#pragma unroll
            for (int kd = first + kDepthBatch - 1; kd >= first; --kd) {
              if (!is_active<kIndex>(phase, kd)) continue;
              const int taps = kd * kTapRows + kh, kind = strip % kPhases;
              const uint32_t second = paired ? band(taps + kOwn.h.input_dilation, kind, chunk)
                                             : band(taps, kind, chunk + 1);
              multiply_matrices<T>(accumulators_[kd][i][strip], cells,
                                   {{band(taps, kind, chunk), second}});
            }
          });
    };
    const int rows = kOwn.tap_rows(i), used = ceil_div(p.map.axes[1].taps, kOwn.h.input_dilation);
    if constexpr (kStreams) {
#pragma unroll 1
      for (int index = 0; index < smaller(used, rows - 1); index += 2) meet_rows(index, true);
    } else {
#pragma unroll
      for (int index = 0; index < rows - 1; index += 2) meet_rows(index, true);
    }
    if (rows % 2 == 1 && (!kStreams || rows <= used)) meet_rows(rows - 1, false);
  }

  DWCONV3D_INLINE void store(const MmaParams& p, int stage) {
#pragma unroll
    for (int i = 0; i < kRows * kStrips; i += 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = i / kStrips, strip = i % kStrips + j / 2;
        const Bits<4> cells = to_bits<T, 2>(&accumulators_[kDepthTaps - 1][row][strip][j % 2 * 2]);
        shared_store(lines_[j % 2] + stage + row * p.result.row_pitch + strip * kChunkBytes, cells);
        left_[i / 2].word[j] = cells.word[0];
      }
    }
    if (kStreams) watch();
  }

  // Where registers allow, it waits for the next tick's products, as the tensor cores may be busy.
  DWCONV3D_INLINE void watch() {
#pragma unroll
    for (const Bits<16>& strips : left_) multiply_matrices<T>(watch_, strips, {});
  }

  // Registers; the compiler drops what an instance never reads.
  MmaWindow<kIndex, false> window_;
  int lines_[2];
  int band_at_[kPhases][kChunks];
  PendingParameter<T> pending_bias_[2];
  float bias_[2];
  Bits<16> left_[kRows * kStrips / 2] = {};  // the last results
  Fragment watch_ = {};  // the results times zero: NaN once one of them has not been finite
  uint32_t bands_[kStreams ? 1 : kDepthTaps * kTapRows][kPhases][kChunks];
  Fragment accumulators_[kDepthTaps][kRows][kStrips] = {};
};

}  // namespace dwconv3d::cuda
