"""The right answers, from torch.nn.functional in float64, and comparisons with them."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

# On the relative L2 error, as docs/api.md promises.
BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}


class Results(NamedTuple):
    y: torch.Tensor
    dx: torch.Tensor | None
    dw: torch.Tensor | None
    db: torch.Tensor | None


def with_padding(case, x, state):
    """By each element's index, in NumPy's words for the modes."""
    for axis, (sides, code) in enumerate(zip(case.padding, case.padding_mode, strict=True), 2):
        if code == 0:
            x = (
                F.pad(x, (0, 0) * (4 - axis) + tuple(sides))
                if axis > 2 or state is None
                else torch.cat([state, x], 2)
            )
        else:
            mode = ("edge", "reflect", "wrap")[code - 1]
            x = x.index_select(
                axis, torch.from_numpy(np.pad(np.arange(x.shape[axis]), sides, mode))
            )
    return x


def pytorch_forward(case, x, weight, state=None):
    """PyTorch takes the zeros that both ends share; the rest is a pad or a slice."""
    if case.padding_mode:
        return F.conv3d(
            with_padding(case, x, state), weight, None, case.stride, 0, case.dilation, case.channels
        )
    shared = [max(min(pair), 0) for pair in case.padding]
    rest = [(b - s, a - s) for (b, a), s in zip(case.padding, shared, strict=True)]
    options = {"stride": case.stride, "dilation": case.dilation, "groups": case.shape[1]}
    if not case.transposed:
        padded = F.pad(x, [side for pair in reversed(rest) for side in pair])
        return F.conv3d(padded, weight, padding=shared, **options)
    y = F.conv_transpose3d(x, weight, **options)
    y = F.pad(y, [side for _, after in reversed(case.padding) for side in (0, max(-after, 0))])
    for axis, (before, _) in enumerate(case.padding, start=2):
        y = y.narrow(axis, before, case.output_shape[axis])
    return y


def oracle(case, operands):
    """Float32 parameters beside a 16-bit input count as rounded to the input's type.

    As in the operators, a state counts only for y.
    """
    x, weight, bias, dy, state = operands.map(
        lambda tensor: tensor.detach().to("cpu", operands.x.dtype).double().contiguous()
    )
    x, weight = x.requires_grad_(), weight.requires_grad_()
    with torch.enable_grad():
        y = pytorch_forward(case, x, weight)
    dx, dw = torch.autograd.grad(y, (x, weight), dy)
    if state is not None:
        y = pytorch_forward(case, x, weight, state)
    y = y.detach() if bias is None else y.detach() + bias.view(-1, 1, 1, 1)
    return Results(y, dx, dw, dy.sum((0, 2, 3, 4)))


def describe_worst(actual, expected):
    error = (actual - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    error = error.masked_fill(actual == expected, 0)
    where = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape))
    return (
        f"worst at {where} of {tuple(actual.shape)}: "
        f"got {actual[where].item()!r}, expected {expected[where].item()!r}"
    )


def assert_close(name, actual, expected):
    """Holds `actual` to the bound of its own dtype."""
    assert actual.shape == expected.shape, f"{name} has the wrong shape"
    bound = BOUNDS[actual.dtype]
    actual = actual.detach().cpu().double()
    error, scale = (actual - expected).norm(), expected.norm()
    if not error <= bound * scale:
        raise AssertionError(
            f"{name}: relative L2 error {error / scale:.3g} is above {bound}; "
            + describe_worst(actual, expected)
        )


def assert_exact(name, actual, expected):
    """`actual` must be `expected` rounded once."""
    assert actual.shape == expected.shape, f"{name} has the wrong shape"
    actual, expected = actual.detach().cpu(), expected.detach().to("cpu", actual.dtype)
    if not torch.equal(actual, expected):
        raise AssertionError(
            f"{name}: {int((actual != expected).sum())} of {actual.numel()} elements differ; "
            + describe_worst(actual.double(), expected.double())
        )


def assert_results(actual, expected, compare=assert_exact):
    """Compares the results that are present."""
    for name, ours, right in zip(Results._fields, actual, expected, strict=True):
        if ours is not None:
            compare(name, ours, right)
