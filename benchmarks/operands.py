"""A layer's random operands, and the float64 answers that results are checked against."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dwconv3d._diagnostics.reference import Reference
from tools.layers import Layer

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
LAYOUTS = {"NCDHW": torch.contiguous_format, "NDHWC": torch.channels_last_3d}


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dy: Tensor

    def to(self, dtype: str, layout: str) -> "Operands":
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(DTYPES[dtype], memory_format=LAYOUTS[layout], copy=True)

        bias = None if self.bias is None else self.bias.to(DTYPES[dtype])
        return Operands(convert(self.x), convert(self.weight), bias, convert(self.dy))


def draw(layer: Layer, device: torch.device) -> Operands:
    """Values that every dtype holds exactly, so that one reference serves them all."""
    generator = torch.Generator(device).manual_seed(0)

    def values(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).half().bfloat16()

    x, weight, dy = (
        values(*shape) for shape in (layer.shape, layer.weight_shape, layer.output_shape)
    )
    return Operands(x, weight, values(layer.filters) if layer.bias else None, dy)


def pytorch_conv(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    function = F.conv_transpose3d if layer.transposed else F.conv3d
    return function(
        x,
        weight,
        bias,
        layer.stride,
        layer.pytorch_padding,
        groups=x.shape[1],
        dilation=layer.dilation,
    )


def reference_for(layer: Layer, operands: Operands) -> Reference:
    """Float64 is slow on a CPU, so there it covers three channels."""
    return Reference(operands, layer.operator_geometry, whole=operands.x.is_cuda)
