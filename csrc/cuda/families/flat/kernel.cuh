// The flat kernel: 3x3x3 at stride 1 on tiny planes in NCDHW, as in a video model's last stage.
//
// Such rows leave the march kernel only its narrowest copies. Here a block owns the whole volumes
// of some channels, which are one flat, aligned span in each sample, and walks over samples. A
// thread owns a whole plane, so it knows at compile time which taps meet padding, and needs no
// halo.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/families/flat/params.h"

namespace dwconv3d::cuda {

// Cells of a plane that one aligned access takes.
template <typename T, int kCells>
constexpr int kFlatVector = kCells % 4 != 0 ? 1 : smaller(kCells, 16 / kBytesOf<T>);

// Calls use(cell, value) for each cell of a plane in shared memory.
template <typename T, int kCells, typename Use>
DWCONV3D_INLINE void read_plane(int plane, Use use) {
  constexpr int kVector = kFlatVector<T, kCells>;
#pragma unroll
  for (int first = 0; first < kCells; first += kVector) {
    const auto bits = shared_load<kVector * kBytesOf<T>>(plane + first * kBytesOf<T>);
#pragma unroll
    for (int i = 0; i < kVector; ++i) use(first + i, element<T>(bits, i));
  }
}

// Meets one source plane with one plane of taps. Returns the sum of the source plane.
template <typename T, int kSide, bool kSums>
DWCONV3D_INLINE float meet_plane(int source, const float (&weights)[9],
                                 const float (&partner)[kSide * kSide],
                                 float (&result)[kSide * kSide], float (&sums)[9]) {
  float total = 0;
  read_plane<T, kSide * kSide>(source, [&](int cell, float value) {
    total += value;
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      const int i = cell / kSide + 1 - tap / 3, j = cell % kSide + 1 - tap % 3;
      if (i < 0 || i >= kSide || j < 0 || j >= kSide) continue;
      const int at = i * kSide + j;
      result[at] = multiply_add(weights[tap], value, result[at]);
      if (kSums) sums[tap] = multiply_add(partner[at], value, sums[tap]);
    }
  });
  return total;
}

// The block's weights are one span too. Threads would read their own with a sector for each tap.
template <typename T>
DWCONV3D_INLINE void share_flat_weights(const FlatParams& p, const void* weight, int first_filter,
                                        int filters) {
  constexpr int kBatch = 7;
#pragma unroll 1
  for (int start = 0; start < filters * 27; start += kBatch * thread_count()) {
    const int first = start + thread_index(),
              count = ceil_div(filters * 27 - first, thread_count());
    float values[kBatch];
    load_parameters<T>(weight, first_filter * 27 + first, thread_count(), count,
                       p.map.float_parameters, values);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      store_float(p.weights + (first + i * thread_count()) * 4, values[i], i < count);
    }
  }
  barrier();
}

template <int kSide, bool kSums>
constexpr int kFlatRegisters = flat_registers(kSide, kSums);

