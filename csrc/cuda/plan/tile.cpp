#include "cuda/plan/tile.h"

#include <algorithm>
#include <bit>

namespace dwconv3d::cuda {
namespace {

constexpr int kBankBytes = 128;

// One axis of a tensor as the workers use it.
struct Usage {
  int size;
  int dilation;
  int origin;  // the element of the first worker's first own cell
  int own;
  int first;  // the window, from that cell
  int last;
  int gap_period = 1;  // a stride beyond the kernel uses only a window's worth of each period
  int gap_from = 1;
};

int source_origin(const PlaneAxis& axis, const AxisMap& map) {
  return floor_div(axis.lead() * map.dilation - map.pad, axis.input_dilation);
}

// Upsampling workers start on a source cell, so their first results may lie before the tensor.
int result_origin(const PlaneAxis& axis, const AxisMap& map) {
  return axis.input_dilation == 1
             ? 0
             : source_origin(axis, map) * axis.input_dilation + map.pad - axis.lead();
}

Usage source_usage(const PlaneAxis& axis, const AxisMap& map) {
  Usage usage{map.sources, map.dilation, source_origin(axis, map),
              axis.own(),  axis.first(), axis.last()};
  if (axis.stride > axis.taps && std::has_single_bit(static_cast<unsigned>(axis.stride))) {
    usage.gap_period = axis.stride;
    usage.gap_from = axis.taps;
  }
  return usage;
}

Usage result_usage(const PlaneAxis& axis, const AxisMap& map) {
  return {map.results, map.dilation, result_origin(axis, map), axis.tile, 0, axis.tile - 1};
}

// `margin` cells lie before the first own one.
TileAxis tile_axis(const Usage& usage, int workers, int margin) {
  return {.origin = usage.origin - margin * usage.dilation,
          .step = workers * usage.own * usage.dilation,
          .size = usage.size,
          .begin = margin + usage.first,
          .end = margin + (workers - 1) * usage.own + usage.last + 1,
          .gap_origin = margin + usage.first,
          .gap_period = usage.gap_period,
          .gap_from = usage.gap_from};
}

// The margins that a tile's rows may have.
struct Margins {
  int least;
  int most;
  int step;
};

// Picks the widest chunk that stays aligned in both memories and never straddles an edge of the
// tensor, with the margin that allows it. Returns that margin.
int choose_chunk(const MarchParams& p, const View& view, const Usage& columns,
                 const Margins& margins, int alignment, Tile& tile) {
  tile.chunk_filters = tile.chunk_columns = 1;
  for (int chunk = std::min(alignment, 16) / p.element_bytes; chunk > 1; chunk /= 2) {
    if (p.lanes > 1) {
      if (view.share > 1 || p.map.filters % chunk != 0) continue;
      tile.chunk_filters = chunk;
      break;
    }
    if (view.axes[2] * columns.dilation != 1 || columns.size % chunk != 0) continue;
    if (p.tiles[1] > 1 && p.column.count * columns.own % chunk != 0) continue;
    for (int margin = margins.least; margin <= margins.most; margin += margins.step) {
      if ((columns.origin - margin) % chunk != 0) continue;
      tile.chunk_columns = chunk;
      return margin;
    }
  }
  return margins.least;
}

// Skews the pitches so that the workers of a warp, in their order, walk once round the banks.
void choose_pitches(const MarchParams& p, const Spec& spec, int own_bytes, int row_bytes,
                    int alignment, Tile& tile) {
  const int bands = tile.h.end / tile.band_rows, extra_rows = tile.h.end % tile.band_rows;
  const int groups = p.filter.count / p.lanes;
  const auto stack = [&](int band_skew, int group_skew) {
    tile.band_pitch = skewed(tile.band_rows * tile.pitch, band_skew, alignment);
    const int group_bytes = bands * tile.band_pitch + extra_rows * tile.pitch;
    tile.group_pitch = groups > 1 ? skewed(group_bytes, group_skew, alignment) : group_bytes;
    tile.stage_bytes = groups * tile.group_pitch;
  };

  tile.pitch = round_up(row_bytes, alignment);
  if (spec.engine == Engine::kTensor) {
    // ldmatrix reads eight rows of 16 bytes at once.
    tile.pitch = round_up(row_bytes, 16) | 16;
    tile.band_pitch = tile.band_rows * tile.pitch;
    tile.group_pitch = tile.h.end * tile.pitch;
    tile.stage_bytes = groups * tile.group_pitch;
  } else if (p.lanes > 1) {
    const int group_skew = p.element_bytes == 4 || groups <= 2 ? 64 : 32;
    stack(groups == 2 ? 32 * (p.element_bytes == 2) : groups * group_skew, group_skew);
  } else if (extra_rows == 0 && tile.pitch == p.column.count * own_bytes) {
    // With no halo, the first rows of all bands can lie end to end, then the second rows, ...
    tile.band_pitch = tile.pitch;
    tile.group_pitch = bands * tile.band_pitch;
    tile.pitch = skewed(groups * tile.group_pitch, row_bytes, alignment);
    tile.stage_bytes = tile.band_rows * tile.pitch;
  } else {
    stack(p.column.count * own_bytes, p.row.count * p.column.count * own_bytes);
  }
  tile.stage_bytes = round_up(tile.stage_bytes, kBankBytes);
}

// Sweeping over filters leaves a warp's neighbouring rows to one request, which suits small planes.
void choose_sweep(const MarchParams& p, const View& view, int dilation, Tile& tile) {
  tile.sweep_filters = false;
  if (!p.map.channels_last && view.share == 1) {
    const int over_bands = table_capacity(p, tile);
    tile.sweep_filters = true;
    tile.sweep_filters = 4 * table_capacity(p, tile) <= 5 * over_bands && p.filter.count > 1;
  }
  // A band's step is capped, as one that leaves the tensor is never taken.
  const int64_t step = tile.sweep_filters
                           ? view.channel
                           : std::min(tile.band_rows * dilation, tile.h.size) * view.axes[1];
  tile.sweep_global = static_cast<int>(step * p.element_bytes);
  tile.sweep_shared = tile.sweep_filters ? tile.group_pitch : tile.band_pitch;
}

Tile fit_tile(const MarchParams& p, const Spec& spec, const View& view, const Usage& rows,
              const Usage& columns, Margins margins, int alignment) {
  const bool tensor = spec.engine == Engine::kTensor;
  const int vector = p.lanes == 1 ? std::min(columns.own, 16 / p.element_bytes) : 1;
  if (!tensor) {
    margins.step = vector;
    margins.least = round_up(margins.least, vector);
  }

  Tile tile{};
  const int margin = choose_chunk(p, view, columns, margins, alignment, tile);
  tile.chunk_bytes = tile.chunk_filters * tile.chunk_columns * p.element_bytes;
  tile.h = tile_axis(rows, p.row.count, -rows.first);
  tile.w = tile_axis(columns, p.column.count, margin);
  if (tile.chunk_columns > 1) {
    tile.w.begin = tile.w.begin / tile.chunk_columns * tile.chunk_columns;
    tile.w.end = round_up(tile.w.end, tile.chunk_columns);
    tile.w.gap_period = 1;
  }

  const int cell_bytes = p.lanes * p.element_bytes;
  // A window on tensor cores starts at the margin, and is as wide as the widest band needs.
  const int spare = tensor ? margins.most - margin : 0;
  const int cells = round_up(margin + (p.column.count - 1) * columns.own + columns.last + 1 + spare,
                             std::max(vector, tile.chunk_columns));
  tile.own_offset = tensor ? 0 : margin * cell_bytes;
  tile.band_rows = rows.own;
  choose_pitches(p, spec, columns.own * cell_bytes, cells * cell_bytes,
                 std::max(tile.chunk_bytes, vector * p.element_bytes), tile);
  choose_sweep(p, view, rows.dilation, tile);
  return tile;
}

}  // namespace

int workers_needed(const PlaneAxis& axis, const AxisMap& map) {
  return ceil_div(ceil_div(map.results - result_origin(axis, map), map.dilation), axis.tile);
}

void fit_tiles(const Spec& spec, int alignment, MarchParams& p) {
  const AxisMap &h = p.map.axes[1], &w = p.map.axes[2];
  Usage columns = source_usage(spec.w, w);
  Margins margins{-columns.first, -columns.first + 16 / p.element_bytes, 1};
  if (spec.engine == Engine::kTensor) {
    // A narrower band may sit anywhere in its window, which buys alignment.
    columns = {w.sources, w.dilation, -w.pad, spec.w.tile, 0, spec.w.tile + w.taps - 2};
    margins = {0, spec.w.taps - w.taps, 1};
  }
  p.source = fit_tile(p, spec, p.map.source, source_usage(spec.h, h), columns, margins, alignment);
  p.band_shift = p.source.w.gap_origin;
  // A result's tile has no margin, or blocks would store each other's cells.
  p.result = fit_tile(p, spec, p.map.result, result_usage(spec.h, h), result_usage(spec.w, w),
                      {0, 0, 1}, alignment);
}

int table_capacity(const MarchParams& p, const Tile& tile) {
  const auto cells = [](const TileAxis& axis, const AxisMap& map) {
    return std::min(axis.end - axis.begin, ceil_div(axis.size, map.dilation));
  };
  return tile.filter_entries(std::min(p.filter.count, p.map.filters)) *
         tile.row_entries(cells(tile.h, p.map.axes[1])) *
         (cells(tile.w, p.map.axes[2]) / tile.chunk_columns);
}

int skewed(int size, int skew, int alignment) {
  return size + floor_mod(round_up(skew, alignment) - size, kBankBytes);
}

}  // namespace dwconv3d::cuda
