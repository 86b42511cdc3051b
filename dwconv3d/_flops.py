"""`count_flops`. Pickles of its result hold this module's name."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ._convert import OURS, input_channels, own_methods
from ._operators import internals, ops
from ._operators.arguments import (
    ArgumentError,
    integer,
    is_ndhwc,
    ncdhw_shape,
    require_groups,
    resolve,
    triple,
)
from ._operators.geometry import Ints, output_shape


class FlopCount(NamedTuple):
    """The arithmetic of one call of a layer. A multiply-add is one MAC and two FLOPs."""

    macs: int  # of the forward pass, without the bias
    forward: int  # FLOPs, with one for each output element if there is a bias
    grad_input: int
    grad_weight: int
    grad_bias: int  # 0 without a bias


def count_macs(input: Ints, weight: Ints, output: Ints, transposed: bool) -> int:
    """Every weight meets every position of the side that has no gaps. Padding counts."""
    return input[0] * math.prod((input if transposed else output)[2:]) * math.prod(weight)


def _total(macs: int, bias: int) -> FlopCount:
    return FlopCount(macs, 2 * macs + bias, 2 * macs, 2 * macs, bias)


def _count_by_running(layer: nn.Module, sizes: Sequence[int]) -> FlopCount:
    """For a layer with a method of its own, which may pad or crop. A copy runs without any data."""
    macs = bias = 0

    def observe(operator: Any, arguments: Sequence[Any], output: Any) -> None:
        nonlocal macs, bias
        if operator in ops.CONVS or operator is torch.ops.aten.convolution.default:
            macs += count_macs(arguments[0].shape, arguments[1].shape, output.shape, arguments[6])
            bias += 0 if arguments[2] is None else output.numel()

    try:
        with torch.inference_mode(False), torch.no_grad():
            attributes = [value for part in layer.modules() for value in vars(part).values()]
            tensors = [*layer.parameters(), *layer.buffers(), *attributes]
            blanks = {
                id(t): torch.empty_like(t, device="meta") for t in tensors if torch.is_tensor(t)
            }
            dtype = next(layer.parameters(), torch.empty(0)).dtype
            with internals.watching(observe):
                copy.deepcopy(layer, blanks).forward(torch.empty(sizes, dtype=dtype, device="meta"))
    except Exception as error:
        raise ArgumentError(
            f"dwconv3d: cannot count {type(layer).__name__}, whose own method does not run on a "
            f"meta tensor of shape {tuple(sizes)}: {error}"
        ) from error
    return _total(macs, bias)


def count_flops(layer: nn.Conv3d | nn.ConvTranspose3d, input_shape: Sequence[int]) -> FlopCount:
    """Counts a depthwise layer's operations, ours or PyTorch's, on an input of this shape."""
    if not isinstance(layer, (nn.Conv3d, nn.ConvTranspose3d)):
        raise TypeError(
            f"dwconv3d: layer must be a Conv3d or ConvTranspose3d, got {type(layer).__name__}"
        )
    require_groups(layer.groups, channels := input_channels(layer))
    sizes = [integer("input_shape", size, input_shape, 0) for size in input_shape]
    if any(own_methods(layer)):
        return _count_by_running(layer, sizes)
    shape = ncdhw_shape(
        "input_shape", sizes, isinstance(layer, OURS) and is_ndhwc(layer.data_format)
    )
    if shape[1] != channels:
        raise ArgumentError(
            f"dwconv3d: input_shape must have {channels} channels, got {tuple(sizes)}"
        )
    # Reading a parametrized weight would compute it, and may update its state.
    leading = (
        (shape[1], layer.out_channels // shape[1]) if layer.transposed else (layer.out_channels, 1)
    )
    weight = (*leading, *triple("kernel_size", layer.kernel_size, 1))
    geometry = resolve(
        shape,
        weight,
        layer.stride,
        layer.padding,
        layer.output_padding,
        layer.dilation,
        layer.transposed,
    )
    output = output_shape(shape, weight, *geometry, layer.transposed)
    macs = count_macs(shape, weight, output, layer.transposed)
    return _total(macs, 0 if layer.bias is None else math.prod(output))
