"""Recognises the depthwise calls among PyTorch's convolutions, and says which are worth taking."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._operators import backends, internals, ops
from .._operators.arguments import resolve
from .._operators.geometry import PADDING_MODES, is_channels_last, output_shape
from .._operators.plans import Plan

Mask = tuple[bool, bool, bool] | None  # dx, dw and db; None for the forward pass

# From one channel to this many or more, cuDNN and oneDNN have a dense convolution to work with.
_STEM_FILTERS = {"cuda": 2, "cpu": 24}
# Input elements below which the cost of a call to oneDNN outweighs any lead of its kernel.
_ONEDNN_FROM = 1 << 18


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
    padding_mode: tuple[int, ...] = ()
    has_state: bool = False

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self[4 : 10 if self.padding_mode else 9]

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

    def __str__(self) -> str:
        def axes(letter: str, values: Sequence[int], default: int | None) -> list[str]:
            text = "x".join(map(str, values[:1] if len(set(values)) == 1 else values))
            return [] if set(values) == {default} else [letter + text]

        before, after = self.padding[0::2], self.padding[1::2]
        words = ["x".join(map(str, self.input_shape)), *axes("k", self.weight_shape[2:], None)]
        words += axes("s", self.stride, 1)
        words += axes("p", before if before == after else self.padding, 0)
        modes = [PADDING_MODES[code] for code in self.padding_mode if code != 0]
        words += [*dict.fromkeys(modes), *["with state"] * self.has_state]
        words += axes("d", self.dilation, 1) + axes("m", [self.multiplier], 1)
        words += ["transposed"] * self.transposed + [ops.dtype_name(self.dtype)]
        return " ".join([*words, "NDHWC" if self.channels_last else "NCDHW"])

    def plan(self, mask: Mask) -> Plan:
        return backends.plans(*self[:4], self.geometry, mask, False, self.has_state)[0]


def our_call(input: Tensor, weight: Tensor, _: Tensor | None, *geometry: Any) -> Call:
    """From the arguments of `dwconv3d::conv`."""
    shapes = tuple(input.shape), tuple(weight.shape)
    stride, padding, dilation = map(tuple, geometry[:3])
    call = Call(input.device, input.dtype, *shapes, stride, padding, dilation, *geometry[3:5])
    if ops.is_padded(geometry):
        return call._replace(padding_mode=tuple(geometry[5]), has_state=geometry[6] is not None)
    return call


@functools.lru_cache(maxsize=4096)
def _resolve(*facts: Any) -> tuple[Any, ...] | None:
    shape, weight_shape, *_, transposed = facts
    try:
        geometry = resolve(*facts)
        output_shape(shape, weight_shape, *geometry, transposed)
    except RuntimeError:
        return None
    return *geometry, transposed


def pytorch_call(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Call | None:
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
        last = pytorch_layout(input, weight, bias, *options)
    except RuntimeError:
        return None
    # There PyTorch's layout follows the thread count, and the order of our sums must not.
    if device.type == "cpu" and weight.shape[3:] == (1, 1):
        last = is_channels_last(input) or is_channels_last(weight)
    return Call._make((device, dtype, *facts[:2], *geometry, last, (), False))


def _as_channels_last(tensor: Tensor) -> Tensor:
    """On the meta device. Where axes have size 1, it may still pass for NCDHW."""
    twin = tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta")
    return twin.contiguous(memory_format=torch.channels_last_3d)


def _asks_for_channels_last(input: Tensor, weight: Tensor, *rest: Any) -> bool:
    backend = internals.pytorch_backend(input, weight, *rest)
    return bool(internals.pytorch_memory_format(input, weight, backend) == torch.channels_last_3d)


def pytorch_layout(input: Tensor, weight: Tensor, *rest: Any) -> bool:
    """Whether `aten::convolution` gives channels-last results. It raises PyTorch's own errors."""
    # oneDNN and cuDNN judge the operands again, once they are dense.
    return _asks_for_channels_last(input, weight, *rest) and any(
        is_channels_last(_as_channels_last(tensor)) for tensor in (input, weight)
    )


def pytorch_gradient_layouts(
    dy: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> tuple[bool, bool]:
    """The same of `aten::convolution_backward`'s dx and dw."""
    if input.is_cpu:
        last = pytorch_layout(input, weight, None, *options)
        return last, last
    if not _asks_for_channels_last(input, weight, None, *options):
        return False, False
    # cuDNN puts dy in the input's layout, and judges each gradient by its two operands.
    dy, input, weight = map(_as_channels_last, (dy, input, weight))
    layout = torch.channels_last_3d if is_channels_last(input) else torch.contiguous_format
    transposed = options[3]
    dy = dy.contiguous(memory_format=layout) if transposed else dy.to(memory_format=layout)
    by_dy = is_channels_last(dy)
    return by_dy or is_channels_last(weight), by_dy or is_channels_last(input)


def _is_onednn_ahead(call: Call) -> bool:
    """On x86, its channels-last kernel can beat our forward pass if there is little arithmetic."""
    is_fast = call.dtype is torch.float32 or (
        call.dtype is torch.bfloat16 and internals.has_bfloat16_products()
    )
    is_used = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not (call.device.type == "cpu" and is_fast and is_used and call.channels_last):
        return False
    if call.transposed or call.multiplier > 1 or max(call.dilation) > 1 or call.input_shape[1] == 1:
        return False
    if "avx2" not in backends.cpu.available_isas() or math.prod(call.input_shape) < _ONEDNN_FROM:
        return False
    # On one thread, PyTorch keeps an unstrided 1x1 plane of taps from it.
    _, height, width = taps = tuple(map(min, call.weight_shape[2:], call.input_shape[2:]))
    return max(call.stride) > 1 or (height * width > 1 and math.prod(taps) <= 9)


def reason_to_leave(call: Call, is_forward: bool) -> str | None:
    """Why `enable` leaves a pass to PyTorch."""
    if (obstacle := backends.find_obstacle(call.device, call.dtype, torch.strided)) is not None:
        return obstacle
    if call.device.type == "meta":
        return "no kernel runs on the meta device"
    is_stem = call.input_shape[1] == 1 and call.multiplier >= _STEM_FILTERS[call.device.type]
    is_slower = is_stem or (is_forward and _is_onednn_ahead(call))
    return "PyTorch is likely to be faster" if is_slower else None
