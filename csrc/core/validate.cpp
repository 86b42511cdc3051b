#include "core/validate.h"

#include <algorithm>

#include "core/error.h"
#include "core/padding.h"

namespace dwconv3d {
namespace {

void require_range(const char* what, const Ints& values, size_t count, int64_t low, int64_t high) {
  require(values.size() == count, what, " must have ", count, " entries, got ", values);
  for (const int64_t value : values) {
    require(low <= value && value <= high, what, " must lie in [", low, ", ", high, "], got ",
            values);
  }
}

// An empty batch counts as one sample, because its strides must not overflow either.
void require_product(const char* what, const Ints& shape, int64_t limit) {
  int64_t product = 1;
  for (const int64_t size : shape) {
    const int64_t factor = std::max<int64_t>(size, 1);
    require(product <= limit / factor, what, " of shape ", shape, " is too large: at most ", limit,
            " elements are allowed");
    product *= factor;
  }
}

// Within PyTorch's limits: the padding repeats no element twice, but for replicate.
PaddingMode padding_mode(const Request& request, size_t index, const Axis& axis) {
  auto mode = static_cast<PaddingMode>(request.padding_mode[index]);
  const int64_t after = request.padding[2 * index + 1];
  if (index == 0 && request.has_state) {
    require(mode == PaddingMode::kZeros && after == 0,
            "with a state, D takes no padding mode and no padding after it");
    mode = PaddingMode::kState;
  }
  if (mode == PaddingMode::kZeros) return mode;
  require(!request.transposed, "a transposed convolution takes no padding mode and no state");
  const bool reflects = mode == PaddingMode::kReflect;
  if (reflects || mode == PaddingMode::kCircular) {
    require(std::max(axis.padding, after) <= axis.input - reflects,
            reflects ? "reflect" : "circular", " padding along ", "DHW"[index], " must be ",
            reflects ? "below" : "at most", " the input's size of ", axis.input, ", got ",
            request.padding);
  }
  require(axis.padding + axis.input + after <= kMaxExtent, "padding ", request.padding,
          " makes the input longer than ", kMaxExtent, " along ", "DHW"[index]);
  return axis.padding + axis.padding_after() > 0 ? mode : PaddingMode::kZeros;
}

Axis make_axis(const Request& request, size_t index) {
  const char letter = "DHW"[index];
  Axis axis{.input = request.input_shape[2 + index],
            .kernel = request.weight_shape[2 + index],
            .stride = request.stride[index],
            .dilation = request.dilation[index],
            .padding = request.padding[2 * index]};
  const int64_t after = request.padding[2 * index + 1];
  require(axis.input >= 1 && axis.input <= kMaxExtent, "input's spatial sizes must lie in [1, ",
          kMaxExtent, "], got shape ", request.input_shape);
  require(axis.kernel >= 1 && axis.kernel - 1 <= (kMaxExtent - 1) / axis.dilation,
          "weight of shape ", request.weight_shape, " with dilation ", request.dilation,
          " must span between 1 and ", kMaxExtent, " elements along ", letter);
  require(axis.padding >= 0 && (after >= 0 || request.transposed),
          "padding must not be negative, got ", request.padding);

  const int64_t span = axis.dilation * (axis.kernel - 1) + 1;
  const int64_t total = axis.padding + after;
  if (request.transposed) {
    axis.output = (axis.input - 1) * axis.stride + span - total;
    require(axis.output >= 1, "padding ", request.padding, " crops the whole output along ",
            letter);
  } else {
    require(axis.input + total >= span, "the kernel spans ", span, " elements along ", letter,
            ", more than the padded input's ", axis.input + total);
    axis.output = (axis.input + total - span) / axis.stride + 1;
  }
  require(axis.output <= kMaxExtent, "stride ", request.stride, " and padding ", request.padding,
          " give an output of ", axis.output, " along ", letter, ", above the limit of ",
          kMaxExtent);
  axis.mode = padding_mode(request, index, axis);
  return axis;
}

}  // namespace

Problem make_problem(const Request& request) {
  const Ints& input = request.input_shape;
  const Ints& weight = request.weight_shape;
  require(input.size() == 5, "input must have 5 dimensions, got shape ", input);
  require(weight.size() == 5, "weight must have 5 dimensions, got shape ", weight);
  require_range("stride", request.stride, 3, 1, kMaxExtent);
  require_range("dilation", request.dilation, 3, 1, kMaxExtent);
  require_range("padding", request.padding, 6, -kMaxExtent, kMaxExtent);
  require_range("padding_mode", request.padding_mode, 3, 0,
                static_cast<int>(PaddingMode::kCircular));
  require(request.parameter_dtype == request.dtype ||
              (request.parameter_dtype == DType::kFloat32 && element_bytes(request.dtype) == 2),
          "weight is ", name(request.parameter_dtype), " and input is ", name(request.dtype),
          "; they must match, or be float32 beside 16 bits");

  const int64_t channels = input[1];
  require(input[0] >= 0 && channels >= 1, "input needs at least one channel, got shape ", input);
  if (request.transposed) {
    require(weight[0] == channels && weight[1] >= 1, "weight must have shape (", channels,
            ", multiplier, kD, kH, kW), got ", weight);
  } else {
    require(weight[0] >= 1 && weight[0] % channels == 0 && weight[1] == 1,
            "weight must have shape (", channels, " * multiplier, 1, kD, kH, kW), got ", weight);
  }
  require_product("weight", weight, kMaxWeights);

  const Problem problem{
      .batch = input[0],
      .channels = channels,
      .multiplier = request.transposed ? weight[1] : weight[0] / channels,
      .axes = {make_axis(request, 0), make_axis(request, 1), make_axis(request, 2)},
      .transposed = request.transposed,
      .layout = request.layout,
      .dtype = request.dtype,
      .parameter_dtype = request.parameter_dtype};
  require_product("input", input, kMaxElements);
  require_product("output", output_shape(problem), kMaxElements);
  if (!problem.pads_with_zeros())
    require_product("padded input", input_shape(on_padded_copy(problem)), kMaxElements);
  return problem;
}

Ints input_shape(const Problem& problem) {
  const auto& [d, h, w] = problem.axes;
  return {problem.batch, problem.channels, d.input, h.input, w.input};
}

Ints output_shape(const Problem& problem) {
  const auto& [d, h, w] = problem.axes;
  return {problem.batch, problem.filters(), d.output, h.output, w.output};
}

}  // namespace dwconv3d
