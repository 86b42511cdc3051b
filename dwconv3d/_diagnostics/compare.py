"""`compare`: times a model's depthwise calls, and its whole step, on our kernels and PyTorch's."""

import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .. import _backends, _internals, _ops, _routing, _stock
from .._arguments import ArgumentError
from .._autograd import eager_conv
from .._calls import Call, Mask, reason_to_leave
from .._convert import require_module
from .comparison import CallReport, Comparison, PassTimes
from .dry_run import depthwise_call, dry_run
from .reference import BOUNDS, Reference
from .timing import Work, seconds_each, wall_seconds
from .versions import versions

CALL_SECONDS = 0.05  # to spend on each timing of a call
STEP_ROUNDS = 3
# For each channel of the float64 reference, which stock unfolds into eight bytes a product.
REFERENCE_MACS = 1 << 24

_NAMES = ("dx", "dw", "db")


class _Use(NamedTuple):
    """A call, as a model makes it."""

    call: Call
    has_bias: bool
    mask: Mask  # None without a backward pass
    routed: bool  # through `enable`, and not by a converted layer


# The whole step


def _map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple, dict):
        if isinstance(value, dict):
            return {key: _map_tensors(change, item) for key, item in value.items()}
        return type(value)(_map_tensors(change, item) for item in value)
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__"):
        yield from _tensors(list((value if isinstance(value, Mapping) else vars(value)).values()))


@contextmanager
def _scratch_parameters(model: nn.Module) -> Iterator[None]:
    """A forward pass or a gradient hook may change them in place."""
    saved = [(p, p.detach().to("cpu", copy=True), p.grad) for p in model.parameters()]
    try:
        yield
    finally:
        for parameter, value, gradient in saved:
            parameter.data.copy_(value)
            parameter.grad = gradient


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


@contextmanager
def _on_kernels(ours: bool) -> Iterator[None]:
    _backends.stock_only = not ours
    try:
        with _routing.Switch(ours):
            yield
    finally:
        _backends.stock_only = False


class _Step:
    def __init__(self, model: nn.Module, inputs: Sequence[Any]) -> None:
        self.model, self.inputs = model, tuple(inputs)
        devices = {t.device for t in (*_tensors(inputs), *model.parameters(), *model.buffers())}
        if any(device.type not in ("cpu", "cuda") for device in devices):
            names = ", ".join(sorted(map(str, devices)))
            raise ArgumentError(f"dwconv3d: compare runs on CPU and CUDA, got tensors on {names}")
        self.device = max(devices, key=lambda d: d.type == "cuda", default=torch.device("cpu"))

    def forward(self) -> Any:
        def copy(tensor: Tensor) -> Tensor:  # A model may change its input in place.
            return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()

        torch.clear_autocast_cache()
        return self.model(*_map_tensors(copy, self.inputs))

    def __call__(self) -> None:
        self.model.zero_grad()
        outputs = [tensor for tensor in _tensors(self.forward()) if tensor.requires_grad]
        with _without_autocast(self.device):
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    def uses(self) -> Counter[_Use]:
        found: Counter[_Use] = Counter()
        training = torch.is_grad_enabled()

        def observe(operator: Any, arguments: Sequence[Any]) -> None:
            if (call := depthwise_call(operator, arguments)) is not None:
                dx, dw, db = (training and t is not None and t.requires_grad for t in arguments[:3])
                mask = (dx, dw, db) if dx or dw or db else None
                found[_Use(call, arguments[2] is not None, mask, operator is not _ops.conv)] += 1

        with _internals.watching(observe):
            self.forward()
        return found

    def seconds(self) -> tuple[float, float]:
        """Ours and stock's, in turns, so that a drift of the machine's speed reaches both."""

        def once(ours: bool) -> float:
            with _on_kernels(ours):
                return seconds_each(self, self.device)

        rounds = [(once(True), once(False)) for _ in range(1 + STEP_ROUNDS)]
        ours, stock = map(statistics.median_low, zip(*rounds[1:], strict=True))
        return ours, stock


# One call


def _label(call: Call) -> str:
    def axes(letter: str, values: Sequence[int], default: int | None) -> list[str]:
        text = "x".join(map(str, values[:1] if len(set(values)) == 1 else values))
        return [] if set(values) == {default} else [letter + text]

    before, after = call.padding[0::2], call.padding[1::2]
    words = ["x".join(map(str, call.input_shape)), *axes("k", call.weight_shape[2:], None)]
    words += axes("s", call.stride, 1) + axes("p", before if before == after else call.padding, 0)
    words += axes("d", call.dilation, 1) + axes("m", [call.multiplier], 1)
    words += ["transposed"] * call.transposed + [_ops.dtype_name(call.dtype)]
    return " ".join([*words, "NDHWC" if call.channels_last else "NCDHW"])


