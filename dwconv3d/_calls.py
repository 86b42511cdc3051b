"""Recognises the depthwise calls among PyTorch's convolutions, and says which are worth taking."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _backends, _internals
from ._arguments import resolve
from ._geometry import output_shape
from ._plans import Plan

Mask = tuple[bool, bool, bool] | None  # dx, dw and db; None for the forward pass

# From one channel to this many or more, cuDNN and oneDNN have a dense convolution to work with.
_STEM_FILTERS = {"cuda": 2, "cpu": 24}


class Call(NamedTuple):
    """A convolution, in the terms of our operators."""

    device: torch.device
    dtype: torch.dtype
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    channels_last: bool

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self[4:]

    @property
    def output_shape(self) -> list[int]:
        return output_shape(self.input_shape, self.weight_shape, *self.geometry[:4])

    @property
    def multiplier(self) -> int:
        return self.weight_shape[0] * self.weight_shape[1] // self.input_shape[1]

    @property
    def macs(self) -> int:
        coarse = self.input_shape if self.transposed else self.output_shape
        return coarse[0] * math.prod(coarse[2:]) * math.prod(self.weight_shape)

    def plan(self, mask: Mask) -> Plan:
        return _backends.plans(*self[:4], self.geometry, mask, every=False)[0]


def our_call(input: Tensor, weight: Tensor, _: Tensor | None, *geometry: Any) -> Call:
    """From the arguments of `dwconv3d::conv`."""
    shapes = tuple(input.shape), tuple(weight.shape)
    stride, padding, dilation = map(tuple, geometry[:3])
    return Call(input.device, input.dtype, *shapes, stride, padding, dilation, *geometry[3:])


@functools.lru_cache(maxsize=4096)
def _resolve(*facts: Any) -> tuple[Any, ...] | None:
    shape, weight_shape, *_, transposed = facts
    try:
        geometry = resolve(*facts)
        output_shape(shape, weight_shape, *geometry, transposed)
    except RuntimeError:
        return None
    return *geometry, transposed


def stock_call(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Call | None:
    """From the arguments of `aten::convolution`, if they are a valid depthwise 3D call."""
    stride, padding, dilation, transposed, output_padding, groups = options
    shape = input.shape
    if len(shape) != 5 or shape[1] != groups or shape[0] == 0:
        return None
    device, dtype = input.device, input.dtype
    for tensor in (weight, bias):
        if tensor is not None and (tensor.dtype is not dtype or tensor.device != device):
            return None
    sizes = map(tuple, (shape, weight.shape, stride, padding, output_padding, dilation))
    facts = (*sizes, transposed)
    if (geometry := _resolve(*facts)) is None or (not transposed and any(output_padding)):
        return None
    try:
        layout = _internals.stock_memory_format(input, weight, bias, *options)
    except RuntimeError:
        return None
    return Call._make((device, dtype, *facts[:2], *geometry, layout == torch.channels_last_3d))


@functools.lru_cache(maxsize=4096)
def reason_to_leave(call: Call) -> str | None:
    """Why `enable` leaves a call to PyTorch."""
    if (obstacle := _backends.find_obstacle(call.device, call.dtype, torch.strided)) is not None:
        return obstacle
    if call.device.type == "meta":
        return "no kernel runs on the meta device"
    is_stem = call.input_shape[1] == 1 and call.multiplier >= _STEM_FILTERS[call.device.type]
    return "PyTorch is likely to be faster" if is_stem else None
