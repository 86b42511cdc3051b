"""Turns the many ways to write stride, padding and dilation into the operators' one."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex

import torch

from .geometry import MAX_EXTENT, PADDING_MODES, Ints, at_least

Size = SupportsIndex | Sequence[SupportsIndex]
Padding = Size | str | Sequence[Sequence[SupportsIndex]]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
Triple = tuple[int, int, int]
Sides = tuple[int, ...]  # before and after for D, H and W

NO_PADDING = (0, 0, 0, 0, 0, 0)
_PAIR_FORM = "((D_before, D_after), (H_before, H_after), (W_before, W_after))"


class ArgumentError(RuntimeError, ValueError):
    """PyTorch raises the first from its functions and the second from its modules."""


def _is_sequence(value: Any) -> bool:
    if type(value) is int:
        return False
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def _index(item: Any) -> int | None:
    """A NumPy int, or the like, as an int."""
    if type(item).__name__ in ("bool", "bool_"):
        return None
    try:
        return operator.index(item)
    except TypeError:
        return None


def is_traced(item: Any) -> bool:
    """Under `torch.jit.trace` a size is a tensor, and as an int it would be fixed for good."""
    return isinstance(item, torch.Tensor) and item.dtype is torch.int64 and torch.jit.is_tracing()


def integer(name: str, item: Any, value: Any, low: int) -> int:
    """`item`, which is the argument `value` or an entry of it, as an int."""
    if isinstance(item, torch.SymInt) or is_traced(item):
        return item
    number = item if type(item) is int else _index(item)
    if number is None:
        raise TypeError(f"dwconv3d: {name} takes ints, got {value!r}")
    if not low <= number <= MAX_EXTENT:
        raise ArgumentError(f"dwconv3d: {name} must lie in [{low}, {MAX_EXTENT}], got {value!r}")
    return number


def triple(name: str, value: Any, low: int) -> Triple:
    """One int for each of D, H and W, none below `low`."""
    if type(value) is tuple and len(value) == 3:
        d, h, w = value
    else:
        d = h = w = value
    if (
        type(d) is type(h) is type(w) is int
        and low <= d <= MAX_EXTENT
        and low <= h <= MAX_EXTENT
        and low <= w <= MAX_EXTENT
    ):
        return d, h, w

    entries = value if _is_sequence(value) else [value]
    items = [integer(name, item, value, low) for item in entries]
    if len(items) not in (1, 3):
        hint = f"; write uneven padding as {_PAIR_FORM}" if name == "padding" else ""
        raise ArgumentError(f"dwconv3d: {name} must have 1 or 3 entries, got {value!r}{hint}")
    d, h, w = items * 3 if len(items) == 1 else items
    return d, h, w


def parse_padding(value: Any) -> Sides | None:
    """The six sides; None for "same", which depends on the other arguments."""
    if isinstance(value, str):
        if value.lower() not in ("same", "valid"):
            raise ArgumentError(
                f'dwconv3d: a padding string must be "same" or "valid", got {value!r}'
            )
        return None if value.lower() == "same" else NO_PADDING
    if _is_sequence(value) and len(value) > 0 and _is_sequence(value[0]):
        if len(value) != 3 or not all(_is_sequence(pair) and len(pair) == 2 for pair in value):
            raise ArgumentError(f"dwconv3d: padding pairs must be {_PAIR_FORM}, got {value!r}")
        return tuple([integer("padding", side, value, 0) for pair in value for side in pair])
    d, h, w = triple("padding", value, 0)
    return d, d, h, h, w, w


def causal_padding(value: Any) -> Any:
    """A padding for H and W, as one for all three axes."""
    if isinstance(value, str):
        return value
    entries = list(value) if _is_sequence(value) else [value]
    if len(entries) not in (1, 2):
        raise ArgumentError(
            f"dwconv3d: causal padding is for H and W, so it has 1 or 2 entries, got {value!r}"
        )
    return ((0, 0) if _is_sequence(entries[0]) else 0, entries[0], entries[-1])


def mode_code(padding_mode: Any) -> int:
    if padding_mode not in PADDING_MODES:
        raise ArgumentError(
            'dwconv3d: padding_mode must be "zeros", "replicate", "reflect" or "circular", '
            f"got {padding_mode!r}"
        )
    return PADDING_MODES.index(padding_mode)


def has_pairs(padding: Any) -> bool:
    return isinstance(padding, (tuple, list)) and isinstance(padding[0], (tuple, list))


def is_pytorch_padding(padding: Any, stride: Ints) -> bool:
    """Whether `nn.Conv3d` takes a layer's stored padding."""
    return not has_pairs(padding) and (padding != "same" or tuple(stride) == (1, 1, 1))


