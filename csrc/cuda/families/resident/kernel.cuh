// The resident kernel: volumes so small that launches and set-up would take most of their time.
//
// A block keeps whole volumes of a few filters in shared memory, and makes y, or dx, dw and db, in
// one launch. A thread takes whole rows along W, and walks only the planes and rows that its taps
// meet, so D and H may have any geometry and padding costs nothing.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/families/resident/rows.cuh"

namespace dwconv3d::cuda {

// Along axis a, the i below `size` at which offset + i * step meets the source. They lie an input
// dilation apart, and their source elements `step`, which is 1 under an input dilation.
struct Walk {
  int first;
  int count;  // may be negative
  int source;

  DWCONV3D_INLINE Walk(const ResidentParams& p, int a, int offset, const Divider& step, int size) {
    const AxisMap& axis = p.map.axes[a];
    const int gaps = axis.input_dilation - 1, bits = p.input_dilation_bits[a];
    offset -= axis.pad;
    first = step.ceil_quotient(-offset);
    first += -(offset + first * step.value) & gaps;
    const int end = smaller(size, step.ceil_quotient(((axis.sources - 1) << bits) + 1 - offset));
    count = (end - first + gaps) >> bits;
    source = (offset + first * step.value) >> bits;
  }
};

// Calls body(result, source) for the cells of two rows that a tap joins.
template <int kIndex, typename Body>
DWCONV3D_INLINE void for_pairs(int tap, Body body) {
  constexpr StencilAxis kW = kResidentRows[kIndex];
#pragma unroll
  for (int i = 0; i < kW.tile; ++i) {
    const int cell = kW.element(kW.cell(i, tap));
    if (kW.meets(i, tap) && cell >= 0 && cell < kW.own()) body(i, cell);
  }
}

template <int kIndex, typename T>
DWCONV3D_INLINE void make_result_row(const ResidentParams& p, const ResidentBlock& block,
                                     const Buffers& buffers, int index) {
  constexpr StencilAxis kW = kResidentRows[kIndex];
  const auto& [d, h, w] = p.map.axes;
  const TensorRow row(p, block, p.result, index);
  if (!row.exists) return;
  PendingParameter<T> bias;
  bias.load(buffers.bias, block.first_filter + row.filter, p.map.float_parameters,
            buffers.bias != nullptr);
  const Walk planes(p, 0, row.plane * d.stride, p.dilations[0], d.taps);
  const Walk rows(p, 1, row.row * h.stride, p.dilations[1], h.taps);

  float sums[kW.tile] = {};
#pragma unroll 1
  for (int i = 0; i < planes.count; ++i) {
    const int kd = planes.first + i * d.input_dilation;
    int taps_at = ((row.filter * d.taps + kd) * h.taps + rows.first) * kTapRowBytes<kW.taps>;
    int at =
        row_offset(p.source, row.filter, row.sample, planes.source + i * d.dilation, rows.source);
#pragma unroll 1
    for (int left = rows.count; left > 0; --left) {
      float cells[kW.own()], taps[kW.taps];
      read_row(at, p.source.chunk_pitch, cells);
      read_row(taps_at, kRowChunkBytes, taps);
      at += h.dilation * kRowChunkBytes;
      taps_at += h.input_dilation * kTapRowBytes<kW.taps>;
      // A zero in place of a missing tap would spread a NaN beyond its window.
      for_taps<kW.taps>(p, [&](int tap, int, bool exists) {
        if (!exists) return;
        for_pairs<kIndex>(tap, [&](int to, int from) {
          sums[to] = multiply_add(taps[tap], cells[from], sums[to]);
        });
      });
    }
  }

  const float start = bias.value(p.map.float_parameters);
  char* const to = element_at<T>(buffers.result, row.start(block, p.map.result));
#pragma unroll
  for (float& sum : sums) sum += start;
  if (p.result.vectors) {
    write_row<T, kRowVectorCells<T, kW.tile>>(to, kBytesOf<T>, w.results, sums);
  } else {
    write_row<T, 1>(to, static_cast<int>(p.map.result.axes[2]) * kBytesOf<T>, w.results, sums);
  }
}

template <int kCount>
DWCONV3D_INLINE void add_across(int lanes, float (&sums)[kCount]) {
#pragma unroll 1
  for (lanes /= 2; lanes > 0; lanes /= 2) {
#pragma unroll
    for (float& sum : sums) sum += shuffle_xor(sum, lanes);
  }
}

// For a whole warp.
template <int kIndex, typename T>
DWCONV3D_INLINE void make_weight_row(const ResidentParams& p, const ResidentBlock& block,
                                     const Buffers& buffers, int index) {
  constexpr StencilAxis kW = kResidentRows[kIndex];
  const Correlation& map = p.map;
  const AxisMap &d = map.axes[0], &h = map.axes[1];
  const int team = 1 << p.team_bits, member = index & (team - 1), row_lanes = 1 << p.row_bits;
  int filter = index >> p.team_bits;
  const int kh = p.tap_rows.split(filter), kd = p.depth_taps.split(filter);
  const bool exists = filter < block.filters;
  const Walk planes(p, 0, kd * d.dilation, p.strides[0], d.results);
  const Walk rows(p, 1, kh * h.dilation, p.strides[1], exists ? h.results : 0);

  float sums[kW.taps] = {};
#pragma unroll 1
  for (int i = member & (row_lanes - 1); i < rows.count; i += row_lanes) {
#pragma unroll 1
    for (int sample = member >> p.row_bits; sample < block.samples; sample += team >> p.row_bits) {
      int at = row_offset(p.source, filter, sample, planes.source, rows.source + i * h.stride);
      int partner_at =
          row_offset(p.result, filter, sample, planes.first, rows.first + i * h.input_dilation);
#pragma unroll 1
      for (int left = planes.count; left > 0; --left) {
        float cells[kW.own()], partner[kW.tile];
        read_row(at, p.source.chunk_pitch, cells);
        read_row(partner_at, p.result.chunk_pitch, partner);
        at += d.stride * h.sources * kRowChunkBytes;
        partner_at += d.input_dilation * h.results * kRowChunkBytes;
        for_taps<kW.taps>(p, [&](int tap, int, bool has_tap) {
          if (kW.taps > kDenseTaps && !has_tap) return;
          for_pairs<kIndex>(tap, [&](int to, int from) {
            sums[tap] = multiply_add(partner[to], cells[from], sums[tap]);
          });
        });
      }
    }
  }

  add_across(team, sums);
  if (!exists || member != 0) return;
  void* const slot = slot_of(buffers.weight_sums, block.slot, map.filters * map.order.per_filter);
  const int start = map.order.at(block.first_filter + filter, kd, kh, 0);
  for_taps<kW.taps>(p, [&](int tap, int kw, bool has_tap) {
    store_sum<T>(p.reduction, map.float_parameters, slot, start + kw * map.order.stride[2],
                 sums[tap], has_tap);
  });
}

// For a whole warp.
template <int kCells, typename T>
DWCONV3D_INLINE void make_bias(const ResidentParams& p, const ResidentBlock& block,
                               const ResidentTensor& dy, void* bias_sums, int filter, int lane) {
  if (filter >= block.filters) return;
  float sums[4] = {};
#pragma unroll 1
  for (int at = lane * kRowChunkBytes; at < block.samples * dy.sample_pitch;
       at += kWarp * kRowChunkBytes) {
    float cells[kCells];
    read_row(row_offset(dy, filter, 0, 0, 0) + at, dy.chunk_pitch, cells);
#pragma unroll
    for (int i = 0; i < kCells; ++i) sums[i % 4] += cells[i];
  }
  float sum[1] = {(sums[0] + sums[1]) + (sums[2] + sums[3])};
  add_across(kWarp, sum);
  store_sum<T>(p.reduction, p.map.float_parameters, slot_of(bias_sums, block.slot, p.map.filters),
               block.first_filter + filter, sum[0], lane == 0);
}

template <int kIndex>
constexpr int kResidentRegisters = resident_registers(kResidentRows[kIndex]);

template <int kIndex, typename T>
DWCONV3D_KERNEL(kResidentRegisters<kIndex>)
resident(DWCONV3D_PARAM ResidentParams p, DWCONV3D_PARAM Buffers buffers) {
  constexpr StencilAxis kW = kResidentRows[kIndex];
  static_assert(kResidentThreads * kResidentRegisters<kIndex> <= 64 * 1024);
  const ResidentBlock block(p);
  load_rows<kIndex, T>(p, block, buffers);
  zero_cropped_taps<T>(p.map, p.reduction, buffers.weight_sums, block.first_filter, block.filters);
  barrier();

  const int lane = thread_index() & (kWarp - 1);
#pragma unroll 1
  for (int job = uniform(thread_index() / kWarp); job < p.jobs; job += thread_count() / kWarp) {
    if (job < p.result_jobs) {
      make_weight_row<kIndex, T>(p, block, buffers, job * kWarp + lane);
    } else if (job < p.bias_jobs) {
      make_result_row<kIndex, T>(p, block, buffers, (job - p.result_jobs) * kWarp + lane);
    } else if (p.partner_is_dy) {
      make_bias<kW.tile, T>(p, block, p.result, buffers.bias_sums, job - p.bias_jobs, lane);
    } else {
      make_bias<kW.own(), T>(p, block, p.source, buffers.bias_sums, job - p.bias_jobs, lane);
    }
  }
}

}  // namespace dwconv3d::cuda
