"""`count_flops`. Pickles of its result hold this module's name."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from ._arguments import (
    ArgumentError,
    integer,
    is_ndhwc,
    ncdhw_shape,
    require_groups,
    resolve,
    triple,
)
from ._convert import OURS
from ._geometry import Ints, output_shape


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


def count_flops(layer: nn.Conv3d | nn.ConvTranspose3d, input_shape: Sequence[int]) -> FlopCount:
    """Counts a depthwise layer's operations, ours or stock, on an input of this shape."""
    if not isinstance(layer, (nn.Conv3d, nn.ConvTranspose3d)):
        raise TypeError(
            f"dwconv3d: layer must be a Conv3d or ConvTranspose3d, got {type(layer).__name__}"
        )
    require_groups(layer.groups, layer.in_channels)
    sizes = [integer("input_shape", size, input_shape, 0) for size in input_shape]
    shape = ncdhw_shape(
        "input_shape", sizes, isinstance(layer, OURS) and is_ndhwc(layer.data_format)
    )
    if shape[1] != layer.in_channels:
        raise ArgumentError(
            f"dwconv3d: input_shape must have {layer.in_channels} channels, got {tuple(sizes)}"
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
    bias = 0 if layer.bias is None else math.prod(output)
    return FlopCount(macs, 2 * macs + bias, 2 * macs, 2 * macs, bias)
