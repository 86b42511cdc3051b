// The mma kernel: 16-bit layers on tensor cores, in either layout.
//
// A row of taps is a banded matrix, which takes a chunk of 8 cells to a strip of 8 results. In
// NCDHW those are 8 columns of one channel. In NDHWC they are 4 or 2 columns of a group of 2 or 4
// channels, and the band keeps the channels apart. A warp owns 16 lines of a few strips, from one
// sample or several, and marches along depth with one barrier a tick.
#pragma once

#include "cuda/common/weights.cuh"
#include "cuda/families/mma/kernel/padded_stream.cuh"
#include "cuda/families/mma/kernel/repair.cuh"
#include "cuda/families/mma/kernel/results.cuh"
#include "cuda/families/mma/kernel/sums.cuh"

namespace dwconv3d::cuda {

// Calls body(phase) for each phase of the depth stride, as a constant, while that returns true.
template <int kPhases, int kPhase = 0, typename Body>
DWCONV3D_INLINE bool for_phases(Body body) {
  if (!body(std::integral_constant<int, kPhase>{})) return false;
  if constexpr (kPhase + 1 < kPhases) return for_phases<kPhases, kPhase + 1>(body);
  return true;
}

DWCONV3D_INLINE void zero_shared_memory(unsigned bytes) {
  constexpr int kBatch = kZeroBytes / 16;
#pragma unroll 1
  for (unsigned at = thread_index() * 16; at < bytes / kBatch; at += thread_count() * 16) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      shared_store(static_cast<int>(at + i * (bytes / kBatch)), Bits<16>{});
  }
}

template <int kIndex>
DWCONV3D_INLINE auto source_stream(const MmaParams& p, const MmaBlock& block,
                                   const Buffers& buffers) {
  constexpr MmaSpec kSpec = kMmaSpecs[kIndex];
  constexpr int kSteps = kSpec.source_steps(), kRows = kSpec.h.own();
  if constexpr (kSpec.maps()) {
    return PaddedStream<kSteps, kRows>(p, block, buffers);
  } else {
    const int shift = block.tap_tile * kSpec.d.taps * p.map.axes[0].dilation;
    return TileStream<kSteps, kRows>(p, block, p.source, buffers.source, shift, 0);
  }
}

template <int kIndex>
constexpr int kMmaRegisters = kMmaSpecs[kIndex].register_cap(kArchitecture >= 100);

