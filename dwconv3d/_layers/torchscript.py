"""What `torch.jit.script` compiles in place of the functions, and what `torch.jit.trace` records.

Both hold one operator, `dwconv3d::layer`, which runs the eager code. Layout, "same" padding and
fallbacks are thus decided when the graph runs. Its schema stays for good, like the other two.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from .._operators import arguments, ops
from . import steps

# No padding means "same".
ops.library.define(
    "layer(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[]? padding, "
    "int[] output_padding, int? groups, int[] dilation, bool transposed, str data_format, "
    "str padding_mode, int[]? output_size) -> Tensor"
)


def _ints(name: str, value: Any) -> list[int]:
    if isinstance(value, int):
        return [value]
    if torch.jit.isinstance(value, list[int]):
        return value
    if torch.jit.isinstance(value, tuple[int]):
        return [value[0]]
    if torch.jit.isinstance(value, tuple[int, int, int]):
        return [value[0], value[1], value[2]]
    raise TypeError("dwconv3d: " + name + " takes an int, or one or three ints")


def _sides(value: Any) -> list[int] | None:
    if isinstance(value, str):
        if value.lower() == "same":
            return None
        if value.lower() != "valid":
            raise RuntimeError('dwconv3d: a padding string must be "same" or "valid", got ' + value)
        return [0] * 6
    if torch.jit.isinstance(value, tuple[tuple[int, int], tuple[int, int], tuple[int, int]]):
        return [value[0][0], value[0][1], value[1][0], value[1][1], value[2][0], value[2][1]]
    sizes = _ints("padding", value)
    if len(sizes) == 1:
        return sizes * 6
    if len(sizes) != 3:
        raise RuntimeError("dwconv3d: padding must have 1 or 3 entries, or be a tuple of 3 pairs")
    return [sizes[0], sizes[0], sizes[1], sizes[1], sizes[2], sizes[2]]


def _is_pytorch(padding: Any, sides: list[int] | None, stride: Any) -> bool:
    if torch.jit.isinstance(padding, tuple[tuple[int, int], tuple[int, int], tuple[int, int]]):
        return False
    return sides is not None or max(_ints("stride", stride)) == 1


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int | None,
    dilation: Any,
    transposed: bool,
    data_format: str,
    padding_mode: str = "zeros",
    output_size: list[int] | None = None,
    mode_sides: list[int] | None = None,
) -> Tensor:
    sides = _sides(padding)
    if mode_sides is not None and padding_mode != "zeros" and _is_pytorch(padding, sides, stride):
        sides = mode_sides[4:6] + mode_sides[2:4] + mode_sides[0:2]
    return torch.ops.dwconv3d.layer(
        input,
        weight,
        bias,
        _ints("stride", stride),
        sides,
        _ints("output_padding", output_padding),
        groups,
        _ints("dilation", dilation),
        transposed,
        data_format,
        padding_mode,
        output_size,
    )


def depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
    data_format: str = "NCDHW",
    padding_mode: str = "zeros",
) -> Tensor:
    return convolve(
        input, weight, bias, stride, padding, 0, groups, dilation, False, data_format, padding_mode
    )


def depthwise_conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int | None = None,
    dilation: Any = 1,
    data_format: str = "NCDHW",
) -> Tensor:
    return convolve(
        input, weight, bias, stride, padding, output_padding, groups, dilation, True, data_format
    )


def _as_ints(values: Tensor) -> list[int]:
    ints: list[int] = values.tolist()
    return ints


@torch.jit.script_if_tracing
def _layer_of_traced_sizes(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Tensor,
    padding: Tensor | None,
    output_padding: Tensor,
    groups: int | None,
    dilation: Tensor,
    transposed: bool,
    data_format: str,
    padding_mode: str,
    output_size: Tensor | None,
) -> Tensor:
    """The tracer follows sizes into a script, but not into an operator's list of ints."""
    return torch.ops.dwconv3d.layer(
        input,
        weight,
        bias,
        _as_ints(stride),
        None if padding is None else _as_ints(padding),
        _as_ints(output_padding),
        groups,
        _as_ints(dilation),
        transposed,
        data_format,
        padding_mode,
        None if output_size is None else _as_ints(output_size),
    )


def _stacked(option: Any) -> Any:
    if not isinstance(option, (tuple, list)):
        return option
    one = torch.ones((), dtype=torch.int64, device="cpu")
    return torch.stack([one * size for size in option])


def trace(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Records a call with the arguments of the package's `convolve`."""
    stride, padding, output_padding, groups, dilation, transposed, data_format, *rest = options
    padding_mode, size, mode_sides = rest
    ndhwc = arguments.is_ndhwc(data_format)
    options = (
        arguments.triple("stride", stride, 1),
        arguments.parse_padding(steps.padding_of(padding, stride, padding_mode, mode_sides)),
        arguments.triple("output_padding", output_padding, 0),
        None if groups is None else operator.index(arguments.integer("groups", groups, groups, 1)),
        arguments.triple("dilation", dilation, 1),
        transposed,
        data_format,
        padding_mode,
        None if size is None else arguments.spatial_output_size(size, input.dim(), ndhwc),
    )
    sizes = [size for option in options if isinstance(option, (tuple, list)) for size in option]
    if any(map(arguments.is_traced, sizes)):
        return _layer_of_traced_sizes(input, weight, bias, *map(_stacked, options))
    return torch.ops.dwconv3d.layer(input, weight, bias, *options)
