// The operators' schemas, which stay for good. dwconv3d/_operators/ops.py explains the arguments.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(dwconv3d, library) {
  library.def(
      "conv(Tensor input, Tensor weight, Tensor? bias, int[] stride, SymInt[] padding, "
      "int[] dilation, bool transposed, bool channels_last) -> Tensor");
  library.def(
      "conv_backward(Tensor grad_output, Tensor? input, Tensor weight, SymInt multiplier, "
      "SymInt[] input_size, int[] stride, SymInt[] padding, int[] dilation, bool transposed, "
      "bool channels_last, bool need_input, bool need_weight, bool need_bias) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "padded_conv(Tensor input, Tensor weight, Tensor? bias, int[] stride, SymInt[] padding, "
      "int[] dilation, bool transposed, bool channels_last, int[] padding_mode, Tensor? state) "
      "-> Tensor");
  library.def(
      "padded_conv_backward(Tensor grad_output, Tensor? input, Tensor weight, SymInt multiplier, "
      "SymInt[] input_size, int[] stride, SymInt[] padding, int[] dilation, bool transposed, "
      "bool channels_last, int[] padding_mode, bool need_input, bool need_weight, bool need_bias) "
      "-> (Tensor, Tensor, Tensor)");
}
