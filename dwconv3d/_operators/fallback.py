"""The two operators written with `torch.nn.functional`, for the fallback and for ONNX."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import PADDING_MODES, Ints
from .ops import Gradients

# Set while `compare` times PyTorch, so that converted layers run as PyTorch's.
is_forced = False


def pad_order(padding: Ints) -> list[int]:
    """Our six sides in the order of `F.pad`, which starts at W."""
    return [*padding[4:6], *padding[2:4], *padding[0:2]]


def _padded(
    input: Tensor, padding: Ints, padding_mode: Ints, state: Tensor | None
) -> tuple[Tensor, Ints]:
    """With the zeros that are still to be added."""
    if state is not None:
        input, padding = torch.cat([state, input], 2), [0, *padding[1:]]
    codes = [padding_mode[side // 2] for side in range(6)]
    for code in range(1, len(PADDING_MODES)):
        if code in codes:
            sides = [padding[side] if codes[side] == code else 0 for side in range(6)]
            input = F.pad(input, pad_order(sides), PADDING_MODES[code])
    return input, [0 if codes[side] else padding[side] for side in range(6)]


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    padding_mode: Ints = (),
    state: Tensor | None = None,
) -> Tensor:
    if padding_mode:
        input, padding = _padded(input, padding, padding_mode, state)
    before, after = tuple(padding[0::2]), tuple(padding[1::2])
    if not transposed:
        # Comparing symbolic sides would tie an exported graph to one remainder of the size.
        if not all(isinstance(side, int) for side in padding) or before != after:
            input, before = F.pad(input, pad_order(padding)), (0, 0, 0)
        return F.conv3d(input, weight, bias, stride, before, dilation, groups)

    is_traced = any(isinstance(side, Tensor) for side in padding)
    extra = tuple([before[axis] - after[axis] for axis in range(3)])
    if not is_traced and all(0 <= extra[axis] < stride[axis] for axis in range(3)):
        return F.conv_transpose3d(input, weight, bias, stride, before, extra, groups, dilation)
    output = F.conv_transpose3d(input, weight, None, stride, 0, 0, groups, dilation)
    if is_traced:
        output = F.pad(output, [-side for side in pad_order(padding)])
    else:
        # Extend first: a crop may be longer than the output is before its extension.
        if any(side < 0 for side in after):
            output = F.pad(output, [max(-side, 0) for side in pad_order(padding)])
        d, h, w = (slice(before[a], -after[a] if after[a] > 0 else None) for a in range(3))
        output = output[:, :, d, h, w]
    return output if bias is None else output + bias.to(output.dtype).view(-1, 1, 1, 1)


def conv_like_operator(
    input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor:
    """`conv` with the operator's own arguments, dtypes and output layout."""
    bias = None if bias is None else bias.to(input.dtype)
    output = conv(input, weight.to(input.dtype), bias, input.shape[1], *geometry[:4], *geometry[5:])
    layout = torch.channels_last_3d if geometry[4] else torch.contiguous_format
    return output.contiguous(memory_format=layout)


def conv_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    geometry: Sequence[Any],
    mask: Sequence[bool],
) -> Gradients:
    def forward(x: Tensor, w: Tensor) -> Tensor:
        return conv(x, w, None, input.shape[1], *geometry)

    dx, dw = torch.func.vjp(forward, input, weight)[1](grad_output)
    db = grad_output.sum((0, 2, 3, 4)).to(weight.dtype) if mask[2] else None
    return dx if mask[0] else None, dw if mask[1] else None, db
