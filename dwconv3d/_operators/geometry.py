"""Sizes and strides: the Python twin of csrc/core/validate.cpp, for tensors that hold no data.

Every size here may be symbolic.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .internals import check

Ints = Sequence[int]

MAX_EXTENT = 1 << 28
MAX_WEIGHTS = 1 << 30
MAX_ELEMENTS = 1 << 48
# In the order of the operators' codes.
PADDING_MODES = ("zeros", "replicate", "reflect", "circular")


def require(condition: bool, message: str, *values: object) -> None:
    """Raises RuntimeError unless `condition`; `values` fill the braces of `message`."""
    if condition is True:
        return

    def describe() -> str:
        shown = (
            tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
            for value in values
        )
        return "dwconv3d: " + message.format(*shown)

    check(condition, describe)


def at_least(value: int, low: int) -> int:
    """`max` without a guard on a symbolic size. torch 2.11 cannot compile `sym_max` of two ints."""
    if isinstance(value, Tensor):  # a size under `torch.jit.trace`
        return value.clamp_min(low)
    return torch.sym_max(value, low) if isinstance(value, torch.SymInt) else max(value, low)


def _within(value: int, low: int, high: int) -> bool:
    # An upper bound on a symbolic size would become a guard, which torch.export refuses for an
    # unbounded dimension. The real kernel checks it.
    return low <= value <= high if isinstance(value, int) else value >= low


def _require_range(what: str, values: Ints, count: int, low: int) -> None:
    require(len(values) == count, "{} must have {} entries, got {}", what, count, values)
    for value in values:
        if isinstance(value, int):
            message = "{} must lie in [{}, {}], got {}"
            require(low <= value <= MAX_EXTENT, message, what, low, MAX_EXTENT, values)


def _require_product(what: str, shape: Ints, limit: int) -> None:
    known = math.prod(max(size, 1) for size in shape if isinstance(size, int))
    message = "{} of shape {} is too large: at most {} elements are allowed"
    require(known <= limit, message, what, shape, limit)


def _filters(input: Ints, weight: Ints, transposed: bool) -> int:
    channels = input[1]
    require(channels >= 1, "input needs at least one channel, got shape {}", input)
    if transposed:
        message = "weight must have shape ({}, multiplier, kD, kH, kW), got {}"
        conditions = [weight[0] == channels, weight[1] >= 1]
    else:
        message = "weight must have shape ({} * multiplier, 1, kD, kH, kW), got {}"
        conditions = [weight[0] >= 1, weight[0] % channels == 0, weight[1] == 1]
    for condition in conditions:
        require(condition, message, channels, weight)
    return weight[0] * weight[1]


def output_shape(
    input: Ints, weight: Ints, stride: Ints, padding: Ints, dilation: Ints, transposed: bool
) -> list[int]:
    """The shape of y for these shapes of input and weight, or an error that says what is wrong."""
    require(len(input) == 5, "input must have 5 dimensions, got shape {}", input)
    require(len(weight) == 5, "weight must have 5 dimensions, got shape {}", weight)
    _require_range("stride", stride, 3, 1)
    _require_range("dilation", dilation, 3, 1)
    _require_range("padding", padding, 6, -MAX_EXTENT)
    shape = [input[0], _filters(input, weight, transposed)]
    _require_product("weight", weight, MAX_WEIGHTS)

    for axis, letter in enumerate("DHW"):
        size, before, after = input[2 + axis], padding[2 * axis], padding[2 * axis + 1]
        span = dilation[axis] * (weight[2 + axis] - 1) + 1
        message = "input's spatial sizes must lie in [1, {}], got shape {}"
        require(_within(size, 1, MAX_EXTENT), message, MAX_EXTENT, input)
        message = "weight of shape {} with dilation {} must span between 1 and {} elements along {}"
        require(_within(span, 1, MAX_EXTENT), message, weight, dilation, MAX_EXTENT, letter)
        for side in (before,) if transposed else (before, after):
            require(side >= 0, "padding must not be negative, got {}", padding)

        if transposed:
            output = (size - 1) * stride[axis] + span - before - after
            require(output >= 1, "padding {} crops the whole output along {}", padding, letter)
        else:
            padded = size + before + after
            message = "the kernel spans {} elements along {}, more than the padded input's {}"
            require(padded >= span, message, span, letter, padded)
            output = (padded - span) // stride[axis] + 1
        if isinstance(output, int):
            message = (
                "stride {} and padding {} give an output of {} along {}, above the limit of {}"
            )
            require(output <= MAX_EXTENT, message, stride, padding, output, letter, MAX_EXTENT)
        shape.append(output)

    _require_product("input", input, MAX_ELEMENTS)
    _require_product("output", shape, MAX_ELEMENTS)
    return shape


def require_padding_mode(
    input: Ints, padding: Ints, transposed: bool, padding_mode: Ints, has_state: bool = False
) -> None:
    """For a geometry that `output_shape` accepts."""
    message = "padding_mode must have 3 entries, got {}"
    require(len(padding_mode) == 3, message, padding_mode)
    message = "padding_mode must lie in [0, 3], got {}"
    require(all(0 <= code <= 3 for code in padding_mode), message, padding_mode)
    if has_state:
        message = "with a state, D takes no padding mode and no padding after it"
        require(padding_mode[0] == 0, message)
        require(padding[1] == 0, message)
    message = "a transposed convolution takes no padding mode and no state"
    require(not (transposed and (has_state or any(padding_mode))), message)
    padded = list(input)
    for axis, letter in enumerate("DHW"):
        if padding_mode[axis] != 0 or (has_state and axis == 0):
            padded[2 + axis] += padding[2 * axis] + padding[2 * axis + 1]
            message = "padding {} makes the input longer than {} along {}"
            require(_within(padded[2 + axis], 1, MAX_EXTENT), message, padding, MAX_EXTENT, letter)
        size, mode = input[2 + axis], PADDING_MODES[padding_mode[axis]]
        if mode in ("reflect", "circular"):
            limit, words = (size - 1, "below") if mode == "reflect" else (size, "at most")
            message = "{} padding along {} must be {} the input's size of {}, got {}"
            for side in padding[2 * axis : 2 * axis + 2]:
                require(side <= limit, message, mode, letter, words, size, padding)
    _require_product("padded input", padded, MAX_ELEMENTS)


def dense_strides(shape: Ints, channels_last: bool) -> list[int]:
    strides, step = [0] * 5, 1
    for axis in (1, 4, 3, 2, 0) if channels_last else (4, 3, 2, 1, 0):
        strides[axis] = step
        step *= at_least(shape[axis], 1)
    return strides


def is_permutation(shape: Ints, strides: Ints) -> bool:
    """Whether `strides` are dense in some order of the axes."""
    step = 1
    for stride, size in sorted(
        (st, size) for st, size in zip(strides, shape, strict=True) if size > 1
    ):
        if stride != step:
            return False
        step *= size
    return True


def is_channels_last(tensor: Tensor) -> bool:
    """Whether torch's `suggest_memory_format` would say so of this 5-D tensor."""
    strides = tensor.stride()
    if strides[4] < strides[1] or strides[1] == 0:
        return False
    shape, least = tensor.shape, 0
    for axis in (1, 4, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True
