// The march kernel: forward, input gradient and weight gradient of every common layer.
//
// A block owns one tile of the plane for a group of filters, in one or more samples side by side,
// and marches along depth, on through further samples if they are shallow. Each source plane passes
// through shared memory once. While the workers compute on one pipeline stage, the next planes
// arrive in others, and the last result leaves in wide, coalesced stores: one barrier a tick.
#pragma once

#include <type_traits>

#include "cuda/common/weights.cuh"
#include "cuda/families/march/kernel/mover.cuh"
#include "cuda/families/march/kernel/schedule.cuh"
#include "cuda/families/march/kernel/stencil.cuh"

namespace dwconv3d::cuda {

template <int kLookahead>
DWCONV3D_INLINE void zero_stages(const MarchParams& p) {
  // The first warp has the ticks to tabulate.
#pragma unroll 1
  for (int at = (thread_count() - 1 - thread_index()) * 16; at < p.source.offset;
       at += thread_count() * 16) {
#pragma unroll
    for (int stage = 0; stage <= kLookahead; ++stage) {
      shared_store(stage * p.input_bytes + at, Bits<16>{}, stage < 2 || stage <= p.lookahead);
    }
  }
}

// Waits for the copies of the oldest tick in flight.
template <int kLookahead>
DWCONV3D_INLINE void wait_for_stage(int lookahead) {
  wait_for_copies<kLookahead - 1>();
  if constexpr (kLookahead > 1) {
    if (lookahead < kLookahead) [[unlikely]]
      wait_for_stage<kLookahead - 1>(lookahead);
  }
}

// The block must be done with shared memory, but for the totals.
template <int kIndex, typename T>
DWCONV3D_INLINE void march_item(const MarchParams& p, const Buffers& buffers, const Assignment& job,
                                int index) {
  constexpr Spec kSpec = specs::kList[kIndex];
  constexpr bool kResult = kSpec.has_result(), kSums = kSpec.has_sums();
  constexpr int kLookahead = kSpec.lookahead();
  constexpr int kSourceSteps = kSpec.source_steps(kBytesOf<T>),
                kResultSteps = kSpec.result_steps(kBytesOf<T>);
  constexpr bool kMayHaveState = kSpec.maps() && !kSums;
  using Worker = Stencil<kIndex, T>;

  // Set-up. A launch for sums alone may use an instance that makes results too.
  const Place place(p, job, thread_index());
  WeightRows<T, kSpec.depth_taps, kSpec.h.taps, kSpec.w.taps, kSpec.weight_batch(), true> weights(
      p.map, kResult ? buffers.weight : nullptr, job.first_filter, job.filters);
  PendingParameter<T> bias;
  if constexpr (!kSums) {
    bias.load(buffers.bias, job.first_filter + place.filter, p.map.float_parameters,
              place.busy && buffers.bias != nullptr);
  }
  const Item item(p, index);
  const Corner source_corner(p.source, job, item), result_corner(p.result, job, item);
  build_ticks<kSpec.depth_taps, kResult, kSums, kSpec.boundary>(
      p, job, item,
      {corner_address(buffers.source, p.source, source_corner),
       corner_address(buffers.partner, p.result, result_corner),
       corner_address(buffers.result, p.result, result_corner),
       corner_address(buffers.state, p.source, source_corner) +
           source_corner.channel * static_cast<uint32_t>(p.state.channel_gap)},
      buffers.result != nullptr);
  zero_stages<kLookahead>(p);
  const Route source_route(p, p.source, source_corner, kBytesOf<T>, kSpec.maps());
  const Route state_route = source_route.in_state(p.state);
  const Route result_route(p, p.result, result_corner, kBytesOf<T>);
  if constexpr (kResult) Worker::share_weights(p, weights);
  barrier();

  // Starts the copies into an input stage for one tick, and empties the result stage of another.
  const auto copy = [&](const Tick& in, int input, const Tick& out, int output, auto drains) {
    using Drains = decltype(drains);
    const Transfer source{(in.flags & kActiveTaps) != 0, in.source,
                          input + shift_of(in.flags, kSourceShift)};
    const Transfer partner{(in.flags & kHasPartner) != 0, in.partner,
                           input + p.partner_offset + shift_of(in.flags, kPartnerShift)};
    const Transfer result{(out.flags & kHasResult) != 0, out.result,
                          output + shift_of(out.flags, kResultShift)};
    const auto in_steps = [&](auto source_steps, auto result_steps) {
      constexpr int kSource = decltype(source_steps)::value;
      [[maybe_unused]] constexpr int kOthers = decltype(result_steps)::value;
      const bool in_state = kMayHaveState && (in.flags & kFromState) != 0;
      Route route = source_route;
      if (in_state) route.global = state_route.global;
      fetch_tile<T, kSource>(p.source, route, in_state ? buffers.state : buffers.source,
                             in_state ? p.state.tensor_bytes : p.source.tensor_bytes, source);
      if constexpr (kSums)
        fetch_tile<T, kOthers>(p.result, result_route, buffers.partner, p.result.tensor_bytes,
                               partner);
      commit_copies();
      if constexpr (Drains::value) {
        drain_tile<T, kOthers>(p.result, result_route, buffers.result, result);
      }
    };
    if (p.unrolled_copies) [[likely]] {
      in_steps(std::integral_constant<int, kSourceSteps>{},
               std::integral_constant<int, kResultSteps>{});
    } else {
      in_steps(std::integral_constant<int, kLoop>{}, std::integral_constant<int, kLoop>{});
    }
    if constexpr (Drains::value) drain_ends<T>(p.result, result_route, buffers.result, result);
  };

  // Prologue: fill the pipeline, and set the workers up while those copies are in flight.
  const int lookahead = kLookahead == 1 ? 1 : p.lookahead;
#pragma unroll 1
  for (int i = 0; i < lookahead; ++i)
    copy(Tick::read(p.ticks + i * kTickBytes), i * p.input_bytes, {}, 0, std::false_type{});
  Worker worker(p, job, place, source_corner, result_corner, bias.value(p.map.float_parameters));

  // Main loop. `input` and `output` are the stages that the last tick used.
  int input = lookahead * p.input_bytes, output = p.results, at = p.ticks;
  Tick tick{};
#pragma unroll 1
  do {
    const Tick last = tick, ahead = Tick::read(at + lookahead * kTickBytes);
    tick = Tick::read(at);
    at += kTickBytes;
    wait_for_stage<kLookahead>(lookahead);
    barrier();
    tick.flags = uniform(tick.flags);
    copy(ahead, input, last, output, std::bool_constant<kResult>{});

    input = input + p.input_bytes == p.results ? 0 : input + p.input_bytes;
    output = 2 * p.results + p.result.bytes - output;
    worker.tick(p,
                {input + shift_of(tick.flags, kSourceShift),
                 input + p.partner_offset + shift_of(tick.flags, kPartnerShift),
                 output + shift_of(tick.flags, kResultShift)},
                tick.flags);
  } while ((tick.flags & kEnd) == 0);

  // Epilogue: add up the workers' sums, in scratch that lies over the stages.
  if constexpr (kSums) {
    const bool more = index + p.slots < p.items;
    barrier();
    worker.reduce(p, buffers, job, {.first = index == job.slot, .last = !more});
    if (more) barrier();
  }
}

template <int kIndex>
constexpr int kRegistersOf = specs::kList[kIndex].register_cap(kArchitecture == 90);

template <int kIndex, typename T>
DWCONV3D_KERNEL(kRegistersOf<kIndex>)
march(DWCONV3D_PARAM MarchParams p, DWCONV3D_PARAM Buffers buffers) {
  constexpr bool kSums = specs::kList[kIndex].has_sums();
  const Assignment job(p, block_index());
  int index = job.slot;
  // Without sums, each item has a block of its own.
#pragma unroll 1
  do {
    march_item<kIndex, T>(p, buffers, job, index);
    index += p.slots;
  } while (kSums && index < p.items);
}

}  // namespace dwconv3d::cuda
