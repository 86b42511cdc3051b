// Copies tiles between global and shared memory, for any layout, alignment, padding and dilation.
//
// A tile is the same box in every plane, so the block works out once where each chunk of it comes
// from and goes to, and keeps that in a table. Cells outside the tensor are in no entry: they keep
// the zeros that they start with, and the arithmetic needs no bounds at all.
#pragma once

#include "cuda/kernels/numbers.cuh"
#include "cuda/params/march.h"

namespace dwconv3d::cuda {

// `count` chunks, a tile's sweep apart. Offsets are from the plane and from the stage.
struct TableEntry {
  uint32_t global;
  int shared;
  int count;
};

DWCONV3D_INLINE TableEntry read_entry(int at, bool exists = true) {
  const Bits<kTableEntryBytes> bits = shared_load<kTableEntryBytes>(at, exists);
  return {bits.word[0], static_cast<int>(bits.word[1] >> 3), static_cast<int>(bits.word[1] & 7)};
}

// The cells of a tile's axis that lie inside the tensor.
struct CellRange {
  int start;  // the element of cell 0
  int dilation;
  int begin;
  int count;

  DWCONV3D_INLINE CellRange(const TileAxis& axis, int tile, int phase, int dilation)
      : start(axis.origin + tile * axis.step + phase),
        dilation(dilation),
        begin(larger(axis.begin, ceil_div(-start, dilation))),
        count(larger(0, smaller(axis.end, ceil_div(axis.size - start, dilation)) - begin)) {}

  DWCONV3D_INLINE int element(int cell) const { return start + cell * dilation; }
};

// Division by one multiplication. It is exact while dividend * divisor is below 2^31, and both
// count things that lie in shared memory.
class Divisor {
 public:
  DWCONV3D_INLINE explicit Divisor(int value)
      : value_(value), reciprocal_(0x80000000U / larger(value, 1) + 1) {}

  DWCONV3D_INLINE int quotient(int dividend) const {
    return static_cast<int>(uint64_t{2U * dividend} * reciprocal_ >> 32);
  }

  DWCONV3D_INLINE int take_digit(int& index) const {
    const int rest = quotient(index), digit = index - rest * value_;
    index = rest;
    return digit;
  }

 private:
  int value_;
  uint32_t reciprocal_;
};

DWCONV3D_INLINE bool in_gap(const TileAxis& axis, int cell) {
  return ((cell - axis.gap_origin) & (axis.gap_period - 1)) >= axis.gap_from;
}

// Fills a tile's table and returns its end. Neighbouring entries are neighbours in global memory,
// and empty ones fill the last warp.
template <int kLanes>
DWCONV3D_INLINE int fill_table(const MarchParams& p, const Tile tile, const View view,
                               int first_filter, const CellRange& rows, const CellRange& columns) {
  const int bytes = p.element_bytes;
  const bool channels_last = p.map.channels_last;
  const int filters = smaller(p.filter.count, p.map.filters - first_filter);
  const int filter_entries = tile.filter_entries(filters);
  const int row_entries = tile.row_entries(rows.count);
  const int column_entries = columns.count / tile.chunk_columns;
  const int entries = filter_entries * row_entries * column_entries;
  const Divisor by_filters(filter_entries), by_rows(row_entries), by_columns(column_entries);
  const Divisor by_band(tile.band_rows);
  // Within a block's box, offsets fit in 32 bits.
  const auto channel_bytes = static_cast<uint32_t>(view.channel * bytes);
  const auto row_bytes = static_cast<uint32_t>(view.axes[1] * bytes);
  const auto column_bytes = static_cast<uint32_t>(view.axes[2] * bytes);

#pragma unroll 1
  for (int i = thread_index(); i < round_up(entries, kWarp); i += thread_count()) {
    Bits<kTableEntryBytes> entry{};
    if (i < entries) {
      int rest = i;
      int filter = channels_last ? by_filters.take_digit(rest) : 0;
      const int column = columns.begin + by_columns.take_digit(rest) * tile.chunk_columns;
      int row = by_rows.take_digit(rest);
      filter = (filter + rest) * (tile.sweep_filters ? tile.sweep() : tile.chunk_filters);

      int count = filters - filter;
      if (!tile.sweep_filters) {
        row += by_band.quotient(row) * (tile.sweep() - 1) * tile.band_rows;
        count = by_band.quotient(rows.count - row + tile.band_rows - 1);
      }
      row += rows.begin;
      count = in_gap(tile.h, row) || in_gap(tile.w, column) ? 0 : smaller(count, tile.sweep());

      int channel = filter;
      if (view.share > 1) channel = (first_filter % view.share + filter) / view.share;
      int band = row;
      const int row_in_band = by_band.take_digit(band);
      const int shared = filter / kLanes * tile.group_pitch + band * tile.band_pitch +
                         row_in_band * tile.pitch + (column * kLanes + filter % kLanes) * bytes;
      entry = {{channel * channel_bytes + rows.element(row) * row_bytes +
                    columns.element(column) * column_bytes,
                static_cast<uint32_t>(shared << 3 | count)}};
    }
    shared_store(tile.table + i * kTableEntryBytes, entry);
  }
  return tile.table + round_up(entries, kWarp) * kTableEntryBytes;
}

// Out of line, with its parameters copied into registers first.
template <int kLanes>
DWCONV3D_OUTLINE int build_table(const MarchParams& p, const Tile& tile, const View& view,
                                 int first_filter, int tile_h, int tile_w, int phase_h,
                                 int phase_w) {
  return fill_table<kLanes>(p, tile, view, first_filter,
                            {tile.h, tile_h, phase_h, p.map.axes[1].dilation},
                            {tile.w, tile_w, phase_w, p.map.axes[2].dilation});
}

// A table and what is needed to follow it.
struct Route {
  int table;
  int table_end;
  int sweep_global;
  int sweep_shared;

