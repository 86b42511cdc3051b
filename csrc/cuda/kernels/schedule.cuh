// The depth schedule of the march kernel: what happens at each tick.
//
// Workers keep a few result planes rolling through slots, one slot for each depth tap. A plane
// enters the first slot, moves on at every tick, and leaves from the last. The tick's source plane
// meets every slot at once. Strides, padding, dilation and the seams between samples only change
// which ticks have a source and which slots hold a plane, so the block tabulates that once.
#pragma once

#include "cuda/kernels/numbers.cuh"
#include "cuda/params/march.h"

namespace dwconv3d::cuda {

// The low bits of a tick's flags tell which slots hold a plane.
constexpr int kHasSource = 1 << 8;
constexpr int kHasPartner = 1 << 9;
constexpr int kJoinsBias = 1 << 10;
constexpr int kEnd = 1 << 11;

constexpr int kNoPlane = -1;

// Planes are counted from a block's first channel in the first sample.
struct Tick {
  int source = kNoPlane;
  int partner = kNoPlane;  // enters
  int result = kNoPlane;   // leaves
  int flags = 0;
};

// A tick's planes come in early and go out late, so its two halves are read at different times.
struct Arrivals {
  int source;
  int partner;

  DWCONV3D_INLINE static Arrivals read(int tick) {
    const Bits<8> bits = shared_load<8>(tick);
    return {static_cast<int>(bits.word[0]), static_cast<int>(bits.word[1])};
  }
};

struct Work {
  int result;
  int flags;

  DWCONV3D_INLINE static Work read(int tick) {
    const Bits<8> bits = shared_load<8>(tick + 8);
    return {static_cast<int>(bits.word[0]), uniform(static_cast<int>(bits.word[1]))};
  }
};

// Writes the ticks of one item, and end marks as far as the block looks ahead.
DWCONV3D_OUTLINE void build_ticks(const MarchParams& p, int first_tap, int sample_part,
                                  int depth_part, int phase) {
  const AxisMap& d = p.map.axes[0];
  const int taps = smaller(p.chunk_taps, d.taps - first_tap);
  const int first_sample = sample_part * p.item_samples;
  const int samples = smaller(p.item_samples, static_cast<int>(p.map.batch) - first_sample);
  const int first_result = phase + depth_part * p.item_planes * d.dilation;
  const int planes = smaller(p.item_planes, ceil_div(d.results - first_result, d.dilation));
  const int source_planes = static_cast<int>(p.map.source.sample / p.map.source.axes[0]);
  const int result_planes = static_cast<int>(p.map.result.sample / p.map.result.axes[0]);

  // Tick t of a sample meets position start + t * dilation of the upsampled source.
  const int start = first_result * d.stride + first_tap * d.dilation - d.pad;
  const int last_position = (d.sources - 1) * d.input_dilation;
  const int length = planes > 0 ? (planes - 1) * d.stride + taps : 0;

  // One sample's last ticks and the next one's first can coincide where both meet only padding.
  const int leading = ceil_div(-start, d.dilation);
  const int trailing = length - 1 - floor_div(last_position - start, d.dilation);
  const int overlap = larger(0, smaller(smaller(leading, trailing), smaller(taps - 1, length / 2)));
  const int period = length - overlap;
  const int count = samples * period + overlap;

#pragma unroll 1
  for (int i = thread_index(); i <= count + p.lookahead; i += thread_count()) {
    Tick tick;
    if (i >= count) tick.flags = kEnd;
#pragma unroll 1
    for (int back = 0; back < 2 && i < count; ++back) {
      const int sample = i / period - back;
      const int t = i - sample * period;
      if (sample < 0 || sample >= samples || t >= length) continue;

      int slots = 0;
#pragma unroll 1
      for (int plane = smaller(t / d.stride, planes - 1); plane >= 0; --plane) {
        const int tap = t - plane * d.stride;
        if (tap >= taps) break;
        const int index =
            (first_sample + sample) * result_planes + first_result + plane * d.dilation;
        if (tap == 0) tick.partner = index;
        if (tap == taps - 1) tick.result = index;
        const int past_bias_tap = first_tap + tap - p.bias_tap;
        if (past_bias_tap >= 0 && past_bias_tap < d.stride) slots |= kJoinsBias;
        slots |= 1 << (p.first_slot + tap);
      }

      const int position = start + t * d.dilation;
      if (slots != 0 && position >= 0 && position <= last_position &&
          position % d.input_dilation == 0) {
        tick.source = (first_sample + sample) * source_planes + position / d.input_dilation;
        tick.flags = slots | kHasSource;
      }
    }
    if (tick.partner != kNoPlane) tick.flags |= kHasPartner;
    shared_store<kTickBytes>(
        p.ticks + i * kTickBytes,
        {{static_cast<uint32_t>(tick.source), static_cast<uint32_t>(tick.partner),
          static_cast<uint32_t>(tick.result), static_cast<uint32_t>(tick.flags)}});
  }
}

}  // namespace dwconv3d::cuda
