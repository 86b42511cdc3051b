// The warps that make dw and db. They sum over the lines:
//   products (16 x 8) = window^T (16 cells x 16 lines) * partner strip (16 lines x 8 cells),
// and a tap's gradient is the sum along one diagonal, taken once at the end. Tensor cores truncate
// as they accumulate, so each tick's products start from zero, and join the sums by ordinary
// additions.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/families/mma/kernel/window.cuh"

namespace dwconv3d::cuda {

// What a tick has.
enum TickFlag { kHasSource = 1, kOwnsSource = 2, kHasPartnerPlane = 4, kTickFlagBits = 3 };

template <int kIndex, typename T>
class SumsWarp {
 public:
  static constexpr MmaSpec kSpec = kMmaSpecs[kIndex];

  DWCONV3D_INLINE SumsWarp(const MmaParams& p, const MmaBlock& block, const MmaWarp& warp)
      : window_(p, warp),
        partner_(opaque(warp.offset(p, p.result, warp.lane & 15, kStrips) +
                        (warp.lane >> 4) * kChunkBytes)),
        own_(opaque(warp.offset(p, p.source, warp.lane & 15, kOwnChunks) +
                    (warp.lane >> 4) * kChunkBytes)),
        is_last_(warp.column + 1 == p.column_warps.value &&
                 block.column_tile + 1 == p.tiles[2].value) {}

  template <int kPhase>
  DWCONV3D_INLINE void tick(const MmaParams& p, int source, int partner, int flags) {
    advance_partners(p, partner, kPhase, flags);
    if ((flags & kHasSource) == 0) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      constexpr MmaSpec kOwn = kSpec;
#pragma unroll
      for (int index = 0; index < kOwn.tap_rows(i); index += 2) {
        if (kOwn.skips_rows(kArchitecture == 90) && index > 0 && index >= p.map.axes[1].taps) break;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; chunk += kChunkBatch)
          meet_rows(p, source, kPhase, i, index, chunk);
      }
    }
    if ((flags & kOwnsSource) != 0) add_source(p, source);
  }

  // Puts the sums in the scratch of reduce_terms(), as [depth tap][row][column] and then the bias.
  // Each position of a strip counts as a rank.
  DWCONV3D_INLINE void stage(const MmaParams& p, const MmaWarp& warp) const {
    constexpr MmaSpec kOwn = kSpec;
    constexpr int kValues = kOwn.taps() + 1;
    const int channels = (1 << p.group_bits) - 1;
#pragma unroll
    for (int e = 0; e < 2 * kPhases; ++e) {
      const int phase = e / 2, n = warp.fragment_column() + e % 2;
      const int filter = (warp.group << p.group_bits) + (n & channels);
      const int first =
          filter * p.reduction.filter_pitch + (warp.rank * kChunkCells >> p.group_bits);
      const int row = first + ((phase * kChunkCells + n) >> p.group_bits) / kPhases;
      if (phase == 0) {
        stage_term<kValues>(first + (n >> p.group_bits), kValues - 1, bias_sums_[e], warp.lane < 4);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int k = chunk * kChunkCells + warp.fragment_row();
        const int kw = MmaWindow<kIndex, true>::tap(p, k, phase, n);
        const bool is_tap = ((k ^ n) & channels) == 0 && within(kw, kOwn.w.taps);
#pragma unroll
        for (int i = 0; i < kDepthTaps * kTapRows; ++i) {
          stage_term<kValues>(row, i * kOwn.w.taps + kw, sums_[i][phase][chunk][e % 2], is_tap);
        }
      }
    }
  }

 private:
  static constexpr int kDepthTaps = kSpec.d.taps, kTapRows = kSpec.h.taps, kRows = kSpec.h.tile;
  static constexpr int kStrips = kSpec.strips(), kChunks = kSpec.chunks;
  static constexpr int kPhases = kSpec.w.input_dilation, kOwnChunks = kSpec.window_start(kStrips);
  // Whose products are in registers together. With a stride, strips share few chunks anyway.
  static constexpr int kChunkBatch = kSpec.w.stride * kPhases > 1 ? 1 : kChunks > 3 ? 2 : kChunks;

  DWCONV3D_INLINE static Bits<8> half_of(const Bits<16>& pair, int half) {
    return {{pair.word[2 * half], pair.word[2 * half + 1]}};
  }

  // Ones times a chunk are the sums of its columns.
  DWCONV3D_INLINE static void add_chunk(Fragment& sums, const Bits<8>& chunk) {
    const uint32_t ones = pack<T>(1.0F, 1.0F);
    multiply_matrices<T>(sums, {{ones, ones, ones, ones}}, chunk);
  }

  DWCONV3D_INLINE void advance_partners(const MmaParams& p, int stage, int phase, int flags) {
#pragma unroll
    for (int kd = kDepthTaps - 1; kd >= 0; --kd) {
      if (!is_active<kIndex>(phase, kd)) continue;
#pragma unroll
      for (int i = 0; i < kRows * kStrips; ++i) {
        partners_[kd][i] = kd == 0 ? Bits<8>{} : partners_[larger(kd - 1, 0)][i];
      }
    }
    if (!is_active<kIndex>(phase, 0) || (flags & kHasPartnerPlane) == 0) return;
#pragma unroll
    for (int i = 0; i < kRows * kStrips; i += 2) {
      const Bits<16> pair = load_matrices<true>(
          partner_ + stage + i / kStrips * p.result.row_pitch + i % kStrips * kChunkBytes);
      partners_[0][i] = half_of(pair, 0);
      partners_[0][i + 1] = half_of(pair, 1);
    }
    if (!p.sums_bias || p.own_planes > 0) return;
    Fragment sums = {};
#pragma unroll
    for (int i = 0; i < kRows * kStrips; ++i) add_chunk(sums, partners_[0][i]);
    bias_sums_[0] += sums[0];
    bias_sums_[1] += sums[1];
  }

  // The last warp along W also owns its halo.
  DWCONV3D_INLINE void add_source(const MmaParams& p, int stage) {
    constexpr MmaSpec kOwn = kSpec;
    Fragment sums[2] = {};
#pragma unroll
    for (int i = 0; i < kOwn.h.own(); ++i) {
      const int row = own_ + stage + row_offset<kOwn.h.own()>(p.source, p.own_row + i);
#pragma unroll
      for (int at = 0; at < kOwn.window_chunks(); at += 2) {
        const Bits<16> pair = load_matrices<true>(row + at * kChunkBytes);
        add_chunk(sums[at >= kOwnChunks], half_of(pair, 0));
        if (at + 1 < kOwn.window_chunks()) add_chunk(sums[at + 1 >= kOwnChunks], half_of(pair, 1));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) bias_sums_[i] += sums[0][i] + (is_last_ ? sums[1][i] : 0);
  }

  // For row i of each line, and the rows of taps `index` and the next among those that meet it.
  DWCONV3D_INLINE void meet_rows(const MmaParams& p, int source, int phase, int i, int index,
                                 int first) {
    constexpr MmaSpec kOwn = kSpec;
    const int kh = kOwn.first_tap_row(i) + index * kOwn.h.input_dilation;
    const bool paired = index + 1 < kOwn.tap_rows(i);
    Fragment products[kDepthTaps][kPhases][kChunks] = {};
    window_.for_products(p, source, kOwn.h.cell(i, kh), paired, first, first + kChunkBatch,
                         [&](const Bits<16>& cells, int strip, int chunk) {
#pragma unroll
                           for (int kd = 0; kd < kDepthTaps; ++kd) {
                             if (!is_active<kIndex>(phase, kd)) continue;
                             multiply_matrices<T>(products[kd][strip % kPhases][chunk], cells,
                                                  partners_[kd][i * kStrips + strip]);
                           }
                         });
#pragma unroll
    for (int j = 0; j < kDepthTaps * kPhases * kChunks; ++j) {
      const int kd = j / kChunks / kPhases, kind = j / kChunks % kPhases, chunk = j % kChunks;
      if (chunk < first || chunk >= first + kChunkBatch) continue;
      if (!is_active<kIndex>(phase, kd) || (!paired && chunk % 2 == 1)) continue;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int row = kd * kTapRows + kh + (paired ? e / 2 * kOwn.h.input_dilation : 0);
        const int at = chunk + (paired ? 0 : e / 2);
        if (at < kChunks) sums_[row][kind][at][e % 2] += products[kd][kind][chunk][e];
      }
    }
  }

  MmaWindow<kIndex, true> window_;
  int partner_;
  int own_;
  bool is_last_;
  float bias_sums_[2] = {};
  Bits<8> partners_[kDepthTaps][kRows * kStrips] = {};
  float sums_[kDepthTaps * kTapRows][kPhases][kChunks][2] = {};
};

