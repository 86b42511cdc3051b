"""`compare`: times a model's depthwise calls, and its whole step, on our kernels and PyTorch's."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._autograd import eager_conv
from .._functional import eager_convolve
from .._operators import fallback, ops
from .._operators.arguments import ArgumentError
from .._operators.geometry import require_padding_mode
from .._routing import switch
from .._routing.calls import Call, Mask, reason_to_leave
from .comparison import CallReport, Comparison, PassTimes
from .dry_run import Subject, dry_run, require_callable
from .reference import BOUNDS, Reference
from .step import Step, Use, without_autocast
from .timing import Work, wall_seconds
from .versions import versions

CALL_SECONDS = 0.05  # to spend on each timing of a call
# For each channel of the float64 reference, which PyTorch unfolds into eight bytes a product.
REFERENCE_MACS = 1 << 24

_NAMES = ("dx", "dw", "db")


def _draw(call: Call, has_bias: bool) -> list[Any]:
    """x, weight, bias, dy and the state. They are mostly positive, so that no sum cancels."""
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
    frames = (*call.input_shape[:2], call.padding[0], *call.input_shape[3:])
    return [
        values(call.input_shape, 1),
        values(call.weight_shape, 1),
        bias,
        dy,
        values(frames, 1) if call.has_state else None,
    ]


def _sliced(call: Call) -> Call:
    """With fewer samples, planes and rows, until the reference can afford it."""
    for axis in (0, 2, 3):
        while call.macs > REFERENCE_MACS * call.input_shape[1] and call.input_shape[axis] > 1:
            shape = list(call.input_shape)
            shape[axis] //= 2
            smaller = call._replace(input_shape=tuple(shape))
            try:
                _ = smaller.output_shape
                require_padding_mode(shape, call.padding, False, call.padding_mode or (0, 0, 0))
            except RuntimeError:  # The kernel or the padding no longer fits.
                break
            call = smaller
    return call


def _error(call: Call, has_bias: bool) -> float:
    x, weight, bias, dy, state = operands = _draw(call, has_bias)
    sizes = call.multiplier, call.input_shape[2:]
    gradients = ops.any_backward(dy, x, weight, *sizes, *call.geometry, True, True, True)
    results: dict[str, Any] = dict(zip(_NAMES, gradients, strict=True))
    results["y"] = ops.any_conv(x, weight, bias, *ops.conv_options(call.geometry, state))
    return Reference(operands[:4], call.geometry, False, state).error(results)[0]


def _ours(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None
) -> Callable[[], Tensor]:
    """As a converted layer makes the call."""
    if call.padding_mode:
        return lambda: eager_conv(x, weight, bias, *call.geometry, state)
    before, after = call.padding[0::2], call.padding[1::2]
    padding = tuple(zip(before, [max(side, 0) for side in after], strict=True))
    extra = tuple(max(-side, 0) for side in after)
    options = call.stride, padding, extra, None, call.dilation, call.transposed, "NCDHW", "zeros"
    return lambda: eager_convolve(x, weight, bias, *options, None, None)


def _report(use: Use, count: int) -> CallReport:
    call = use.call
    *leaves, dy, state = _draw(call, use.has_bias)
    trained = [
        leaf.requires_grad_() for leaf, on in zip(leaves, use.mask or (), strict=False) if on
    ]
    x, weight, bias = leaves
    options: tuple[Any, ...] = *call.geometry[:4], call.padding_mode, state
    sides = (
        _ours(call, x, weight, bias, state),
        lambda: fallback.conv(x, weight, bias, x.shape[1], *options),
    )

    def seconds(forward: Callable[[], Tensor], mask: Mask) -> float:
        y = forward()
        work: Work = forward
        if mask is not None:
            work = lambda: torch.autograd.grad(y, trained, dy, retain_graph=True)  # noqa: E731
            work()
        return wall_seconds(work, call.device, CALL_SECONDS)

    def times(mask: Mask) -> PassTimes:
        ours, pytorch = (seconds(forward, mask) for forward in sides)
        taken = not use.routed or reason_to_leave(call, mask is None) is None
        return PassTimes(str(call.plan(mask)), ours, pytorch, taken)

    passes = times(None), None if use.mask is None else times(use.mask)
    sliced = _sliced(call)
    error = _error(sliced, use.has_bias)
    return CallReport(str(call), count, *passes, error, BOUNDS[call.dtype], sliced != call)


def _show(text: str) -> None:
    print(f"dwconv3d.compare: {text}", file=sys.stderr, flush=True)


def _as_left(report: CallReport) -> CallReport:
    passes = {name: replace(times, taken=False) for name, times in report.passes.items()}
    return replace(report, forward=passes["forward"], backward=passes.get("backward"))


def compare(module: Callable[..., Any], *example_inputs: Any, **keyword_inputs: Any) -> Comparison:
    """Measures what dwconv3d gains on a model or callable, converted or not, on its own device.

    Each distinct depthwise call is timed beside PyTorch's and checked against float64; then the
    whole forward and backward pass is timed both ways, compiled if the model is. An enclosing
    `torch.autocast` or `torch.no_grad` holds. It works on copies of `module` and of the inputs.
    Progress goes to stderr.
    """
    require_callable(module)
    if isinstance(module, nn.Module) and not (example_inputs or keyword_inputs):
        raise TypeError("dwconv3d: compare needs example inputs to run the module on")
    with dry_run(), switch.forced(False):
        subject = Subject(module, example_inputs, keyword_inputs)
        if any(map(is_lazy, subject.tensors)):
            raise ArgumentError("dwconv3d: the module has lazy parameters; run it once first")
        step = Step(subject)
        uses, reports = step.uses(), []
        for index, (use, count) in enumerate(uses.items(), 1):
            _show(f"[{index}/{len(uses) + 1}] {use.call}")
            with without_autocast(use.call.device):
                reports.append(_report(use, count))

        _show(f"[{len(uses) + 1}/{len(uses) + 1}] the whole step")
        # A call that is left with one channel is a dense one, which is not counted.
        expected = sum(
            report.count
            for use, report in zip(uses, reports, strict=True)
            if use.routed and (report.forward.taken or use.call.input_shape[1] > 1)
        )
        if (met := step.routed_calls()) == 0:
            reports = [
                _as_left(r) if use.routed else r for use, r in zip(uses, reports, strict=True)
            ]
        return Comparison(dict(versions()), reports, *step.seconds(), max(expected - met, 0))