def _draw(call: Call, has_bias: bool) -> list[Any]:
    """x, weight, bias and dy. They are mostly positive, so that no sum cancels to nothing."""
    generator = torch.Generator(call.device).manual_seed(0)
    layout = torch.channels_last_3d if call.channels_last else torch.contiguous_format

    def values(shape: Sequence[int], scale: float) -> Tensor:
        tensor = torch.empty(shape, dtype=call.dtype, device=call.device)
        tensor = tensor.contiguous(memory_format=layout) if len(shape) == 5 else tensor
        return tensor.uniform_(-scale / 2, scale, generator=generator)

    shape = call.output_shape
    # Small enough for dw and db to fit float16.
    dy = values(shape, min(1, 2**16 * shape[1] / torch.Size(shape).numel()))
    bias = values(shape[1:2], 1) if has_bias else None
    return [values(call.input_shape, 1), values(call.weight_shape, 1), bias, dy]


def _sliced(call: Call) -> Call:
    """With fewer samples, planes and rows, until the reference can afford it."""
    for axis in (0, 2, 3):
        while call.macs > REFERENCE_MACS * call.input_shape[1] and call.input_shape[axis] > 1:
            shape = list(call.input_shape)
            shape[axis] //= 2
            smaller = call._replace(input_shape=tuple(shape))
            try:
                _ = smaller.output_shape
            except RuntimeError:  # The kernel no longer fits.
                break
            call = smaller
    return call


def _error(call: Call, has_bias: bool) -> float:
    x, weight, bias, dy = operands = _draw(call, has_bias)
    sizes = call.multiplier, call.input_shape[2:]
    gradients = _ops.conv_backward(dy, x, weight, *sizes, *call.geometry, True, True, True)
    results = dict(zip(_NAMES, gradients, strict=True))
    results["y"] = _ops.conv(x, weight, bias, *call.geometry)
    return Reference(operands, call.geometry, whole=False).error(results)[0]


def _report(use: _Use, count: int) -> CallReport:
    call = use.call
    *leaves, dy = _draw(call, use.has_bias)
    trained = [
        leaf.requires_grad_() for leaf, on in zip(leaves, use.mask or (), strict=False) if on
    ]
    x, weight, bias = leaves
    sides = (
        lambda: eager_conv(x, weight, bias, call.geometry),
        lambda: _stock.conv(x, weight, bias, x.shape[1], *call.geometry[:4]),
    )

    def seconds(forward: Callable[[], Tensor], mask: Mask) -> float:
        y = forward()
        work: Work = forward
        if mask is not None:
            work = lambda: torch.autograd.grad(y, trained, dy, retain_graph=True)  # noqa: E731
            work()
        return wall_seconds(work, call.device, CALL_SECONDS)

    def times(mask: Mask) -> PassTimes:
        ours, stock = (seconds(forward, mask) for forward in sides)
        taken = not use.routed or reason_to_leave(call) is None
        return PassTimes(str(call.plan(mask)), ours, stock, taken)

    passes = times(None), None if use.mask is None else times(use.mask)
    sliced = _sliced(call)
    error = _error(sliced, use.has_bias)
    return CallReport(_label(call), count, *passes, error, BOUNDS[call.dtype], sliced != call)


def _show(text: str) -> None:
    print(f"dwconv3d.compare: {text}", file=sys.stderr, flush=True)


def compare(module: nn.Module, *example_inputs: Any) -> Comparison:
    """Measures what dwconv3d gains on `module`, stock or converted, on its own device.

    Each distinct depthwise call is timed beside PyTorch's and checked against float64; then the
    whole forward and backward pass is timed both ways. An enclosing `torch.autocast` or
    `torch.no_grad` holds. Parameters, gradients, buffers and random state stay as they were.
    Progress goes to stderr.
    """
    require_module("module", module)
    if not example_inputs:
        raise TypeError("dwconv3d: compare needs example inputs to run the module on")
    if any(map(is_lazy, module.parameters())):
        raise ArgumentError("dwconv3d: the module has lazy parameters; run it once before compare")
    step = _Step(module, example_inputs)
    with dry_run(module), _scratch_parameters(module), _routing.Switch(False):
        uses, reports = step.uses(), []
        for index, (use, count) in enumerate(uses.items(), 1):
            _show(f"[{index}/{len(uses) + 1}] {_label(use.call)}")
            with _without_autocast(use.call.device):
                reports.append(_report(use, count))
        _show(f"[{len(uses) + 1}/{len(uses) + 1}] the whole step")
        return Comparison(dict(versions()), reports, *step.seconds())