// Called by the whole block after stage().
template <int kIndex, typename T>
DWCONV3D_INLINE void store_sums(const MmaParams& p, const Buffers& buffers, const MmaBlock& block) {
  constexpr MmaSpec kSpec = kMmaSpecs[kIndex];
  constexpr unsigned kRows = kSpec.h.taps, kColumns = kSpec.w.taps;
  const Correlation& map = p.map;
  zero_cropped_taps<T>(map, p.reduction, buffers.weight_sums, block.first_filter, block.filters);
  void* const weight_sums =
      slot_of(buffers.weight_sums, block.slot, map.filters * map.order.per_filter);
  void* const bias_sums = slot_of(buffers.bias_sums, block.slot, map.filters);
  reduce_terms<kSpec.taps() + 1>(
      p.reduction, block.filters, kSpec.taps() + (p.sums_bias && block.tap_tile == 0),
      [&](int filter, unsigned value, float sum, bool wanted) {
        const bool is_bias = value == kSpec.taps();
        const int kd = block.tap_tile * kSpec.d.taps + value / (kRows * kColumns);
        const int kh = value / kColumns % kRows, kw = value % kColumns;
        wanted =
            wanted &&
            (is_bias || (kd < map.axes[0].taps && kh < map.axes[1].taps && kw < map.axes[2].taps));
        filter = wanted ? block.first_filter + filter : 0;
        store_sum<T>(p.reduction, map.float_parameters, is_bias ? bias_sums : weight_sums,
                     is_bias ? filter : map.order.at(filter, kd, kh, kw), sum, wanted);
      });
}

}  // namespace dwconv3d::cuda
