// Copies tiles between global and shared memory, for any layout, alignment, padding and dilation.
//
// A tile is the same box in every plane, so each thread works out once which chunks of it are its
// own: a first one, and others at equal steps. Cells outside the tensor are never copied.
#pragma once

#include "cuda/families/march/kernel/item.cuh"
#include "cuda/families/march/specs.h"

namespace dwconv3d::cuda {

// A thread's share of a tile.
struct Route {
  int64_t global;  // its first chunk, from the start of the tensor
  int begin;       // the same in a pipeline stage
  int room;        // from there to the end of its span or its rows
  int member;      // of its team
  int channel;
  int sample;

  DWCONV3D_INLINE Route(const MarchParams& p, const Tile& tile, const Corner& corner, int bytes,
                        bool may_wrap = false) {
    int rest = thread_index();
    member = tile.team.split(rest);
    const int lead = member * tile.chunk_bytes;
    global = lead;
    begin = tile.offset + lead;
    int span = bytes, steps = 1;

    // Each axis either lengthens the span or takes a coordinate from the thread's index.
    const auto place = [&](const TileAxis& axis, int origin, bool stepped) {
      int element = origin;
      if (axis.in_span) {
        const int cell = larger(0, -origin), count = smaller(axis.cells, axis.size - origin) - cell;
        if (count <= 0) steps = 0;
        span += (count - 1) * axis.stride;
        begin += cell * axis.stride;
        element += cell;
      } else {
        const int cell = axis.threads.split(rest);
        int run = cell;
        const int in_run = axis.run.split(run);
        begin += run * axis.run_stride + in_run * axis.stride;
        element += run * axis.period + in_run;
        if (may_wrap && axis.wraps)
          element = element_behind(element, axis.size, PaddingMode::kCircular);
        if (stepped) {
          const int skipped = tile.step_rows.ceil_quotient(-element);
          steps *= smaller(axis.threads.quotient(axis.cells - 1 - cell) + 1,
                           tile.step_rows.ceil_quotient(axis.size - element)) -
                   skipped;
          element += skipped * tile.step_rows.value;
          begin += skipped * tile.shared_step;
        } else if (!within(element, axis.size)) {
          steps = 0;
        }
      }
      global += element * axis.global_stride;
      return element;
    };
    place(tile.column, corner.column, false);
    place(tile.row, corner.row, tile.steps_rows);
    channel = place(tile.channel, corner.channel, false);
    sample = rest;
    begin += rest * tile.sample_stride;
    global += rest * tile.global_sample_stride;

    if (rest >= p.samples || (tile.steps_rows && lead >= span)) steps = 0;
    room = tile.steps_rows ? steps * tile.shared_step : span - lead;
    if (steps <= 0) room = kNoRoom;
  }

  DWCONV3D_INLINE Route in_state(const StateTile& state) const {
    Route route = *this;
    route.global += channel * state.channel_gap + sample * state.sample_gap;
    return route;
  }

  // Whatever part of a chunk or a span is added to it.
  static constexpr int kNoRoom = -(1 << 20);
};

// The address, modulo 2^32, of a tile's first cell in plane 0.
DWCONV3D_INLINE uint32_t corner_address(const void* tensor, const Tile& tile,
                                        const Corner& corner) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(tensor)) +
         corner.channel * static_cast<uint32_t>(tile.channel.global_stride) +
         corner.row * static_cast<uint32_t>(tile.row.global_stride) +
         corner.column * static_cast<uint32_t>(tile.column.global_stride);
}

template <typename Byte>
DWCONV3D_INLINE Byte* round_down(Byte* address, int mask) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): one instruction, where a subtraction takes three
  return reinterpret_cast<Byte*>(bits & ~uintptr_t{static_cast<uint32_t>(mask)});
}

// A thread's chunks of one plane: where the first lies, and the bytes of shared memory from there
// in which others may start.
template <typename Byte>
struct Chunks {
  Byte* global;
  int shared;
  int room;
};

