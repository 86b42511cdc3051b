"""Geometry at the far ends: very long filters, and strides whose products overflow."""

import pytest
import torch

from tests.support.calls import check, run
from tests.support.cases import each_case
from tests.support.operands import draw, place_all
from tests.support.oracle import assert_close, assert_results, oracle
from tools.layers import make_layer


@each_case(
    {
        "along-depth": make_layer((1, 1, 4096, 1, 1), (4096, 1, 1), padding=0),
        "strided": make_layer((1, 1, 1, 1, 4096), (1, 1, 4096), (1, 1, 4096), 0),
        "cube": make_layer((1, 1, 17, 17, 17), 17, padding=0),
        "multiplier": make_layer((1, 1, 1, 1, 2), 1, multiplier=4096),
    }
)
def test_thousands_of_equal_terms_in_one_result(backend, layer):
    operands = draw(layer, torch.float32).map(torch.ones_like)
    operands.weight.fill_(0.1)
    results = run(layer, place_all(operands, backend, False), False)
    assert_results(results, oracle(layer, operands), assert_close)


@pytest.mark.parametrize("padding", [(1, 1281), (1281, 1)])
def test_a_stride_and_a_dilation_whose_product_is_one_in_32_bits(backend, padding):
    layer = make_layer((2, 8, 1, 7, 7), 3, (6700417, 1, 1), (padding, 1, 1), (641, 1, 1))
    check(backend, layer, torch.float32, channels_last=False)
