// Stands in for `convolve` of _functional.py. Python decides a call once, and this repeats it.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/eager/function.h"
#include "core/recent.h"

namespace dwconv3d::binding::eager {

// `Recipe` of _layers/eager.py.
class Recipe {
 public:
  explicit Recipe(pybind11::handle fields)
      : batched_(fields.attr("batched").cast<bool>()),
        ndhwc_(fields.attr("ndhwc").cast<bool>()),
        dtypes_(fields.attr("dtypes").cast<std::vector<at::ScalarType>>()),
        copies_input_(fields.attr("copies_input").cast<bool>()),
        copies_weight_(fields.attr("copies_weight").cast<bool>()),
        is_recorded_(fields.attr("is_recorded").cast<bool>()),
        convolution_{options_of(fields.attr("geometry")), fields.attr("keeps_input").cast<bool>(),
                     fields.attr("keeps_weight").cast<bool>()} {}

  at::Tensor run(std::array<at::Tensor, 3> operands) const {
    auto& [input, weight, bias] = operands;
    if (copies_input_ && !(input.is_leaf() && input.requires_grad())) input = input.clone();
    if (!batched_) input = input.unsqueeze(0);
    if (ndhwc_) input = input.permute({0, 4, 1, 2, 3});
    for (size_t i = 0; i < dtypes_.size(); ++i) {
      if (operands[i].scalar_type() != dtypes_[i]) operands[i] = operands[i].to(dtypes_[i]);
    }
    if (copies_weight_) weight = weight.clone();
    at::Tensor output = convolve(input, weight, bias);
    if (ndhwc_) output = output.permute({0, 2, 3, 4, 1});
    return batched_ ? output : output.squeeze(0);
  }

 private:
  at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight,
                      const at::Tensor& bias) const {
    if (!is_recorded_)
      return tensor_of(launch(convolution_.op(), {input, weight, bias}, convolution_.geometry)[0]);
    RECORD_FUNCTION("DepthwiseConv3dFunction", std::vector<c10::IValue>({input, weight}),
                    at::sequence_number::peek());
    return DepthwiseConv3dFunction::apply(
        input, weight, bias.defined() ? std::optional(bias) : std::nullopt, &convolution_);
  }

  bool batched_;
  bool ndhwc_;
  std::vector<at::ScalarType> dtypes_;
  bool copies_input_;
  bool copies_weight_;
  bool is_recorded_;
  Convolution convolution_;
};

// Takes `convolve`'s arguments, by position. `recipe_for` is that of _layers/eager.py.
class Shortcut {
 public:
  Shortcut(pybind11::object convolve, pybind11::object recipe_for)
      : convolve_(std::move(convolve)), recipe_for_(std::move(recipe_for)) {}

  pybind11::object operator()(const pybind11::args& arguments) {
    HANDLE_TH_ERRORS
    std::array<at::Tensor, 3> operands;
    Facts facts;
    if (is_paused || !gather(arguments, operands, facts)) return convolve_(*arguments);
    const auto recipe = recipes_.get(facts, [&] { return decide(operands, arguments); });
    if (!recipe->has_value()) return convolve_(*arguments);
    at::Tensor output;
    {
      const pybind11::gil_scoped_release unlocked;
      output = recipe->value().run(operands);
    }
    return pybind11::cast(std::move(output));
    END_HANDLE_TH_ERRORS_PYBIND
  }

  static inline bool is_paused = false;

 private:
  // From a snapshot: once Python runs, another thread may freeze an operand.
  std::optional<Recipe> decide(const std::array<at::Tensor, 3>& operands,
                               const pybind11::args& arguments) const {
    std::array<std::optional<at::Tensor>, 3> detached;
    std::array<bool, 3> requires_grad{};
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].defined()) continue;
      detached[i] = operands[i].detach();
      requires_grad[i] = operands[i].requires_grad();
    }
    const pybind11::slice options(3, static_cast<Py_ssize_t>(arguments.size()), 1);
    const pybind11::object fields = recipe_for_(detached, requires_grad, arguments[options]);
    return fields.is_none() ? std::nullopt : std::optional(Recipe(fields));
  }

  // Whether this is an eager call on plain tensors, with plain options.
  static bool gather(const pybind11::args& arguments, std::array<at::Tensor, 3>& operands,
                     Facts& facts) {
    if (!nothing_intercepts() || at::impl::torch_function_mode_enabled()) return false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      PyObject* const argument = PyTuple_GET_ITEM(arguments.ptr(), i);
      if (i >= operands.size() || (i == 2 && argument == Py_None)) {
        if (!facts.add_python(argument)) return false;
        continue;
      }
      if (!THPVariable_CheckExact(argument)) return false;
      operands[i] = THPVariable_Unpack(argument);
      if (!operands[i].defined() || !is_plain(operands[i])) return false;
      facts.add(operands[i], operands[i].requires_grad(), operands[i].is_inference());
    }
    const at::DeviceType device = operands[0].device().type();
    facts.add(c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
              at::autocast::is_autocast_enabled(device),
              static_cast<int>(at::autocast::get_autocast_dtype(device)));
    const auto hooks = at::SavedTensorDefaultHooks::get_hooks();
    if (!hooks) return true;
    const pybind11::handle pack = hooks->first.ptr(&hooks->first.pyinterpreter());
    return facts.add_python(pybind11::getattr(pack, "__module__", pybind11::none()).ptr());
  }

  pybind11::object convolve_;
  pybind11::object recipe_for_;
  RecentCache<Facts, std::optional<Recipe>> recipes_{kRemembered};
};

}  // namespace dwconv3d::binding::eager
