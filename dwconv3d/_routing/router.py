"""Puts our kernels beneath PyTorch's own convolution operators, for `enable`.

Every forward call ends in `aten::_convolution`, and every backward one in
`aten::convolution_backward`. We join both at the dispatch key BackendSelect, which they leave free.
Autograd, autocast, tracers and tensor subclasses lie above it, so they see PyTorch. Whatever
kernel is registered for the device lies below, and gets each call that we leave.
"""

import functools
from array import array
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd import launch
from .._operators import backends, internals, ops
from .._operators.geometry import Ints, dense_strides
from .calls import Call, pytorch_call, pytorch_gradient_layouts, pytorch_layout, reason_to_leave

TAKEN, LEFT = 0, 1
counts: MutableSequence[int] = array("q", [0, 0])  # of depthwise passes, forward or backward


class Route(NamedTuple):
    """What becomes of a call. The eager module keeps it for others with the same facts."""

    tally: int | None = None  # which of `counts` it adds to
    options: Sequence[Any] = ()  # of our operator, after its tensors; none if the call is left
    strides: Sequence[Ints] = ()  # that PyTorch would give the first results
    is_lasting: bool = True  # or it must be asked for each time


def _left(call: Call, is_forward: bool) -> Route | None:
    if (reason := reason_to_leave(call, is_forward)) is None:
        return None
    if is_repairable := backends.is_repairable(reason):
        backends.admit_fallback(reason)
    return Route(LEFT if call.input_shape[1] > 1 else None, is_lasting=not is_repairable)


@internals.left_uncompiled
def forward_route(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Route:
    with internals.without_torch_function():
        if (call := pytorch_call(input, weight, bias, *options)) is None:
            return Route()
        strides = dense_strides(call.output_shape, pytorch_layout(input, weight, bias, *options))
    return _left(call, True) or Route(TAKEN, call.geometry, [strides])


@internals.left_uncompiled
def backward_route(dy: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Route:
    options, mask = rest[:6], rest[6:]
    with internals.without_torch_function():
        if (call := pytorch_call(input, weight, None, *options)) is None or not any(mask):
            return Route()
        if (dy.device, dy.dtype, list(dy.shape)) != (call.device, call.dtype, call.output_shape):
            return Route()
        layouts = pytorch_gradient_layouts(dy, input, weight, *options)
    strides = list(map(dense_strides, (call.input_shape, call.weight_shape), layouts))
    sizes = call.multiplier, call.input_shape[2:]
    return _left(call, False) or Route(TAKEN, (*sizes, *call.geometry, *mask), strides)


def _with_strides(result: Tensor | None, strides: Ints) -> Tensor | None:
    if result is None or result.stride() == tuple(strides):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


class _PythonRouter:
    """Does what csrc/binding/eager/routing.h does, if the eager module is not for this torch."""

    def __init__(self) -> None:
        self._switch = backends.cpu.Switch()
        self.hold = self._switch.hold

    def install(self, forward: Callable[..., Route], backward: Callable[..., Route]) -> None:
        @internals.left_uncompiled
        def forward_kernel(keys: Any, *arguments: Any) -> Any:
            if self._applies(keys, arguments[0], arguments[8]):
                results = self._run(ops.raw_conv, arguments[:3], forward(*arguments[:9]))
                if results:
                    return results[0]
            return internals.pass_on(pytorch_forward, keys, arguments)

        @internals.left_uncompiled
        def backward_kernel(keys: Any, *arguments: Any) -> Any:
            if self._applies(keys, arguments[1], arguments[9]):
                route = backward(*arguments[:3], *arguments[4:10], *arguments[10])
                if results := self._run(ops.raw_conv_backward, arguments[:3], route):
                    return results
            return internals.pass_on(pytorch_backward, keys, arguments)

        pytorch_forward = internals.pytorch_forward.default
        pytorch_backward = torch.ops.aten.convolution_backward.default
        self._library = internals.lasting_library("aten", "IMPL")
        self._library.impl(pytorch_forward, forward_kernel, "BackendSelect", with_keyset=True)
        self._library.impl(pytorch_backward, backward_kernel, "BackendSelect", with_keyset=True)

    def set(self, on: bool) -> None:
        self._switch.set(on, internals.next_node_number())

    def count_in(self, buffer: object) -> None:
        """It counts in `counts`."""

    def _applies(self, keys: Any, input: Tensor | None, groups: int) -> bool:
        if input is None or not internals.is_for_cpu_or_cuda(keys):
            return False
        with internals.without_torch_function():
            if input.dim() != 5 or input.shape[1] != groups:
                return False
        return self._switch.applies(internals.next_node_number(), *internals.running_node())

    @staticmethod
    def _run(operator: Any, tensors: Sequence[Any], route: Route) -> tuple[Any, ...]:
        if route.tally is not None:
            counts[route.tally] += 1
        if not route.options:
            return ()
        with internals.without_torch_function():
            results = launch(operator, None, *tensors, *route.options)
            results = (results,) if isinstance(results, Tensor) else results
            return *map(_with_strides, results, route.strides), *results[len(route.strides) :]


@functools.cache
def router() -> Any:
    """Its kernels stay registered. The dispatcher reads their place only once it is filled."""
    internals.require_routing()
    if backends.eager is None:
        backends.warn_of_slow_calls()
    made = backends.eager.router if backends.eager else _PythonRouter()
    made.count_in(counts)
    made.install(forward_route, backward_route)
    return made


def count_in(buffer: MutableSequence[int]) -> None:
    """`buffer` holds two 64-bit integers."""
    global counts
    counts = buffer
    router().count_in(buffer)
