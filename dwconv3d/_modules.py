"""Drop-in subclasses of `nn.Conv3d` and `nn.ConvTranspose3d`. Pickles hold this module's name."""

from contextvars import ContextVar
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ._functional import convolve, eager_convolve, warn_of_quantization
from ._layers import patches
from ._layers.steps import pose
from ._operators.arguments import (
    ArgumentError,
    Padding,
    PaddingMode,
    Size,
    has_pairs,
    integer,
    is_ndhwc,
    is_pytorch_padding,
    parse_padding,
    require_groups,
    transposed_padding,
    triple,
)

# While it is set, calling our class gives a layer of PyTorch's.
builds_parent = ContextVar("builds_parent", default=False)


def _channels(in_channels: Any, out_channels: Any, groups: Any) -> tuple[int, int]:
    channels = integer("in_channels", in_channels, in_channels, 1)
    filters = integer("out_channels", out_channels, out_channels, 1)
    require_groups(groups, channels)
    if filters % channels != 0:
        raise ArgumentError(
            f"dwconv3d: out_channels must be a multiple of in_channels={channels}, got {filters}"
        )
    return channels, filters


def _stored_padding(padding: Padding) -> Any:
    """`padding` as a layer holds it: a lower-case string, three ints, or else three pairs."""
    sides = parse_padding(padding)
    if sides is None or isinstance(padding, str):
        return "same" if sides is None else "valid"
    before, after = sides[0::2], sides[1::2]
    return before if before == after else tuple(zip(before, after, strict=True))


def _format_repr(data_format: str) -> str:
    return "" if data_format == "NCDHW" else f", data_format={data_format}"


def _by_pytorch(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """For a layer that PyTorch's class cannot express, and so only its functions can serve."""
    return pose(input, weight, *options).by_pytorch(weight, bias)


class _ToolGuards(nn.Module):
    """For tools that go by a layer's exact class, and would otherwise go wrong in silence."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if arguments and builds_parent.get():
            pytorch = nn.Conv3d if issubclass(cls, nn.Conv3d) else nn.ConvTranspose3d
            return getattr(cls, "_dwconv3d_original", pytorch)(*arguments, **keywords)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None:
            warn_of_quantization()
        super().__setattr__(name, value)


class DepthwiseConv3d(nn.Conv3d, _ToolGuards):
    """`nn.Conv3d` with ``groups=in_channels``, on the kernels of `depthwise_conv3d`.

    It takes the parent's arguments and has its parameters, initialisation and state dict.
    ``padding`` and ``data_format`` take every form that `depthwise_conv3d` does.
    """

    __constants__ = [*nn.Conv3d.__constants__, "data_format"]  # noqa: RUF012
    data_format = "NCDHW"  # A converted layer has no attribute of its own.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: SupportsIndex | None = None,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCDHW",
    ) -> None:
        channels, filters = _channels(in_channels, out_channels, groups)
        steps, stored = triple("stride", stride, 1), _stored_padding(padding)
        ndhwc = is_ndhwc(data_format)
        super().__init__(
            channels,
            filters,
            triple("kernel_size", kernel_size, 1),
            steps,
            stored if is_pytorch_padding(stored, steps) else 0,
            triple("dilation", dilation, 1),
            channels,
            bias,
            padding_mode,
            device,
            dtype,
        )
        self.padding = stored
        if ndhwc:
            self.data_format = data_format

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        options = (
            self.stride,
            self.padding,
            0,
            self.groups,
            self.dilation,
            False,
            self.data_format,
            self.padding_mode,
            None,
            getattr(self, "_reversed_padding_repeated_twice", None),
        )
        if not torch.jit.is_scripting():
            code = nn.Conv3d._conv_forward, F.conv3d
            if not is_dynamo_compiling() and code == patches.originals[False]:
                return eager_convolve(input, weight, bias, *options)
            if patches.is_patched(code[0], code[1], False):
                if self.data_format == "NCDHW" and is_pytorch_padding(self.padding, self.stride):
                    return patches.through(code[0], self, input, weight, bias)
                return patches.through(_by_pytorch, input, weight, bias, *options)
        return convolve(input, weight, bias, *options)

    def extra_repr(self) -> str:
        return super().extra_repr() + _format_repr(self.data_format)


class DepthwiseConvTranspose3d(nn.ConvTranspose3d, _ToolGuards):
    """`nn.ConvTranspose3d` with ``groups=in_channels``, on `depthwise_conv_transpose3d`'s kernels.

    It takes the parent's arguments and has its parameters, initialisation and state dict.
    ``padding`` and ``data_format`` take every form that `depthwise_conv_transpose3d` does.
    """

    __constants__ = [*nn.ConvTranspose3d.__constants__, "data_format"]  # noqa: RUF012
    data_format = "NCDHW"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        output_padding: Size = 0,
        groups: SupportsIndex | None = None,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCDHW",
    ) -> None:
        channels, filters = _channels(in_channels, out_channels, groups)
        kernel, steps = triple("kernel_size", kernel_size, 1), triple("stride", stride, 1)
        gaps, extra = triple("dilation", dilation, 1), triple("output_padding", output_padding, 0)
        transposed_padding(parse_padding(padding), output_padding, kernel, steps, gaps)  # checks
        ndhwc = is_ndhwc(data_format)
        super().__init__(
            channels,
            filters,
            kernel,
            steps,
            0,
            extra,
            channels,
            bias,
            gaps,
            padding_mode,
            device,
            dtype,
        )
        if (stored := _stored_padding(padding)) != "valid":
            self.padding = stored
        if ndhwc:
            self.data_format = data_format

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError('dwconv3d: a transposed layer takes only padding_mode="zeros"')
        options = (
            self.stride,
            self.padding,
            self.output_padding,
            self.groups,
            self.dilation,
            True,
            self.data_format,
            "zeros",
            output_size,
            None,
        )
        if not torch.jit.is_scripting():
            code = nn.ConvTranspose3d.forward, F.conv_transpose3d
            if not is_dynamo_compiling() and code == patches.originals[True]:
                return eager_convolve(input, self.weight, self.bias, *options)
            if patches.is_patched(code[0], code[1], True):
                if (
                    self.data_format == "NCDHW"
                    and self.padding != "same"
                    and not has_pairs(self.padding)
                ):
                    sizes = () if output_size is None else (output_size,)
                    return patches.through(code[0], self, input, *sizes)
                return patches.through(_by_pytorch, input, self.weight, self.bias, *options)
        return convolve(input, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        return super().extra_repr() + _format_repr(self.data_format)
