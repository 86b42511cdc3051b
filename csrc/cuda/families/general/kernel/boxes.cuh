// Where a round's boxes lie in the tensors, and the copies between them and shared memory.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/families/general/params.h"

namespace dwconv3d::cuda {

DWCONV3D_INLINE void store_record(int at, int a, int b, int c, int d) {
  shared_store<16>(at, {{static_cast<uint32_t>(a), static_cast<uint32_t>(b),
                         static_cast<uint32_t>(c), static_cast<uint32_t>(d)}});
}

template <int kCount>
DWCONV3D_INLINE void load_ints(int at, int (&values)[kCount]) {
  const Bits<4 * kCount> bits = shared_load<4 * kCount>(at);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = static_cast<int>(bits.word[i]);
}

DWCONV3D_INLINE int clipped(int64_t size) {
  return static_cast<int>(smaller<int64_t>(size, kGeneralReach));
}

// The first cell of a box is `offset` bytes into the tensor, and is index `first` of `size`.
DWCONV3D_INLINE void store_corner(int at, int64_t offset, int first, int64_t size) {
  store_record(at, static_cast<int>(offset), static_cast<int>(offset >> 32), first, clipped(size));
}

DWCONV3D_INLINE int64_t first_of(const TiledRange& range, int64_t index) {
  if (range.tiles == 1) return 0;
  const auto rest = static_cast<uint64_t>(index) / static_cast<uint64_t>(range.tiles_below);
  return static_cast<int64_t>(rest % static_cast<uint64_t>(range.tiles)) * range.tile;
}

// Writes the records of one axis. Indices in them count from the window, or from the start of the
// source if the window begins in the padding.
DWCONV3D_INLINE void place_axis(const GeneralAxis& axis, int record, int64_t tile, int64_t round) {
  const int64_t output = first_of(axis.outputs, tile), factor = first_of(axis.factors, round);
  const int64_t outputs = axis.outputs.size - output, factors = axis.factors.size - factor;
  const int factor_count = smaller(clipped(factors), axis.factors.tile);
  const int64_t first = output * axis.out_step + factor * axis.factors.step.value - axis.pad;
  const int64_t last = first + (axis.outputs.tile - 1) * axis.out_step +
                       (factor_count - 1) * axis.factors.step.value;

  // Padding beyond a strip's reach is left out. Only spatial axes get here, and they fit an int.
  int64_t window = first;
  if (axis.input_dilation > 1) {
    window = axis.unit.ceil_quotient(static_cast<int>(first) + axis.margin) * axis.unit.value -
             axis.margin;
  } else if (!axis.is_expanded && first < -axis.margin) {
    window += axis.unit.ceil_quotient(-static_cast<int>(first) - axis.margin) * axis.unit.value;
  }
  const bool is_empty = window > last || last < 0 || window >= axis.extent;
  const int64_t shift = larger<int64_t>(window, 0);
  int64_t index = window, sources = axis.extent;
  if (axis.input_dilation > 1) {
    index = axis.unit.quotient(static_cast<int>(window) + axis.margin) - (axis.strip - 1);
    sources = axis.unit.ceil_quotient(static_cast<int>(axis.extent));
  }

  store_corner(record + kWindow * 16, is_empty ? 0 : index * axis.strides[kWindow],
               static_cast<int>(smaller<int64_t>(index, 0)), sources - larger<int64_t>(index, 0));
  store_corner(record + kFactors * 16,
               (axis.factors_follow_outputs ? output : factor) * axis.strides[kFactors], 0,
               axis.factors_follow_outputs ? outputs : factors);
  store_corner(record + kOutputs * 16, output * axis.strides[kOutputs], 0, outputs);
  store_record(record + kRoundRecord, static_cast<int>(first - shift),
               static_cast<int>(window - shift), clipped(axis.extent - shift),
               is_empty ? 0 : factor_count);

  // An empty window stays so until this axis has moved on far enough. Only under an input dilation
  // do its cells keep their phase from round to round.
  int64_t skip = 0;
  if (is_empty) {
    const TiledRange& range = axis.factors;
    const int64_t start = axis.input_dilation > 1 ? shift : larger<int64_t>(first, 0);
    int64_t tiles = ceil_div<int64_t>(factors, range.tile);
    if (start < axis.extent) {
      const int64_t distance = larger<int64_t>(start - last, 1);
      tiles = smaller(tiles, ceil_div(distance, int64_t{range.tile} * range.step.value));
    }
    skip = tiles * range.tiles_below - round % range.tiles_below;
  }
  store_record(record + kBiasRecord, static_cast<int>(output * axis.bias_stride), clipped(skip), 0,
               0);
}

// The rounds, from this one on, whose windows are known to hold none of the source.
DWCONV3D_INLINE int empty_rounds() {
  const auto along = [](int a) {
    return static_cast<int>(shared_load<4>(a * kRecordBytes + kBiasRecord + 4).word[0]);
  };
  int any = 0, most = 0;
#pragma unroll
  for (int a = 0; a < kGeneralAxes; ++a) any |= along(a);
#pragma unroll 1
  for (int a = 0; any != 0 && a < kGeneralAxes; ++a) most = larger(most, along(a));
  return most;
}

// A thread's line of cells.
struct Line {
  int64_t offset = 0;  // of its first cell in the tensor, in bytes
  int at = 0;          // and in shared memory
  int cells = 0;
  int index = 0;  // along its axis, which the tensor holds from 0 to `size`
  int size = 1;
  int filter = 0;  // the index of its bias

