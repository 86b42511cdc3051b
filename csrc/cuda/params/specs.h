// The specialisations of the march kernel. The planner picks from this list, and each entry is
// compiled for every dtype and tile layout that it supports.
#pragma once

#include "cuda/params/common.h"

namespace dwconv3d::cuda {

// Channels that lie side by side in a channels-last tile.
constexpr int kLaneGroup = 16;

// Cells that tensor cores keep for a row of taps: 8 zeros, then the taps padded to 16.
constexpr int kBandCells = 24;

// One axis of a plane as a worker (a thread, or a warp on tensor cores) sees it. The worker has
// `tile` results and owns the source cells from 0 to own(); its window adds a halo to those.
struct PlaneAxis {
  int taps;
  int stride;
  int input_dilation;
  int tile;

  // The padding at which owned cells and results start together. Any other shifts a whole tile.
  DWCONV3D_HOST_DEVICE constexpr int lead() const {
    return input_dilation > 1 ? taps / 2 : (taps - 1) / 2;
  }
  DWCONV3D_HOST_DEVICE constexpr int own() const { return tile * stride / input_dilation; }
  DWCONV3D_HOST_DEVICE constexpr int first() const { return ceil_div(-lead(), input_dilation); }
  DWCONV3D_HOST_DEVICE constexpr int last() const { return cell(tile - 1, taps - 1); }
  DWCONV3D_HOST_DEVICE constexpr int window() const { return last() - first() + 1; }

  // Whether `tap` of result i meets a source cell, and which.
  DWCONV3D_HOST_DEVICE constexpr bool meets(int i, int tap) const {
    return floor_mod(i * stride + tap - lead(), input_dilation) == 0;
  }
  DWCONV3D_HOST_DEVICE constexpr int cell(int i, int tap) const {
    return floor_div(i * stride + tap - lead(), input_dilation);
  }
  // Whether any tap of result i does; not so when upsampling by more than the kernel.
  DWCONV3D_HOST_DEVICE constexpr bool reached(int i) const {
    return floor_mod(lead() - i * stride, input_dilation) < taps;
  }
};

enum class Makes : uint8_t { kResult, kSums, kBoth };

enum class Engine : uint8_t {
  kDense,   // exactly `slots` depth taps, with the weights in registers
  kMasked,  // up to `slots` depth taps, with the weights in shared memory
  kTensor,  // as kMasked, on tensor cores; any width of up to w.taps
};

struct Spec {
  Engine engine;
  Makes makes;
  int slots;
  PlaneAxis h;
  PlaneAxis w;
  int registers;  // a cap for the compiler, so that the planner knows the occupancy

