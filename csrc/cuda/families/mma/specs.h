// The instances of the mma kernel, each compiled for float16 and bfloat16.
#pragma once

#include "cuda/families/mma/spec.h"

namespace dwconv3d::cuda {

using enum Outputs;

// Of those that can take the same filter, smaller ones come first.
// clang-format off
constexpr MmaSpec kMmaSpecs[] = {
    // 3x3 planes
    {.outputs = kResult, .d = unit(3, 1), .h = unit(3, 1), .w = unit(3, 2), .chunks = 2,
     .registers = 96},
    {.outputs = kResult, .d = unit(3, 1), .h = unit(3, 1), .w = unit(3, 4), .chunks = 2,
     .registers = 128},
    {.outputs = kBoth, .d = unit(3, 1), .h = unit(3, 1), .w = unit(3, 2), .chunks = 2,
     .registers = 168},
    {.outputs = kBoth, .d = unit(3, 1), .h = unit(3, 1), .w = unit(3, 4), .chunks = 2,
     .registers = 255},
    // one long axis
    {.outputs = kResult, .d = unit(1, 1), .h = unit(31, 1), .w = unit(1, 2), .chunks = 1,
     .registers = 128},
    {.outputs = kBoth, .d = unit(1, 1), .h = unit(31, 1), .w = unit(1, 2), .chunks = 1,
     .registers = 255},
    {.outputs = kResult, .d = unit(1, 1), .h = unit(1, 1), .w = unit(31, 4), .chunks = 6,
     .registers = 128},
    {.outputs = kBoth, .d = unit(1, 1), .h = unit(1, 1), .w = unit(31, 4), .chunks = 6,
     .registers = 168},
    // one plane
    {.outputs = kResult, .d = unit(1, 1), .h = unit(5, 1), .w = unit(5, 4), .chunks = 2,
     .registers = 128},
    {.outputs = kBoth, .d = unit(1, 1), .h = unit(5, 1), .w = unit(5, 4), .chunks = 2,
     .registers = 168},
    {.outputs = kResult, .d = unit(1, 1), .h = unit(7, 1), .w = unit(7, 4), .chunks = 3,
     .registers = 168},
    {.outputs = kBoth, .d = unit(1, 1), .h = unit(7, 1), .w = unit(7, 4), .chunks = 3,
     .registers = 255},
    // deep filters; sums take the depth taps a few at a time
    {.outputs = kResult, .d = unit(5, 1), .h = unit(3, 1), .w = unit(3, 4), .chunks = 2,
     .registers = 168},
    {.outputs = kBoth, .d = unit(5, 1), .h = unit(3, 1), .w = unit(3, 2), .chunks = 2,
     .registers = 255},
    {.outputs = kResult, .d = unit(5, 1), .h = unit(5, 1), .w = unit(5, 2), .chunks = 2,
     .registers = 168},
    {.outputs = kResult, .d = unit(5, 1), .h = unit(5, 1), .w = unit(5, 4), .chunks = 2,
     .registers = 255},
    {.outputs = kSums, .d = unit(5, 1), .h = unit(5, 1), .w = unit(5, 2), .chunks = 2,
     .registers = 255},
    {.outputs = kSums, .d = unit(5, 1), .h = unit(5, 1), .w = unit(5, 4), .chunks = 2,
     .registers = 255, .is_tight = true},
    {.outputs = kResult, .d = unit(7, 1), .h = unit(7, 1), .w = unit(7, 2), .chunks = 2,
     .registers = 255},
    {.outputs = kSums, .d = unit(4, 1), .h = unit(7, 1), .w = unit(7, 4), .chunks = 2,
     .registers = 255},
    {.outputs = kResult, .d = unit(7, 1), .h = unit(7, 1), .w = unit(7, 4), .chunks = 3,
     .registers = 255, .streams_bands = true},
    {.outputs = kSums, .d = unit(3, 1), .h = unit(7, 1), .w = unit(7, 4), .chunks = 3,
     .registers = 255},
    {.outputs = kResult, .d = unit(11, 1), .h = unit(11, 1), .w = unit(11, 2), .chunks = 3,
     .registers = 255, .streams_bands = true},
    {.outputs = kSums, .d = unit(2, 1), .h = unit(11, 1), .w = unit(11, 4), .chunks = 3,
     .registers = 255},
    {.outputs = kResult, .d = unit(21, 1), .h = unit(21, 1), .w = unit(21, 2), .chunks = 4,
     .registers = 255, .streams_bands = true, .most_steps = 3},
    {.outputs = kSums, .d = unit(1, 1), .h = unit(21, 1), .w = unit(21, 2), .chunks = 4,
     .registers = 255, .most_steps = 3},
    // strides
    {.outputs = kResult, .d = unit(3, 1), .h = strided(3, 2, 1), .w = strided(3, 2, 2),
     .chunks = 3, .registers = 128},
    {.outputs = kBoth, .d = unit(3, 1), .h = upsampled(3, 2, 2), .w = upsampled(3, 2, 2),
     .chunks = 2, .registers = 255, .most_steps = 4},
    {.outputs = kBoth, .d = upsampled(3, 2, 2), .h = upsampled(3, 2, 2), .w = upsampled(3, 2, 2),
     .chunks = 2, .registers = 255, .most_steps = 4},
    {.outputs = kResult, .d = strided(5, 2, 1), .h = strided(5, 2, 1), .w = strided(5, 2, 2),
     .chunks = 3, .registers = 255},
    {.outputs = kSums, .d = strided(5, 2, 1), .h = strided(5, 2, 1), .w = strided(5, 2, 2),
     .chunks = 3, .registers = 255, .most_steps = 3},
    {.outputs = kResult, .d = upsampled(5, 2, 2), .h = upsampled(5, 2, 2), .w = upsampled(5, 2, 2),
     .chunks = 2, .registers = 255},
    {.outputs = kResult, .d = strided(7, 2, 1), .h = strided(7, 2, 1), .w = strided(7, 2, 2),
     .chunks = 3, .registers = 168, .streams_bands = true},
    {.outputs = kSums, .d = strided(2, 2, 1), .h = strided(7, 2, 1), .w = strided(7, 2, 2),
     .chunks = 3, .registers = 255},
    {.outputs = kResult, .d = upsampled(7, 2, 2), .h = upsampled(7, 2, 2), .w = upsampled(7, 2, 2),
     .chunks = 2, .registers = 255, .streams_bands = true},
    {.outputs = kResult, .d = strided(8, 4, 1), .h = strided(8, 4, 1), .w = strided(8, 4, 2),
     .chunks = 5, .registers = 168, .streams_bands = true},
    {.outputs = kSums, .d = unit(1, 1), .h = strided(8, 4, 1), .w = strided(8, 4, 2), .chunks = 5,
     .registers = 255},
    // y, with a state or a padding mode
    {.outputs = kResult, .d = unit(3, 1), .h = unit(3, 1), .w = unit(3, 2), .chunks = 2,
     .registers = 128, .boundary = Boundary::kMapped},
    {.outputs = kResult, .d = unit(3, 1), .h = unit(3, 1), .w = unit(3, 4), .chunks = 2,
     .registers = 144, .boundary = Boundary::kMapped},
    {.outputs = kResult, .d = unit(3, 1), .h = strided(3, 2, 1), .w = strided(3, 2, 2),
     .chunks = 3, .registers = 144, .boundary = Boundary::kMapped},
};
// clang-format on
constexpr int kMmaSpecCount = sizeof(kMmaSpecs) / sizeof(MmaSpec);

// What the kernel takes for granted of an entry.
static_assert(std::ranges::all_of(kMmaSpecs, [](const MmaSpec& spec) {
  return spec.d.tile == spec.d.input_dilation && spec.h.tile == spec.h.input_dilation &&
         spec.strips() % 2 == 0 && spec.strips() % spec.w.input_dilation == 0 &&
         !spec.d.has_gaps() && !spec.h.has_gaps() &&
         (spec.boundary == Boundary::kZeros ||
          (spec.maps() && !spec.has_sums() && !spec.copies_cells() && spec.h.input_dilation == 1));
}));

}  // namespace dwconv3d::cuda
