// The depth schedule of the march kernel: what happens at each tick.
//
// Workers keep one plane of accumulators for each depth tap. A result plane enters at tap 0, moves
// to the next tap at every tick, and leaves from the last. The tick's source plane meets all active
// taps at once. Strides, padding, dilation and the seams between samples only change which ticks
// have a source and which taps are active, so the block tabulates that once for an item.
#pragma once

#include "cuda/families/march/kernel/item.cuh"
#include "cuda/families/march/specs.h"

namespace dwconv3d::cuda {

// A tick's flags: a bit for each active tap, these, and the shifts of its three tiles.
constexpr int kActiveTaps = (1 << kMaxDepthTaps) - 1;
constexpr int kHasPartner = 1 << kMaxDepthTaps;
constexpr int kHasResult = 2 << kMaxDepthTaps;
constexpr int kWholeResult = 4 << kMaxDepthTaps;  // and nothing to add it up with
constexpr int kEnd = 8 << kMaxDepthTaps;
constexpr int kFromState = 16 << kMaxDepthTaps;
// A plane of results adds those that it repeats, and is kept for a later one that repeats it.
constexpr int kAddsCarry = 32 << kMaxDepthTaps, kKeepsCarry = 64 << kMaxDepthTaps;
constexpr int kSourceShift = 16, kPartnerShift = 20, kResultShift = 24;
static_assert(kKeepsCarry < 1 << kSourceShift && kWidestChunk == 1 << 4);

DWCONV3D_INLINE int shift_of(int flags, int position) { return flags >> position & 15; }

// Planes are counted from the start of their tensor.
struct Tick {
  int source;
  int partner;  // enters
  int result;   // leaves
  int flags;

  DWCONV3D_INLINE static Tick read(int offset) {
    const Bits<kTickBytes> bits = shared_load<kTickBytes>(offset);
    return {static_cast<int>(bits.word[0]), static_cast<int>(bits.word[1]),
            static_cast<int>(bits.word[2]), static_cast<int>(bits.word[3])};
  }

  DWCONV3D_INLINE void write(int offset) const {
    shared_store<kTickBytes>(offset,
                             {{static_cast<uint32_t>(source), static_cast<uint32_t>(partner),
                               static_cast<uint32_t>(result), static_cast<uint32_t>(flags)}});
  }
};

// corner_address() of each tensor.
struct CornerAddresses {
  uint32_t source;
  uint32_t partner;
  uint32_t result;
  uint32_t state;
};

// Writes the ticks of one item, and end marks as far as the block looks ahead.
template <int kDepthTaps, bool kResult, bool kSums, Boundary kBoundary>
DWCONV3D_INLINE void build_ticks(const MarchParams& p, const Assignment& job, const Item& item,
                                 const CornerAddresses& corners, bool drains) {
  const AxisMap& d = p.map.axes[0];
  const DepthSplit& split = p.depth;
  const int first_tap = job.tap_chunk * split.chunk_taps;
  const int taps = smaller(split.chunk_taps, d.taps - first_tap);
  const int first_sample = item.sample_part * split.item_samples;
  const int samples = smaller(split.item_samples, split.worker_samples - first_sample);
  const int first_result = item.phase[0] + item.depth_part * split.part_planes * d.dilation;
  const int planes =
      smaller(split.part_planes, split.dilation.ceil_quotient(d.results - first_result));

  // At time t of a sample, the source is at start + t * dilation, counted with its input dilation.
  // Planes enter from time 0 to last_entry. Only partners are needed before the first source.
  const int start = first_result * d.stride + first_tap * d.dilation - d.pad;
  const int first_source = split.dilation.ceil_quotient(-start);
  const int last_entry = (planes - 1) * d.stride;
  const int exit = kResult ? kDepthTaps - 1 : taps - 1;
  const int first_time = kSums ? 0 : smaller(first_source, exit);
  const int end_time = planes > 0 ? (samples - 1) * split.period.value + last_entry + exit + 1 : 0;

  const auto shift = [](const Tile& tile, uint32_t corner, int plane) {
    return static_cast<int>((corner + plane * tile.global_plane_stride) & tile.shift_mask);
  };
  // The result plane that enters at a time, or -1. A folded one adds its carry's flags.
  const auto entering = [&](int time, int& carry) {
    int sample = larger(time, 0);
    int plane = split.period.split(sample);
    const bool exists = split.stride.split(plane) == 0 && time >= 0 && plane < planes;
    if (!exists || sample >= samples) return -1;
    plane = first_result + plane * d.dilation;
    if constexpr (kBoundary == Boundary::kFolded) {
      const int element = p.planes.element(plane);
      if (p.planes.next_position(element, 0) < plane) carry |= kAddsCarry;
      if (p.planes.next_position(element, plane + 1) >= 0) carry |= kKeepsCarry;
      plane = element;
    }
    return (first_sample + sample) * p.result.planes_apart + plane;
  };

  const int last_time = larger(end_time, first_time) + p.lookahead;
#pragma unroll 1
  for (int time = first_time + thread_index(); time <= last_time; time += thread_count()) {
    Tick tick{0, 0, 0, time >= end_time ? kEnd : 0};

    // The source plane, and the taps at which planes of its own sample wait for it.
    int sample = larger(time - first_source, 0);
    const int t = first_source + split.period.split(sample);
    int source = start + t * d.dilation, strides = t;
    const bool exists = split.input_dilation.split(source) == 0 && source < d.sources &&
                        time >= first_source && time < end_time && sample < samples;
    const int entered = (2 << smaller(t, taps - 1)) - 1;
    const int passed = (1 << smaller(larger(t - last_entry, 0), kMaxDepthTaps)) - 1;
    if (exists) {
      const int plane = kBoundary == Boundary::kMapped ? p.planes.element(source) : source;
      const bool in_state = kBoundary == Boundary::kMapped && plane < 0;
      tick.source = in_state ? (first_sample + sample) * p.state.planes_apart + source
                             : (first_sample + sample) * p.source.planes_apart + plane;
      tick.flags |= in_state ? kFromState : 0;
      tick.flags |= split.stride_pattern << split.stride.split(strides) & entered & ~passed;
      tick.flags |= shift(p.source, in_state ? corners.state : corners.source, tick.source)
                    << kSourceShift;
    }

    // The planes that enter and leave.
    int unused = 0;
    if (kSums) tick.partner = entering(time, unused);
    if (kSums && tick.partner >= 0) {
      tick.flags |= kHasPartner | shift(p.result, corners.partner, tick.partner) << kPartnerShift;
    }
    int carry = 0;
    if (kResult && drains) tick.result = entering(time - exit, carry);
    if (kResult && drains && tick.result >= 0 && (carry & kKeepsCarry) == 0) {
      tick.flags |= kHasResult | (p.siblings == 1 && carry == 0 ? kWholeResult : 0) |
                    shift(p.result, corners.result, tick.result) << kResultShift;
    }
    tick.flags |= carry;
    tick.write(p.ticks + (time - first_time) * kTickBytes);
  }
}

}  // namespace dwconv3d::cuda
