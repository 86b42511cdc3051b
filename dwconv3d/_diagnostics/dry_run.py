"""Runs a user's model for `explain` and `compare`, and leaves no mark on it."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .. import _backends, _internals, _ops
from .._calls import Call, our_call, stock_call

_STOCK_OPERATORS = (torch.ops.aten.convolution, _internals.stock_forward)


def depthwise_call(operator: Any, arguments: Sequence[Any]) -> Call | None:
    """What `_internals.watching` saw, if it is a depthwise 3D convolution that we could run."""
    if operator is _ops.conv:
        return our_call(*arguments)
    if getattr(operator, "overloadpacket", None) not in _STOCK_OPERATORS:
        return None
    if _backends.fallback_reason(*arguments[:3]) is not None:
        return None
    return stock_call(*arguments[:9])


@contextmanager
def _scratch_buffers(module: nn.Module) -> Iterator[None]:
    """Lends `module` copies of its own buffers, so that running statistics stay as they are."""
    buffers = {
        name: value for name, value in module.named_buffers(recurse=False) if not is_lazy(value)
    }
    try:
        for name, value in buffers.items():
            setattr(module, name, value.clone())
        yield
    finally:
        for name, value in buffers.items():
            setattr(module, name, value)


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """Inside it, `model` runs uncompiled. Its buffers and every random generator are put back."""
    used = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        # In inference mode, a watcher would see conv3d and not the operators that it calls.
        gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(gradients))
        stack.enter_context(torch.random.fork_rng(used, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(_backends.explaining.reset, _backends.explaining.set(True))
        if _internals.COMPILER_MODULE in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.enter_context(_scratch_buffers(module))
        yield
