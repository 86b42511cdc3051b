"""The two operators: what their arguments mean, and their kernels for fake tensors.

Tensors are 5-D with an NCDHW shape. `padding` holds before and after for D, H and W. A transposed
layer's padding crops, and has its output padding folded in, so an `after` may be negative. A
gradient that is not needed comes back undefined, that is None, as from PyTorch's backward operator.

Each has a `padded_` form, for other padding than zeros. Its `padding_mode` holds a code for
each of D, H and W, and its `state` the frames that stand for the padding before D. A call's
geometry is its arguments from `stride` to `channels_last`, and there `padding_mode` too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import library as _defines_the_operators  # noqa: F401
from .geometry import (
    Ints,
    dense_strides,
    is_permutation,
    output_shape,
    require,
    require_padding_mode,
)
from .internals import add_tags, lasting_library, left_uncompiled, raw_call

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)

library = lasting_library("dwconv3d", "FRAGMENT")
conv = torch.ops.dwconv3d.conv.default
conv_backward = torch.ops.dwconv3d.conv_backward.default
padded_conv = torch.ops.dwconv3d.padded_conv.default
padded_conv_backward = torch.ops.dwconv3d.padded_conv_backward.default
CONVS = conv, padded_conv
BACKWARDS = conv_backward, padded_conv_backward
# The strides of dw follow the weight's, so a compiler must not change them.
add_tags(CONVS + BACKWARDS, torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
raw_conv, raw_padded_conv = map(raw_call, CONVS)
raw_conv_backward, raw_padded_conv_backward = map(raw_call, BACKWARDS)


def is_padded(geometry: Sequence[Any]) -> bool:
    return len(geometry) > 5


def conv_options(geometry: Sequence[Any], state: Tensor | None = None) -> Sequence[Any]:
    """The arguments of a convolution after its bias."""
    return (*geometry, state) if is_padded(geometry) else geometry


def any_conv(*arguments: Any) -> Tensor:
    """The form that takes these arguments."""
    return (padded_conv if is_padded(arguments[3:]) else conv)(*arguments)


def any_backward(*arguments: Any) -> Gradients:
    return (padded_conv_backward if is_padded(arguments[5:-3]) else conv_backward)(*arguments)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_same_device(what: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    message = "{} and {} must be on the same device, got {} and {}"
    require(tensor.device == other.device, message, what, other_name, tensor.device, other.device)


def require_shape(what: str, tensor: Tensor, shape: Ints) -> None:
    message = "{} must have shape {}, got {}"
    require(tensor.dim() == len(shape), message, what, shape, tensor.shape)
    for actual, wanted in zip(tensor.shape, shape, strict=True):
        require(actual == wanted, message, what, shape, tensor.shape)


def _require_like(what: str, tensor: Tensor, shape: Ints, dtype: torch.dtype) -> None:
    require_shape(what, tensor, shape)
    message = "{} must be {}, got {}"
    require(tensor.dtype == dtype, message, what, dtype_name(dtype), dtype_name(tensor.dtype))


def _require_weight(weight: Tensor, what: str, activation: Tensor) -> None:
    require_same_device("weight", weight, what, activation)
    for name, tensor in ((what, activation), ("weight", weight)):
        message = "{} must be float32, float64, float16 or bfloat16, got {}"
        require(tensor.dtype in DTYPES, message, name, dtype_name(tensor.dtype))
    require(
        weight.dtype == activation.dtype
        or (weight.dtype == torch.float32 and activation.dtype in HALF_DTYPES),
        "weight is {} and input is {}; they must match, or be float32 beside 16 bits",
        dtype_name(weight.dtype),
        dtype_name(activation.dtype),
    )


@left_uncompiled
def _fake_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    channels_last: bool,
    padding_mode: Ints = (0, 0, 0),
    state: Tensor | None = None,
) -> Tensor:
    _require_weight(weight, "input", input)
    shape = output_shape(input.shape, weight.shape, stride, padding, dilation, transposed)
    require_padding_mode(input.shape, padding, transposed, padding_mode, state is not None)
    if state is not None:
        require_same_device("state", state, "input", input)
        _require_like("state", state, [*input.shape[:2], padding[0], *input.shape[3:]], input.dtype)
    if bias is not None:
        require_same_device("bias", bias, "input", input)
        _require_like("bias", bias, shape[1:2], weight.dtype)
    return input.new_empty_strided(shape, dense_strides(shape, channels_last))


@left_uncompiled
def _fake_conv_backward(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Tensor,
    multiplier: int,
    input_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    channels_last: bool,
    *rest: Any,
) -> Gradients:
    need_input, need_weight, need_bias = rest[-3:]
    message = "grad_output must have 5 dimensions, got shape {}"
    require(grad_output.dim() == 5, message, grad_output.shape)
    require(len(input_size) == 3, "input_size must have 3 entries, got {}", input_size)
    batch, filters = grad_output.shape[:2]
    message = "multiplier must divide grad_output's {} channels, got {}"
    require(multiplier >= 1, message, filters, multiplier)
    require(filters % multiplier == 0, message, filters, multiplier)
    require(input is not None or not need_weight, "the weight gradient needs input, got None")
    _require_weight(weight, "grad_output", grad_output)
    input_shape = [batch, filters // multiplier, *input_size]
    shape = output_shape(input_shape, weight.shape, stride, padding, dilation, transposed)
    if len(rest) > 3:
        require_padding_mode(input_shape, padding, transposed, rest[0])
    require_shape("grad_output", grad_output, shape)
    if input is not None:
        require_same_device("input", input, "grad_output", grad_output)
        _require_like("input", input, input_shape, grad_output.dtype)

    dx = dw = db = None
    if need_input:
        dx = grad_output.new_empty_strided(input_shape, dense_strides(input_shape, channels_last))
    if need_weight:
        dense = is_permutation(weight.shape, weight.stride())
        strides = weight.stride() if dense else dense_strides(weight.shape, channels_last=False)
        dw = weight.new_empty_strided(weight.shape, strides)
    if need_bias:
        db = weight.new_empty(filters)
    return dx, dw, db


for _conv, _backward in zip(CONVS, BACKWARDS, strict=True):
    torch.library.register_fake(_conv, _fake_conv, lib=library)
    torch.library.register_fake(_backward, _fake_conv_backward, lib=library)
