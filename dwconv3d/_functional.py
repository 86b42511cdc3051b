"""The three public functions, and the one route from them and the modules to the operators."""

import warnings
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from ._autograd import eager_conv
from ._layers import eager, steps, torchscript
from ._layers.steps import from_ncdhw, to_ncdhw
from ._operators import autocast, backends, fallback, internals, ops
from ._operators.arguments import (
    ArgumentError,
    Padding,
    Size,
    is_ndhwc,
    mode_code,
    ncdhw_shape,
    parse_mask,
    resolve,
)
from ._operators.geometry import Ints, is_channels_last
from ._operators.internals import nothing_intercepts
from ._operators.ops import Gradients

_PLAIN_TYPES = (Tensor, nn.Parameter)
_INT8 = (torch.int8, torch.uint8, torch.qint8, torch.quint8)
_WAYS_OUT = (
    "Call dwconv3d.revert(model) first; dwconv3d.enable() speeds up a model that stays as it is."
)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"dwconv3d: {name} must be a Tensor, got {type(value).__name__}")


def proxies_among(*values: object) -> list[Proxy]:
    return [value for value in values if isinstance(value, Proxy)]


def warn_of_quantization() -> None:
    warnings.warn(f"dwconv3d: quantization skips converted layers. {_WAYS_OUT}", stacklevel=3)


def _fall_back(reason: str, input: Tensor, **others: Tensor | None) -> None:
    weight = others["weight"]
    if weight is not None and weight.dtype.is_floating_point and input.dtype in _INT8:
        raise RuntimeError(
            f"dwconv3d: input is {ops.dtype_name(input.dtype)}, but this layer is not quantized, "
            f"as quantization skips converted layers. {_WAYS_OUT}"
        )
    for name, tensor in others.items():
        if tensor is not None and tensor.device != input.device:
            ops.require_same_device(name, tensor, "input", input)
    backends.admit_fallback(reason)


def is_plain(input: object, weight: object, *optional: object) -> bool:
    """Whether a call on these can skip the dispatcher's Python kernels."""
    return (
        not is_dynamo_compiling()
        and type(input) in _PLAIN_TYPES
        and type(weight) in _PLAIN_TYPES
        and all(tensor is None or type(tensor) in _PLAIN_TYPES for tensor in optional)
        and nothing_intercepts()
    )


def run_posed(
    posed: steps.Posed, weight: Tensor, bias: Tensor | None, plain: bool, onnx: bool
) -> Tensor:
    if (reason := backends.fallback_reason(posed.input, weight, bias)) is not None:
        _fall_back(reason, posed.input, weight=weight, bias=bias)
    if onnx or reason is not None or fallback.is_forced:
        return posed.by_pytorch(weight, bias)
    operands = steps.operands(posed.input, weight, bias, posed.state)
    output = (eager_conv if plain else ops.any_conv)(*operands, *posed.options(weight))
    return from_ncdhw(output, posed.ndhwc, posed.batched)


@internals.script_as(torchscript.convolve)
def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    transposed: bool,
    data_format: str,
    padding_mode: str = "zeros",
    output_size: Any = None,
    mode_sides: Any = None,
) -> Tensor:
    """Any of the package's convolutions. FX graphs call it by this name."""
    options: tuple[Any, ...] = stride, padding, output_padding, groups, dilation, transposed
    options += data_format, padding_mode, output_size, mode_sides
    plain, onnx = is_plain(input, weight, bias), False
    if not plain:
        if proxies := proxies_among(input, weight, bias):
            if type(proxies[0].tracer).__module__.startswith("torch.ao.quantization"):
                warn_of_quantization()
            return handle_torch_function(convolve, proxies, input, weight, bias, *options)
        require_tensor("input", input)
        require_tensor("weight", weight)
        if bias is not None:
            require_tensor("bias", bias)
        onnx = internals.exporting_onnx()
        if torch.jit.is_tracing() and not onnx:
            return torchscript.trace(input, weight, bias, *options)

    return run_posed(steps.pose(input, weight, *options), weight, bias, plain, onnx)


eager_convolve = eager.shortcut(convolve)


@torch.library.impl(ops.library, "layer", "CompositeImplicitAutograd")
def _layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    sides: list[int] | None,
    *rest: Any,
) -> Tensor:
    padding = "same" if sides is None else [sides[i : i + 2] for i in range(0, len(sides), 2)]
    # With `mode_sides`, a circular call has the layout of PyTorch's layer.
    options: tuple[Any, ...] = *rest, ()
    return convolve(input, weight, bias, stride, padding, *options)


