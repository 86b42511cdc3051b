"""A model's whole forward and backward pass: what it calls, and how long it takes."""

import contextlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers import eager
from .._operators import ops
from .._operators.arguments import ArgumentError
from .._routing import router, switch
from .._routing.calls import Call, Mask, pytorch_call
from .dry_run import Subject, depthwise_call, tensors_in
from .timing import Work, seconds_each

ROUNDS = 3


class Use(NamedTuple):
    """A call, as a model makes it."""

    call: Call
    has_bias: bool
    routed: bool  # through `enable`, and not by a converted layer
    mask: Mask = None  # None without a backward pass


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def on_kernels(ours: bool) -> Iterator[None]:
    try:
        eager.force_pytorch(not ours)
        with switch.forced(ours):
            yield
    finally:
        eager.force_pytorch(False)


def _backward_call(operator: Any, arguments: Sequence[Any]) -> tuple[Call | None, bool, Any]:
    """Its forward call, whether that is routed, and its mask."""
    if operator is torch.ops.aten.convolution_backward.default:
        return pytorch_call(*arguments[1:3], None, *arguments[4:10]), True, arguments[10]
    if operator not in ops.BACKWARDS:
        return None, False, None
    dy, _, weight, multiplier, size, *rest = arguments
    shapes = (dy.shape[0], dy.shape[1] // multiplier, *size), tuple(weight.shape)
    geometry: list[Any] = [
        tuple(option) if isinstance(option, list) else option for option in rest[:-3]
    ]
    return Call(dy.device, dy.dtype, *shapes, *geometry), False, rest[-3:]


def _require_timeable(devices: Iterable[torch.device]) -> None:
    if names := sorted({str(device) for device in devices if device.type not in ("cpu", "cuda")}):
        raise ArgumentError(
            f"dwconv3d: compare runs on CPU and CUDA, got tensors on {', '.join(names)}"
        )


def _accumulators(outputs: Sequence[Tensor]) -> list[Any]:
    """The nodes that write a `.grad` in their backward pass."""
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node for node in seen if hasattr(node, "variable")]


class Step:
    """Call `uses` first."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        # An offloaded model keeps meta tensors between its calls.
        held = {tensor.device for tensor in subject.tensors}
        self.devices = held - {torch.device("meta")} or held
        _require_timeable(self.devices)
        self._has_own_backward = False
        self._foreign: list[Any] = []  # accumulators of tensors that were not copied

    @property
    def device(self) -> torch.device:
        return max(self.devices, key=lambda d: d.type == "cuda", default=torch.device("cpu"))

    def prepared(self, between: Callable[[list[Tensor]], object] = len) -> Work:
        """`between` gets the outputs of the forward pass that have a gradient."""
        self.subject.forget_gradients()
        torch.clear_autocast_cache()
        forward = self.subject.prepared()

        def step() -> None:
            outputs: list[Tensor] = [y for y in tensors_in(forward()) if y.grad_fn is not None]
            between(outputs)
            if outputs and torch.is_grad_enabled() and not self._has_own_backward:
                with without_autocast(self.device), contextlib.ExitStack() as stack:
                    for node in self._foreign:
                        stack.enter_context(node.register_prehook(lambda _: (None,)))
                    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])

        return step

    def uses(self) -> Counter[Use]:
        """Only running the backward pass shows which calls have one."""
        forwards: list[Use] = []
        masks: defaultdict[tuple[Call, bool], list[Any]] = defaultdict(list)
        is_forward = [True]  # A checkpoint makes its calls again afterwards.

        def observe(operator: Any, arguments: Sequence[Any], _: Any) -> None:
            call, routed, mask = _backward_call(operator, arguments)
            if call is not None:
                masks[call, routed].append(tuple(mask))
            elif is_forward and (call := depthwise_call(operator, arguments)) and call.macs > 0:
                forwards.append(Use(call, arguments[2] is not None, operator not in ops.CONVS))
                self.devices.add(call.device)

        def between(outputs: list[Tensor]) -> None:
            is_forward.clear()
            own = set(map(id, self.subject.tensors))
            self._foreign = [n for n in _accumulators(outputs) if id(n.variable) not in own]

        def note_gradient(_: Tensor) -> None:
            self._has_own_backward |= bool(is_forward)

        step = self.prepared(between)
        with self.subject.watched(observe), contextlib.ExitStack() as stack:
            for leaf in self.subject.tensors:
                if leaf.requires_grad and leaf.is_leaf:
                    stack.enter_context(leaf.register_post_accumulate_grad_hook(note_gradient))
            step()
        _require_timeable(self.devices)

        found: Counter[Use] = Counter()
        for use in forwards:
            # Of equal calls, those with a bias take the masks with db.
            left = masks[use.call._replace(has_state=False), use.routed]
            fitting = [mask for mask in reversed(left) if use.has_bias or not mask[2]]
            mask = max(fitting, key=lambda each: each[2], default=None)
            if mask is not None:
                left.remove(mask)
            found[use._replace(mask=mask)] += 1
        return found

    def routed_calls(self) -> int:
        """That `enable` meets in a forward pass of the model as it is given, compiled or not."""
        marks: list[int] = []
        step = self.prepared(lambda _: marks.append(sum(router.counts)))
        with on_kernels(True):
            before = sum(router.counts)
            step()
        return marks[0] - before

    def seconds(self) -> tuple[float, float]:
        """Ours and PyTorch's, in turns, so that a drift of the machine's speed reaches both."""

        def once(ours: bool) -> float:
            step = self.prepared()
            with on_kernels(ours):
                return seconds_each(step, self.device)

        once(False)  # `routed_calls` has warmed up the other side.
        rounds = [(once(True), once(False)) for _ in range(ROUNDS)]
        ours, pytorch = map(statistics.median_low, zip(*rounds, strict=True))
        return ours, pytorch
