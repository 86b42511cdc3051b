// One axis of a pass whose taps and strides are fixed at compile time.
#pragma once

#include "cuda/common/params.h"

namespace dwconv3d::cuda {

// A worker has `tile` results and owns the source elements from 0 to own(); its window adds a halo
// to those.
struct StencilAxis {
  int taps;
  int stride;
  int input_dilation;
  int tile;

  // The padding at which owned elements and results start together. Any other shifts a whole tile.
  constexpr int lead() const { return input_dilation > 1 ? taps / 2 : (taps - 1) / 2; }
  constexpr int own() const { return tile * stride / input_dilation; }
  constexpr int first() const { return ceil_div(-lead(), input_dilation); }
  constexpr int last() const { return element(window() - 1); }

  // A window leaves out the elements that a stride beyond the kernel skips.
  constexpr bool has_gaps() const { return stride > taps; }
  constexpr int window() const { return cell(tile - 1, taps - 1) + 1; }
  constexpr int element(int cell) const {
    return first() + (has_gaps() ? cell / taps * stride + cell % taps : cell);
  }

  // Whether `tap` of result i meets a cell of the window, and which.
  constexpr bool meets(int i, int tap) const {
    return floor_mod(i * stride + tap - lead(), input_dilation) == 0;
  }
  constexpr int cell(int i, int tap) const {
    if (has_gaps()) return i * taps + tap;
    return floor_div(i * stride + tap - lead(), input_dilation) - first();
  }
  // Whether any tap of result i does; not so with an input dilation beyond the kernel.
  constexpr bool reached(int i) const {
    return floor_mod(lead() - i * stride, input_dilation) < taps;
  }

  // The elements at the first cell of the first window, and at its first result. With an input
  // dilation, workers start on a source element, so that result may lie before the tensor.
  constexpr int source_origin(const AxisMap& map) const {
    return floor_div(lead() * map.dilation - map.pad, input_dilation) + first() * map.dilation;
  }
  constexpr int result_origin(const AxisMap& map) const {
    return -floor_mod(lead() - map.pad, input_dilation);
  }
};

constexpr StencilAxis unit(int taps, int tile) { return {taps, 1, 1, tile}; }
constexpr StencilAxis strided(int taps, int stride, int tile) { return {taps, stride, 1, tile}; }
constexpr StencilAxis upsampled(int taps, int stride, int tile) { return {taps, 1, stride, tile}; }

}  // namespace dwconv3d::cuda
