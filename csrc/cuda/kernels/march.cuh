// The march kernel: forward, input gradient and weight gradient of every common layer.
//
// A block owns one tile of the plane for a group of filters, and marches along depth, on through
// several samples if they are shallow. Each source plane passes through shared memory once. While
// the workers compute on one stage, the next planes arrive in others, and the last result leaves
// in wide, coalesced stores: one barrier a tick.
#pragma once

#include <type_traits>

#include "cuda/kernels/band.cuh"
#include "cuda/kernels/mover.cuh"
#include "cuda/kernels/stencil.cuh"

namespace dwconv3d::cuda {

// One item's place in the plane, as the ends of its two copy tables.
struct Item {
  int source_table_end;
  int result_table_end;
};

// Zeroes the stages and builds the item's tables. The block must be done with all of them.
template <int kLanes>
DWCONV3D_OUTLINE Item prepare_item(const MarchParams& p, int first_filter, int tap_chunk,
                                   int index) {
  for (int at = thread_index() * 16; at < p.results; at += thread_count() * 16) {
    shared_store(at, Bits<16>{});
  }
  const int phase_w = take_digit(index, p.map.axes[2].dilation);
  const int phase_h = take_digit(index, p.map.axes[1].dilation);
  const int phase_d = take_digit(index, p.map.axes[0].dilation);
  const int tile_w = take_digit(index, p.tiles[1]);
  const int tile_h = take_digit(index, p.tiles[0]);
  const int depth_part = take_digit(index, p.depth_parts);
  build_ticks(p, tap_chunk * p.chunk_taps, index, depth_part, phase_d);
  const Item item{build_table<kLanes>(p, p.source, p.map.source, first_filter, tile_h, tile_w,
                                      phase_h, phase_w),
                  build_table<kLanes>(p, p.result, p.map.result, first_filter, tile_h, tile_w,
                                      phase_h, phase_w)};
  barrier();
  return item;
}

// The planes of one tensor, for one item. Byte is const for a tensor that is read.
template <typename T, typename Byte>
struct Stream {
  Byte* base;
  int plane_bytes;
  int chunk_bytes;
  Route route;

  DWCONV3D_INLINE Stream(Byte* channel, const View& view, const Tile& tile, int table_end)
      : base(channel),
        plane_bytes(static_cast<int>(view.axes[0]) * kBytesOf<T>),
        chunk_bytes(tile.chunk_bytes),
        route{tile.table, table_end, tile.sweep_global, tile.sweep_shared} {}