// With kSums, the source is dy.
template <typename T, int kSide, bool kSums>
DWCONV3D_KERNEL((kFlatRegisters<kSide, kSums>))
flat(DWCONV3D_PARAM FlatParams p, DWCONV3D_PARAM Buffers buffers) {
  constexpr int kCells = kSide * kSide, kPlaneBytes = kCells * kBytesOf<T>;
  constexpr int kBatch = flat_batch(kSide), kVector = kFlatVector<T, kCells>;
  const Correlation& map = p.map;
  const int depth = map.axes[0].sources;
  int slot = block_index();
  const int first_filter = take_coordinate(slot, ceil_div(map.filters, p.filters)) * p.filters;
  const int filters = smaller(p.filters, map.filters - first_filter);
  const int span_bytes = filters * depth * kPlaneBytes;

  // A warp takes every other plane of an odd number of half words, so that its threads are an odd
  // number of words apart.
  const int thread = thread_index();
  const int plane =
      kPlaneBytes % 4 == 0 ? thread : thread / 64 * 64 + thread % kWarp * 2 + thread / kWarp % 2;
  const bool busy = plane < filters * depth;
  const int filter = first_filter + (busy ? plane / depth : 0), z = plane % depth;

  // Shared memory holds the result, then two inputs, each a source and with kSums a partner. Each
  // of those has a batch of samples. The weights come last.
  const int stage_bytes = kBatch * p.span_bytes, input_bytes = (kSums ? 2 : 1) * stage_bytes;
  const int64_t step = int64_t{kBatch} * p.slots;
  const auto for_chunks = [&](int64_t sample, auto body) {
    const int64_t first =
        (sample * map.source.sample + first_filter * map.source.channel) * kBytesOf<T>;
#pragma unroll 2
    for (int at = thread * 16; at < span_bytes; at += thread_count() * 16) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        body(first + i * map.source.sample * kBytesOf<T> + at, i * p.span_bytes + at,
             i == 0 || sample + i < map.batch);
      }
    }
  };
  const auto fetch = [&](int64_t sample, int input) {
    for_chunks(sample, [&](int64_t global, int at, bool exists) {
      copy_async<16>(input + at, element_at<char>(buffers.source, global), exists);
      if constexpr (kSums) {
        copy_async<16>(input + stage_bytes + at, element_at<char>(buffers.partner, global), exists);
      }
    });
    commit_copies();
  };
  int input = stage_bytes;
  fetch(int64_t{slot} * kBatch, input);

  float weights[3][9], sums[3][9] = {}, bias_sum = 0;
  share_flat_weights<T>(p, buffers.weight, first_filter, filters);
#pragma unroll
  for (int tap = 0; tap < 27; ++tap) {
    const int index = map.order.at(filter - first_filter, 0, 0, tap);
    weights[tap / 9][tap % 9] = load_float(p.weights + index * 4);
  }
  const float bias = load_parameter<T>(buffers.bias, filter, map.float_parameters);

  const auto convolve = [&](int own, int output) {
    float result[kCells], partner[kCells] = {};
#pragma unroll
    for (float& cell : result) cell = bias;
    if constexpr (kSums) {
      read_plane<T, kCells>(own + stage_bytes,
                            [&](int cell, float value) { partner[cell] = value; });
    }
    const auto meet = [&](int kd) {
      return meet_plane<T, kSide, kSums>(own + (kd - 1) * kPlaneBytes, weights[kd], partner, result,
                                         sums[kd]);
    };
    bias_sum += meet(1);
    if (z > 0) meet(0);
    if (z < depth - 1) meet(2);
#pragma unroll
    for (int cell = 0; cell < kCells; cell += kVector) {
      shared_store(output + cell * kBytesOf<T>, to_bits<T, kVector>(&result[cell]));
    }
  };

#pragma unroll 1
  for (int64_t sample = int64_t{slot} * kBatch; sample < map.batch; sample += step) {
    const int last_input = input;
    input = 2 * stage_bytes + input_bytes - input;
    wait_for_copies<0>();
    barrier();
    if (sample + step < map.batch) fetch(sample + step, input);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int own = i * p.span_bytes + plane * kPlaneBytes;
      if (busy && (i == 0 || sample + i < map.batch)) convolve(last_input + own, own);
    }
    barrier();
    for_chunks(sample, [&](int64_t global, int at, bool exists) {
      copy_out<16>(element_at<char>(buffers.result, global), at, exists);
    });
  }

  if constexpr (kSums) {
    const int row = (filter - first_filter) * p.reduction.filter_pitch + z;
    barrier();
#pragma unroll
    for (int tap = 0; tap < 27; ++tap) stage_term<28>(row, tap, sums[tap / 9][tap % 9], busy);
    stage_term<28>(row, 27, bias_sum, busy);
    void* const weight_sums = slot_of(buffers.weight_sums, slot, map.filters * 27);
    void* const bias_sums = slot_of(buffers.bias_sums, slot, map.filters);
    reduce_terms<28>(p.reduction, filters, bias_sums != nullptr ? 28 : 27,
                     [&](int own, int value, float sum, bool wanted) {
                       const int owner = wanted ? first_filter + own : 0;
                       store_sum<T>(
                           p.reduction, map.float_parameters, value == 27 ? bias_sums : weight_sums,
                           value == 27 ? owner : map.order.at(owner, 0, 0, value), sum, wanted);
                     });
  }
}

}  // namespace dwconv3d::cuda
