// The Python-side description of a call whose plan is asked for.
#pragma once

// torch 2.11 marks its copy of pybind11 as off limits to the stable ABI, though it is header-only.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <string>

#include "binding/queries.h"
#include "core/error.h"

namespace dwconv3d::binding {

inline DType parse_dtype(const std::string& text) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
    if (text == name(dtype)) return dtype;
  }
  fail("dtype must be float32, float64, float16 or bfloat16, got ", text);
}

// Adds the class `Problem` to an extension module; each module has its own.
inline void bind_problem(pybind11::module_& module) {
  using pybind11::arg;
  const auto make = [](const Ints& input_shape, const Ints& weight_shape, const Ints& stride,
                       const Ints& padding, const Ints& dilation, bool transposed,
                       bool channels_last, const std::string& dtype, const Ints& padding_mode,
                       bool has_state) {
    return checked_problem({input_shape, weight_shape, stride, padding, dilation, transposed,
                            channels_last ? Layout::kNDHWC : Layout::kNCDHW, parse_dtype(dtype),
                            parse_dtype(dtype), padding_mode, has_state});
  };
  pybind11::class_<Problem>(module, "Problem", pybind11::module_local())
      .def(pybind11::init(make), arg("input_shape"), arg("weight_shape"), arg("stride"),
           arg("padding"), arg("dilation"), arg("transposed"), arg("channels_last"), arg("dtype"),
           arg("padding_mode") = Ints{0, 0, 0}, arg("has_state") = false);
}

}  // namespace dwconv3d::binding
