#include "binding/tensors.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "core/pass.h"

namespace dwconv3d::binding {
namespace {

Tensor allocate_as(int32_t dtype, const Tensor& like, const Ints& shape, const Ints& strides) {
  const bool cuda = like.is_cuda();
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      static_cast<int64_t>(shape.size()), shape.data(), strides.data(), dtype,
      cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      cuda ? like.get_device_index() : -1, &handle);
  // The stable ABI drops torch's own message. Batch-size finders look for these words.
  require(status == AOTI_TORCH_SUCCESS, cuda ? "CUDA" : "CPU",
          " out of memory. Tried to allocate a tensor of shape ", shape,
          cuda ? " (unless an earlier CUDA error has stopped the device)" : "");
  return Tensor(handle);
}

}  // namespace

Ints shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

Ints strides_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {strides.begin(), strides.end()};
}

DType dtype_of(const char* what, const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  if (code == aoti_torch_dtype_float32()) return DType::kFloat32;
  if (code == aoti_torch_dtype_bfloat16()) return DType::kBFloat16;
  if (code == aoti_torch_dtype_float16()) return DType::kFloat16;
  if (code == aoti_torch_dtype_float64()) return DType::kFloat64;
  fail(what, " must be float32, float64, float16 or bfloat16, got ",
       torch::headeronly::toString(tensor.scalar_type()));
}

Ints dense_strides(const Ints& shape, Layout layout) {
  const auto size = [&](size_t axis) { return std::max<int64_t>(shape[axis], 1); };
  if (layout == Layout::kNDHWC) {
    const Strides s = dense_strides(layout, size(1), {size(2), size(3), size(4)});
    return {s.sample, s.channel, s.axes[0], s.axes[1], s.axes[2]};
  }
  // Weights and biases have other ranks.
  Ints strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * size(axis);
  return strides;
}

bool is_dense(const Ints& shape, const Ints& strides, Layout layout) {
  const Ints wanted = dense_strides(shape, layout);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != wanted[axis]) return false;
  }
  return true;
}

bool is_permutation(const Ints& shape, const Ints& strides) {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return strides[a] < strides[b]; });
  int64_t step = 1;
  for (const size_t axis : order) {
    if (shape[axis] > 1 && strides[axis] != step) return false;
    step *= shape[axis];
  }
  return true;
}

Tensor allocate(const Tensor& like, const Ints& shape, const Ints& strides) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  return allocate_as(dtype, like, shape, strides);
}

Tensor allocate_bytes(const Tensor& like, int64_t bytes) {
  return allocate_as(aoti_torch_dtype_uint8(), like, {bytes}, {1});
}

Tensor densify(const Tensor& tensor, Layout layout) {
  const Ints shape = shape_of(tensor);
  if (is_dense(shape, strides_of(tensor), layout)) return tensor;
  Tensor copy = allocate(tensor, shape, dense_strides(shape, layout));
  torch::stable::copy_(copy, tensor);
  return copy;
}

}  // namespace dwconv3d::binding
