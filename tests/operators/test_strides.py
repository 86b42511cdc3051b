"""Operands may lie anywhere in memory, with any strides."""

import pytest
import torch

from tests.support.calls import check, run
from tests.support.cases import FAMILIES, each_case, each_dtype, each_layout
from tests.support.operands import draw, place, place_all
from tests.support.oracle import assert_results, oracle
from tools.layers import make_layer

SMALL = make_layer((2, 4, 3, 4, 8), 3, multiplier=2)


@pytest.mark.ci
@pytest.mark.parametrize(
    "placements",
    [
        ("fenced", "fenced", "fenced", "fenced"),
        ("offset-1", "offset-1", "offset-1", "dense"),
        ("dense", "dense", "dense", "offset-1"),
        ("offset-4", "offset-2", "dense", "offset-2"),
    ],
    ids=["fenced", "x-unaligned", "dy-unaligned", "half-aligned"],
)
@each_dtype([torch.float32, torch.bfloat16])
@each_layout
@each_case(FAMILIES)
def test_offsets_and_neighbouring_nans_do_no_harm(backend, layer, channels_last, dtype, placements):
    check(backend, layer, dtype, channels_last, placements=placements)


@pytest.mark.parametrize("placement", ["other-layout", "reversed-axes", "sliced", "every-other"])
@pytest.mark.parametrize("operand", range(4), ids=["x", "weight", "bias", "dy"])
@each_layout
def test_any_strides_on_any_operand(backend, channels_last, operand, placement):
    placements = [placement if index == operand else "dense" for index in range(4)]
    check(backend, SMALL, torch.float32, channels_last, placements=placements)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "dy"])
@each_layout
def test_a_broadcast_operand(backend, channels_last, name):
    operands = place_all(draw(SMALL, torch.float32), backend, channels_last)
    broadcast = torch.full((), 2.0, device=backend).expand(getattr(operands, name).shape)
    operands = operands._replace(**{name: broadcast})
    assert_results(run(SMALL, operands, channels_last), oracle(SMALL, operands))


@pytest.mark.parametrize("placement", ["dense", "other-layout", "reversed-axes"])
@pytest.mark.parametrize(
    "layer",
    [
        make_layer((1, 1024, 1, 2, 2), 3),
        make_layer((1, 3, 2, 2, 2), 3, multiplier=2, transposed=True),
    ],
    ids=["plain", "transposed"],
)
def test_the_weight_gradient_has_the_weights_strides(backend, layer, placement):
    operands = draw(layer, torch.float32)
    weight = place(operands.weight, backend, False, placement)
    results = run(layer, place_all(operands, backend, True)._replace(weight=weight), True)
    assert results.dw.stride() == weight.stride()
    assert_results(results, oracle(layer, operands))
