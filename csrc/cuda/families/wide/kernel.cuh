// The wide kernel: filters of any size, known only at run time.
//
// A block owns a box of one filter's outputs, and a thread 4x4 of them in one plane. The block
// walks over planes of factors, keeping one source plane for each plane of its box in a ring, so a
// step loads one new plane. The weight gradient is the same correlation: its outputs are the taps,
// and its factors the partner. Work on a cell is so heavy that plain loads are enough.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/families/wide/params.h"

namespace dwconv3d::cuda {

using WideTile = float[kWideTile][kWideTile];

// Applies kRows x kColumns factors to a thread's tile. Both offsets are aligned to four cells.
template <int kRows, int kColumns>
DWCONV3D_INLINE void apply_factors(const WideParams& p, int window, int factors, WideTile& tile) {
  float weights[kRows][kColumns];
#pragma unroll
  for (int row = 0; row < kRows + kWideTile - 1; ++row) {
    if (row < kRows) load_floats(factors + row * p.factor_pitch, weights[row]);
    float cells[kColumns + kWideTile - 1];
    load_floats(window + row / kWideTile * p.tile_pitch + row % kWideTile * p.pitch, cells);
#pragma unroll
    for (int i = 0; i < kWideTile; ++i) {
      if (row - i < 0 || row - i >= kRows) continue;
#pragma unroll
      for (int k = 0; k < kColumns * kWideTile; ++k) {
        const int kw = k / kWideTile, j = k % kWideTile;
        tile[i][j] = multiply_add(weights[row - i][kw], cells[j + kw], tile[i][j]);
      }
    }
  }
}

// Remainders have exact code: a zero factor would spread a NaN beyond its window.
template <int kRows>
DWCONV3D_INLINE void apply_rows(const WideParams& p, int window, int factors, int columns,
                                WideTile& tile) {
  int at = 0;
#pragma unroll 1
  for (; columns >= 8; columns -= 8, at += 8 * 4) {
    apply_factors<kRows, 8>(p, window + at, factors + at, tile);
  }
  if (columns >= 4) {
    apply_factors<kRows, 4>(p, window + at, factors + at, tile);
    at += 4 * 4;
  }
  if (columns % 4 == 1) apply_factors<kRows, 1>(p, window + at, factors + at, tile);
  if (columns % 4 == 2) apply_factors<kRows, 2>(p, window + at, factors + at, tile);
  if (columns % 4 == 3) apply_factors<kRows, 3>(p, window + at, factors + at, tile);
}

DWCONV3D_INLINE void apply_plane(const WideParams& p, int window, int rows, int columns,
                                 WideTile& tile) {
  int factors = p.factors;
#pragma unroll 1
  for (; rows >= 4; rows -= 4, window += p.tile_pitch, factors += 4 * p.factor_pitch) {
    apply_rows<4>(p, window, factors, columns, tile);
  }
  if (rows == 1) apply_rows<1>(p, window, factors, columns, tile);
  if (rows == 2) apply_rows<2>(p, window, factors, columns, tile);
  if (rows == 3) apply_rows<3>(p, window, factors, columns, tile);
}

// Fills a box of shared memory with value_at(row, column), several loads at a time.
template <typename ValueAt, typename RowOffset>
DWCONV3D_INLINE void fill_box(int rows, int columns, ValueAt value_at, RowOffset row_offset) {
  constexpr int kBatch = 4;
  const int warps = thread_count() / kWarp;
#pragma unroll 1
  for (int first = thread_index() / kWarp; first < rows; first += kBatch * warps) {
#pragma unroll 1
    for (int start = 0; start < columns; start += kWarp) {
      const int column = start + thread_index() % kWarp;
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * warps;
        values[i] = value_at(row, column, row < rows && column < columns);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * warps;
        store_float(row_offset(row) + column * 4, values[i], row < rows && column < columns);
      }
    }
  }
}

// One axis of a box of outputs against a box of factors.
struct WideSpan {
  int first_tap;  // factor i is first_tap + i * tap_phases
  int taps;
  int start;  // cell i of the window is source element start + i * step
  int step;

  DWCONV3D_INLINE WideSpan(const WideAxis& axis, int first_output, int64_t& index) {
    first_tap = axis.input_dilation > 1 ? floor_mod(axis.pad - first_output, axis.input_dilation)
                                        : take_coordinate(index, axis.tap_phases);
    first_tap += take_coordinate(index, axis.tap_tiles) * axis.tap_tile * axis.tap_phases;
    taps = smaller(axis.tap_tile, ceil_div(axis.taps - first_tap, axis.tap_phases));
    start =
        (first_output * axis.stride + first_tap * axis.dilation - axis.pad) / axis.input_dilation;
    step = axis.stride * axis.out_phases / axis.input_dilation;
  }

  DWCONV3D_INLINE int source(int cell) const { return start + cell * step; }
};

