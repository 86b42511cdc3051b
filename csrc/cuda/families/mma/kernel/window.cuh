// How a warp's products cover its window of a source plane.
//
// A product takes two chunks of each of 16 lines: one above the other for a pair of tap rows, or
// side by side for the row that is left over. Neighbouring strips share the former.
#pragma once

#include "cuda/families/mma/kernel/place.cuh"

namespace dwconv3d::cuda {

using Fragment = float[4];

template <int kIndex, bool kTransposed>
class MmaWindow {
 public:
  static constexpr MmaSpec kSpec = kMmaSpecs[kIndex];

  DWCONV3D_INLINE MmaWindow(const MmaParams& p, const MmaWarp& warp) {
    // The four matrices go down the lines, then to the other chunk; transposed, the other way.
    const int low = warp.lane >> 3 & 1, high = warp.lane >> 4, second = kTransposed ? low : high;
    const int line = warp.offset(p, p.source, (warp.lane & 7) + 8 * (kTransposed ? high : low),
                                 kSpec.window_start(kSpec.strips()));
    stacked_ = opaque(line + second * row_offset<kSpec.h.own()>(p.source, 1));
    abreast_ = opaque(line + second * kChunkBytes);
  }

  // For the window's row `row`, and if `paired` the next. Calls use(fragment, strip, chunk of the
  // strip's window), for the chunks from `begin` to `end`.
  template <typename Use>
  DWCONV3D_INLINE void for_products(const MmaParams& p, int stage, int row, bool paired, int begin,
                                    int end, Use use) const {
    constexpr MmaSpec kOwn = kSpec;
    const int first =
        (paired ? stacked_ : abreast_) + stage + row_offset<kOwn.h.own()>(p.source, row);
#pragma unroll
    for (int at = 0; at < kOwn.window_chunks(); ++at) {
      Bits<16> fragment;
      bool is_loaded = false;
#pragma unroll
      for (int strip = 0; strip < kOwn.strips(); ++strip) {
        const int chunk = at - kOwn.window_start(strip);
        if (chunk < begin || chunk >= end || (!paired && chunk % 2 == 1)) continue;
        if (!is_loaded) fragment = load_matrices<kTransposed>(first + at * kChunkBytes);
        is_loaded = true;
        use(fragment, strip, chunk);
      }
    }
  }

  // The tap that joins cell k of a strip's window to its result n, whatever their channels.
  DWCONV3D_INLINE static int tap(const MmaParams& p, int k, int phase, int n) {
    return p.band_shift + (k >> p.group_bits) * kSpec.w.input_dilation -
           ((phase * kChunkCells + n) >> p.group_bits) * kSpec.w.stride;
  }

 private:
  int stacked_;
  int abreast_;
};

// Whether a depth tap has a plane of results at a phase of the depth stride.
template <int kIndex>
DWCONV3D_INLINE constexpr bool is_active(int phase, int kd) {
  constexpr int kStride = kMmaSpecs[kIndex].d.stride;
  return (phase - kd) % kStride == 0;
}

}  // namespace dwconv3d::cuda
