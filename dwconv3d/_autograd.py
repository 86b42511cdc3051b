"""Derivatives of both operators, in reverse and forward mode, to any order.

Both are bilinear, so each derivative is a call of one of the two. The functions here are the
operators' own autograd kernels, which is why they also serve compiled, exported and traced graphs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._operators import fallback, internals, ops
from ._operators.geometry import Ints
from ._operators.internals import below_autograd, in_dual_level, nothing_intercepts, primal
from ._operators.ops import (
    Gradients,
    conv_options,
    is_padded,
    raw_conv,
    raw_conv_backward,
    raw_padded_conv,
    raw_padded_conv_backward,
)

# The caller's reverse and forward grad modes. They are given only under torch.func, where the
# levels below this one must see them, and autograd.Function turns both off.
GradModes = tuple[bool, bool] | None

# Asking the engine whether it wants dw can take 15 us, which only a larger layer wins back.
_PRUNED_FROM_CPU = 1 << 16
_PRUNED_FROM_CUDA = 1 << 24


def launch(operator: Callable[..., Any], modes: GradModes, *arguments: Any) -> Any:
    """Runs an operator's kernel, below autograd and autocast."""
    try:
        with below_autograd():
            if modes is None:
                return operator(*arguments)
            with torch.set_grad_enabled(modes[0]), internals.set_forward_grad(modes[1]):
                return operator(*arguments)
    except RuntimeError as error:
        # The stable ABI carries an exception's text but not its type.
        if type(error) is RuntimeError and "CUDA out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _output_change(
    primals: Sequence[Tensor | None],
    changes: Sequence[Tensor | None],
    geometry: Sequence[Any],
    shape: Ints,
    dtype: torch.dtype,
    state: Tensor | None = None,
    d_state: Tensor | None = None,
) -> Tensor | None:
    """The change of y, of this shape and dtype, for changes of input, weight and bias."""
    input, weight = primals
    d_input, d_weight, d_bias = changes
    if d_input is None and d_state is not None and input is not None:
        d_input = torch.zeros_like(input)
    total = None
    with internals.below_autocast():
        for past, x, w in ((d_state, d_input, weight), (state, input, d_weight)):
            if x is not None and w is not None:
                total = _add(total, ops.any_conv(x, w, d_bias, *conv_options(geometry, past)))
                d_bias = None
    return total if d_bias is None else d_bias.to(dtype).view(-1, 1, 1, 1).expand(shape)


def _stand_in(like: Tensor, shape: Ints, strides: Ints, dtype: torch.dtype) -> Tensor:
    """Takes the place of a weight whose values are not read, and which was therefore not saved."""
    return like.new_empty_strided(shape, strides, dtype=dtype)


def kept(*needed: bool) -> Sequence[bool]:
    """Which tensors to save. A checkpoint's second run must save the same ones as its first, though
    `requires_grad` may have changed in between."""
    return [True] * len(needed) if internals.may_be_checkpointed() else needed


def _save(ctx: Any, tensors: Sequence[Tensor | None], needed: Sequence[bool]) -> None:
    keeps = kept(*needed)
    ctx.save_for_backward(*[t if keep else None for t, keep in zip(tensors, keeps, strict=True)])


def needs_snapshot(tensor: Tensor) -> bool:
    """Whether a padded call's dw needs a copy of its input or state.

    After PyTorch's padded copy, a program may change the original in place. Autograd would raise an
    error here, but not through saved-tensor hooks; and it refuses to save an inference tensor.
    """
    is_protected = tensor.is_leaf and tensor.requires_grad
    return tensor.is_inference() or (internals.may_hook_saved_tensors() and not is_protected)


