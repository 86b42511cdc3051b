// Calls of our two operators, through the dispatcher, so that profiles show them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string_view>
#include <vector>

namespace dwconv3d::binding::eager {

// An operator's arguments after its three tensors.
using Options = std::vector<c10::IValue>;

inline Options options_of(pybind11::handle values) {
  Options options;
  for (const pybind11::handle value : values) {
    if (value.is_none()) {
      options.emplace_back();
    } else if (PyBool_Check(value.ptr())) {
      options.emplace_back(value.cast<bool>());
    } else if (PyLong_Check(value.ptr())) {
      options.emplace_back(value.cast<int64_t>());
    } else {
      options.emplace_back(value.cast<std::vector<int64_t>>());
    }
  }
  return options;
}

inline c10::OperatorHandle find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

inline const c10::OperatorHandle& conv(bool padded = false) {
  static const std::array handles{find("dwconv3d::conv"), find("dwconv3d::padded_conv")};
  return handles[padded];
}

inline const c10::OperatorHandle& conv_backward(bool padded = false) {
  static const std::array handles{find("dwconv3d::conv_backward"),
                                  find("dwconv3d::padded_conv_backward")};
  return handles[padded];
}

// An undefined tensor stands for None. Returns the results.
inline c10::Stack call(const c10::OperatorHandle& op, std::initializer_list<at::Tensor> tensors,
                       const Options& options) {
  c10::Stack stack;
  stack.reserve(tensors.size() + options.size());
  for (const at::Tensor& tensor : tensors)
    stack.push_back(tensor.defined() ? tensor : c10::IValue());
  stack.insert(stack.end(), options.begin(), options.end());
  op.callBoxed(stack);
  return stack;
}

// The twin of `launch` in _autograd.py: the operator's kernel alone.
inline c10::Stack launch(const c10::OperatorHandle& op, std::initializer_list<at::Tensor> tensors,
                         const Options& options) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset |
                                                 c10::autocast_dispatch_keyset);
  try {
    return call(op, tensors, options);
  } catch (const std::runtime_error& error) {
    const bool is_full =
        std::string_view(error.what()).find("CUDA out of memory") != std::string::npos;
    TORCH_CHECK_WITH(OutOfMemoryError, !is_full, error.what());
    throw;
  }
}

inline at::Tensor tensor_of(c10::IValue& result) {
  return result.isNone() ? at::Tensor() : std::move(result).toTensor();
}

}  // namespace dwconv3d::binding::eager
