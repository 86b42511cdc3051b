"""vmap rules. The mapped axis joins the batch where that is enough, and the channels otherwise."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators import internals, ops
from .._operators.ops import Gradients


def _fold(tensor: Tensor | None, mapped: int | None, size: int, into: int) -> Tensor | None:
    """Merges the mapped axis into axis `into`, as its slower half; repeats an unmapped tensor."""
    if tensor is None:
        return None
    if mapped is None:
        tensor, mapped = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(mapped, into).flatten(into, into + 1)


def _unfold(tensor: Tensor | None, size: int, axis: int) -> Tensor | None:
    return None if tensor is None else tensor.unflatten(axis, (size, tensor.shape[axis] // size))


def _over_nothing(operator: Any, axes: Sequence[Any], *arguments: Any) -> Any:
    """For an empty mapped axis: one example of zeros gives the shapes, and keeps the graph."""
    examples = [
        a.sum(axis) if isinstance(axis, int) else a for a, axis in zip(arguments, axes, strict=True)
    ]
    results = operator(*examples)
    if isinstance(results, Tensor):
        return results[None][:0], 0
    empty = tuple(None if result is None else result[None][:0] for result in results)
    return empty, tuple(None if result is None else 0 for result in results)


@internals.left_uncompiled
def _conv(
    info: Any,
    axes: Sequence[Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> tuple[Tensor | None, int]:
    size = info.batch_size
    if size == 0:
        return _over_nothing(ops.any_conv, axes, input, weight, bias, *options)
    into = 0 if axes[1] is None and axes[2] is None else 1
    parameters = (
        (_fold(weight, axes[1], size, 0), _fold(bias, axes[2], size, 0)) if into else (weight, bias)
    )
    if ops.is_padded(options):
        options = (*options[:6], _fold(options[6], axes[9], size, into))
    output = ops.any_conv(_fold(input, axes[0], size, into), *parameters, *options)
    return _unfold(output, size, into), into


@internals.left_uncompiled
def _conv_backward(
    info: Any, axes: Sequence[Any], dy: Tensor, input: Tensor | None, weight: Tensor, *options: Any
) -> tuple[Gradients, tuple[int | None, ...]]:
    size = info.batch_size
    if size == 0:
        return _over_nothing(ops.any_backward, axes, dy, input, weight, *options)
    _, need_weight, need_bias = options[-3:]
    into = 1 if axes[2] is not None or need_weight or need_bias else 0
    dx, dw, db = ops.any_backward(
        _fold(dy, axes[0], size, into),
        _fold(input, axes[1], size, into) if need_weight else None,
        _fold(weight, axes[2], size, 0) if into else weight,
        *options,
    )
    results = _unfold(dx, size, into), _unfold(dw, size, 0), _unfold(db, size, 0)
    return results, tuple(
        None if result is None else axis for result, axis in zip(results, (into, 0, 0), strict=True)
    )


for _operator, _backward in zip(ops.CONVS, ops.BACKWARDS, strict=True):
    torch.library.register_vmap(_operator, _conv, lib=ops.library)
    torch.library.register_vmap(_backward, _conv_backward, lib=ops.library)