// Copies chunks `first` to `first + kCount`, as far as there is room. All the loads
// go ahead of the stores.
template <int kCount, typename Byte, typename Load, typename Store>
DWCONV3D_INLINE void copy_batch(const Tile& tile, const Chunks<Byte>& chunks, int first, Load load,
                                Store store) {
  const auto global = [&](int i) {
    return i == 0 ? chunks.global : step_address(chunks.global, i, tile.global_step);
  };
  const auto shared = [&](int i) { return chunks.shared + i * tile.shared_step; };
  const auto wanted = [&](int i) { return i * tile.shared_step < chunks.room; };
  decltype(load(chunks.global, 0, true)) values[kCount];
#pragma unroll
  for (int i = first; i < first + kCount; ++i)
    values[i - first] = load(global(i), shared(i), wanted(i));
#pragma unroll
  for (int i = first; i < first + kCount; ++i)
    store(global(i), shared(i), values[i - first], wanted(i));
}

// Copies kSteps chunks, or `tile.steps` in a loop if that is kLoop.
constexpr int kLoop = 0;

template <int kSteps, int kBatch, typename Byte, typename Load, typename Store>
DWCONV3D_INLINE void for_chunks(const Tile& tile, Chunks<Byte> chunks, Load load, Store store) {
  if constexpr (kSteps == kLoop) {
    int left = tile.steps;
#pragma unroll 1
    do {
      copy_batch<kBatch>(tile, chunks, 0, load, store);
      chunks.global = step_address(chunks.global, kBatch, tile.global_step);
      chunks.shared += kBatch * tile.shared_step;
      chunks.room -= kBatch * tile.shared_step;
      left -= kBatch;
    } while (left > 0);
  } else {
    static_assert(kSteps <= kMaxSteps && kMaxSteps == 8);
    copy_batch<smaller(kSteps, 4)>(tile, chunks, 0, load, store);
    if constexpr (kSteps > 4) copy_batch<kSteps - 4>(tile, chunks, 4, load, store);
  }
}

template <int kBytes, int kSteps = kLoop>
DWCONV3D_INLINE void fetch_chunks(const Tile& tile, const Chunks<const char>& chunks) {
  if constexpr (kBytes == 2) {  // cp.async has no such form
    for_chunks<kSteps, 4>(
        tile, chunks,
        [](const char* global, int, bool wanted) { return global_load<2>(global, wanted); },
        [](const char*, int shared, Bits<2> bits, bool wanted) {
          shared_store(shared, bits, wanted);
        });
  } else {
    for_chunks<kSteps, 2>(
        tile, chunks,
        [](const char* global, int shared, bool wanted) {
          copy_async<kBytes>(shared, global, wanted);
          return 0;
        },
        [](const char*, int, int, bool) {});
  }
}

template <int kBytes, int kSteps = kLoop>
DWCONV3D_INLINE void drain_chunks(const Tile& tile, const Chunks<char>& chunks) {
  for_chunks<kSteps, 2>(
      tile, chunks,
      [](char*, int shared, bool wanted) { return shared_load_or_any<kBytes>(shared, wanted); },
      [](char* global, int, Bits<kBytes> bits, bool wanted) {
        global_store(global, bits, wanted);
      });
}

// For a tensor whose first or last chunk is not wholly its own: those two go by elements.
template <int kElementBytes>
DWCONV3D_INLINE void fetch_within(const Tile& tile, const char* tensor, int64_t tensor_bytes,
                                  const Chunks<const char>& chunks) {
  int to = chunks.shared;
#pragma unroll 1
  for (int64_t at = chunks.global - tensor; to < chunks.shared + chunks.room;
       at += tile.global_step, to += tile.shared_step) {
    if (at >= 0 && at <= tensor_bytes - kWidestChunk) {
      copy_async<kWidestChunk>(to, tensor + at, true);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < kWidestChunk; i += kElementBytes) {
      if (at + i < 0 || at + i >= tensor_bytes) continue;
      shared_store(to + i, global_load<kElementBytes>(tensor + at + i));
    }
  }
}

// A plane of a tensor, and its pipeline stage with the tile's shift added.
struct Transfer {
  bool wanted;
  int plane;
  int stage;
};

