// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/gemm/kernels/copy.h"
#include "cpu/gemm/kernels/products.h"
#include "cpu/kernels.h"
#include "cpu/simd/sums.h"
#include "cpu/tiled/kernels/channel_sweep.h"
#include "cpu/tiled/kernels/sweep.h"
#include "cpu/tiled/kernels/transfer.h"

namespace dwconv3d::cpu {

template <typename S, Products kProducts, typename Source, int... kIndex>
consteval Sweeps make_sweeps(std::integer_sequence<int, kIndex...> /*strips*/) {
  return {sizeof...(kIndex),
          kLongestRun<Source>,
          {nullptr, Sweeper<S, kProducts, Source, kIndex + 1>::run...}};
}

template <typename S, Products kProducts, typename Source = Packed>
constexpr Sweeps kSweeps = make_sweeps<S, kProducts, Source>(
    std::make_integer_sequence<int, kLongestStrip<S, kProducts>>{});

template <typename S, typename T>
constexpr Sweeps kUnpackedSweeps = kSweeps<S, Products::kResults, T>;

template <typename S, typename T, int... kIndex>
consteval Sweeps make_channel_sweeps(std::integer_sequence<int, kIndex...> /*strips*/) {
  return {sizeof...(kIndex), 1, {nullptr, sweep_channels<S, T, kIndex + 1>...}};
}

template <typename S, typename T>
constexpr Sweeps kChannelSweeps =
    make_channel_sweeps<S, T>(std::make_integer_sequence<int, kLongestChannelStrip<S>>{});

template <typename S, typename T>
constexpr Mover kMover{pack<S, T>, unpack<S, T>};

template <typename S, typename T>
constexpr GemmKernels kGemm{.lanes = kLanesOf<S, T>,
                            .multiply = Multiplier<S, Sum<T>>::multiply,
                            .dot = Multiplier<S, Sum<T>>::dot,
                            .fold = fold<S, Sum<T>>,
                            .load = BoxCopier<S, T, Direction::kLoad>::run,
                            .store = BoxCopier<S, T, Direction::kStore>::run,
                            .add = BoxCopier<S, Sum<T>, Direction::kAdd>::run};

template <typename S>
constexpr Kernels kKernels{
    .lanes = S::kLanes,
    .has_masks = S::kHasMasks,
    .sweeps = {kSweeps<S, Products::kResults>, kSweeps<S, Products::kGradients>,
               kSweeps<S, Products::kBoth>},
    .unpacked_sweeps = {kUnpackedSweeps<S, float>, Sweeps{}, kUnpackedSweeps<S, Half>,
                        kUnpackedSweeps<S, BFloat16>},
    .channel_sweeps = {kChannelSweeps<S, float>, Sweeps{}, kChannelSweeps<S, Half>,
                       kChannelSweeps<S, BFloat16>},
    .movers = {kMover<S, float>, Mover{}, kMover<S, Half>, kMover<S, BFloat16>},
    .add_rows = add_rows<S>,
    .copy_rows = copy_rows<S>,
    .gemms = {kGemm<S, float>, kGemm<S, double>, kGemm<S, Half>, kGemm<S, BFloat16>}};

}  // namespace dwconv3d::cpu
