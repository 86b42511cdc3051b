"""`enable`: puts our kernels beneath PyTorch's own convolution operators.

They replace the CPU and CUDA kernels of `aten::_convolution`, in which every forward call ends, and
of `aten::convolution_backward`. Autograd, autocast, tracers and tensor subclasses all lie above
that, so they see stock PyTorch.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, MutableSequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from . import _backends, _internals, _ops
from ._autograd import launch
from ._calls import Call, reason_to_leave, stock_call
from ._geometry import dense_strides
from ._ops import Gradients

TAKEN, LEFT = 0, 1
counts: MutableSequence[int] = [0, 0]  # of passes, forward or backward

_lock = threading.Lock()
_library: torch.library.Library | None = None
# A thread may be inside a kernel when another removes it, so the last few are kept alive.
_installed: deque[object] = deque(maxlen=256)


def _takes(call: Call) -> bool:
    reason = reason_to_leave(call)
    if reason is not None and _backends.is_repairable(reason):
        _backends.admit_fallback(reason)
    return reason is None


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    call = stock_call(input, weight, bias, *options[:6])
    if call is None or not _takes(call):
        return None
    return launch(_ops.raw_conv, None, input, weight, bias, *call.geometry)


def _backward(dy: Tensor, input: Tensor, weight: Tensor, _: Any, *options: Any) -> Gradients | None:
    call, mask = stock_call(input, weight, None, *options[:6]), tuple(options[6])
    if call is None or not any(mask) or not _takes(call):
        return None
    if (dy.device, dy.dtype, list(dy.shape)) != (call.device, call.dtype, call.output_shape):
        return None
    sizes = call.multiplier, call.input_shape[2:]
    dx, dw, db = launch(
        _ops.raw_conv_backward, None, dy, input, weight, *sizes, *call.geometry, *mask
    )
    strides = tuple(dense_strides(call.weight_shape, call.channels_last))
    if dw is not None and dw.stride() != strides:
        dw = dw.new_empty_strided(call.weight_shape, strides).copy_(dw)
    return dx, dw, db


def _kernel(
    ours: Callable[..., Any], stock: Callable[..., Any], stride_at: int
) -> Callable[..., Any]:
    without_overrides = _internals.without_torch_function

    @_internals.left_uncompiled
    def kernel(*arguments: Any) -> Any:
        if len(arguments[stride_at]) != 2:  # or it is a 2-D convolution
            with without_overrides():
                result = ours(*arguments)
            if result is not None:
                counts[TAKEN] += 1
                return result
        counts[LEFT] += 1
        return stock(*arguments)

    return kernel


def _install() -> torch.library.Library:
    _internals.require_routing()
    library = torch.library.Library("aten", "IMPL")
    for operator, ours, stride_at in (
        (_internals.stock_forward.default, _forward, 3),
        (torch.ops.aten.convolution_backward.default, _backward, 4),
    ):
        for key in ("CPU", "CUDA"):
            kernel = _kernel(ours, _internals.current_kernel(operator, key), stride_at)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(operator, kernel, key, allow_override=True)
            _installed.append(torch.library.get_kernel(operator, key))
    return library


def is_enabled() -> bool:
    return _library is not None


class Switch(AbstractContextManager[None]):
    """Turns routing on or off at once. As a context, it restores what was before."""

    def __init__(self, on: bool) -> None:
        global _library
        with _lock:
            self._before = is_enabled()
            if on and _library is None:
                _library = _install()
            elif not on and _library is not None:
                _internals.remove_kernels(_library)
                _library = None

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        Switch(self._before)


def enable() -> AbstractContextManager[None]:
    """Runs every depthwise 3D convolution of this process on our kernels, whoever calls it.

    Models stay stock. It takes effect at once, on all threads; as a `with` block, it restores what
    was before. Other convolutions, and those on which we would be slower, go to PyTorch unchanged.
    """
    return Switch(True)


def disable() -> None:
    """Undoes `enable`. Converted layers and the package's own functions stay on our kernels."""
    Switch(False)