// Starts copying a tile of a plane into a stage. Ragged spans bring some of their neighbours along.
// Unrolled, it has no branch, so that the copies of a tick overlap each other's latencies.
template <typename T, int kSteps>
DWCONV3D_INLINE void fetch_tile(const Tile& tile, const Route& route, const void* tensor,
                                int64_t tensor_bytes, const Transfer& transfer) {
  if (kSteps == kLoop && !transfer.wanted) return;
  const char* const base = static_cast<const char*>(tensor);
  const int begin = transfer.stage + route.begin, lead = begin & tile.shift_mask;
  const Chunks<const char> chunks{round_down(step_address(displaced(base, route.global),
                                                          transfer.plane, tile.global_plane_stride),
                                             tile.shift_mask),
                                  begin - lead, transfer.wanted ? route.room + lead : 0};
  if constexpr (kSteps != kLoop) {
    fetch_chunks<16, kSteps>(tile, chunks);
  } else if (tile.chunk_bytes == 16 && !tile.overhangs) {
    fetch_chunks<16>(tile, chunks);
  } else if (tile.chunk_bytes == 8) {
    fetch_chunks<8>(tile, chunks);
  } else if (tile.chunk_bytes == 4) {
    fetch_chunks<4>(tile, chunks);
  } else if (kBytesOf<T> == 2 && tile.chunk_bytes == 2) {
    fetch_chunks<2>(tile, chunks);
  } else {
    fetch_within<kBytesOf<T>>(tile, base, tensor_bytes, chunks);
  }
}

// Copies the whole chunks of a stage to a tile of a plane.
template <typename T, int kSteps>
DWCONV3D_INLINE void drain_tile(const Tile& tile, const Route& route, void* tensor,
                                const Transfer& transfer) {
  if (kSteps == kLoop && !transfer.wanted) return;
  const int begin = transfer.stage + route.begin, head = -begin & tile.shift_mask;
  char* const plane = step_address(displaced(static_cast<char*>(tensor), route.global),
                                   transfer.plane, tile.global_plane_stride);
  const Chunks<char> chunks{displaced(plane, static_cast<unsigned>(head)), begin + head,
                            transfer.wanted ? route.room - head - tile.shift_mask : 0};
  if constexpr (kSteps != kLoop) {
    drain_chunks<16, kSteps>(tile, chunks);
  } else if (tile.chunk_bytes == 16) {
    drain_chunks<16>(tile, chunks);
  } else if (tile.chunk_bytes == 8) {
    drain_chunks<8>(tile, chunks);
  } else if (kBytesOf<T> == 4 || tile.chunk_bytes == 4) {
    drain_chunks<4>(tile, chunks);
  } else {
    drain_chunks<2>(tile, chunks);
  }
}

// Copies the elements before and after the whole chunks of a ragged span, one by one.
template <typename T>
DWCONV3D_INLINE void drain_ends(const Tile& tile, const Route& route, void* tensor,
                                const Transfer& transfer) {
  constexpr int kMask = kWidestChunk - 1, kBytes = kBytesOf<T>;
  if (!tile.ragged || !transfer.wanted) return;
  char* const to = step_address(displaced(static_cast<char*>(tensor), route.global), transfer.plane,
                                tile.global_plane_stride);
  const int from = transfer.stage + route.begin, end = from + route.room;
  const int start = from - route.member * kWidestChunk, whole = (start + kMask) & ~kMask;
  const int head_end = smaller(whole, end), tail = larger(whole, end & ~kMask);
  int first = 0;
#pragma unroll 1
  do {
    const int before = start + (first + route.member) * kBytes, after = before - start + tail;
    const auto low = shared_load_or_any<kBytes>(before, before < head_end);
    const auto high = shared_load_or_any<kBytes>(after, after < end);
    global_store(to + (before - from), low, before < head_end);
    global_store(to + (after - from), high, after < end);
    first += tile.team.value;
  } while (first < kWidestChunk / kBytes - 1);
}

}  // namespace dwconv3d::cuda
