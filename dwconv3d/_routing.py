"""`enable`: puts our kernels beneath PyTorch's own convolution operators.

They replace the CPU and CUDA kernels of `aten::_convolution`, in which every forward call ends, and
of `aten::convolution_backward`. Autograd, autocast, tracers and tensor subclasses all lie above
that, so they see stock PyTorch. Where it is built, a bypass in C++ keeps most other convolutions
out of Python.
"""

import threading
import warnings
from array import array
from collections import deque
from collections.abc import Callable, MutableSequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from . import _backends, _internals, _ops
from ._autograd import launch
from ._calls import Call, reason_to_leave, stock_call
from ._geometry import dense_strides
from ._ops import Gradients

TAKEN, LEFT = 0, 1
counts: MutableSequence[int]  # of passes, forward or backward

_lock = threading.Lock()
_registrations: ExitStack | None = None
# A thread may be inside a kernel when another removes it, so the last few are kept alive.
_installed: deque[object] = deque(maxlen=256)


def count_in(buffer: MutableSequence[int]) -> None:
    """`buffer` holds two 64-bit integers."""
    global counts
    counts = buffer
    if _backends.bypass is not None:
        _backends.bypass.count_in(buffer, LEFT)


count_in(array("q", [0, 0]))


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


def _override(operator: Any, key: str, kernel: Callable[..., Any], undo: ExitStack) -> None:
    bypass = _backends.bypass and _backends.bypass.Bypass(operator.name(), key)
    library = torch.library.Library("aten", "IMPL")
    undo.callback(_internals.remove_kernels, library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, kernel, key, allow_override=True)
    if bypass is not None:
        bypass.open()
        undo.callback(bypass.close)
    _installed.append(torch.library.get_kernel(operator, key))


def _install() -> ExitStack:
    _internals.require_routing()
    with ExitStack() as undo:
        for operator, ours, stride_at in (
            (_internals.stock_forward.default, _forward, 3),
            (torch.ops.aten.convolution_backward.default, _backward, 4),
        ):
            for key in ("CPU", "CUDA"):
                stock = _internals.current_kernel(operator, key)
                _override(operator, key, _kernel(ours, stock, stride_at), undo)
        return undo.pop_all()


def is_enabled() -> bool:
    return _registrations is not None


class Switch(AbstractContextManager[None]):
    """Turns routing on or off at once. As a context, it restores what was before."""

    def __init__(self, on: bool) -> None:
        global _registrations
        with _lock:
            self._before = is_enabled()
            if on and _registrations is None:
                _registrations = _install()
            elif not on and _registrations is not None:
                _registrations.close()
                _registrations = None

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
