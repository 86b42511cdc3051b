"""The same function or model twice, ours and stock, and ways to compare the two."""

import contextlib
import copy
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dwconv3d
from tests.support.calls import differentiable_forward
from tests.support.operands import draw, normal
from tests.support.oracle import pytorch_forward
from tools.layers import make_layer

PLAIN = make_layer(
    (2, 2, 3, 4, 5), (2, 3, 2), (1, 2, 1), ((1, 0), 1, (0, 2)), (1, 1, 2), multiplier=2
)
TRANSPOSED = make_layer(
    (2, 2, 2, 3, 2), (2, 3, 2), 2, (0, (1, 0), (0, -1)), multiplier=2, transposed=True
)
each_direction = pytest.mark.parametrize("layer", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])


def ours(layer):
    return functools.partial(differentiable_forward, layer)


def stock(layer):
    def forward(x, weight, bias):
        y = pytorch_forward(layer, x, weight)
        return y if bias is None else y + bias.view(-1, 1, 1, 1)

    return forward


def operands(layer, dtype=torch.float64, seed=0):
    """Input, weight and bias."""
    return tuple(draw(layer, dtype, normal, seed=seed)[:3])


def trainable(tensors):
    return tuple(tensor.detach().requires_grad_() for tensor in tensors)


def assert_twins_agree(layer, use):
    """`use(convolution)` gives the same tensors, or nest of tensors, for ours and for stock."""
    torch.testing.assert_close(use(ours(layer)), use(stock(layer)), rtol=1e-10, atol=1e-10)


def small_model(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv3d(4, 8, 3, stride=(1, 2, 2), padding=1, groups=4),
        nn.Tanh(),
        nn.ConvTranspose3d(8, 8, 3, (1, 2, 2), 1, (0, 1, 1), groups=8, bias=False),
    ).to(dtype)


def model_twins(dtype=torch.float64):
    """A converted model and its stock original."""
    original = small_model(dtype)
    return dwconv3d.convert(copy.deepcopy(original)), original


def volume(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (2, 4, 3, 6, 5), dtype=dtype, generator=generator)


def step(model, x):
    """The output, then the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def assert_same_step(model, original, x, **tolerances):
    torch.testing.assert_close(step(model, x), step(original, x), **tolerances)


@contextlib.contextmanager
def operator_names():
    """Collects the names of the operators that run, without changing the route that they take."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events]


def run_python(*arguments, **environment):
    """A fresh interpreter that imports this same package."""
    roots = [Path(dwconv3d.__file__).parents[1], Path(__file__).parents[2]]
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, roots))} | environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
