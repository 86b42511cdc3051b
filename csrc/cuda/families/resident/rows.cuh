// Brings the rows of a block's tensors and weights into shared memory, and reads them from there.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/families/resident/params.h"

namespace dwconv3d::cuda {

constexpr int kRowChunkBytes = 16;

struct ResidentBlock {
  int slot;
  int first_filter;
  int filters;
  int first_sample;
  int samples;

  DWCONV3D_INLINE explicit ResidentBlock(const ResidentParams& p) : slot(block_index()) {
    first_filter = p.filter_tiles.split(slot) * p.filters;
    filters = smaller(p.filters, p.map.filters - first_filter);
    first_sample = slot * p.samples.value;
    samples = smaller(p.samples.value, static_cast<int>(p.map.batch) - first_sample);
  }
};

// One row of a tensor. Neighbouring indices are neighbours in global memory.
struct TensorRow {
  int filter;
  int sample;
  int plane;
  int row;
  bool exists;

  DWCONV3D_INLINE TensorRow(const ResidentParams& p, const ResidentBlock& block,
                            const ResidentTensor& tensor, int index) {
    filter = p.inner_filters.split(index);
    row = tensor.height.split(index);
    plane = tensor.depth.split(index);
    sample = p.samples.split(index);
    filter += index * p.inner_filters.value;
    exists = filter < block.filters && sample < block.samples;
  }

  // In elements. The planner keeps a tensor within 32-bit offsets.
  DWCONV3D_INLINE int start(const ResidentBlock& block, const View& view) const {
    return (block.first_sample + sample) * static_cast<int>(view.sample) +
           (block.first_filter + filter) * static_cast<int>(view.channel) +
           plane * static_cast<int>(view.axes[0]) + row * static_cast<int>(view.axes[1]);
  }
};

DWCONV3D_INLINE int row_offset(const ResidentTensor& tensor, int filter, int sample, int plane,
                               int row) {
  return tensor.offset + filter * tensor.filter_pitch + sample * tensor.sample_pitch +
         (plane * tensor.height.value + row) * kRowChunkBytes;
}

template <int kCells>
DWCONV3D_INLINE void read_row(int offset, int chunk_pitch, float (&cells)[kCells]) {
#pragma unroll
  for (int first = 0; first < kCells; first += 4, offset += chunk_pitch) {
    const Bits<16> chunk = shared_load<16>(offset);
#pragma unroll
    for (int i = 0; i < smaller(4, kCells - first); ++i) cells[first + i] = as_float(chunk.word[i]);
  }
}

template <typename T, int kCells>
constexpr int kRowVectorCells = resident_vector_cells(kCells, kBytesOf<T>);

// A row on its way from global memory. Cells beyond the tensor's width are zeros.
template <typename T, int kCells>
class PendingRow {
 public:
  DWCONV3D_INLINE PendingRow(const ResidentParams& p, const ResidentBlock& block,
                             const ResidentTensor& tensor, const View& view, int width,
                             const void* data, int index)
      : tensor_(tensor) {
    if (data == nullptr || index >= tensor.rows) return;
    const TensorRow row(p, block, tensor, index);
    if (!row.exists) return;
    offset_ = row_offset(tensor, row.filter, row.sample, row.plane, row.row);
    const char* const from = element_at<T>(data, row.start(block, view));
    if (tensor.vectors) {
      load<kRowVectorCells<T, kCells>>(from, kBytesOf<T>, width);
    } else {
      load<1>(from, static_cast<int>(view.axes[2]) * kBytesOf<T>, width);
    }
  }

  DWCONV3D_INLINE void store() const {
    if (offset_ < 0) return;
    if (kBytesOf<T> == 2 && tensor_.vectors) {
      store_words<4 / kBytesOf<T>>();
    } else {
      store_words<1>();
    }
  }

 private:
  template <int kTogether>
  DWCONV3D_INLINE void load(const char* from, int step, int width) {
    constexpr int kWords = ceil_div(kTogether * kBytesOf<T>, 4);
#pragma unroll
    for (int i = 0; i < kCells; i += kTogether) {
      const auto bits =
          global_load<kTogether * kBytesOf<T>>(step_address(from, i, step), i < width);
#pragma unroll
      for (int j = 0; j < kWords; ++j) cells_.word[i / kTogether * kWords + j] = bits.word[j];
    }
  }

  template <int kCellsOfWord>
  DWCONV3D_INLINE void store_words() const {
#pragma unroll
    for (int first = 0; first < kCells; first += 4) {
      Bits<16> chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Bits<4> word{{cells_.word[(first + i) / kCellsOfWord]}};
        chunk.word[i] = as_word(element<T>(word, i % kCellsOfWord));
      }
      shared_store(offset_ + first / 4 * tensor_.chunk_pitch, chunk);
    }
  }

  const ResidentTensor& tensor_;
  int offset_ = -1;
  Bits<4 * kCells> cells_{};  // a word for each, unless they came as vectors
};

template <typename T, int kTogether, int kCells>
DWCONV3D_INLINE void write_row(char* to, int step, int width, const float (&cells)[kCells]) {
#pragma unroll
  for (int i = 0; i < kCells; i += kTogether) {
    global_store(step_address(to, i, step), to_bits<T, kTogether>(cells + i), i < width);
  }
}

template <int kTaps>
constexpr int kTapRowBytes = round_up(kTaps, 4) * 4;

// Calls body(i, kw, exists) for each tap i of the instance, which is tap kw of the filter if it has
// it.
template <int kTaps, typename Body>
DWCONV3D_INLINE void for_taps(const ResidentParams& p, Body body) {
  int tap = 0;
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    const int has = static_cast<int>(p.tap_mask >> i & 1);
    body(i, tap, has != 0);
    tap += has;
  }
}

// Each round has one row of each kind in flight, so that a small block waits for memory once.
template <int kIndex, typename T>
DWCONV3D_INLINE void load_rows(const ResidentParams& p, const ResidentBlock& block,
                               const Buffers& buffers) {
  constexpr StencilAxis kW = kResidentRows[kIndex];
  const Correlation& map = p.map;
  const int tap_rows =
      buffers.result != nullptr ? block.filters * p.depth_taps.value * p.tap_rows.value : 0;
#pragma unroll 1
  for (int index = thread_index(); index < p.loads; index += thread_count()) {
    const PendingRow<T, kW.own()> source(p, block, p.source, map.source, map.axes[2].sources,
                                         buffers.source, index);
    const PendingRow<T, kW.tile> partner(p, block, p.result, map.result, map.axes[2].results,
                                         p.result_jobs > 0 ? buffers.partner : nullptr, index);
    if (index < tap_rows) {
      int filter = index;
      const int kh = p.tap_rows.split(filter), kd = p.depth_taps.split(filter);
      const int start = map.order.at(block.first_filter + filter, kd, kh, 0);
      PendingParameter<T> taps[round_up(kW.taps, 4)];
      for_taps<kW.taps>(p, [&](int i, int kw, bool exists) {
        taps[i].load(buffers.weight, start + kw * map.order.stride[2], map.float_parameters,
                     exists);
      });
#pragma unroll
      for (int first = 0; first < kW.taps; first += 4) {
        Bits<16> chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          chunk.word[i] = as_word(taps[first + i].value(map.float_parameters));
        }
        shared_store(index * kTapRowBytes<kW.taps> + first * 4, chunk);
      }
    }
    source.store();
    partner.store();
  }
}

}  // namespace dwconv3d::cuda
