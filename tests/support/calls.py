"""Runs a case through the operators or through autograd, and checks it against the oracle."""

import torch

import dwconv3d
from dwconv3d._operators.geometry import PADDING_MODES
from tests.support.memory import poisoned_allocations
from tests.support.operands import dense_strides, draw, integers, place_all
from tests.support.oracle import Results, assert_close, assert_exact, assert_results, oracle

ALL = (True, True, True)


def forward(case, operands, channels_last):
    x, weight, bias, _, state = operands
    if case.padding_mode:
        return torch.ops.dwconv3d.padded_conv(x, weight, bias, *case.geometry(channels_last), state)
    return torch.ops.dwconv3d.conv(x, weight, bias, *case.geometry(channels_last))


def backward(case, operands, channels_last, mask=ALL):
    x, weight, _, dy, _ = operands
    name = "padded_conv_backward" if case.padding_mode else "conv_backward"
    return getattr(torch.ops.dwconv3d, name)(
        dy,
        x if mask[1] else None,
        weight,
        case.multiplier,
        list(case.shape[2:]),
        *case.geometry(channels_last),
        *mask,
    )


def run(case, operands, channels_last, mask=ALL):
    """Both operators, with the checks that need no oracle: presence, dtypes and strides."""
    with poisoned_allocations(operands.x.device):
        results = Results(
            forward(case, operands, channels_last), *backward(case, operands, channels_last, mask)
        )
    assert tuple(gradient is not None for gradient in results[1:]) == tuple(mask)
    sources = Results(y=operands.x, dx=operands.x, dw=operands.weight, db=operands.weight)
    for name, result, source in zip(Results._fields, results, sources, strict=True):
        if result is not None:
            assert (result.dtype, result.device) == (source.dtype, source.device), name
            if name in ("y", "dx"):
                assert result.stride() == dense_strides(result.shape, channels_last), name
    return results


def check(
    device,
    case,
    dtype,
    channels_last,
    values=integers,
    mask=ALL,
    parameter_dtype=None,
    placements=("dense",) * 4,
    seed=0,
):
    """Integer values must give exact results; others, results within their dtype's bound."""
    operands = draw(case, dtype, values, parameter_dtype, seed)
    placed = place_all(operands, device, channels_last, placements)
    results = run(case, placed, channels_last, mask)
    compare = assert_exact if values is integers else assert_close
    assert_results(results, oracle(case, operands), compare)
    for name, after, before in zip(operands._fields, placed, operands, strict=True):
        if before is not None:
            assert_exact(f"{name} after the calls", after, before)


def differentiable_forward(case, x, weight, bias):
    """The public function for a case."""
    options = {"stride": case.stride, "dilation": case.dilation}
    if case.padding_mode:
        options["padding_mode"] = PADDING_MODES[case.padding_mode[0]]
    if not case.transposed:
        return dwconv3d.depthwise_conv3d(x, weight, bias, padding=case.padding, **options)
    return dwconv3d.depthwise_conv_transpose3d(
        x,
        weight,
        bias,
        padding=[(before, max(after, 0)) for before, after in case.padding],
        output_padding=[max(-after, 0) for _, after in case.padding],
        **options,
    )


def train_step(case, operands, mask=ALL):
    """Forward and backward through autograd, where only the tensors in `mask` are trained."""
    leaves = [
        None if tensor is None else tensor.detach().requires_grad_(needed)
        for tensor, needed in zip(operands[:3], mask, strict=True)
    ]
    y = differentiable_forward(case, *leaves)
    y.backward(operands.dy)
    return Results(y.detach(), *(None if leaf is None else leaf.grad for leaf in leaves))
