// The instances of the march kernel. The planner picks from this list, and each entry is compiled
// for every dtype that it supports.
#pragma once

#include "cuda/families/march/spec.h"

namespace dwconv3d::cuda {

namespace specs {

using enum Outputs;
using enum Boundary;

// Depth stride, dilation, padding, sizes and layout are run-time values throughout. A tick has at
// most 2,000 FMAs, which keeps its code under 37 KB for the instruction caches.
// clang-format off
constexpr Spec kList[] = {
    // 3x3 planes
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 168},
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 2), .registers = 128},
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 4), .registers = 168},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 255},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 2), .registers = 168,
     .is_tight = true},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 4), .registers = 255},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 4), .registers = 255,
     .vectors = true},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 255,
     .vectors = true},
    {.outputs = kResult, .depth_taps = 1, .h = unit(3, 7), .w = unit(3, 2), .registers = 128},
    {.outputs = kBoth, .depth_taps = 1, .h = unit(3, 4), .w = unit(3, 4), .registers = 168},
    {.outputs = kResult, .depth_taps = 5, .h = unit(3, 4), .w = unit(3, 2), .registers = 168},
    {.outputs = kBoth, .depth_taps = 5, .h = unit(3, 4), .w = unit(3, 2), .registers = 255,
     .half_only = true},
    {.outputs = kSums, .depth_taps = 5, .h = unit(3, 7), .w = unit(3, 2), .registers = 255},
    {.outputs = kResult, .depth_taps = 7, .h = unit(3, 4), .w = unit(3, 2), .registers = 168,
     .streams_weights = true},
    // even planes
    {.outputs = kResult, .depth_taps = 2, .h = unit(2, 7), .w = unit(2, 2), .registers = 128},
    {.outputs = kBoth, .depth_taps = 2, .h = unit(2, 7), .w = unit(2, 2), .registers = 168},
    {.outputs = kResult, .depth_taps = 4, .h = unit(4, 4), .w = unit(4, 2), .registers = 168,
     .streams_weights = true},
    {.outputs = kSums, .depth_taps = 4, .h = unit(4, 4), .w = unit(4, 2), .registers = 255},
    // 5x5 planes
    {.outputs = kResult, .depth_taps = 5, .h = unit(5, 4), .w = unit(5, 2), .registers = 168,
     .streams_weights = true},
    {.outputs = kResult, .depth_taps = 5, .h = unit(5, 2), .w = unit(5, 2), .registers = 128,
     .streams_weights = true},
    {.outputs = kResult, .depth_taps = 5, .h = unit(5, 4), .w = unit(5, 4), .registers = 255,
     .streams_weights = true, .vectors = true},
    {.outputs = kBoth, .depth_taps = 5, .h = unit(5, 2), .w = unit(5, 2), .registers = 255,
     .streams_weights = true},
    {.outputs = kSums, .depth_taps = 5, .h = unit(5, 4), .w = unit(5, 2), .registers = 255,
     .is_tight = true},
    {.outputs = kResult, .depth_taps = 1, .h = unit(5, 6), .w = unit(5, 2), .registers = 128},
    {.outputs = kBoth, .depth_taps = 1, .h = unit(5, 5), .w = unit(5, 2), .registers = 168},
    // 7x7 planes; sums take the depth taps a few at a time
    {.outputs = kResult, .depth_taps = 7, .h = unit(7, 2), .w = unit(7, 2), .registers = 168,
     .streams_weights = true},
    {.outputs = kResult, .depth_taps = 7, .h = unit(7, 1), .w = unit(7, 4), .registers = 168,
     .streams_weights = true, .vectors = true},
    {.outputs = kResult, .depth_taps = 1, .h = unit(7, 4), .w = unit(7, 4), .registers = 168},
    {.outputs = kSums, .depth_taps = 2, .h = unit(7, 4), .w = unit(7, 4), .registers = 255},
    {.outputs = kSums, .depth_taps = 2, .h = unit(7, 4), .w = unit(7, 4), .registers = 255,
     .vectors = true},
    {.outputs = kSums, .depth_taps = 3, .h = unit(7, 3), .w = unit(7, 2), .registers = 255},
    // depth only
    {.outputs = kResult, .depth_taps = 7, .h = unit(1, 4), .w = unit(1, 2), .registers = 128},
    {.outputs = kBoth, .depth_taps = 7, .h = unit(1, 4), .w = unit(1, 2), .registers = 255},
    {.outputs = kResult, .depth_taps = 5, .h = unit(1, 8), .w = unit(1, 2), .registers = 168,
     .half_only = true},
    {.outputs = kBoth, .depth_taps = 5, .h = unit(1, 8), .w = unit(1, 2), .registers = 255,
     .half_only = true},
    {.outputs = kResult, .depth_taps = 2, .h = unit(1, 8), .w = unit(1, 2), .registers = 96},
    {.outputs = kBoth, .depth_taps = 2, .h = unit(1, 8), .w = unit(1, 2), .registers = 128},
    // one axis of the plane
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 8), .w = unit(1, 2), .registers = 128},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 4), .w = unit(1, 2), .registers = 128,
     .is_tight = true},
    {.outputs = kResult, .depth_taps = 3, .h = unit(1, 8), .w = unit(3, 2), .registers = 128},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(1, 4), .w = unit(3, 2), .registers = 128},
    {.outputs = kResult, .depth_taps = 1, .h = unit(5, 8), .w = unit(1, 2), .registers = 96},
    {.outputs = kBoth, .depth_taps = 1, .h = unit(5, 8), .w = unit(1, 2), .registers = 128},
    {.outputs = kResult, .depth_taps = 5, .h = unit(5, 4), .w = unit(1, 2), .registers = 168},
    {.outputs = kBoth, .depth_taps = 5, .h = unit(5, 4), .w = unit(1, 2), .registers = 255},
    {.outputs = kResult, .depth_taps = 1, .h = unit(1, 4), .w = unit(5, 4), .registers = 96},
    {.outputs = kBoth, .depth_taps = 1, .h = unit(1, 4), .w = unit(5, 4), .registers = 128},
    // stride 2
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 2, 4), .w = strided(3, 2, 2),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 2, 7), .w = strided(3, 2, 1),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 2, 4), .w = strided(3, 2, 1),
     .registers = 96, .is_tight = true},
    {.outputs = kBoth, .depth_taps = 3, .h = strided(3, 2, 4), .w = strided(3, 2, 2),
     .registers = 255},
    {.outputs = kResult, .depth_taps = 3, .h = upsampled(3, 2, 8), .w = upsampled(3, 2, 2),
     .registers = 128},
    {.outputs = kBoth, .depth_taps = 3, .h = upsampled(3, 2, 4), .w = upsampled(3, 2, 4),
     .registers = 255},
    {.outputs = kBoth, .depth_taps = 3, .h = upsampled(3, 2, 4), .w = upsampled(3, 2, 2),
     .registers = 168, .is_tight = true},
    {.outputs = kBoth, .depth_taps = 3, .h = upsampled(3, 2, 8), .w = upsampled(3, 2, 2),
     .registers = 255, .vectors = true},
    {.outputs = kResult, .depth_taps = 5, .h = strided(3, 2, 6), .w = strided(3, 2, 1),
     .registers = 168},
    {.outputs = kSums, .depth_taps = 5, .h = strided(3, 2, 6), .w = strided(3, 2, 2),
     .registers = 255},
    {.outputs = kResult, .depth_taps = 5, .h = upsampled(3, 2, 8), .w = upsampled(3, 2, 2),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 5, .h = strided(5, 2, 4), .w = strided(5, 2, 2),
     .registers = 255, .streams_weights = true},
    {.outputs = kResult, .depth_taps = 5, .h = strided(5, 2, 4), .w = strided(5, 2, 2),
     .registers = 168, .streams_weights = true, .vectors = true},
    {.outputs = kSums, .depth_taps = 5, .h = strided(5, 2, 4), .w = strided(5, 2, 2),
     .registers = 255},
    {.outputs = kSums, .depth_taps = 5, .h = strided(5, 2, 4), .w = strided(5, 2, 2),
     .registers = 255, .vectors = true},
    {.outputs = kBoth, .depth_taps = 5, .h = strided(5, 2, 2), .w = strided(5, 2, 2),
     .registers = 255, .streams_weights = true, .is_tight = true},
    {.outputs = kResult, .depth_taps = 5, .h = upsampled(5, 2, 8), .w = upsampled(5, 2, 2),
     .registers = 168, .streams_weights = true},
    {.outputs = kBoth, .depth_taps = 5, .h = upsampled(5, 2, 2), .w = upsampled(5, 2, 2),
     .registers = 255, .streams_weights = true},
    {.outputs = kResult, .depth_taps = 1, .h = strided(5, 2, 4), .w = strided(5, 2, 2),
     .registers = 128},
    {.outputs = kBoth, .depth_taps = 1, .h = upsampled(5, 2, 8), .w = upsampled(5, 2, 2),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 4, .h = strided(4, 2, 4), .w = strided(4, 2, 2),
     .registers = 168, .streams_weights = true},
    {.outputs = kSums, .depth_taps = 4, .h = strided(4, 2, 4), .w = strided(4, 2, 2),
     .registers = 255},
    {.outputs = kResult, .depth_taps = 4, .h = upsampled(4, 2, 4), .w = upsampled(4, 2, 4),
     .registers = 168, .streams_weights = true},
    {.outputs = kResult, .depth_taps = 7, .h = strided(7, 2, 4), .w = strided(7, 2, 1),
     .registers = 255, .streams_weights = true},
    {.outputs = kSums, .depth_taps = 3, .h = strided(7, 2, 2), .w = strided(7, 2, 2),
     .registers = 255},
    {.outputs = kResult, .depth_taps = 7, .h = upsampled(7, 2, 4), .w = upsampled(7, 2, 4),
     .registers = 255, .streams_weights = true},
    // stride 2 on one axis of the plane, for volumes with thick slices
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 2, 4), .w = unit(3, 2), .registers = 128},
    {.outputs = kSums, .depth_taps = 3, .h = strided(3, 2, 4), .w = unit(3, 2), .registers = 168},
    {.outputs = kResult, .depth_taps = 3, .h = upsampled(3, 2, 8), .w = unit(3, 2),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 8), .w = strided(3, 2, 1), .registers = 128},
    {.outputs = kSums, .depth_taps = 3, .h = unit(3, 8), .w = strided(3, 2, 1), .registers = 168},
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 8), .w = upsampled(3, 2, 2),
     .registers = 168},
    // two taps at stride 2: wavelets, pooling and unpooling
    {.outputs = kResult, .depth_taps = 2, .h = strided(2, 2, 8), .w = strided(2, 2, 1),
     .registers = 128},
    {.outputs = kBoth, .depth_taps = 2, .h = strided(2, 2, 8), .w = strided(2, 2, 1),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 2, .h = upsampled(2, 2, 8), .w = upsampled(2, 2, 2),
     .registers = 96},
    {.outputs = kBoth, .depth_taps = 2, .h = upsampled(2, 2, 8), .w = upsampled(2, 2, 2),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 1, .h = strided(2, 2, 8), .w = unit(1, 2), .registers = 96},
    {.outputs = kBoth, .depth_taps = 1, .h = strided(2, 2, 8), .w = unit(1, 2), .registers = 128},
    {.outputs = kResult, .depth_taps = 1, .h = upsampled(2, 2, 16), .w = unit(1, 2),
     .registers = 96},
    {.outputs = kBoth, .depth_taps = 1, .h = upsampled(2, 2, 16), .w = unit(1, 2),
     .registers = 168},
    {.outputs = kResult, .depth_taps = 1, .h = unit(1, 16), .w = strided(2, 2, 1), .registers = 96},
    {.outputs = kBoth, .depth_taps = 1, .h = unit(1, 16), .w = strided(2, 2, 1), .registers = 168},
    {.outputs = kResult, .depth_taps = 1, .h = unit(1, 16), .w = upsampled(2, 2, 2),
     .registers = 96},
    {.outputs = kBoth, .depth_taps = 1, .h = unit(1, 16), .w = upsampled(2, 2, 2),
     .registers = 168},
    // overlapping patches
    {.outputs = kResult, .depth_taps = 7, .h = strided(7, 4, 2), .w = strided(7, 4, 1),
     .registers = 168, .streams_weights = true},
    {.outputs = kSums, .depth_taps = 3, .h = strided(7, 4, 2), .w = strided(7, 4, 1),
     .registers = 255},
    // strides beyond the kernel
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 4, 2), .w = strided(3, 4, 1),
     .registers = 96},
    {.outputs = kSums, .depth_taps = 3, .h = strided(3, 4, 2), .w = strided(3, 4, 1),
     .registers = 96},
    {.outputs = kResult, .depth_taps = 3, .h = upsampled(3, 4, 4), .w = upsampled(3, 4, 4),
     .registers = 128},
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 8, 1), .w = strided(3, 8, 1),
     .registers = 96},
    {.outputs = kSums, .depth_taps = 3, .h = strided(3, 8, 1), .w = strided(3, 8, 1),
     .registers = 96},
    {.outputs = kResult, .depth_taps = 3, .h = upsampled(3, 8, 8), .w = upsampled(3, 8, 8),
     .registers = 128},
    // a state or a padding mode: y, and the gradients of a circular layer
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 168,
     .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 2), .registers = 128,
     .boundary = kMapped},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 255,
     .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 3, .h = strided(3, 2, 7), .w = strided(3, 2, 1),
     .registers = 168, .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 5, .h = unit(3, 4), .w = unit(3, 2), .registers = 168,
     .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 5, .h = strided(3, 2, 6), .w = strided(3, 2, 1),
     .registers = 168, .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 5, .h = unit(5, 4), .w = unit(5, 2), .registers = 168,
     .streams_weights = true, .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 7, .h = unit(7, 2), .w = unit(7, 2), .registers = 168,
     .streams_weights = true, .boundary = kMapped},
    {.outputs = kResult, .depth_taps = 5, .h = unit(1, 8), .w = unit(1, 2), .registers = 168,
     .boundary = kMapped},
    // the gradients under replicate and reflect
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 255,
     .half_only = true, .boundary = kFolded},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 2), .registers = 255,
     .boundary = kFolded},
    {.outputs = kBoth, .depth_taps = 3, .h = unit(3, 7), .w = unit(3, 2), .registers = 255,
     .vectors = true, .boundary = kFolded},
    {.outputs = kResult, .depth_taps = 3, .h = unit(3, 4), .w = unit(3, 2), .registers = 168,
     .boundary = kFolded},
    {.outputs = kBoth, .depth_taps = 3, .h = upsampled(3, 2, 4), .w = upsampled(3, 2, 4),
     .registers = 255, .boundary = kFolded},
    {.outputs = kBoth, .depth_taps = 3, .h = upsampled(3, 2, 4), .w = upsampled(3, 2, 4),
     .registers = 255, .boundary = kFolded, .folds_after = false},
    {.outputs = kBoth, .depth_taps = 5, .h = unit(1, 4), .w = unit(1, 2), .registers = 255,
     .boundary = kFolded},
};
// clang-format on

}  // namespace specs

