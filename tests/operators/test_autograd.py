"""The public functions differentiate rightly on every back end."""

import functools

import pytest
import torch

from tests.support.calls import differentiable_forward, train_step
from tests.support.cases import FAMILIES, each_case, each_layout, each_mask
from tests.support.operands import draw, normal, place_all
from tests.support.oracle import assert_exact, assert_results, oracle
from tools.layers import make_layer

# Finite differences call the operator twice an element.
TINY = {
    "k3": make_layer((1, 2, 2, 2, 3), 3),
    "irregular": make_layer(
        (2, 1, 3, 3, 3), (2, 1, 2), (1, 2, 2), ((1, 0), 0, (0, 1)), (2, 1, 1), multiplier=2
    ),
    "transposed": make_layer(
        (1, 2, 1, 2, 2), (1, 2, 3), (1, 2, 2), (0, (0, -1), 1), multiplier=2, transposed=True
    ),
}


@pytest.mark.parametrize(
    "checker", [torch.autograd.gradcheck, torch.autograd.gradgradcheck], ids=lambda f: f.__name__
)
@each_layout
@each_case(TINY)
def test_finite_differences_agree(backend, layer, channels_last, checker):
    operands = place_all(draw(layer, torch.float64, normal), backend, channels_last)
    leaves = [tensor.detach().requires_grad_() for tensor in operands[:3]]
    assert checker(functools.partial(differentiable_forward, layer), leaves)


@each_mask
@each_case({name: FAMILIES[name] for name in ("k3", "k3-transposed")})
def test_frozen_tensors_leave_the_other_gradients_right(backend, layer, mask):
    operands = draw(layer, torch.float32)
    results = train_step(layer, place_all(operands, backend, False), mask)
    assert tuple(gradient is not None for gradient in results[1:]) == mask
    assert_results(results, oracle(layer, operands))


@each_layout
def test_the_gradient_of_a_sum(backend, channels_last):
    layer = FAMILIES["k3"]
    operands = draw(layer, torch.float32)._replace(dy=torch.ones(layer.output_shape))
    placed = place_all(operands, backend, channels_last)
    leaves = [tensor.detach().requires_grad_() for tensor in placed[:3]]
    gradients = torch.autograd.grad(differentiable_forward(layer, *leaves).sum(), leaves)
    expected = oracle(layer, operands)
    for name, gradient in zip(("dx", "dw", "db"), gradients, strict=True):
        assert_exact(name, gradient, getattr(expected, name))
