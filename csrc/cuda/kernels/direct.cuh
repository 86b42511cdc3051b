// The direct kernels: any geometry, layout and dtype, at no great speed.
//
// For a result, a thread owns one element and visits its taps. For sums, a block owns one tap of
// one filter over a share of the positions, and adds its threads' terms in a fixed tree.
#pragma once

#include "cuda/kernels/numbers.cuh"
#include "cuda/params/simple.h"

namespace dwconv3d::cuda {

// The source index that a tap of a result meets, or -1.
DWCONV3D_INLINE int source_index(const AxisMap& axis, int result, int tap) {
  const int position = result * axis.stride + tap * axis.dilation - axis.pad;
  if (position < 0) return -1;
  if (axis.input_dilation == 1) return position < axis.sources ? position : -1;
  const int index = position / axis.input_dilation;
  return index * axis.input_dilation == position && index < axis.sources ? index : -1;
}

DWCONV3D_INLINE int64_t channel_offset(const View& view, int64_t sample, int filter) {
  return sample * view.sample + filter / view.share * view.channel;
}

template <typename T>
DWCONV3D_INLINE void correlate_filter(const Correlation& map, const AxisMap (&axes)[3],
                                      const Buffers& buffers, int64_t sample, int filter,
                                      const int (&at)[3], LongSum<Sum<T>>& sum) {
  const int64_t base = channel_offset(map.source, sample, filter);
  const auto& stride = map.source.axes;
  for (int kd = 0; kd < axes[0].taps; ++kd) {
    const int d = source_index(axes[0], at[0], kd);
    if (d < 0) continue;
    for (int kh = 0; kh < axes[1].taps; ++kh) {
      const int h = source_index(axes[1], at[1], kh);
      if (h < 0) continue;
      for (int kw = 0; kw < axes[2].taps; ++kw) {
        const int w = source_index(axes[2], at[2], kw);
        if (w < 0) continue;
        const int64_t index = base + d * stride[0] + h * stride[1] + w * stride[2];
        sum.add(load_value<T>(buffers.source, index) *
                load_parameter<T>(buffers.weight, map.order.at(filter, kd, kh, kw),
                                  map.float_parameters));
      }
    }
  }
}

template <int kIndex, typename T>
DWCONV3D_KERNEL(128)
direct_result(DWCONV3D_PARAM DirectParams p, DWCONV3D_PARAM Buffers buffers) {
  constexpr DirectSpec kSpec = kDirectSpecs[kIndex];
  const Correlation& map = p.map;
  AxisMap axes[3] = {map.axes[0], map.axes[1], map.axes[2]};
  if constexpr (kSpec.taps > 0) {
#pragma unroll
    for (AxisMap& axis : axes) {
      axis.taps = kSpec.taps;
      axis.input_dilation = kSpec.input_dilation;
      axis.dilation = kSpec.dilation;
    }
  }

  const int channels = map.filters / map.result.share;
  const int64_t count = map.batch * map.result.sample;
  const int64_t step = static_cast<int64_t>(block_count()) * thread_count();
#pragma unroll 1
  for (int64_t index = static_cast<int64_t>(block_index()) * thread_count() + thread_index();
       index < count; index += step) {
    int64_t rest = index;
    int channel = map.channels_last ? take_digit(rest, channels) : 0;
    const int w = take_digit(rest, axes[2].results), h = take_digit(rest, axes[1].results);
    const int at[3] = {take_digit(rest, axes[0].results), h, w};
    if (!map.channels_last) channel = take_digit(rest, channels);

    LongSum<Sum<T>> sum{load_parameter<T>(buffers.bias, channel, map.float_parameters)};
#pragma unroll 1
    for (int j = 0; j < map.result.share; ++j) {
      correlate_filter<T>(map, axes, buffers, rest, channel * map.result.share + j, at, sum);
    }
    store_value<T>(buffers.result, index, sum.total);
  }
}

// The sum of one term from each of kMaxThreads threads, in thread 0.
DWCONV3D_INLINE double block_total(double term) {
  const int at = thread_index() * 8;
#pragma unroll 1
  for (int half = kMaxThreads / 2; half > 0; half /= 2) {
    shared_store(at, as_words(term), thread_index() >= half && thread_index() < 2 * half);
    barrier();
    term += as_double(shared_load<8>(at + half * 8, thread_index() < half));
  }
  return term;
}

// With bias sums it adds up the partner alone. Sums run in float64, so no chain is too long.
template <typename T>
DWCONV3D_KERNEL(128)
direct_sums(DWCONV3D_PARAM DirectParams p, DWCONV3D_PARAM Buffers buffers) {
  const Correlation& map = p.map;
  const bool for_bias = buffers.bias_sums != nullptr;
  int slot = block_index();
  int tap[3] = {};
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    if (!for_bias) tap[axis] = take_digit(slot, map.axes[axis].taps);
  }
  const int filter = take_digit(slot, map.filters);

  // A team of threads shares each row, so that a row's place is worked out once for several terms.
  const AxisMap& w = map.axes[2];
  const int teams = kMaxThreads / p.team;
  const int64_t rows = map.batch * map.axes[0].results * map.axes[1].results;
  double sum = 0;
#pragma unroll 1
  for (int64_t row = static_cast<int64_t>(slot) * teams + thread_index() / p.team; row < rows;
       row += static_cast<int64_t>(p.slots) * teams) {
    int64_t rest = row, partner = 0, source = 0;
    bool meets = true;
#pragma unroll
    for (int axis = 1; axis >= 0; --axis) {
      const int at = take_digit(rest, map.axes[axis].results);
      const int from = source_index(map.axes[axis], at, tap[axis]);
      meets = meets && from >= 0;
      partner += at * map.result.axes[axis];
      source += from * map.source.axes[axis];
    }
    if (!for_bias && !meets) continue;
    partner += channel_offset(map.result, rest, filter);
    source += channel_offset(map.source, rest, filter);
#pragma unroll 2
    for (int at = thread_index() % p.team; at < w.results; at += p.team) {
      const int from = source_index(w, at, tap[2]);
      if (!for_bias && from < 0) continue;
      const double factor =
          for_bias ? 1 : load_value<T>(buffers.source, source + from * map.source.axes[2]);
      sum += factor * load_value<T>(buffers.partner, partner + at * map.result.axes[2]);
    }
  }

  const auto total = static_cast<Sum<T>>(block_total(sum));
  if (thread_index() != 0) return;
  const int64_t first = static_cast<int64_t>(slot) * map.filters;
  if (for_bias) {
    store_value<Sum<T>>(buffers.bias_sums, first + filter, total);
  } else {
    store_value<Sum<T>>(buffers.weight_sums,
                        first * map.order.per_filter + map.order.at(filter, tap[0], tap[1], tap[2]),
                        total);
  }
}

}  // namespace dwconv3d::cuda
