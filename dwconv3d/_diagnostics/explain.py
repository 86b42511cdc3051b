"""Says which kernels a model's convolutions run on, or why none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._convert import OURS, Layer, skip_reason
from .._operators import backends, ops
from .._routing import switch
from .._routing.calls import Call, Mask, reason_to_leave
from .dry_run import Subject, depthwise_call, dry_run, require_callable

_OTHER_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


class _Note(NamedTuple):
    """Of one distinct call."""

    fate: str  # for the summary
    text: str


def _kernels(call: Call, mask: Mask, is_routed: bool) -> str:
    if is_routed and (reason := reason_to_leave(call, mask is None)) is not None:
        return f"left alone, as {reason}"
    plan = call.plan(mask)
    refusals = "; ".join(f"not {family}, as {why}" for family, why in plan.refusals.items())
    return f"{plan} ({refusals})" if refusals else str(plan)


def _describe(call: Call, has_bias: bool, is_routed: bool) -> _Note:
    text = f"{call} on {call.device}"
    if call.device.type == "meta":
        return _Note("on the meta device", f"{text}: no kernel runs on the meta device")
    fate = "on our kernels"
    if is_routed and reason_to_leave(call, False) is not None:
        fate = "left to PyTorch"
    elif is_routed and not switch.is_enabled():
        fate, text = "on PyTorch's until enable()", f"{text}; dwconv3d.enable() would give it"
    elif is_routed:
        text += ", through dwconv3d.enable()"
    forward, backward = (_kernels(call, mask, is_routed) for mask in (None, (True, True, has_bias)))
    return _Note(fate, f"{text} | forward: {forward} | backward: {backward}")


class _Recorder(TorchFunctionMode):
    """Notes each depthwise call, with the innermost module that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module | None] = [None]
        self.callers: defaultdict[_Note, list[nn.Module | None]] = defaultdict(list)

    def enter(self, module: nn.Module, *_: object) -> None:
        self.running.append(module)

    def leave(self, *_: object) -> None:
        self.running.pop()

    def observe(self, operator: Any, arguments: Sequence[Any], _: Any) -> None:
        if (call := depthwise_call(operator, arguments)) is not None:
            note = _describe(call, arguments[2] is not None, operator not in ops.CONVS)
            self.callers[note].append(self.running[-1])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_depthwise(func, args, result) and (reason := backends.fallback_reason(*args[:3])):
            note = _Note("left to PyTorch", f"falls back to torch.nn.functional: {reason}")
            self.callers[note].append(self.running[-1])
        return result


def _is_depthwise(function: Callable[..., Any], arguments: Sequence[Any], output: Any) -> bool:
    if function not in (torch.conv3d, torch.conv_transpose3d) or len(arguments) < 3:
        return False
    input, weight = arguments[:2]
    per_group = 1 if function is torch.conv3d else output.shape[-4] / input.shape[-4]
    return bool(weight.shape[1] == per_group)


def _names(model: object, modules: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Those that a callable reaches go by the classes of their outermost modules."""
    roots = [(model, "")] if isinstance(model, nn.Module) else []
    inner = {child for module in modules for child in module.children()}
    roots += [(module, type(module).__name__) for module in modules if module not in inner]
    names: dict[nn.Module, str] = {}
    for root, prefix in roots:
        for name, module in root.named_modules(prefix=prefix):
            names.setdefault(module, f"{name or '(root)'} [{type(module).__name__}]")
    return names


def _verdict(module: nn.Module, has_called: bool, ran: bool) -> str | None:
    """What its calls' own lines do not say of a layer."""
    if isinstance(module, OURS) and not has_called:
        return "did not run on these inputs" if ran else "give example inputs to see its kernels"
    if isinstance(module, _OTHER_CONVOLUTIONS):
        return "PyTorch, skipped because it is not three-dimensional"
    if not isinstance(module, Layer) or isinstance(module, OURS):
        return None
    if has_called and switch.is_enabled():
        return None
    if (reason := skip_reason(module)) is not None:
        return f"PyTorch, skipped because {reason}"
    return "PyTorch; dwconv3d.convert would switch it"


def _line(names: Sequence[str], text: str) -> str:
    others = len(set(names)) - 1
    return f"{len(names):>3}x {names[0]}{f' and {others} more' * (others > 0)}: {text}"


def _report(names: dict[nn.Module, str], recorder: _Recorder | None) -> str:
    callers = recorder.callers if recorder else {}
    fates: Counter[str] = Counter()
    lines = []
    for note, modules in callers.items():
        fates[note.fate] += len(modules)
        lines.append(_line([names.get(m, "(root)") if m else "(root)" for m in modules], note.text))

    # Layers share a line if their verdicts differ only in the figures after a colon.
    called = {module for modules in callers.values() for module in modules}
    groups: dict[str, tuple[str, list[str]]] = {}
    for module, name in names.items():
        if (verdict := _verdict(module, module in called, recorder is not None)) is not None:
            groups.setdefault(verdict.partition(":")[0], (verdict, []))[1].append(name)
    lines += [_line(layers, verdict) for verdict, layers in groups.values()]

    if recorder is None:
        count = sum(len(layers) for _, layers in groups.values())
        summary = f"Convolution layers: {count}. None was run."
    else:
        shares = "".join(f"; {count} {fate}" for fate, count in fates.items())
        summary = f"Depthwise 3D calls: {fates.total()}, of which {len(callers)} distinct{shares}."
    return "\n".join([summary, *lines]) if lines else "no convolutions"


def explain(module: Callable[..., Any], *example_inputs: Any, **keyword_inputs: Any) -> str:
    """Says which kernels each distinct depthwise call of a model or callable gets, or why none.

    It runs a copy of `module` once on copies of the inputs. A model runs without gradients, and
    without inputs is only listed. The wording is for people, and may change.
    """
    require_callable(module)
    if isinstance(module, nn.Module) and not (example_inputs or keyword_inputs):
        return _report(_names(module, []), None)
    recorder = _Recorder()
    may_train = torch.is_grad_enabled() and not isinstance(module, nn.Module)
    with torch.set_grad_enabled(may_train), dry_run():
        subject = Subject(module, example_inputs, keyword_inputs)
        names, forward = _names(subject.model, subject.modules), subject.prepared()
        for each in names:
            if not isinstance(each, torch.jit.ScriptModule):  # which takes no hooks
                each.register_forward_pre_hook(recorder.enter)
                each.register_forward_hook(recorder.leave, always_call=True)
        with recorder, subject.watched(recorder.observe):
            forward()
    return _report(names, recorder)
