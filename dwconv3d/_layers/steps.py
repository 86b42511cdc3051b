"""The steps from a function's arguments to the operator's, which every way in shares."""

from typing import Any, NamedTuple

from torch import Tensor

from .._operators import autocast, fallback, internals, ops
from .._operators.arguments import (
    Sides,
    Triple,
    is_ndhwc,
    is_pytorch_padding,
    mode_code,
    ncdhw_shape,
    require_groups,
    resolve,
    spatial_output_size,
)
from .._operators.geometry import is_channels_last


def to_ncdhw(tensor: Tensor, ndhwc: bool, batched: bool) -> Tensor:
    tensor = tensor if batched else tensor.unsqueeze(0)
    return tensor.permute(0, 4, 1, 2, 3) if ndhwc else tensor


def from_ncdhw(tensor: Tensor, ndhwc: bool, batched: bool) -> Tensor:
    tensor = tensor.permute(0, 2, 3, 4, 1) if ndhwc else tensor
    return tensor if batched else tensor.squeeze(0)


def padding_of(padding: Any, stride: Any, padding_mode: str, mode_sides: Any) -> Any:
    """`mode_sides` is the list that PyTorch's layer hands to `F.pad` in a mode other than zeros,
    whatever its `padding` says. It does not apply to the forms of padding that PyTorch lacks."""
    if not mode_sides or padding_mode == "zeros" or not is_pytorch_padding(padding, stride):
        return padding
    return tuple([(mode_sides[i], mode_sides[i + 1]) for i in (4, 2, 0)])


class Posed(NamedTuple):
    """A call on a batched input of NCDHW shape."""

    input: Tensor
    batched: bool
    ndhwc: bool
    channels: int
    stride: Triple
    sides: Sides
    dilation: Triple
    transposed: bool
    padding_mode: tuple[int, ...] = ()  # the operators' codes; none for zeros alone
    state: Tensor | None = None
    # In PyTorch's layer, circular padding makes an NCDHW copy, whose layout the result then has.
    ignores_layout: bool = False

    def is_channels_last(self, weight: Tensor) -> bool:
        by_input = not self.ignores_layout and is_channels_last(self.input)
        return self.ndhwc or by_input or is_channels_last(weight)

    def options(self, weight: Tensor) -> tuple[Any, ...]:
        """The operator's arguments after its bias."""
        padded = (self.padding_mode, self.state) if self.padding_mode else ()
        last = self.is_channels_last(weight)
        return self.stride, self.sides, self.dilation, self.transposed, last, *padded

    def by_pytorch(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = (
            self.stride,
            self.sides,
            self.dilation,
            self.transposed,
            self.padding_mode,
            self.state,
        )
        output = fallback.conv(self.input, weight, bias, self.channels, *geometry)
        return from_ncdhw(output, self.ndhwc, self.batched)


def pose(
    input: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    transposed: bool,
    data_format: str,
    padding_mode: str,
    output_size: Any,
    mode_sides: Any,
) -> Posed:
    ndhwc, batched = is_ndhwc(data_format), input.dim() == 5
    given, weight_shape = internals.untraced_shapes(input, weight)
    channels = ncdhw_shape("input", given, ndhwc)[1]
    require_groups(groups, channels)
    if output_size is not None:
        output_size = spatial_output_size(output_size, len(given), ndhwc)
    padding = padding_of(padding, stride, padding_mode, mode_sides)
    input = to_ncdhw(input, ndhwc, batched)
    stride, sides, dilation = resolve(
        input.shape,
        weight_shape,
        stride,
        padding,
        output_padding,
        dilation,
        transposed,
        output_size,
    )
    geometry = stride, sides, dilation, transposed
    if padding_mode == "zeros":
        return Posed(input, batched, ndhwc, channels, *geometry)
    codes = (mode_code(padding_mode),) * 3
    ignores_layout = padding_mode == "circular" and mode_sides is not None
    return Posed(input, batched, ndhwc, channels, *geometry, codes, None, ignores_layout)


def operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """In the dtypes that the operator gets."""
    if (dtype := autocast.dtype_for(input)) is not None:
        return autocast.cast_operands(input, weight, bias, dtype, state)
    if weight.dtype is not input.dtype:
        raise RuntimeError(
            f"dwconv3d: input is {ops.dtype_name(input.dtype)} and weight is "
            f"{ops.dtype_name(weight.dtype)}; they must have the same dtype outside autocast"
        )
    return input, weight, bias
