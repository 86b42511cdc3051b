// Takes the NaNs out of results that a band's zeros have spoilt.
//
// Zero times a NaN or Inf is NaN, so one such element spoils whole strips, other channels of its
// group included. A warp that has seen any reads its results back at the end, and works out again,
// by a plain loop, each that is NaN.
#pragma once

#include "cuda/families/mma/kernel/place.cuh"

namespace dwconv3d::cuda {

// The source element that a tap joins to a result, or -1 between two of them.
template <bool kMapped>
DWCONV3D_INLINE int source_of(const AxisMap& axis, int result, int tap) {
  const int fine = result * axis.stride + tap * axis.dilation - axis.pad;
  if (kMapped) return axis.source_behind(fine);  // Those instances have no input dilation.
  return fine % axis.input_dilation == 0 ? fine / axis.input_dilation : -1;
}

template <typename T, bool kMapped>
DWCONV3D_INLINE float plain_result(const Correlation& map, const Buffers& buffers, int sample,
                                   int filter, int plane, int row, int column) {
  const AxisMap &d = map.axes[0], &h = map.axes[1], &w = map.axes[2];
  float sum = load_parameter<T>(buffers.bias, filter, map.float_parameters);
  // A NaN stays one, so a volume that is largely NaN costs little.
#pragma unroll 1
  for (int taps = 0; taps < d.taps * h.taps && !is_nan(sum); ++taps) {
    int kd = taps;
    const int kh = take_coordinate(kd, h.taps);
    const int z = source_of<kMapped>(d, plane, kd), y = source_of<kMapped>(h, row, kh);
    const bool in_state = kMapped && map.has_state() && z < 0;
    if ((!in_state && !within(z, d.sources)) || !within(y, h.sources)) continue;
    const View& view = map.source;
    int64_t start = view.origin(sample, filter) + z * view.axes[0] + y * view.axes[1];
    if (in_state) {
      const int64_t volume =
          map.channels_last ? sample
                            : int64_t{sample} * (map.filters / view.share) + filter / view.share;
      start += (volume * (d.pad - d.sources) + d.pad) * view.axes[0];
    }
    float part = 0;
#pragma unroll 1
    for (int kw = 0; kw < w.taps; ++kw) {
      const int x = source_of<kMapped>(w, column, kw);
      if (!within(x, w.sources)) continue;
      part = multiply_add(
          load_value<T>(in_state ? buffers.state : buffers.source, start + x * view.axes[2]),
          load_parameter<T>(buffers.weight, map.order.at(filter, kd, kh, kw), map.float_parameters),
          part);
    }
    sum += part;
  }
  return sum;
}

// For one warp, whose lines have `rows` of `cells`. The block's stores must be done.
template <typename T, bool kMapped>
DWCONV3D_INLINE void repair_results(const MmaParams& p, const Buffers& buffers, int rows,
                                    int cells) {
  const Correlation& map = p.map;
  const MmaBlock block(p);
  const MmaWarp warp(p, opaque(thread_index()));
  const int planes = p.result.axes[0].end;
#pragma unroll 1
  for (int index = warp.lane; index < p.run * planes * kLines * rows * cells; index += kWarp) {
    int rest = index;
    const int cell = warp.column * cells + take_coordinate(rest, cells);
    int row = take_coordinate(rest, rows);
    int sample = warp.first_line + take_coordinate(rest, kLines);
    row += p.lines.split(sample) * rows;
    int plane = take_coordinate(rest, planes);
    const int own = (warp.group << p.group_bits) + (cell & ((1 << p.group_bits) - 1));
    if (block.first_item + rest >= block.end_item) return;
    if (sample >= p.samples.value || own >= block.filters) continue;

    const MmaItem item(p, block.first_item + rest);
    const int filter = block.first_filter + own;
    const int column = block.corner(p.result, 2, block.column_tile) +
                       (cell >> p.group_bits) * map.axes[2].dilation;
    sample += item.sample;
    plane = block.corner(p.result, 0, item.part) + plane * map.axes[0].dilation;
    row = block.corner(p.result, 1, item.row_tile) + row * map.axes[1].dilation;
    if (sample >= map.batch || !within(plane, map.axes[0].results) ||
        !within(row, map.axes[1].results) || !within(column, map.axes[2].results)) {
      continue;
    }
    const View& view = map.result;
    const int64_t at = view.origin(sample, filter) + plane * view.axes[0] + row * view.axes[1] +
                       column * view.axes[2];
    if (!is_nan(load_value<T>(buffers.result, at))) continue;
    store_value<T>(buffers.result, at,
                   plain_result<T, kMapped>(map, buffers, sample, filter, plane, row, column));
  }
}

}  // namespace dwconv3d::cuda
