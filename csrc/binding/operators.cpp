#include "binding/operators.h"

#include <torch/csrc/stable/ops.h>

#include <optional>
#include <tuple>

#include "core/error.h"
#include "core/validate.h"

namespace dwconv3d::binding {
namespace {

using OptionalTensor = std::optional<Tensor>;
// One that is not needed is undefined, which Python sees as None. DTensor and the tracers cannot
// handle optional results.
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

Layout layout_of(bool channels_last) { return channels_last ? Layout::kNDHWC : Layout::kNCDHW; }

void require_same_device(const char* what, const Tensor& tensor, const char* other_name,
                         const Tensor& other) {
  const bool same = other.is_cpu() ? tensor.is_cpu()
                                   : other.is_cuda() && tensor.is_cuda() &&
                                         tensor.get_device_index() == other.get_device_index();
  require(same, what, " and ", other_name, " must be on the same device");
}

void require_like(const char* what, const Tensor& tensor, const Ints& shape, DType dtype) {
  const Ints actual_shape = shape_of(tensor);
  const DType actual_dtype = dtype_of(what, tensor);
  require(actual_shape == shape, what, " must have shape ", shape, ", got ", actual_shape);
  require(actual_dtype == dtype, what, " must be ", name(dtype), ", got ", name(actual_dtype));
}

// A freed storage (a sharded parameter between uses) leaves a tensor with a shape and no data.
void require_readable(const char* what, const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset(), bytes = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const auto element = static_cast<int64_t>(tensor.element_size());
  require(last < bytes / element, what,
          "'s storage is smaller than its shape needs; was it freed?");
  require(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % element == 0, what,
          "'s data must be aligned to its element size of ", element, " bytes");
}

void* writable(const OptionalTensor& tensor) {
  return tensor ? tensor->mutable_data_ptr() : nullptr;
}

Tensor or_undefined(const OptionalTensor& tensor) { return tensor ? *tensor : Tensor(); }

// Holds the dense form of an optional argument for the length of a call.
struct Operand {
  OptionalTensor tensor;
  const void* data = nullptr;