def _with_snapshots(input: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    if not (is_padded(rest[1:]) and weight.requires_grad and torch.is_grad_enabled()):
        return input, weight, *rest
    x, state = (t.clone() if t is not None and needs_snapshot(t) else t for t in (input, rest[-1]))
    return x, weight, *rest[:-1], state


def _wanted(ctx: Any, grad_output: Tensor) -> Sequence[bool]:
    """The gradients to compute: `torch.autograd.grad(y, x)` has no use for a trainable weight's."""
    need_input, need_weight, need_bias = mask = ctx.needs_input_grad[:3]
    large = grad_output.numel() >= (_PRUNED_FROM_CUDA if grad_output.is_cuda else _PRUNED_FROM_CPU)
    if large and need_input and need_weight and not internals.engine_wants(ctx, 1):
        return True, False, need_bias and internals.engine_wants(ctx, 2)
    return mask


def _state_gradients(
    run: Callable[..., Gradients], arguments: Sequence[Any], state: Tensor | None, need_state: bool
) -> tuple[Tensor | None, ...]:
    """dx, dw, db and the state's gradient, given the backward operator's arguments for the input.

    y is the sum of two convolutions: of the input after zeros, and of the state before zeros.
    """
    dy, input, weight, multiplier, size, stride, padding, *options = arguments
    need_weight = options[-2]
    # The two parts of dw are added before they are rounded.
    wide = weight.float() if need_weight and weight.dtype in ops.HALF_DTYPES else weight
    dx, dw, db = run(dy, input, wide, *arguments[3:])
    geometry = (padding[0], *size[1:]), stride, (0, size[0], *padding[2:]), *options[:-3]
    d_state, more, _ = run(dy, state, wide, multiplier, *geometry, need_state, need_weight, False)
    dw = _add(dw, more)
    return dx, None if dw is None else dw.to(weight.dtype), db, d_state


def _launch_conv(*arguments: Any, modes: GradModes = None) -> Tensor:
    return launch(raw_padded_conv if is_padded(arguments[3:]) else raw_conv, modes, *arguments)


def _launch_backward(*arguments: Any, modes: GradModes = None) -> Gradients:
    padded = is_padded(arguments[5:-3])
    return launch(raw_padded_conv_backward if padded else raw_conv_backward, modes, *arguments)


class DepthwiseConv3dFunction(torch.autograd.Function):
    """The differentiable depthwise convolution behind the package's functions and modules.

    ``apply(input, weight, bias, stride, padding, dilation, transposed, channels_last)`` takes its
    arguments by position and in full, and never falls back to `torch.nn.functional`.

    Args:
        input: shape ``(N, C, D, H, W)``, with any strides.
        weight: shape ``(C * m, 1, kD, kH, kW)``, or ``(C, m, kD, kH, kW)`` if transposed. It has
            the input's dtype, or float32 beside a 16-bit input.
        bias: shape ``(C * m,)`` with the weight's dtype, or None.
        stride: three ints.
        padding: six ints: before and after for D, then H, then W. A transposed convolution crops
            by them, and a negative ``after`` extends its output.
        dilation: three ints.
        transposed: whether this is a transposed convolution.
        channels_last: whether the output and the input's gradient are ``channels_last_3d``.
    """

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        # The dispatcher arrives back here, after autocast, tracers and transforms had their turn.
        return ops.conv(*arguments)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        transposed: bool,
        channels_last: bool,
        modes: GradModes = None,
        *padded: Any,
    ) -> Tensor:
        options = (stride, padding, dilation, transposed, channels_last, *padded)
        output = _launch_conv(input, weight, bias, *options, modes=modes)
        state = padded[1] if padded and padded[1] is not None and padding[0] > 0 else None
        needs = ctx.needs_input_grad
        ctx.geometry, ctx.has_state = options[:6], state is not None
        keeps_weight = needs[0] or (ctx.has_state and needs[10])
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(input, weight, state, output)
        _save(ctx, (input, weight, state), (needs[1], keeps_weight, needs[1]))
        ctx.input_shape = input.shape
        if not keeps_weight:
            ctx.weight_description = (weight.shape, weight.stride(), weight.dtype)
        return output

    @staticmethod
    @internals.left_uncompiled
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (dy,) = grads
        if dy is None:
            return (None,) * 11
        input, weight, state = ctx.saved_tensors
        if weight is None:
            weight = _stand_in(dy, *ctx.weight_description)
        _, channels, *size = ctx.input_shape
        eager = not is_dynamo_compiling() and nothing_intercepts()
        mask = _wanted(ctx, dy) if eager else ctx.needs_input_grad[:3]
        arguments = (dy, input, weight, dy.shape[1] // channels, size, *ctx.geometry, *mask)
        is_direct = eager and not torch.is_grad_enabled() and not in_dual_level()
        run: Callable[..., Gradients] = _launch_backward if is_direct else ops.any_backward
        if not ctx.has_state or not (mask[1] or ctx.needs_input_grad[10]):
            return (*run(*arguments), *(None,) * 8)
        *gradients, d_state = _state_gradients(run, arguments, state, ctx.needs_input_grad[10])
        return (*gradients, *(None,) * 7, d_state)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        input, weight, state, output = ctx.saved_tensors
        # Forward mode is off in here, which would silently zero the tangents of an outer jvp.
        with internals.set_forward_grad(True):
            primals = primal(input), primal(weight)
            past = () if state is None else (primal(state), tangents[10])
            return _output_change(
                primals, tangents[:3], ctx.geometry, output.shape, output.dtype, *past
            )


class DepthwiseConv3dGradients(torch.autograd.Function):
    """dx is bilinear in (dy, weight), dw in (dy, input), and db is linear in dy."""

    @staticmethod
    def forward(
        ctx: Any, dy: Tensor, input: Tensor | None, weight: Tensor, *rest: Any
    ) -> Gradients:
        *options, modes = rest
        ctx.sizes, ctx.geometry, ctx.mask = options[:2], options[2:-3], options[-3:]
        gradients = _launch_backward(dy, input, weight, *options, modes=modes)
        has_dx, has_dw, _ = ctx.mask
        need_dy, need_input, need_weight = ctx.needs_input_grad[:3]
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(dy, input, weight, *gradients)
        keeps_dy = (need_input and has_dw) or (need_weight and has_dx)
        _save(ctx, (dy, input, weight), (keeps_dy, need_dy and has_dw, need_dy and has_dx))
        ctx.output_description = (dy.shape, dy.dtype)
        ctx.weight_description = (weight.shape, weight.stride(), weight.dtype)
        return gradients

    @staticmethod
    @internals.left_uncompiled
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        dy, input, weight = ctx.saved_tensors
        of_dx, of_dw, _ = grads
        need_dy, need_input, need_weight = ctx.needs_input_grad[:3]
        mask = (need_input and of_dw is not None, need_weight and of_dx is not None, False)
        grad_dy = grad_input = grad_weight = None
        if need_dy:
            grad_dy = _output_change((input, weight), grads, ctx.geometry, *ctx.output_description)
        if any(mask):
            taps = of_dw if mask[0] else _stand_in(dy, *ctx.weight_description)
            options = (*ctx.sizes, *ctx.geometry, *mask)
            grad_input, grad_weight, _ = ops.any_backward(dy, of_dx, taps, *options)
        return (grad_dy, grad_input, grad_weight, *(None,) * 12)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        d_dy, d_input, d_weight = tangents[:3]
        operands, results = ctx.saved_tensors[:3], ctx.saved_tensors[3:]
        options = (*ctx.sizes, *ctx.geometry)
        mask = (ctx.mask[0] and d_weight is not None, ctx.mask[1] and d_input is not None, False)
        with internals.set_forward_grad(True):
            dy, input, weight = (None if tensor is None else primal(tensor) for tensor in operands)
            first: Gradients = (None, None, None)
            second = first
            if d_dy is not None:
                first = ops.any_backward(d_dy, input, weight, *options, *ctx.mask)
            if any(mask):
                taps = d_weight if mask[0] else weight
                second = ops.any_backward(dy, d_input, taps, *options, *mask)
            # Every tensor result needs a tangent.
            return tuple(
                torch.zeros_like(result) if change is None and result is not None else change
                for change, result in zip(map(_add, first, second), results, strict=True)
            )


def _autograd_kernel(function: type[torch.autograd.Function], modes_at: int) -> Callable[..., Any]:
    apply, apply_to_level = internals.raw_apply(function), internals.single_level_apply(function)

    @internals.left_uncompiled
    def kernel(*arguments: Any) -> Any:
        if not internals.in_transform(arguments):
            return apply(*arguments[:modes_at], None, *arguments[modes_at:])
        modes = torch.is_grad_enabled(), internals.forward_grad_enabled()
        return apply_to_level(*arguments[:modes_at], modes, *arguments[modes_at:])

    return kernel


_apply_conv = internals.raw_apply(DepthwiseConv3dFunction)
_record_conv = _autograd_kernel(DepthwiseConv3dFunction, 8)


@internals.left_uncompiled
def _conv_kernel(*arguments: Any) -> Tensor:
    # The exporter may be retracing a graph that holds our operator.
    if fallback.is_forced or internals.exporting_onnx():
        return fallback.conv_like_operator(*arguments)
    return _record_conv(*_with_snapshots(*arguments))


for _conv, _backward in zip(ops.CONVS, ops.BACKWARDS, strict=True):
    ops.library.impl(_conv, _conv_kernel, "Autograd")
    ops.library.impl(_backward, _autograd_kernel(DepthwiseConv3dGradients, 14), "Autograd")


@internals.left_uncompiled
def eager_conv(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`ops.any_conv` for plain tensors when nothing intercepts, without its Python kernel."""
    if not (torch.is_grad_enabled() or in_dual_level()) or torch.is_inference_mode_enabled():
        return _launch_conv(input, weight, bias, *options)
    alive = internals.unwrap_if_dead
    arguments = _with_snapshots(
        alive(input), alive(weight), bias if bias is None else alive(bias), *options
    )
    return _apply_conv(*arguments[:8], None, *arguments[8:])
