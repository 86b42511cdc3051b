// Turns an operator's raw arguments into a Problem, or says what is wrong with them.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"

namespace dwconv3d {

using Ints = std::vector<int64_t>;

// Bounds an axis's size, stride, padding and dilated kernel, so that a sum of a few fits in int32.
constexpr int64_t kMaxExtent = int64_t{1} << 28;
// Bounds the elements of a weight, so that a filter or tap index fits in int32.
constexpr int64_t kMaxWeights = int64_t{1} << 30;
// Bounds the elements of a tensor, so that byte offsets fit in int64.
constexpr int64_t kMaxElements = int64_t{1} << 48;

struct Request {
  Ints input_shape;  // N, C, D, H, W
  Ints weight_shape;
  Ints stride;
  Ints padding;  // before and after, for D, H and W; a transposed layer's may be negative after
  Ints dilation;
  bool transposed = false;
  Layout layout = Layout::kNCDHW;
  DType dtype = DType::kFloat32;
  DType parameter_dtype = DType::kFloat32;
  Ints padding_mode{0, 0, 0};  // codes of PaddingMode, for D, H and W
  bool has_state = false;
};

Problem make_problem(const Request& request);

Ints input_shape(const Problem& problem);
Ints output_shape(const Problem& problem);

}  // namespace dwconv3d
