"""The implementations under measurement. Each turns a pass into a call without arguments."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import dwconv3d
from benchmarks.operands import Operands, pytorch_conv
from dwconv3d._diagnostics.reference import Results, without_cudnn
from tools.layers import Layer, Mask

Call = Callable[[], Results]
Contender = Callable[[Layer, Operands, Mask], Call]
Convolution = Callable[[Layer, Tensor, Tensor, Tensor | None], Tensor]

GRADIENTS = ("dx", "dw", "db")


def _wanted(gradients: Iterable[Tensor], mask: tuple[bool, bool, bool]) -> Results:
    return {name: value for name, value, on in zip(GRADIENTS, gradients, mask, strict=True) if on}


def our_conv(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    function = (
        dwconv3d.depthwise_conv_transpose3d if layer.transposed else dwconv3d.depthwise_conv3d
    )
    return function(x, weight, bias, layer.stride, layer.pytorch_padding, dilation=layer.dilation)


def _through_autograd(convolve: Convolution, layer: Layer, operands: Operands, mask: Mask) -> Call:
    """As a training loop calls it, host work included."""
    trained = mask or (True, True, True)
    x = operands.x.detach().requires_grad_(trained[0])
    weight = operands.weight.detach().requires_grad_(trained[1])
    bias = None if operands.bias is None else operands.bias.detach().requires_grad_(trained[2])
    if mask is None:
        return lambda: {"y": convolve(layer, x, weight, bias)}
    y = convolve(layer, x, weight, bias)
    leaves = {
        name: leaf
        for name, leaf in zip(GRADIENTS, (x, weight, bias), strict=True)
        if leaf is not None and leaf.requires_grad
    }

    def backward() -> Results:
        found = torch.autograd.grad(y, list(leaves.values()), operands.dy, retain_graph=True)
        return dict(zip(leaves, found, strict=True))

    return backward


def our_layer(layer: Layer, operands: Operands, mask: Mask) -> Call:
    return _through_autograd(our_conv, layer, operands, mask)


def pytorch_layer(layer: Layer, operands: Operands, mask: Mask) -> Call:
    return _through_autograd(pytorch_conv, layer, operands, mask)


# The rest call operators directly: autograd would run a backward pass on its forward's stream,
# outside a graph's capture.


def our_operators(layout: str) -> Contender:
    def prepare(layer: Layer, operands: Operands, mask: Mask) -> Call:
        x, weight, bias, dy = operands
        geometry = (*layer.operator_geometry, layout == "NDHWC")
        if mask is None:
            return lambda: {"y": torch.ops.dwconv3d.conv(x, weight, bias, *geometry)}
        arguments = (dy, x, weight, layer.multiplier, layer.size, *geometry, *mask)
        return lambda: _wanted(torch.ops.dwconv3d.conv_backward(*arguments), mask)

    return prepare


def pytorch_operators(layer: Layer, operands: Operands, mask: Mask) -> Call:
    """On whichever back end PyTorch chooses."""
    x, weight, bias, dy = operands
    if mask is None:
        return lambda: {"y": pytorch_conv(layer, x, weight, bias)}
    geometry = (layer.stride, layer.pytorch_padding, layer.dilation, layer.transposed, (0, 0, 0))
    arguments = (dy, x, weight, [layer.filters], *geometry, layer.channels, mask)
    return lambda: _wanted(torch.ops.aten.convolution_backward(*arguments), mask)


def native(layer: Layer, operands: Operands, mask: Mask) -> Call:
    """PyTorch's own CUDA kernels, which channels-last and transposed layers would bypass."""
    return without_cudnn()(pytorch_operators(layer, operands, mask))


def cudnn(layer: Layer, operands: Operands, mask: Mask) -> Call:
    """cuDNN, to which `F.conv3d` never sends an NCDHW depthwise layer."""
    x, weight, bias, dy = operands
    fine, coarse = (dy, x) if layer.transposed else (x, dy)
    stride, padding, dilation, groups = (
        layer.stride,
        layer.pytorch_padding,
        layer.dilation,
        layer.channels,
    )
    unread = [
        (size + 2 * p - span) % s
        for size, span, s, p in zip(fine.shape[2:], layer.span, stride, padding, strict=True)
    ]
    flags = torch.backends.cudnn
    options = (flags.benchmark, flags.deterministic, flags.allow_tf32)

    def correlate() -> Tensor:
        return torch.cudnn_convolution(fine, weight, padding, stride, dilation, groups, *options)

    def scatter() -> Tensor:
        return torch.cudnn_convolution_transpose(
            coarse, weight, padding, unread, stride, dilation, groups, *options
        )

    def weight_gradient() -> Tensor:
        # Posed as a transposed layer's, since that of a plain one goes to the native kernel.
        geometry = (stride, padding, dilation, True, unread, groups)
        return torch.ops.aten.convolution_backward(
            fine, coarse, weight, None, *geometry, (False, True, False)
        )[1]

    output, input_gradient = (scatter, correlate) if layer.transposed else (correlate, scatter)
    if mask is None:
        return lambda: {"y": output() if bias is None else output().add_(bias.view(-1, 1, 1, 1))}
    parts = (input_gradient, weight_gradient, lambda: dy.sum((0, 2, 3, 4)))
    return lambda: {
        name: part() for name, part, on in zip(GRADIENTS, parts, mask, strict=True) if on
    }