  // How many of its cells come before the tensor's end.
  DWCONV3D_INLINE int cells_inside(const BoxCopy& box) const {
    return size == 0 ? 0 : box.line_step.ceil_quotient(size - index);
  }
};

// Calls body(line) for the thread's lines of a box. One outside the tensor has a size of 0.
template <Operand kOperand, typename Body>
DWCONV3D_INLINE void for_each_line(const GeneralParams& p, Body body) {
  const BoxCopy& box = p.boxes[kOperand];
  if (thread_index() >= box.items) return;
  Line corner{.at = box.start, .cells = 1};
#pragma unroll
  for (int a = 0; a < kGeneralAxes; ++a) {
    const Bits<8> offset = shared_load<8>(a * kRecordBytes + kOperand * 16);
    corner.offset += static_cast<int64_t>(uint64_t{offset.word[1]} << 32 | offset.word[0]);
    if (kOperand == kOutputs) {
      corner.filter += static_cast<int>(shared_load<4>(a * kRecordBytes + kBiasRecord).word[0]);
    }
  }
#pragma unroll 1
  for (int item = thread_index(); item < box.items; item += thread_count()) {
    Line line = corner;
    bool inside = true;
    int offset = 0;
#pragma unroll
    for (int i = 0; i < kGeneralAxes; ++i) {
      if (i >= box.axis_count) break;
      const BoxAxis& axis = box.axes[i];
      int low = axis.cell.of(item), index = 0, range[2];
      if (kOperand == kWindow && box.has_highs) {
        keep_branch();
        int high = low;
        low = axis.lows.split(high);
        index = high * axis.high_step;
        line.at += high * axis.high_pitch;
      }
      index += kOperand == kWindow ? low * axis.step : low;
      offset += index * axis.stride;
      line.at += low * axis.pitch;
      line.filter += low * axis.bias_stride;
      load_ints(axis.record + 8, range);
      if (i == 0) {
        line.cells = box.line_cells - (low >= box.long_lines);
        line.index = range[0] + index;
        line.size = range[1];
      } else {
        inside &= within(range[0] + index, range[1]);
      }
    }
    line.offset += offset;
    if (!inside) line.size = 0;
    body(line);
  }
}

template <typename Real>
DWCONV3D_INLINE Real load_cell(int own, int common = 0) {
  return element<Real>(shared_load<kBytesOf<Real>>(own + common), 0);
}

template <typename Real>
DWCONV3D_INLINE void store_cell(int own, int common, Real value, bool wanted = true) {
  if constexpr (kBytesOf<Real> == 8) {
    shared_store(own + common, to_bits<Real, 1>(&value), wanted);
  } else {
    shared_store_at(own, common, to_bits<Real, 1>(&value), wanted);
  }
}

// Calls body(count) for a line's cells, a batch at a time. Whole batches get code without
// predicates.
template <typename Body>
DWCONV3D_INLINE void in_batches(int cells, Body body) {
#pragma unroll 1
  for (; cells >= kGeneralBatch; cells -= kGeneralBatch) body(kGeneralBatch);
  if (cells > 0) body(cells);
}

template <typename Real>
DWCONV3D_INLINE void fill_cells(const BoxCopy& box, int at, int count, Real value) {
#pragma unroll 1
  for (; count > 0; --count, at += box.line_pitch) store_cell(at, 0, value);
}

// Cells outside the tensor are zeros. Without a tensor, all cells are ones.
template <typename T, Operand kOperand, bool kStoredAsFloat = false>
DWCONV3D_INLINE void load_box(const GeneralParams& p, const void* tensor) {
  const BoxCopy& box = p.boxes[kOperand];
  if (kOperand == kWindow && tensor == nullptr) {
    for_each_line<kOperand>(p, [&](Line line) { fill_cells<Sum<T>>(box, line.at, line.cells, 1); });
    return;
  }
  for_each_line<kOperand>(p, [&](Line line) {
    // A line wholly outside the tensor keeps step with its neighbours, and only skips the loads.
    int begin = kOperand == kWindow ? box.line_step.ceil_quotient(-line.index) : 0;
    int end = smaller(line.cells, line.cells_inside(box));
    const bool inside = begin < end;
    if (!inside) begin = 0, end = line.cells;
    fill_cells<Sum<T>>(box, line.at, begin, 0);
    fill_cells<Sum<T>>(box, line.at + end * box.line_pitch, line.cells - end, 0);

    const char* from = step_address(displaced(static_cast<const char*>(tensor), line.offset), begin,
                                    box.line_stride);
    int at = line.at + begin * box.line_pitch;
    PendingParameter<T> pending[kGeneralBatch];
    in_batches(end - begin, [&](int count) {
#pragma unroll
      for (int i = 0; i < kGeneralBatch; ++i, from = displaced(from, box.line_stride)) {
        if (inside && i < count) pending[i].load(from, kStoredAsFloat, true);
      }
#pragma unroll
      for (int i = 0; i < kGeneralBatch; ++i, at += box.line_pitch) {
        store_cell(at, 0, pending[i].value(kStoredAsFloat), i < count);
      }
    });
  });
}

// Adds up the ranks' sums and the bias, and stores them as Stored.
template <typename T, typename Stored>
DWCONV3D_INLINE void store_box(const GeneralParams& p, void* tensor, const void* bias) {
  const BoxCopy& box = p.boxes[kOutputs];
  for_each_line<kOutputs>(p, [&](Line line) {
    int left = smaller(line.cells, line.cells_inside(box));
    char* to = displaced(static_cast<char*>(tensor), line.offset);
    Sum<T> start = load_parameter<T>(bias, line.filter, p.float_parameters, left > 0);
    if (p.ranks == 1 && (bias == nullptr || box.line_bias_stride == 0)) {
      in_batches(left, [&](int count) {
        Sum<T> values[kGeneralBatch];
#pragma unroll
        for (int i = 0; i < kGeneralBatch; ++i, line.at += box.line_pitch) {
          values[i] = element<Sum<T>>(shared_load_or_any<kBytesOf<Sum<T>>>(line.at, i < count), 0);
        }
#pragma unroll
        for (int i = 0; i < kGeneralBatch; ++i, to = displaced(to, box.line_stride)) {
          store_value<Stored>(to, 0, values[i] + start, i < count);
        }
      });
      return;
    }
#pragma unroll 1
    for (; left > 0; --left, line.at += box.line_pitch, to = step_address(to, 1, box.line_stride)) {
      Sum<T> sum = load_cell<Sum<T>>(line.at);
      if (p.ranks > 1) {
#pragma unroll 4
        for (int rank = 1; rank < p.ranks; ++rank) {
          sum += load_cell<Sum<T>>(line.at, rank * p.rank_pitch);
        }
      }
      store_value<Stored>(to, 0, sum + start);
      if (bias == nullptr || box.line_bias_stride == 0 || left == 1) continue;
      line.filter += box.line_bias_stride;
      start = load_parameter<T>(bias, line.filter, p.float_parameters);
    }
  });
}

}  // namespace dwconv3d::cuda
