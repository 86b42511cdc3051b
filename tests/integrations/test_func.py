"""torch.func: every transform, and every pair of them, against stock convolution."""

import functools
import itertools

import pytest
import torch
from torch import func
from torch.testing import assert_close

import dwconv3d
from tests.api.twins import (
    PLAIN,
    assert_twins_agree,
    each_direction,
    model_twins,
    operands,
    operator_names,
    ours,
    stock,
    trainable,
    volume,
)
from tests.support.cases import each_mask

ALL = (0, 1, 2)


def loss_of(convolve):
    return lambda *tensors: convolve(*tensors).sin().sum()


def stacked(layer, axes, count=3):
    """Operands with a mapped axis at each of `axes`, or none."""
    draws = zip(*(operands(layer, seed=seed) for seed in range(count)), strict=True)
    return [
        d[0] if axis is None else torch.stack(d, axis) for d, axis in zip(draws, axes, strict=True)
    ]


def mapped_axes(mask):
    return tuple(axis if mapped else None for axis, mapped in zip((2, 1, 0), mask, strict=True))


# Each turns a function of (x, weight, bias) with one result into another such function. They cube
# it, so that no order of derivative vanishes; a sine of values this large would amplify rounding.
def cubic_loss(f):
    return lambda *t: f(*t).pow(3).mean()


def summed(gradients, tensors):
    return sum((g * p.cos()).mean() for g, p in zip(gradients, tensors, strict=True))


def with_grad(f):
    return lambda *t: summed(func.grad(cubic_loss(f), ALL)(*t), t)


def with_jvp(f):
    return lambda *t: func.jvp(lambda *u: f(*u).pow(3), t, tuple(p.cos() for p in t))[1]


def with_vmap(f):
    return lambda *t: func.vmap(f)(*(torch.stack((p, p.sin())) for p in t))


def with_backward(f):
    def differentiated(*t):
        t = trainable(t)
        return summed(torch.autograd.grad(cubic_loss(f)(*t), t), t)

    return differentiated


TRANSFORMS = [with_grad, with_jvp, with_vmap]


@each_direction
@pytest.mark.parametrize(
    "chain",
    [
        *itertools.product(TRANSFORMS, repeat=3),
        *[(inner, with_backward) for inner in [*TRANSFORMS, func.functionalize]],
        *[(func.functionalize, outer) for outer in TRANSFORMS],
    ],
    ids=lambda chain: "-".join(transform.__name__ for transform in chain),
)
def test_nested_transforms(layer, chain):
    actual, expected = (
        functools.reduce(lambda f, transform: transform(f), chain, twin(layer))(*operands(layer))
        for twin in (ours, stock)
    )
    assert (actual - expected).norm() < 1e-10 * expected.norm()


@each_direction
def test_nested_jvp_keeps_the_mixed_term(layer):
    x, weight, _ = operands(layer)
    dx, dw, _ = operands(layer, seed=1)

    def along_x(w):
        return func.jvp(lambda x: ours(layer)(x, w, None), (x,), (dx,))[1]

    assert_close(func.jvp(along_x, (weight,), (dw,))[1], ours(layer)(dx, dw, None))


@each_direction
@each_mask
@pytest.mark.parametrize("wanted", [0, 1, 2, ALL])
def test_vmap_over_grad_with_any_operands_mapped(layer, mask, wanted):
    axes = mapped_axes(mask)
    assert_twins_agree(
        layer,
        lambda f: func.vmap(func.grad_and_value(loss_of(f), wanted), axes)(*stacked(layer, axes)),
    )


@each_direction
@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("wanted", [0, 1, 2, ALL])
def test_jacobians(layer, jacobian, wanted):
    assert_twins_agree(layer, lambda f: jacobian(f, wanted)(*operands(layer)))


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([func.jacrev, func.jacfwd], repeat=2))
)
def test_hessians(outer, inner):
    assert_twins_agree(PLAIN, lambda f: outer(inner(loss_of(f), (1, 2)), (1, 2))(*operands(PLAIN)))


def test_no_grad_inside_a_transform_holds_for_the_outer_levels_too():
    def use(f):
        def inner(*tensors):
            with torch.no_grad():
                constant = f(*tensors)
            return (constant * f(*tensors)).sum()

        return with_grad(with_grad(inner))(*operands(PLAIN))

    assert_twins_agree(PLAIN, use)


def test_a_tensor_that_escaped_a_transform_keeps_its_history():
    def use(f):
        (x, weight, bias), escaped = trainable(operands(PLAIN)), []
        func.grad(lambda x: escaped.append(x * 2) or x.sum())(x)
        return torch.autograd.grad(f(escaped[0], weight, bias).sum(), x)

    assert_twins_agree(PLAIN, use)


def test_per_sample_gradients_take_one_call_a_layer():
    def per_sample(model):
        def loss(parameters, sample):
            return func.functional_call(model, parameters, sample).square().sum()

        return func.vmap(func.grad(loss), (None, 0))(
            dict(model.named_parameters()), volume(9, 4, 3, 6, 5)
        )

    model, original = model_twins()
    assert_close(per_sample(model), per_sample(original))
    with operator_names() as few:
        per_sample(model)
    assert 0 < few.count("dwconv3d::conv_backward") < 2 * 9


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_under_autocast(transform):
    tensors = operands(PLAIN, torch.float32)
    with torch.autocast("cpu", torch.float16):
        actual = transform(ours(PLAIN))(*tensors)
    expected = transform(ours(PLAIN))(*tensors)
    assert not torch.equal(actual.float(), expected)
    assert (actual - expected).norm() / expected.norm() < 1e-2


@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)])
def test_vmap_over_an_empty_axis(mapped):
    shapes = (2, 4, 3, 3, 3), (4, 1, 3, 3, 3)
    x, weight = (
        torch.ones(*[0] * (axis == 0), *shape) for shape, axis in zip(shapes, mapped, strict=True)
    )

    def convolve(x, weight):
        return dwconv3d.depthwise_conv3d(x, weight, padding=1)

    gradients = torch.func.grad(lambda x, weight: convolve(x, weight).sum(), (0, 1))
    assert torch.vmap(convolve, mapped)(x, weight).shape == (0, *shapes[0])
    assert [g.shape[1:] for g in torch.vmap(gradients, mapped)(x, weight)] == list(shapes)
