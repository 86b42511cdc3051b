// The autograd node of an eager call. Derivatives of its backward pass are those of the operator.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "binding/eager/facts.h"
#include "binding/eager/operators.h"

namespace dwconv3d {

namespace binding::eager {

// Whether no tracer, transform or dispatch mode is active on this thread.
inline bool nothing_intercepts() {
  return c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// Whether an operator would meet nothing but autograd's reverse mode and autocast on its way.
inline bool is_plain(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  const c10::DispatchKeySet passed =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  return has_our_kernels(tensor.key_set() - passed) && !tensor._fw_grad(0).defined();
}

struct Convolution {
  Options geometry;
  bool keeps_input = false;
  bool keeps_weight = false;

  const c10::OperatorHandle& op() const { return conv(geometry.size() > 5); }
};

// What a node knows of its call, as one list of ints: compiled autograd can take no richer form.
struct Description {
  static c10::IValue pack(const Options& geometry, const at::Tensor& input,
                          const at::Tensor& weight, bool has_bias) {
    c10::List<int64_t> words;
    words.reserve(kWords);
    for (const c10::IntArrayRef part : {input.sizes(), weight.sizes(), weight.strides()}) {
      for (const int64_t word : part) words.push_back(word);
    }
    words.push_back(static_cast<int64_t>(weight.scalar_type()));
    words.push_back(has_bias);
    for (const c10::IValue& option : geometry) {
      if (option.isBool()) {
        words.push_back(option.toBool());
      } else if (option.isList()) {
        for (const c10::IValue& word : option.toListRef()) words.push_back(word.toInt());
      }
    }
    return words;
  }

  explicit Description(const c10::IValue& packed) : words_(packed.toIntVector()) {}
  Description(const Description&) = delete;
  Description& operator=(const Description&) = delete;

 private:
  static constexpr size_t kWords = 34;
  c10::IntArrayRef take(size_t count) {
    return c10::IntArrayRef(words_).slice(std::exchange(taken_, taken_ + count), count);
  }
  std::vector<int64_t> words_;
  size_t taken_ = 0;

 public:
  c10::IntArrayRef input_shape = take(5), weight_shape = take(5), weight_strides = take(5);
  c10::ScalarType weight_dtype = static_cast<c10::ScalarType>(take(1)[0]);
  bool has_bias = take(1)[0] != 0;
  c10::IntArrayRef stride = take(3), padding = take(6), dilation = take(3);
  bool transposed = take(1)[0] != 0, channels_last = take(1)[0] != 0;
  c10::IntArrayRef padding_mode = take(words_.size() - taken_);  // empty for zeros
};

}  // namespace binding::eager

// Graphs and profiles show this name.
struct DepthwiseConv3dFunction : torch::autograd::Function<DepthwiseConv3dFunction> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): torch's

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const binding::eager::Convolution* how) {
    using namespace binding::eager;
    c10::Stack results =
        launch(how->op(), {input, weight, bias.value_or(at::Tensor())}, how->geometry);
    context->set_materialize_grads(false);
    context->save_for_backward(
        {how->keeps_input ? input : at::Tensor(), how->keeps_weight ? weight : at::Tensor()});
    context->saved_data["call"] = Description::pack(how->geometry, input, weight, bias.has_value());
    return tensor_of(results[0]);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    using namespace binding::eager;
    const at::Tensor& dy = gradients[0];
    if (!dy.defined()) return torch::autograd::variable_list(4);
    const Description d(context->saved_data["call"]);
    torch::autograd::variable_list saved = context->get_saved_variables();
    at::Tensor &input = saved[0], &weight = saved[1];
    if (!weight.defined()) {  // Its values are not read.
      TORCH_CHECK(!context->needs_input_grad(0),
                  "dwconv3d: the input's requires_grad changed during the forward pass");
      weight = dy.new_empty_strided(d.weight_shape, d.weight_strides, d.weight_dtype);
    }
    Options options{d.weight_shape[0] * d.weight_shape[1] / d.input_shape[1],
                    d.input_shape.slice(2),
                    d.stride,
                    d.padding,
                    d.dilation,
                    d.transposed,
                    d.channels_last,
                    context->needs_input_grad(0),
                    context->needs_input_grad(1),
                    d.has_bias && context->needs_input_grad(2)};
    const bool is_padded = !d.padding_mode.empty();
    if (is_padded) options.emplace(options.end() - 3, d.padding_mode);
    const bool is_direct = !c10::GradMode::is_enabled() && nothing_intercepts() && is_plain(dy) &&
                           is_plain(input) && is_plain(weight);
    c10::Stack results =
        (is_direct ? launch : call)(conv_backward(is_padded), {dy, input, weight}, options);
    return {tensor_of(results[0]), tensor_of(results[1]), tensor_of(results[2]), {}};
  }
};

}  // namespace dwconv3d
