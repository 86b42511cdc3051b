// Keeps a block's weights in shared memory, in the form in which bands are read from there.
//
// A word of a band holds what joins two neighbouring cells to one result: two taps in NCDHW, and
// else one tap and a zero for the other channel. Word i of a row has tap i in its high half, and in
// its low half the tap that meets the cell before.
#pragma once

#include "cuda/families/mma/kernel/window.cuh"

namespace dwconv3d::cuda {

template <int kIndex, typename T, int kTaps>
DWCONV3D_INLINE void store_band(const MmaParams& p, int filter, int kd, int kh,
                                const float (&taps)[kTaps]) {
  constexpr MmaSpec kSpec = kMmaSpecs[kIndex];
  const uint32_t halves = p.group_bits == 0 ? ~0U : filter % 2 == 0 ? 0xffffU : 0xffff0000U;
  const int row = (filter * kSpec.d.taps + kd) * kSpec.h.taps + kh;
  const auto tap = [&](int kw) { return kw >= 0 && kw < kTaps ? taps[kw] : 0.0F; };
#pragma unroll
  for (int i = 0; i < kSpec.band_words(); ++i) {
    shared_store<4>(p.bands + (row * kSpec.band_words() + i) * 4,
                    {{pack<T>(tap(i - kSpec.w.input_dilation), tap(i)) & halves}});
  }
}

// Where the lane's word of a chunk's band lies, for the first row of taps.
template <int kIndex>
DWCONV3D_INLINE int band_offset(const MmaParams& p, const MmaWarp& warp, int phase, int chunk) {
  constexpr MmaSpec kSpec = kMmaSpecs[kIndex];
  const int k = chunk * kChunkCells + warp.fragment_column(), n = warp.fragment_row();
  const int channels = (1 << p.group_bits) - 1, channel = n & channels;
  const int word = MmaWindow<kIndex, false>::tap(p, k, phase, n) +
                   ((channel & 1) == 0 ? kSpec.w.input_dilation : 0);
  const bool meets = (k & channels) == (channel & ~1) && within(word, kSpec.band_words());
  return p.bands + ((warp.group << p.group_bits) + channel) * kSpec.band_bytes() +
         (meets ? word : kSpec.band_words() - 1) * 4;
}

}  // namespace dwconv3d::cuda