  DWCONV3D_INLINE int first() const { return table + thread_index() * kTableEntryBytes; }
  DWCONV3D_INLINE static int step() { return thread_count() * kTableEntryBytes; }

  template <typename Byte>
  DWCONV3D_INLINE Byte* global(Byte* plane, const TableEntry& entry, int chunk) const {
    Byte* const first = plane + entry.global;
    return chunk == 0 ? first : step_address(first, chunk, sweep_global);
  }
};

template <int kBytes>
DWCONV3D_INLINE void fetch_chunks(const Route& route, const char* plane, int stage) {
#pragma unroll 1
  for (int at = route.first(); at < route.table_end; at += Route::step()) {
    const TableEntry entry = read_entry(at);
#pragma unroll
    for (int i = 0; i < sweep_length(kBytes); ++i) {
      copy_async<kBytes>(stage + entry.shared + i * route.sweep_shared,
                         route.global(plane, entry, i), i < entry.count);
    }
  }
}

// cp.async has no two-byte form.
template <>
DWCONV3D_INLINE void fetch_chunks<2>(const Route& route, const char* plane, int stage) {
  constexpr int kSweep = sweep_length(2);
#pragma unroll 1
  for (int at = route.first(); at < route.table_end; at += kFetchBatch * Route::step()) {
    TableEntry entries[kFetchBatch];
    Bits<2> values[kFetchBatch][kSweep];
#pragma unroll
    for (int e = 0; e < kFetchBatch; ++e) {
      entries[e] = read_entry(at + e * Route::step(), at + e * Route::step() < route.table_end);
#pragma unroll
      for (int i = 0; i < kSweep; ++i) {
        values[e][i] = global_load<2>(route.global(plane, entries[e], i), i < entries[e].count);
      }
    }
#pragma unroll
    for (int e = 0; e < kFetchBatch; ++e) {
#pragma unroll
      for (int i = 0; i < kSweep; ++i) {
        shared_store(stage + entries[e].shared + i * route.sweep_shared, values[e][i],
                     i < entries[e].count);
      }
    }
  }
}

template <int kBytes>
DWCONV3D_INLINE void drain_chunks(const Route& route, char* plane, int stage) {
#pragma unroll 1
  for (int at = route.first(); at < route.table_end; at += Route::step()) {
    const TableEntry entry = read_entry(at);
#pragma unroll
    for (int i = 0; i < sweep_length(kBytes); ++i) {
      copy_out<kBytes>(route.global(plane, entry, i), stage + entry.shared + i * route.sweep_shared,
                       i < entry.count);
    }
  }
}

// Starts copying a plane's tile into a stage.
template <typename T>
DWCONV3D_OUTLINE void fetch_tile(Route route, int chunk_bytes, const char* plane, int stage) {
  if (chunk_bytes == 16) {
    fetch_chunks<16>(route, plane, stage);
  } else if (chunk_bytes == 8) {
    fetch_chunks<8>(route, plane, stage);
  } else if (chunk_bytes == 4) {
    fetch_chunks<4>(route, plane, stage);
  } else if constexpr (kBytesOf<T> == 2) {
    fetch_chunks<2>(route, plane, stage);
  }
}

// Copies a stage to a plane's tile.
template <typename T>
DWCONV3D_OUTLINE void drain_tile(Route route, int chunk_bytes, char* plane, int stage) {
  if (chunk_bytes == 16) {
    drain_chunks<16>(route, plane, stage);
  } else if (chunk_bytes == 8) {
    drain_chunks<8>(route, plane, stage);
  } else if (chunk_bytes == 4) {
    drain_chunks<4>(route, plane, stage);
  } else if constexpr (kBytesOf<T> == 2) {
    drain_chunks<2>(route, plane, stage);
  }
}

}  // namespace dwconv3d::cuda
