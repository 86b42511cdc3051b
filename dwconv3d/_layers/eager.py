"""The way in for eager calls, which the eager module repeats without Python where it is built."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _autograd
from .._operators import autocast, backends, fallback, internals
from . import steps


class Recipe(NamedTuple):
    """What `convolve` does. It may depend only on the facts in csrc/binding/eager/layer.h."""

    batched: bool
    ndhwc: bool
    dtypes: Sequence[torch.dtype]  # of input, weight and bias
    copies_input: bool  # unless it is a leaf that requires a gradient
    copies_weight: bool
    geometry: Sequence[Any]  # and with a padding mode, None for the state
    is_recorded: bool  # by autograd
    keeps_input: bool
    keeps_weight: bool


@internals.left_uncompiled
def recipe_for(
    tensors: Sequence[Any], requires_grad: Sequence[bool], options: Sequence[Any]
) -> Recipe | None:
    """For input, weight and bias, which are detached. None leaves the call to `convolve`."""
    input, weight, bias = tensors
    if backends.fallback_reason(input, weight, bias) is not None:
        return None
    posed = steps.pose(input, weight, *options)
    operands = steps.operands(posed.input, weight, bias)
    recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    needs = [recording and flag for flag in requires_grad]
    return Recipe(
        posed.batched,
        posed.ndhwc,
        [tensor.dtype for tensor in operands if tensor is not None],
        bool(posed.padding_mode) and needs[1] and _autograd.needs_snapshot(input),
        autocast.needs_copy(weight, operands[0].dtype, operands[1].dtype, needs[0]),
        posed.options(weight),
        any(needs),
        *_autograd.kept(needs[1], needs[0]),
    )


def shortcut(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Equals `convolve` with every argument given by position."""
    if backends.eager is not None:
        return backends.eager.Shortcut(convolve, recipe_for)

    def through_python(*arguments: Any) -> Tensor:
        backends.warn_of_slow_calls()
        return convolve(*arguments)

    return through_python


def force_pytorch(on: bool) -> None:
    """For `compare`: makes our layers and functions call PyTorch's, on every thread."""
    fallback.is_forced = on
    if backends.eager is not None:
        backends.eager.Shortcut.is_paused = on