// A launch for sums alone may use an instance that makes results too.
template <int kIndex, typename T>
DWCONV3D_KERNEL(kMmaRegisters<kIndex>)
mma(DWCONV3D_PARAM MmaParams p, DWCONV3D_PARAM Buffers buffers) {
  constexpr MmaSpec kSpec = kMmaSpecs[kIndex];
  constexpr StencilAxis kD = kSpec.d;
  constexpr bool kResult = kSpec.has_result(), kSums = kSpec.has_sums();
  constexpr int kLookahead = kSpec.lookahead();
  using ResultStream = TileStream<kSpec.result_steps(), kSpec.h.tile>;

  if (kArchitecture < 80) trap();  // The planner knows which architecture's code runs.

  // Set-up. Copies leave out any zeros along W.
  const MmaBlock block(p);
  WeightRows<T, kD.taps, kSpec.h.taps, kSpec.w.taps, kSpec.weight_batch()> weights(
      p.map, kResult ? buffers.weight : nullptr, block.first_filter, block.filters);
  zero_shared_memory(p.results);
  auto source = source_stream<kIndex>(p, block, buffers);
  ResultStream partner(p, block, p.result, buffers.partner, 0, 0);
  barrier();

  // Starts the copies of a tick into a stage, and returns its flags. With a stream of results, it
  // also empties a stage of those.
  const auto copy = [&](int phase, int stage, ResultStream* result, int output) {
    const bool has_source = (phase - kD.lead()) % kD.input_dilation == 0;
    const bool has_partner = kSums && phase % kD.stride == 0;
    const auto copy_pieces = [&]<int kSource, int kBytes>() {
      int piece = 0;
#pragma unroll 1
      do {
        typename ResultStream::template Piece<kBytes> leaving;
        if (result != nullptr) leaving = result->template read<kBytes>(piece, output);
        if (has_source) source.template fetch<kSource>(piece, stage);
        if (has_partner) partner.template fetch<kBytes>(piece, stage + p.source.bytes);
        if (result != nullptr) result->write(piece, leaving);
      } while (++piece < p.pieces);
    };
    int flags = has_partner && partner.has_plane() ? kHasPartnerPlane : 0;
    if (has_source && source.has_plane()) {
      const bool owns = kSums && within(source.cell() - p.own_plane, p.own_planes);
      flags |= kHasSource | (owns ? kOwnsSource : 0);
    }
    if (p.result.piece_bytes == 8) [[likely]] {
      copy_pieces.template operator()<8, 8>();
    } else if (!kSpec.copies_cells() || p.result.piece_bytes == 4) {
      copy_pieces.template operator()<4, 4>();
    } else if (kSpec.mixes_copies() && p.source.piece_bytes == 4) {
      copy_pieces.template operator()<4, 2>();
    } else {
      copy_pieces.template operator()<2, 2>();
    }
    commit_copies();

    const bool source_ends = has_source && source.next_plane();
    const bool partner_ends = has_partner && partner.next_plane();
    const bool result_ends = result != nullptr && result->next_plane();
    if (source_ends | partner_ends | result_ends) [[unlikely]] {
      if (source_ends) source.next_item();
      if (partner_ends) partner.next_item();
      if (result_ends) result->next_item();
    }
    return flags;
  };

  // Prologue: fill the pipeline, and set the warps up while those copies are in flight.
  int queue = 0;  // the flags of the ticks in flight, oldest lowest
#pragma unroll 1
  for (int i = 0; i < kLookahead; ++i) {
    queue |= copy(i, i * p.stage_bytes, nullptr, 0) << i * kTickFlagBits;
  }
  const MmaWarp warp(p, thread_index());
  ResultWarp<kIndex, T> results(p, block, warp, kSums ? nullptr : buffers.bias);
  SumsWarp<kIndex, T> sums(p, block, warp);
  // A result is drained in the tick after it leaves the last tap.
  ResultStream result(p, block, p.result, buffers.result, 0, -(kD.taps / kD.stride));
  if constexpr (kResult) {
    weights.for_each([&](int filter, int kd, int kh, const auto& taps) {
      store_band<kIndex, T>(p, filter, kd, kh, taps);
    });
    barrier();
    results.start(p);
  }

  // Main loop. `input` and `output` are the stages that the last tick used.
  int input = kLookahead * p.stage_bytes, output = p.results;
  int left = (block.end_item - block.first_item - 1) * p.result.planes * kD.stride +
             (p.result.axes[0].end - 1) * kD.stride + kD.taps;
  const auto tick = [&](auto phase) {
    constexpr int kPhase = decltype(phase)::value;
    constexpr bool kDrains = kResult && (kPhase - kD.taps) % kD.stride == 0;
    wait_for_copies<kLookahead - 1>();
    source.fill_edge(input + p.stage_bytes == p.results ? 0 : input + p.stage_bytes);
    barrier();
    queue |= copy(kPhase + kLookahead, input, kDrains ? &result : nullptr, output)
             << kLookahead * kTickFlagBits;
    if (left-- == 0) return false;

    input = input + p.stage_bytes == p.results ? 0 : input + p.stage_bytes;
    output = 2 * p.results + p.result.bytes - output;
    const int flags = (kPhase - kD.lead()) % kD.input_dilation == 0 ? queue : queue & ~kHasSource;
    if constexpr (kResult)
      results.template tick<kPhase>(p, input, output, (flags & kHasSource) != 0);
    if constexpr (kSums) sums.template tick<kPhase>(p, input, input + p.source.bytes, flags);
    queue >>= kTickFlagBits;
    return true;
  };
#pragma unroll 1
  while (for_phases<kSpec.phases()>(tick)) {
  }

  // Epilogue. The scratch of the sums lies over the stages.
  barrier();
  if constexpr (kSums) {
    sums.stage(p, MmaWarp(p, opaque(thread_index())));
    store_sums<kIndex, T>(p, buffers, MmaBlock(p));
  }
  const bool has_filters = warp.group << p.group_bits < block.filters;  // or its bands are unset
  if (kResult && has_filters && results.is_spoilt() && buffers.result != nullptr) [[unlikely]]
    repair_results<T, kSpec.maps()>(p, buffers, kSpec.h.tile, kSpec.strips() * kChunkCells);
}

}  // namespace dwconv3d::cuda
