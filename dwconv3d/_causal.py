"""The causal convolution, which takes a clip in chunks. Pickles hold this module's name.

A state holds the frames from the start of the next window on, so under a depth stride its length
also tells where that window starts. A stride beyond the kernel can put the start past the frames
seen. The state then holds no data, and is as long as the time since the last window's start.
"""

from collections.abc import Callable
from typing import Any, Literal, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from ._functional import is_plain, proxies_among, require_tensor, run_posed
from ._layers import patches
from ._layers.steps import Posed, from_ncdhw, to_ncdhw
from ._modules import DepthwiseConv3d
from ._operators import autocast, backends, internals, ops
from ._operators.arguments import (
    ArgumentError,
    Padding,
    PaddingMode,
    Size,
    causal_padding,
    is_ndhwc,
    mode_code,
    ncdhw_shape,
    resolve,
)

Past = Literal["zeros", "replicate"]
Run = Callable[[Posed], Tensor]

_NO_TORCHSCRIPT = "dwconv3d: TorchScript cannot hold a causal layer; use torch.export"


def _require_past(past: object) -> None:
    if past not in ("zeros", "replicate"):
        raise ArgumentError(f'dwconv3d: past must be "zeros" or "replicate", got {past!r}')


def _require_state(
    state: Tensor, input: Tensor, dtype: torch.dtype, axis: int, depths: tuple[int, int]
) -> None:
    """`dtype` is that of the kernels, and `axis` that of the depth."""
    if state.device != input.device:
        raise ArgumentError(f"dwconv3d: state must be on {input.device}, got {state.device}")
    if state.dtype not in (dtype, input.dtype):
        raise ArgumentError(
            f"dwconv3d: state must be {ops.dtype_name(dtype)}, got {ops.dtype_name(state.dtype)}"
        )
    least, most = depths
    is_like = state.dim() == input.dim() and all(
        state.shape[a] == input.shape[a] for a in range(-input.dim(), 0) if a != axis
    )
    if not (is_like and least <= state.shape[axis] <= most):
        sizes = [str(size) for size in input.shape]
        sizes[axis] = f"{most}" if least == most else f"{least} to {most}"
        raise ArgumentError(
            f"dwconv3d: state must have shape ({', '.join(sizes)}), got {tuple(state.shape)}"
        )


def _last_frames(call: Posed, count: int, channels_last: bool) -> Tensor:
    """A dense copy of the end of the call's padded input."""
    input, past, before = call.input, call.state, call.sides[0]
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    batch, channels, frames, *plane = input.shape
    if past is None:
        frame = input[:, :, :1] if call.padding_mode[0] != 0 else input.new_zeros(())
        past = frame.expand(batch, channels, before, *plane)
    # An exported graph serves chunks of any length, so it cannot branch on that.
    if torch.compiler.is_exporting() and not internals.is_static(frames):
        joined = torch.cat([past, input], 2)
        return joined.narrow(2, before + frames - count, count).clone(memory_format=layout)

    earlier = max(count - frames, 0)
    parts = past[:, :, before - earlier :], input[:, :, frames + earlier - count :]
    if not (is_plain(*parts) and input.is_cpu):
        joined = torch.cat(parts, 2) if earlier > 0 else parts[1]
        return (
            joined.contiguous(memory_format=layout)
            if earlier > 0
            else joined.clone(memory_format=layout)
        )
    # Faulting a large state in, page by page, would take longer than the convolution.
    state = torch.empty(
        (batch, channels, count, *plane), dtype=input.dtype, device="cpu", memory_format=layout
    )
    backends.cpu.advise_huge_pages(state.data_ptr(), state.nbytes)
    if earlier > 0:
        state[:, :, :earlier] = parts[0]
    state[:, :, earlier:] = parts[1]
    return state


def _no_frames(run: Run, call: Posed, reach: int) -> Tensor:
    """The output of a chunk that completes no window. That of an empty batch has the right planes,
    and keeps it in the graph."""
    x, sides = call.input, (reach, 0, *call.sides[2:])
    y = run(
        Posed(
            x[:0].sum(2, True, dtype=x.dtype),
            True,
            False,
            call.channels,
            call.stride,
            sides,
            call.dilation,
            False,
        )
    )
    y = y.sum(0, True, dtype=y.dtype)[:, :, :0].expand(x.shape[0], -1, -1, -1, -1)
    return from_ncdhw(y, call.ndhwc, call.batched)