  DWCONV3D_HOST_DEVICE constexpr bool has_result() const { return makes != Makes::kSums; }
  DWCONV3D_HOST_DEVICE constexpr bool has_sums() const { return makes != Makes::kResult; }
  // Whether it branches round empty slots. A depth stride, which tends to come with one in the
  // plane, leaves every other slot empty.
  DWCONV3D_HOST_DEVICE constexpr bool skips() const {
    return engine != Engine::kDense || h.stride * w.stride > 1;
  }
  DWCONV3D_HOST_DEVICE constexpr bool arithmetic_bound() const {
    return h.stride * h.input_dilation * w.stride * w.input_dilation == 1 &&
           slots * h.taps * w.taps >= 27;
  }
  // Whether windows hold every owned cell, so that their sum can serve as the bias gradient.
  DWCONV3D_HOST_DEVICE constexpr bool sees_own() const {
    return h.last() >= h.own() - 1 && w.last() >= w.own() - 1;
  }
  // Whether rows of taps stay a loop, as unrolled they would overflow the instruction cache.
  DWCONV3D_HOST_DEVICE constexpr bool rolled() const {
    return h.input_dilation == 1 && slots * h.taps * w.taps * h.tile * w.tile > 2500;
  }
  // Floats that a stencil keeps for each filter: rows padded to vectors, and an odd count
  // of vectors in all, so that neighbouring filters fall in different banks.
  DWCONV3D_HOST_DEVICE constexpr int weight_pitch() const {
    return (slots * h.taps * ceil_div(w.taps, 4) | 1) * 4;
  }
};

namespace specs {

constexpr PlaneAxis unit(int taps, int tile) { return {taps, 1, 1, tile}; }
constexpr PlaneAxis down(int taps, int stride, int tile) { return {taps, stride, 1, tile}; }
constexpr PlaneAxis up(int taps, int stride, int tile) { return {taps, 1, stride, tile}; }

constexpr Engine kDense = Engine::kDense, kMasked = Engine::kMasked, kTensor = Engine::kTensor;
constexpr Makes kResult = Makes::kResult, kSums = Makes::kSums, kBoth = Makes::kBoth;

// Depth stride, dilation, padding and sizes are run-time values throughout.
constexpr Spec kList[] = {
    // 3x3 planes
    {kDense, kResult, 3, unit(3, 8), unit(3, 4), 168},
    {kDense, kResult, 3, unit(3, 7), unit(3, 4), 168},
    {kDense, kBoth, 3, unit(3, 4), unit(3, 4), 255},
    {kDense, kSums, 3, unit(3, 8), unit(3, 4), 255},
    {kDense, kResult, 1, unit(3, 4), unit(3, 4), 128},
    {kDense, kBoth, 1, unit(3, 4), unit(3, 4), 128},
    {kDense, kResult, 5, unit(3, 4), unit(3, 4), 255},
    {kDense, kBoth, 5, unit(3, 2), unit(3, 4), 255},
    // 5x5 planes
    {kMasked, kResult, 5, unit(5, 4), unit(5, 4), 168},
    {kMasked, kSums, 5, unit(5, 3), unit(5, 4), 255},
    {kDense, kResult, 1, unit(5, 3), unit(5, 4), 128},
    {kDense, kBoth, 1, unit(5, 5), unit(5, 4), 168},
    // 7x7 planes; sums take the depth taps a few at a time
    {kMasked, kResult, 7, unit(7, 4), unit(7, 4), 255},
    {kMasked, kResult, 7, unit(7, 3), unit(7, 4), 255},
    {kMasked, kSums, 3, unit(7, 3), unit(7, 4), 255},
    // depth only
    {kMasked, kResult, 7, unit(1, 2), unit(1, 4), 128},
    {kMasked, kBoth, 7, unit(1, 2), unit(1, 4), 255},
    {kDense, kResult, 5, unit(1, 4), unit(1, 4), 128},
    {kDense, kBoth, 5, unit(1, 4), unit(1, 4), 255},
    // one axis of the plane
    {kMasked, kResult, 3, unit(3, 4), unit(1, 4), 128},
    {kMasked, kBoth, 3, unit(3, 4), unit(1, 4), 255},
    {kMasked, kResult, 3, unit(1, 4), unit(3, 4), 128},
    {kMasked, kBoth, 3, unit(1, 4), unit(3, 4), 255},
    {kDense, kResult, 1, unit(5, 4), unit(1, 4), 128},
    {kDense, kBoth, 1, unit(5, 4), unit(1, 4), 128},
    {kDense, kResult, 1, unit(1, 4), unit(5, 4), 128},
    {kDense, kBoth, 1, unit(1, 4), unit(5, 4), 128},
    // stride 2
    {kDense, kResult, 3, down(3, 2, 4), down(3, 2, 2), 128},
    {kDense, kBoth, 3, down(3, 2, 4), down(3, 2, 2), 255},
    {kDense, kResult, 3, up(3, 2, 4), up(3, 2, 4), 128},
    {kDense, kBoth, 3, up(3, 2, 4), up(3, 2, 4), 255},
    {kMasked, kResult, 5, down(3, 2, 4), down(3, 2, 2), 128},
    {kMasked, kSums, 5, down(3, 2, 4), down(3, 2, 2), 168},
    {kMasked, kResult, 5, up(3, 2, 4), up(3, 2, 4), 168},
    {kDense, kBoth, 5, up(3, 2, 2), up(3, 2, 4), 255},
    {kMasked, kResult, 5, down(5, 2, 4), down(5, 2, 2), 168},
    {kMasked, kSums, 5, down(5, 2, 2), down(5, 2, 2), 255},
    {kMasked, kResult, 5, up(5, 2, 4), up(5, 2, 4), 168},
    {kMasked, kResult, 4, down(4, 2, 4), down(4, 2, 2), 168},
    {kMasked, kSums, 4, down(4, 2, 2), down(4, 2, 2), 168},
    {kMasked, kResult, 4, up(4, 2, 4), up(4, 2, 4), 168},
    // stride 2 on one axis of the plane, for volumes with thick slices
    {kDense, kResult, 3, down(3, 2, 2), unit(3, 4), 128},
    {kDense, kSums, 3, down(3, 2, 2), unit(3, 4), 168},
    {kDense, kResult, 3, up(3, 2, 4), unit(3, 4), 168},
    {kDense, kResult, 3, unit(3, 4), down(3, 2, 2), 128},
    {kDense, kSums, 3, unit(3, 4), down(3, 2, 2), 168},
    {kDense, kResult, 3, unit(3, 4), up(3, 2, 4), 168},
    // two taps at stride 2: wavelets, pooling and unpooling
    {kMasked, kResult, 2, down(2, 2, 4), down(2, 2, 2), 128},
    {kMasked, kSums, 2, down(2, 2, 4), down(2, 2, 2), 128},
    {kMasked, kResult, 2, up(2, 2, 4), up(2, 2, 4), 128},
    {kDense, kResult, 1, down(2, 2, 4), unit(1, 4), 128},
    {kDense, kSums, 1, down(2, 2, 4), unit(1, 4), 128},
    {kDense, kResult, 1, up(2, 2, 8), unit(1, 4), 128},
    {kDense, kResult, 1, unit(1, 8), down(2, 2, 2), 128},
    {kDense, kSums, 1, unit(1, 8), down(2, 2, 2), 128},
    {kDense, kResult, 1, unit(1, 8), up(2, 2, 4), 128},
    // strides beyond the kernel
    {kDense, kResult, 3, down(3, 4, 2), down(3, 4, 1), 128},
    {kDense, kSums, 3, down(3, 4, 2), down(3, 4, 1), 128},
    {kDense, kResult, 3, up(3, 4, 4), up(3, 4, 4), 128},
    {kDense, kResult, 3, down(3, 8, 1), down(3, 8, 1), 128},
    {kDense, kSums, 3, down(3, 8, 1), down(3, 8, 1), 128},
    {kDense, kResult, 3, up(3, 8, 8), up(3, 8, 8), 128},
    // tensor cores
    {kTensor, kResult, 5, unit(5, 16), unit(9, 16), 255},
    {kTensor, kSums, 5, unit(5, 16), unit(9, 16), 255},
    {kTensor, kResult, 7, unit(7, 16), unit(9, 16), 255},
    {kTensor, kSums, 4, unit(7, 16), unit(9, 16), 255},
};

}  // namespace specs

constexpr int kSpecCount = sizeof(specs::kList) / sizeof(Spec);

// Whether an entry is compiled for elements of this size, in tiles `lanes` channels wide.
constexpr bool is_compiled(const Spec& spec, int element_bytes, int lanes) {
  if (spec.engine == Engine::kTensor) return element_bytes == 2 && lanes == 1;
  return element_bytes <= 4;
}

}  // namespace dwconv3d::cuda
