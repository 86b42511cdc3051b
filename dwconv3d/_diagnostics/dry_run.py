"""Runs a copy of a user's model or callable, for `explain` and `compare`."""

import contextlib
import gc
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from .._operators import backends, internals, ops
from .._operators.arguments import ArgumentError
from .._routing.calls import Call, our_call, pytorch_call
from .copies import Copier
from .sharing import CODE

_PYTORCH_OPERATORS = (torch.ops.aten.convolution, internals.pytorch_forward)


def depthwise_call(operator: Any, arguments: Sequence[Any]) -> Call | None:
    """What `internals.watching` saw, if it is a depthwise 3D convolution that we could run."""
    if operator in ops.CONVS:
        return our_call(*arguments)
    if getattr(operator, "overloadpacket", None) not in _PYTORCH_OPERATORS:
        return None
    if backends.fallback_reason(*arguments[:3]) is not None:
        return None
    return pytorch_call(*arguments[:9])


def tensors_in(value: Any) -> list[Tensor]:
    """Also those in objects of a class that torch's trees do not know."""
    pending, seen = [value], {}
    while pending:
        for leaf in internals.tree_leaves(pending.pop()):
            if id(leaf) not in seen:
                seen[id(leaf)] = leaf
                if not isinstance(leaf, (Tensor, nn.Module, *CODE)):
                    pending.append(gc.get_referents(leaf))
    return [leaf for leaf in seen.values() if isinstance(leaf, Tensor)]


def require_callable(value: object) -> None:
    if not callable(value):
        kind = type(value).__name__
        raise TypeError(
            f"dwconv3d: module must be a torch.nn.Module, got {kind} (a callable serves too)"
        )


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """The global random generators cannot be copied, so they are put back after it."""
    used = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as stack:
        # In inference mode, a watcher would see conv3d and not the operators that it calls.
        gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(gradients))
        stack.enter_context(torch.random.fork_rng(used, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(backends.explaining.reset, backends.explaining.set(True))
        yield


class Subject:
    """A copy of a model or callable. Make and use it inside `dry_run`."""

    def __init__(self, model: Callable[..., Any], inputs: Sequence[Any], keywords: Any) -> None:
        copier = Copier()
        self.model, self._inputs, self._keywords = copier((model, inputs, keywords))
        self.modules, self.tensors = copier.made(nn.Module), copier.made(Tensor)

    def forget_gradients(self) -> None:
        """Also the last pass's graph, which a recurrent model keeps in its attributes."""
        for tensor in self.tensors:
            tensor.grad = None
        for attributes in map(vars, self.modules):
            for name, value in attributes.items():
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    attributes[name] = Copier()(value)

    def prepared(self) -> Callable[[], Any]:
        """One forward pass, on inputs of its own, since a model may change them."""
        inputs, keywords = Copier(self.modules, leaves=False)((self._inputs, self._keywords))
        return lambda: self.model(*inputs, **keywords)

    @contextlib.contextmanager
    def watched(self, observe: Callable[[Any, Sequence[Any], Any], None]) -> Iterator[None]:
        """Inside it the model runs uncompiled, and stops before it would change a user's module."""
        internals.require_routing()
        thread = threading.get_ident()
        own = {id(each): each for root in self.modules for each in root.modules()}

        def adopt(module: nn.Module, *_: object) -> None:  # one that the model makes as it runs
            own[id(module)] = module

        def guard(module: nn.Module, _: object) -> None:
            if id(module) in own or threading.get_ident() != thread:
                return
            trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
            if trains or (module.training and any(True for _ in module.buffers())):
                raise ArgumentError(
                    f"dwconv3d: the model calls a {type(module).__name__} that it does not hold, "
                    "and which running it would change; make that an attribute or an argument"
                )

        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.register_module_forward_pre_hook(guard))
            stack.enter_context(hooks.register_module_parameter_registration_hook(adopt))
            stack.enter_context(hooks.register_module_buffer_registration_hook(adopt))
            stack.enter_context(hooks.register_module_module_registration_hook(adopt))
            if internals.COMPILER_MODULE in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "(?s).*global hooks on modules")
            stack.enter_context(internals.watching(observe))
            yield