template <typename T, bool kSums>
DWCONV3D_KERNEL(kWideRegisters)
wide(DWCONV3D_PARAM WideParams p, DWCONV3D_PARAM Buffers buffers) {
  const Correlation& map = p.map;
  const WideAxis &d = p.axes[0], &h = p.axes[1], &w = p.axes[2];

  // The block's box and the thread's tile.
  int rest = block_index();
  const int filter = take_coordinate(rest, map.filters);
  int first[3];
  int64_t boxes = kSums ? map.batch : 1;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const WideAxis& axis = p.axes[i];
    first[i] = take_coordinate(rest, axis.out_phases);
    first[i] += take_coordinate(rest, axis.out_tiles) * axis.out_tile * axis.out_phases;
    boxes *= axis.tap_phases / axis.input_dilation * axis.tap_tiles;
  }
  const int slot = kSums ? rest : 0;
  int plane = thread_index();
  const int column = take_coordinate(plane, w.out_tile / kWideTile) * kWideTile;
  const int tile_row = take_coordinate(plane, h.out_tile / kWideTile);

  LongSum<float> sums[kWideTile][kWideTile];
#pragma unroll 1
  for (int64_t box = slot; box < boxes; box += p.slots) {
    int64_t index = box;
    const WideSpan columns(w, first[2], index), rows(h, first[1], index);
    const WideSpan planes(d, first[0], index);
    if (planes.taps <= 0 || rows.taps <= 0 || columns.taps <= 0) continue;
    const int64_t sample = kSums ? index : rest;

    const auto load_plane = [&](int cell) {
      if (!within(planes.source(cell), d.sources)) return;
      const View& view = map.source;
      const int64_t base = view.origin(sample, filter) + planes.source(cell) * view.axes[0];
      const int ring = cell % d.out_tile * p.plane_pitch;
      fill_box(
          h.out_tile + rows.taps - 1, w.out_tile + columns.taps - 1,
          [&](int i, int j, bool wanted) {
            const int y = rows.source(i), x = columns.source(j);
            return load_value<T>(buffers.source, base + y * view.axes[1] + x * view.axes[2],
                                 wanted && within(y, h.sources) && within(x, w.sources));
          },
          [&](int i) { return ring + i / kWideTile * p.tile_pitch + i % kWideTile * p.pitch; });
    };
    const auto load_factors = [&](int tap) {
      const int z = planes.first_tap + tap * d.tap_phases;
      const View& view = map.result;
      const int64_t base = view.origin(sample, filter) + z * view.axes[0];
      fill_box(
          rows.taps, columns.taps,
          [&](int i, int j, bool wanted) {
            const int y = rows.first_tap + i * h.tap_phases;
            const int x = columns.first_tap + j * w.tap_phases;
            if constexpr (kSums) {
              return load_value<T>(buffers.partner, base + y * view.axes[1] + x * view.axes[2],
                                   wanted);
            } else {
              return load_parameter<T>(buffers.weight, wanted ? map.order.at(filter, z, y, x) : 0,
                                       map.float_parameters, wanted);
            }
          },
          [&](int i) { return p.factors + i * p.factor_pitch; });
    };

    // Planes of factors that would meet only padding are skipped.
    const int begin = larger(0, ceil_div(-planes.start, planes.step) - (d.out_tile - 1));
    const int end = smaller(planes.taps, ceil_div(d.sources - planes.start, planes.step));
#pragma unroll 1
    for (int tap = begin; tap < end; ++tap) {
      barrier();
#pragma unroll 1
      for (int i = tap == begin ? 0 : d.out_tile - 1; i < d.out_tile; ++i) load_plane(tap + i);
      load_factors(tap);
      barrier();
      if (plane >= d.out_tile || !within(planes.source(tap + plane), d.sources)) continue;

      WideTile part = {};
      apply_plane(p,
                  (tap + plane) % d.out_tile * p.plane_pitch + tile_row * p.tile_pitch + column * 4,
                  rows.taps, columns.taps, part);
#pragma unroll
      for (int k = 0; k < kWideTile * kWideTile; ++k) {
        const int i = k / kWideTile, j = k % kWideTile;
        sums[i][j].add(part[i][j]);
      }
    }
  }

  const int z = first[0] + plane * d.out_phases;
  if (plane >= d.out_tile || z >= d.results) return;
  const float bias = load_parameter<T>(buffers.bias, filter, map.float_parameters);
#pragma unroll
  for (int k = 0; k < kWideTile * kWideTile; ++k) {
    const int i = k / kWideTile, j = k % kWideTile;
    const int y = first[1] + (tile_row * kWideTile + i) * h.out_phases;
    const int x = first[2] + (column + j) * w.out_phases;
    if (y >= h.results || x >= w.results) continue;
    if constexpr (kSums) {
      const int64_t start = static_cast<int64_t>(slot) * map.filters * map.order.per_filter;
      store_value<float>(buffers.weight_sums, start + map.order.at(filter, z, y, x),
                         sums[i][j].total);
    } else {
      const View& view = map.result;
      store_value<T>(buffers.result,
                     rest * view.sample + filter * view.channel + z * view.axes[0] +
                         y * view.axes[1] + x * view.axes[2],
                     sums[i][j].total + bias);
    }
  }
}

}  // namespace dwconv3d::cuda