def same_padding(size: Ints, kernel: Ints, stride: Ints, dilation: Ints) -> Sides:
    """The padding that gives `ceil(size / stride)`, with the odd element at the end."""
    sides: list[int] = []
    for axis in range(3):
        total = dilation[axis] * (kernel[axis] - 1)
        if stride[axis] > 1:
            total = at_least(total - (size[axis] - 1) % stride[axis], 0)
        sides += [total // 2, total - total // 2]
    return tuple(sides)


def transposed_padding(
    sides: Sides | None, output_padding: Any, kernel: Ints, stride: Ints, dilation: Ints
) -> Sides:
    """The crop of a transposed convolution, with its output padding folded in."""
    extra = triple("output_padding", output_padding, 0)
    if sides is None and extra != (0, 0, 0):
        raise ArgumentError(
            f'dwconv3d: output_padding must be 0 with padding="same", got {output_padding!r}'
        )
    crop: list[int] = []
    for axis in range(3):
        if extra[axis] >= stride[axis] and extra[axis] >= dilation[axis]:
            raise ArgumentError(
                "dwconv3d: output_padding must be smaller than either stride or dilation on each "
                f"axis, got {output_padding!r} with stride {stride} and dilation {dilation}"
            )
        if sides is None:
            total = dilation[axis] * (kernel[axis] - 1) + 1 - stride[axis]
            before = at_least(total, 0) // 2
            crop += [before, total - before]
        else:
            crop += [sides[2 * axis], sides[2 * axis + 1] - extra[axis]]
    return tuple(crop)


def spatial_output_size(output_size: Any, rank: int, ndhwc: bool) -> list[int]:
    """The D, H and W of an `output_size`, which may also be a whole shape of this rank."""
    if not _is_sequence(output_size) or len(output_size) not in (3, rank):
        raise ArgumentError(
            f"dwconv3d: output_size must have 3 or {rank} entries, got {output_size!r}"
        )
    entries = list(output_size)
    spatial = entries[-4:-1] if ndhwc and len(entries) > 3 else entries[-3:]
    # A symbolic size passes for an int under torch.compile, where a range check would be a guard.
    return [
        size if type(size) is int else integer("output_size", size, output_size, 1)
        for size in spatial
    ]


def padding_for_size(
    target: Ints, sides: Sides | None, size: Ints, kernel: Ints, stride: Ints, dilation: Ints
) -> Sides:
    """The crop that gives a transposed convolution's output the spatial size `target`."""
    if sides is None:
        raise ArgumentError(f'dwconv3d: output_size cannot go with padding="same", got {target}')
    crop: list[int] = []
    for axis, letter in enumerate("DHW"):
        before, after = sides[2 * axis : 2 * axis + 2]
        span = dilation[axis] * (kernel[axis] - 1) + 1
        least = (size[axis] - 1) * stride[axis] + span - before - after
        if not is_traced(least) and not least <= target[axis] < least + stride[axis]:
            raise ArgumentError(
                f"dwconv3d: output_size must lie in [{least}, {least + stride[axis] - 1}] along "
                f"{letter} for an input of size {tuple(size)}, got {tuple(target)}"
            )
        crop += [before, after - (target[axis] - least)]
    return tuple(crop)


def require_groups(groups: Any, channels: int) -> None:
    if groups is None or (type(groups) is int and groups == channels):
        return
    count = integer("groups", groups, groups, -MAX_EXTENT)
    if (operator.index(count) if is_traced(count) else count) != channels:
        raise ArgumentError(
            f"dwconv3d: groups must be None or the input's {channels} channels, got {groups}; "
            "use F.conv3d or F.conv_transpose3d for a convolution that is not depthwise"
        )


def is_ndhwc(data_format: str) -> bool:
    if data_format not in ("NCDHW", "NDHWC"):
        raise ArgumentError(
            f'dwconv3d: data_format must be "NCDHW" or "NDHWC", got {data_format!r}'
        )
    return data_format == "NDHWC"


def ncdhw_shape(name: str, shape: Ints, ndhwc: bool) -> Ints:
    """A batched or unbatched shape in either format, as (N, C, D, H, W)."""
    if len(shape) != 5:
        if len(shape) != 4:
            raise ArgumentError(
                f"dwconv3d: {name} must have 5 dimensions, or 4 if unbatched, "
                f"got shape {tuple(shape)}"
            )
        shape = (1, *shape)
    return (shape[0], shape[4], shape[1], shape[2], shape[3]) if ndhwc else shape


def resolve(
    shape: Ints,
    weight_shape: Ints,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    transposed: bool,
    output_size: Ints | None = None,
) -> tuple[Triple, Sides, Triple]:
    """The operators' stride, padding and dilation, for an input of this (N, C, D, H, W) shape."""
    if len(weight_shape) != 5:
        raise ArgumentError(
            f"dwconv3d: weight must have 5 dimensions, got shape {tuple(weight_shape)}"
        )
    stride, dilation = triple("stride", stride, 1), triple("dilation", dilation, 1)
    sides = parse_padding(padding)
    if output_size is not None:
        sides = padding_for_size(output_size, sides, shape[2:], weight_shape[2:], stride, dilation)
    elif transposed:
        sides = transposed_padding(sides, output_padding, weight_shape[2:], stride, dilation)
    elif sides is None:
        sides = same_padding(shape[2:], weight_shape[2:], stride, dilation)
    return stride, sides, dilation


def parse_mask(output_mask: Any) -> tuple[bool, ...]:
    if not _is_sequence(output_mask) or len(output_mask) != 3:
        raise ArgumentError(f"dwconv3d: output_mask must be three bools, got {output_mask!r}")
    return tuple([bool(entry) for entry in output_mask])