  Operand(const char* what, const OptionalTensor& source, Layout layout) {
    if (!source) return;
    require_readable(what, *source);
    data = tensor.emplace(densify(*source, layout)).const_data_ptr();
  }
};

Tensor padded_conv(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                   const Ints& stride, const Ints& padding, const Ints& dilation, bool transposed,
                   bool channels_last, const Ints& padding_mode, const OptionalTensor& state) {
  require_same_device("weight", weight, "input", input);
  const Problem problem =
      make_problem({shape_of(input), shape_of(weight), stride, padding, dilation, transposed,
                    layout_of(channels_last), dtype_of("input", input), dtype_of("weight", weight),
                    padding_mode, state.has_value()});
  if (bias) {
    require_same_device("bias", *bias, "input", input);
    require_like("bias", *bias, {problem.filters()}, problem.parameter_dtype);
  }
  if (state) {
    Ints frames = input_shape(problem);
    frames[2] = padding[0];
    require_same_device("state", *state, "input", input);
    require_like("state", *state, frames, problem.dtype);
  }

  const Ints shape = output_shape(problem);
  Tensor output = allocate(input, shape, dense_strides(shape, problem.layout));
  if (problem.batch == 0) return output;

  const Operand x("input", input, problem.layout);
  const Operand w("weight", weight, Layout::kNCDHW);
  const Operand b("bias", bias, Layout::kNCDHW);
  const Operand past("state", padding[0] > 0 ? state : std::nullopt, problem.layout);
  kBackend.forward(problem, {x.data, w.data, b.data, output.mutable_data_ptr(), past.data}, input);
  return output;
}

Gradients padded_conv_backward(const Tensor& grad_output, const OptionalTensor& input,
                               const Tensor& weight, int64_t multiplier, const Ints& input_size,
                               const Ints& stride, const Ints& padding, const Ints& dilation,
                               bool transposed, bool channels_last, const Ints& padding_mode,
                               bool need_input, bool need_weight, bool need_bias) {
  const Ints dy_shape = shape_of(grad_output);
  const Ints weight_shape = shape_of(weight);
  require(dy_shape.size() == 5, "grad_output must have 5 dimensions, got shape ", dy_shape);
  require(input_size.size() == 3, "input_size must have 3 entries, got ", input_size);
  require(multiplier >= 1 && dy_shape[1] % multiplier == 0, "multiplier must divide grad_output's ",
          dy_shape[1], " channels, got ", multiplier);
  require(input || !need_weight, "the weight gradient needs input, got None");
  require_same_device("weight", weight, "grad_output", grad_output);
  const Ints x_shape{dy_shape[0], dy_shape[1] / multiplier, input_size[0], input_size[1],
                     input_size[2]};
  const Problem problem = make_problem(
      {x_shape, weight_shape, stride, padding, dilation, transposed, layout_of(channels_last),
       dtype_of("grad_output", grad_output), dtype_of("weight", weight), padding_mode});
  require_like("grad_output", grad_output, output_shape(problem), problem.dtype);
  if (input) {
    require_same_device("input", *input, "grad_output", grad_output);
    require_like("input", *input, x_shape, problem.dtype);
  }

  // dw takes the weight's strides. Kernels write it in row-major order, so any other order of the
  // axes costs a small copy; a weight with gaps or overlaps gets a contiguous gradient.
  const Ints weight_strides = strides_of(weight);
  const bool row_major = is_dense(weight_shape, weight_strides, Layout::kNCDHW);
  OptionalTensor dx, dw, db;
  if (need_input) dx = allocate(grad_output, x_shape, dense_strides(x_shape, problem.layout));
  if (need_weight) {
    dw = allocate(weight, weight_shape,
                  row_major ? weight_strides : dense_strides(weight_shape, Layout::kNCDHW));
  }
  if (need_bias) db = allocate(weight, {problem.filters()}, {1});

  if (problem.batch == 0) {
    if (dw) torch::stable::zero_(*dw);
    if (db) torch::stable::zero_(*db);
  } else if (need_input || need_weight || need_bias) {
    const Operand dy("grad_output", grad_output, problem.layout);
    const Operand x("input", need_weight ? input : std::nullopt, problem.layout);
    const Operand w("weight", need_input ? OptionalTensor(weight) : std::nullopt, Layout::kNCDHW);
    kBackend.backward(problem, {dy.data, x.data, w.data, writable(dx), writable(dw), writable(db)},
                      grad_output);
  }

  if (dw && !row_major && is_permutation(weight_shape, weight_strides)) {
    Tensor permuted = allocate(weight, weight_shape, weight_strides);
    torch::stable::copy_(permuted, *dw);
    dw = permuted;
  }
  return {or_undefined(dx), or_undefined(dw), or_undefined(db)};
}

Tensor conv(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
            const Ints& stride, const Ints& padding, const Ints& dilation, bool transposed,
            bool channels_last) {
  return padded_conv(input, weight, bias, stride, padding, dilation, transposed, channels_last,
                     {0, 0, 0}, std::nullopt);
}

Gradients conv_backward(const Tensor& grad_output, const OptionalTensor& input,
                        const Tensor& weight, int64_t multiplier, const Ints& input_size,
                        const Ints& stride, const Ints& padding, const Ints& dilation,
                        bool transposed, bool channels_last, bool need_input, bool need_weight,
                        bool need_bias) {
  return padded_conv_backward(grad_output, input, weight, multiplier, input_size, stride, padding,
                              dilation, transposed, channels_last, {0, 0, 0}, need_input,
                              need_weight, need_bias);
}

}  // namespace

Problem checked_problem(const Request& request) { return make_problem(request); }

std::optional<GradientMask> gradients_of(const QueryMask& mask) {
  if (!mask) return std::nullopt;
  return GradientMask{(*mask)[0], (*mask)[1], (*mask)[2]};
}

void implement_operators(torch::stable::detail::StableLibrary& library) {
  library.impl("conv", TORCH_BOX(&conv));
  library.impl("padded_conv", TORCH_BOX(&padded_conv));
  library.impl("conv_backward", TORCH_BOX(&conv_backward));
  library.impl("padded_conv_backward", TORCH_BOX(&padded_conv_backward));
}

}  // namespace dwconv3d::binding