def _stream(
    run: Run, input: Tensor, weight: Tensor, state: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    stride, padding, dilation, past, padding_mode, data_format = options
    _require_past(past)
    ndhwc, batched = is_ndhwc(data_format), input.dim() == 5
    shape = ncdhw_shape("input", input.shape, ndhwc)
    if state is None and shape[2] < 1:
        raise ArgumentError(
            f"dwconv3d: a clip's first chunk needs a frame, got shape {tuple(input.shape)}"
        )
    steps, sides, gaps = resolve(
        shape, weight.shape, stride, causal_padding(padding), 0, dilation, False
    )
    step, reach = steps[0], gaps[0] * (weight.shape[2] - 1)

    cast_to = autocast.dtype_for(input)
    x = to_ncdhw(input if cast_to is None else autocast.cast(input, cast_to), ndhwc, batched)
    before = reach  # the frames from the next window's start to the chunk's
    if state is not None:
        depths = max(reach - step + 1, 0), max(reach, step - 1)
        _require_state(state, input, x.dtype, -4 if ndhwc else -3, depths)
        state = to_ncdhw(state, ndhwc, batched).to(x.dtype)
        before = state.shape[2] if state.shape[2] <= reach else state.shape[2] - step
    mode = mode_code(padding_mode)
    codes = (mode_code(past) if state is None else 0, mode, mode)
    geometry = steps, (max(before, 0), 0, *sides[2:]), gaps, False, codes
    call = Posed(x, batched, ndhwc, shape[1], *geometry, state if before > 0 else None)

    frames = (before + shape[2] - reach - 1) // step + 1
    if frames == 0:
        y = _no_frames(run, call, reach)
    else:
        y = run(call._replace(input=x[:, :, -before:]) if before < 0 else call)
    kept = before + shape[2] - frames * step
    if kept < 0:
        following = x.new_zeros(()).expand(*shape[:2], kept + step, *shape[3:])
    else:
        following = _last_frames(call, kept, call.is_channels_last(weight))
    return y, from_ncdhw(following, ndhwc, batched)


def causal_depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    *,
    state: Tensor | None = None,
    past: Past = "zeros",
    padding_mode: PaddingMode = "zeros",
    data_format: str = "NCDHW",
) -> tuple[Tensor, Tensor]:
    """Convolves the next chunk of a clip, and returns its output and the state for the one after.

    Over all chunks, the outputs are those of `depthwise_conv3d` on the whole clip with
    ``dilation * (kD - 1)`` frames before it and none after. Gradients flow through the state.

    Args:
        padding: for H and W alone: an int, two ints, two pairs, ``"valid"`` or ``"same"``.
        state: what the last call returned, or None at the start of a clip.
        past: the frames before a clip: ``"zeros"``, or ``"replicate"`` for its first frame.
        padding_mode: for H and W, as in `nn.Conv3d`.

    The other arguments are those of `depthwise_conv3d`.
    """
    plain = is_plain(input, weight, bias, state)
    if not plain and (proxies := proxies_among(input, weight, bias, state)):
        arguments = input, weight, bias, stride, padding, dilation
        options: dict[str, Any] = {
            "past": past,
            "padding_mode": padding_mode,
            "data_format": data_format,
        }
        return handle_torch_function(
            causal_depthwise_conv3d, proxies, *arguments, state=state, **options
        )
    for name, tensor in (("input", input), ("weight", weight), ("bias", bias), ("state", state)):
        if tensor is not None or name in ("input", "weight"):
            require_tensor(name, tensor)
    if not plain and torch.jit.is_tracing():
        raise RuntimeError(_NO_TORCHSCRIPT)
    onnx = not plain and internals.exporting_onnx()
    geometry = stride, padding, dilation, past, padding_mode, data_format
    return _stream(
        lambda call: run_posed(call, weight, bias, plain, onnx), input, weight, state, *geometry
    )


class CausalDepthwiseConv3d(DepthwiseConv3d):
    """A layer for `causal_depthwise_conv3d`, with the parameters and state dict of `nn.Conv3d`.

    ``padding`` and ``padding_mode`` are for H and W. The layer keeps nothing between calls.
    """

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
        past: Past = "zeros",
        data_format: str = "NCDHW",
    ) -> None:
        _require_past(past)
        options = causal_padding(padding), dilation, groups, bias, padding_mode, device, dtype
        super().__init__(
            in_channels, out_channels, kernel_size, stride, *options, data_format=data_format
        )
        if not isinstance(self.padding, str):
            self.padding = self.padding[1:]
        self.past = past

    def forward(self, input: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        weight, bias, geometry = self.weight, self.bias, (self.stride, self.padding, self.dilation)
        options: dict[str, Any] = {
            "past": self.past,
            "padding_mode": self.padding_mode,
            "data_format": self.data_format,
        }
        if patches.is_patched(nn.Conv3d._conv_forward, F.conv3d, False):
            return _stream(
                lambda call: patches.through(call.by_pytorch, weight, bias),
                input,
                weight,
                state,
                *geometry,
                *options.values(),
            )
        return causal_depthwise_conv3d(input, weight, bias, *geometry, state=state, **options)

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(_NO_TORCHSCRIPT)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.past == "zeros" else f", past={self.past}")
