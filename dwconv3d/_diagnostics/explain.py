"""Says which kernel each of a model's convolutions runs on, or why none."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _backends, _internals, _ops, _routing
from .._calls import Call, Mask, reason_to_leave
from .._convert import OURS, Layer, require_module, skip_reason
from .dry_run import depthwise_call, dry_run

_OTHER_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


def _describe_call(call: Call, has_bias: bool, stock: bool) -> str:
    layout = "NDHWC" if call.channels_last else "NCDHW"
    text = f"{call.input_shape} {_ops.dtype_name(call.dtype)} {layout} on {call.device}"
    if call.device.type == "meta":
        return f"{text}: no kernel runs on the meta device"
    if stock:
        enabled = _routing.is_enabled()
        text += ", through dwconv3d.enable()" if enabled else "; dwconv3d.enable() would give it"

    def kernel(mask: Mask) -> str:
        if stock and (reason := reason_to_leave(call)) is not None:
            return f"left alone, as {reason}"
        plan = call.plan(mask)
        refusals = (f"      not {family}, as {why}" for family, why in plan.refusals.items())
        return "\n".join([str(plan), *refusals])

    return f"{text}\n    forward:  {kernel(None)}\n    backward: {kernel((True, True, has_bias))}"


class _Recorder(TorchFunctionMode):
    """Notes each distinct convolution call under the innermost module that is running."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.running = [root]
        self.notes: dict[nn.Module, dict[str, None]] = {}

    def enter(self, module: nn.Module, *_: object) -> None:
        self.running.append(module)

    def leave(self, *_: object) -> None:
        self.running.pop()

    def note(self, text: str) -> None:
        self.notes.setdefault(self.running[-1], {})[text] = None

    def observe(self, operator: Any, arguments: Sequence[Any]) -> None:
        if (call := depthwise_call(operator, arguments)) is not None:
            self.note(_describe_call(call, arguments[2] is not None, operator is not _ops.conv))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_stock = func in (torch.conv3d, torch.conv_transpose3d) and len(args) >= 3
        if is_stock and (reason := _backends.fallback_reason(*args[:3])) is not None:
            self.note(f"falls back to torch.nn.functional: {reason}")
        return result


def _record(model: nn.Module, inputs: Sequence[Any]) -> dict[nn.Module, dict[str, None]]:
    recorder = _Recorder(model)
    with torch.no_grad(), dry_run(model), ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(recorder.enter))
                hooks.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        with recorder, _internals.watching(recorder.observe):
            model(*inputs)
    return recorder.notes


def _verdicts(module: nn.Module, notes: Sequence[str], ran: bool) -> Sequence[str]:
    if isinstance(module, OURS):
        return notes or [
            "did not run on these inputs" if ran else "give example inputs to see its kernels"
        ]
    if isinstance(module, Layer):
        reason = skip_reason(module)
        if reason is None:
            verdict = "stock PyTorch; dwconv3d.convert would switch it"
        else:
            verdict = f"stock PyTorch, skipped because {reason}"
        return notes if notes and _routing.is_enabled() else [verdict, *notes]
    if isinstance(module, _OTHER_CONVOLUTIONS):
        return ["stock PyTorch, skipped because it is not three-dimensional"]
    return notes


def explain(module: nn.Module, *example_inputs: Any) -> str:
    """Lists each convolution of `module`, layer or function, with its kernels, or why it has none.

    It runs `module` once on `example_inputs`, without gradients, and leaves its buffers and the
    random generator as they were. The wording is for people, and may change.
    """
    require_module("module", module)
    notes = _record(module, example_inputs) if example_inputs else {}
    lines = [
        f"{name or '(root)'} [{type(layer).__name__}]: {verdict}"
        for name, layer in module.named_modules()
        for verdict in _verdicts(layer, list(notes.get(layer, ())), bool(example_inputs))
    ]
    return "\n".join(lines) or "no convolutions"