  // Fetches or drains a plane: inline if chunks are known to be 16 bytes, else by a call.
  template <bool kAligned>
  DWCONV3D_INLINE void move(int index, int stage) const {
    Byte* const plane = step_address(base, index, plane_bytes);
    if constexpr (kAligned) {
      Route wanted = route;
      if (index == kNoPlane) wanted.table_end = 0;
      if constexpr (std::is_const_v<Byte>) {
        fetch_chunks<16>(wanted, plane, stage);
      } else {
        drain_chunks<16>(wanted, plane, stage);
      }
    } else if (index != kNoPlane) {
      if constexpr (std::is_const_v<Byte>) {
        fetch_tile<T>(route, chunk_bytes, plane, stage);
      } else {
        drain_tile<T>(route, chunk_bytes, plane, stage);
      }
    }
  }
};

template <typename T, bool kHasAlignedLoop, typename Worker>
DWCONV3D_INLINE void march_item(const MarchParams& p, const Buffers& buffers, int first_filter,
                                const Item& item, Worker& worker) {
  const auto offset = [&](const View& view) {
    return first_filter / view.share * view.channel * kBytesOf<T>;
  };
  // A launch for sums alone may use an instance that makes results too; they go nowhere.
  const bool drains = Worker::kResult && (!Worker::kSums || buffers.result != nullptr);
  const Stream<T, const char> source(
      static_cast<const char*>(buffers.source) + offset(p.map.source), p.map.source, p.source,
      item.source_table_end);
  const Stream<T, const char> partner(
      Worker::kSums ? static_cast<const char*>(buffers.partner) + offset(p.map.result) : nullptr,
      p.map.result, p.result, item.result_table_end);
  const Stream<T, char> result(
      drains ? static_cast<char*>(buffers.result) + offset(p.map.result) : nullptr, p.map.result,
      p.result, item.result_table_end);
  const auto fetch = [&](auto aligned, int tick, int input) {
    constexpr bool kAligned = decltype(aligned)::value;
    const Arrivals planes = Arrivals::read(tick);
    source.template move<kAligned>(planes.source, input);
    if constexpr (Worker::kSums) {
      partner.template move<kAligned>(planes.partner, input + p.source.stage_bytes);
    }
    commit_copies();
  };
  constexpr std::true_type kYes;
  constexpr std::false_type kNo;
#pragma unroll 1
  for (int i = 0; i < p.lookahead; ++i) fetch(kNo, p.ticks + i * kTickBytes, i * p.input_bytes);

  int at = p.ticks;
  Work tick = Work::read(at);
  int finished = kNoPlane;
  // The stages that the last tick used.
  int input = p.lookahead * p.input_bytes;
  int output = p.results;

  const auto advance = [&](auto with_source, auto aligned) {
    const Work next = Work::read(at + kTickBytes);
    static_assert(kMaxLookahead == 3);
    wait_for_copies<2>();
    if (p.lookahead <= 2) wait_for_copies<1>();
    if (p.lookahead == 1) wait_for_copies<0>();
    barrier();
    fetch(aligned, at + p.lookahead * kTickBytes, input);
    if (drains) result.template move<decltype(aligned)::value>(finished, output);

    input = input + p.input_bytes == p.results ? 0 : input + p.input_bytes;
    output = 2 * p.results + p.result.stage_bytes - output;
    worker.template tick<decltype(with_source)::value>(
        p, {input, input + p.source.stage_bytes, output}, tick.flags);
    finished = tick.result;
    tick = next;
    at += kTickBytes;
  };

  // Where arithmetic is the limit, aligned tiles get a copy of the main loop without calls.
  const bool aligned = p.source.chunk_bytes == 16 && p.result.chunk_bytes == 16;
#pragma unroll 1
  while (true) {
    if constexpr (kHasAlignedLoop) {
      if (aligned) {
#pragma unroll 1
        while ((tick.flags & kHasSource) != 0) advance(kYes, kYes);
      }
    }
#pragma unroll 1
    while ((tick.flags & kHasSource) != 0) advance(kYes, kNo);
    if ((tick.flags & kEnd) != 0) break;
    advance(kNo, kNo);
  }
  barrier();
  if (drains) result.template move<false>(finished, output);
}

template <int kIndex>
constexpr int kRegistersOf = specs::kList[kIndex].registers;

template <int kIndex, int kLanes, typename T>
using WorkerOf = std::conditional_t<specs::kList[kIndex].engine == Engine::kTensor, Band<kIndex, T>,
                                    Stencil<kIndex, kLanes, T>>;

template <int kIndex, int kLanes, typename T>
DWCONV3D_KERNEL(kRegistersOf<kIndex>)
march(DWCONV3D_PARAM MarchParams p, DWCONV3D_PARAM Buffers buffers) {
  using Worker = WorkerOf<kIndex, kLanes, T>;
  constexpr Spec kSpec = specs::kList[kIndex];
  int slot = block_index();
  const int first_filter = take_digit(slot, p.groups) * p.filter.count;
  const int tap_chunk = take_digit(slot, p.tap_chunks);
  const Assignment job{first_filter, tap_chunk, slot};
  Worker worker(p, buffers, job);

  // Without sums, each item has a block of its own.
#pragma unroll 1
  for (int index = slot; index < p.items; index += p.slots) {
    const Item item = prepare_item<kLanes>(p, first_filter, tap_chunk, index);
    worker.begin_item(p);
    march_item<T, kSpec.arithmetic_bound()>(p, buffers, first_filter, item, worker);
    if constexpr (!Worker::kSums) break;
    if constexpr (Worker::kSums) {
      barrier();
      worker.reduce(p, buffers, job, index != slot);
    }
  }
}

}  // namespace dwconv3d::cuda