@internals.script_as(torchscript.depthwise_conv3d)
def depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: SupportsIndex | None = None,
    *,
    data_format: str = "NCDHW",
    padding_mode: str = "zeros",
) -> Tensor:
    """Equals ``F.conv3d(input, weight, bias, stride, padding, dilation, groups=C)``.

    Args:
        input: shape ``(N, C, D, H, W)`` or ``(C, D, H, W)``, with any strides.
        weight: shape ``(C * m, 1, kD, kH, kW)``, for any multiplier m.
        bias: shape ``(C * m,)``, or None.
        stride: an int, or one or three ints.
        padding: an int, one or three ints, three ``(before, after)`` pairs for D, H and W,
            ``"valid"`` for none, or ``"same"`` for an output of ``ceil(size / stride)``.
        dilation: an int, or one or three ints.
        groups: None or C.
        data_format: ``"NDHWC"`` if input and result are shaped ``(N, D, H, W, C)``.
        padding_mode: as in `nn.Conv3d`.

    The result is ``channels_last_3d`` if the input or the weight is.
    """
    options = stride, padding, 0, groups, dilation, False, data_format, padding_mode, None, None
    return (convolve if is_dynamo_compiling() else eager_convolve)(input, weight, bias, *options)


@internals.script_as(torchscript.depthwise_conv_transpose3d)
def depthwise_conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: SupportsIndex | None = None,
    dilation: Size = 1,
    *,
    data_format: str = "NCDHW",
) -> Tensor:
    """Equals ``F.conv_transpose3d`` with ``groups=C``.

    Args:
        weight: shape ``(C, m, kD, kH, kW)``, for any multiplier m.
        padding: what is cropped from the output, in any form that `depthwise_conv3d` takes.
            ``"same"`` gives an output of ``size * stride``.
        output_padding: what is added at the end of each axis; below ``max(stride, dilation)``.

    The other arguments are those of `depthwise_conv3d`.
    """
    options = stride, padding, output_padding, groups, dilation, True, data_format
    run = convolve if is_dynamo_compiling() else eager_convolve
    return run(input, weight, bias, *options, "zeros", None, None)


def _require_matching(grad_output: Ints, input: Ints, weight: Ints, channel_axis: int) -> None:
    """The operator infers the channels from the multiplier, so its message would mislead."""
    channels = input[channel_axis]
    if channels < 1 or weight[0] < 1 or weight[0] % channels != 0:
        raise ArgumentError(
            f"dwconv3d: weight must have shape ({channels} * multiplier, 1, kD, kH, kW), "
            f"got {tuple(weight)}"
        )
    if len(grad_output) != len(input) or grad_output[channel_axis] != weight[0]:
        raise ArgumentError(
            f"dwconv3d: grad_output must have {len(input)} dimensions and {weight[0]} channels, "
            f"got shape {tuple(grad_output)}"
        )


def depthwise_conv3d_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    *,
    output_mask: Sequence[bool] = (True, True, True),
    data_format: str = "NCDHW",
    padding_mode: str = "zeros",
) -> Gradients:
    """The gradients of `depthwise_conv3d` for its input, weight and bias; differentiable.

    Args:
        grad_output: the gradient of the convolution's result.
        output_mask: which of the three to compute; the others are None.

    The other arguments are the convolution's own.
    """
    if proxies := proxies_among(grad_output, input, weight):
        arguments = (grad_output, input, weight, stride, padding, dilation)
        return handle_torch_function(
            depthwise_conv3d_backward,
            proxies,
            *arguments,
            output_mask=output_mask,
            data_format=data_format,
            padding_mode=padding_mode,
        )
    require_tensor("grad_output", grad_output)
    require_tensor("input", input)
    require_tensor("weight", weight)
    mask = parse_mask(output_mask)
    ndhwc, batched = is_ndhwc(data_format), input.dim() == 5
    dy_shape, given, weight_shape = internals.untraced_shapes(grad_output, input, weight)
    shape = ncdhw_shape("input", given, ndhwc)
    geometry = (*resolve(shape, weight_shape, stride, padding, 0, dilation, False), False)
    padded = () if padding_mode == "zeros" else ((mode_code(padding_mode),) * 3,)
    _require_matching(dy_shape, given, weight_shape, -1 if ndhwc else -4)
    x, dy = to_ncdhw(input, ndhwc, batched), to_ncdhw(grad_output, ndhwc, batched)

    if (reason := backends.fallback_reason(x, weight, dy)) is not None:
        _fall_back(reason, x, weight=weight, grad_output=dy)
        dx, dw, db = fallback.conv_backward(dy, x, weight, (*geometry, *padded), mask)
    else:
        channels_last = ndhwc or is_channels_last(x) or is_channels_last(weight)
        x, w, _ = steps.operands(x, weight, None)
        if (dtype := autocast.dtype_for(x)) is not None:
            dy = autocast.cast(dy, dtype)
        sizes = (weight_shape[0] // shape[1], shape[2:])
        dx, dw, db = ops.any_backward(dy, x, w, *sizes, *geometry, channels_last, *padded, *mask)
    return (
        None if dx is None else from_ncdhw(dx.to(input.dtype), ndhwc, batched),
        None if dw is None else dw.to(weight.dtype),
        None if db is None else db.to(weight.dtype),
    )