constexpr int kSpecCount = sizeof(specs::kList) / sizeof(Spec);

constexpr bool is_compiled(const Spec& spec, int element_bytes) {
  return spec.half_only ? element_bytes == 2 : element_bytes <= 4;
}

// What the kernel takes for granted of an entry.
constexpr bool is_within_limits(const Spec& spec) {
  const auto is_whole = [](const StencilAxis& axis) {
    return (axis.stride == 1 || axis.input_dilation == 1) && axis.tile % axis.input_dilation == 0;
  };
  const auto is_vector = [](int cells) { return cells == 1 || cells == 2 || cells == 4; };
  const bool vectors_fit = is_vector(spec.w.own()) && is_vector(spec.w.tile) && !spec.w.has_gaps();
  const auto can_fold = [](const StencilAxis& axis) {
    return axis.stride == 1 && (axis.taps == 1 || (axis.taps == 3 && last_result(axis) >= 1));
  };
  const bool is_dense = !(spec.vectors && spec.maps()) && !spec.h.has_gaps() && !spec.w.has_gaps();
  if (spec.boundary != Boundary::kZeros && !is_dense) return false;
  if (spec.folds() && !(can_fold(spec.h) && can_fold(spec.w))) return false;
  return spec.depth_taps >= 1 && spec.depth_taps <= kMaxDepthTaps && is_whole(spec.h) &&
         is_whole(spec.w) && (!spec.w.has_gaps() || spec.w.tile == 1) &&
         (!spec.vectors || vectors_fit) && spec.depth_taps * spec.plane_taps() <= kMaxChain &&
         spec.h.tile * spec.w.tile <= kMaxChain && spec.registers <= 255;
}
static_assert(std::all_of(specs::kList, specs::kList + kSpecCount, is_within_limits));

}  // namespace dwconv3d::cuda
