"""Equal terms all round the same way, so they show any float32 chain that is too long."""

import pytest
import torch

from tests.support.calls import backward, run
from tests.support.cases import each_case, each_layout
from tests.support.operands import draw, place_all
from tests.support.oracle import assert_close, assert_results, oracle
from tools.layers import make_layer

pytestmark = pytest.mark.ci

BEYOND_EVERY_WINDOW = {
    "wide": make_layer((1, 8, 1, 1, 8), 3, padding=(1, 1, 20000)),
    "tall": make_layer((1, 8, 1, 8, 1), 3, padding=(1, 20000, 1)),
    "deep": make_layer((1, 8, 8, 1, 1), 3, padding=(20000, 1, 1)),
    "square": make_layer((1, 8, 1, 2, 2), 3, padding=(1, 150, 150)),
    "one-channel": make_layer((1, 1, 1, 1, 8), 3, padding=(1, 1, 200000)),
    "between-windows": make_layer((1, 8, 1, 1, 40), 3, (1, 1, 1000), transposed=True),
}
LONG = {
    "samples": make_layer((20000, 8, 1, 1, 1), 3),
    "rows": make_layer((1, 8, 1, 20000, 1), 3),
    "columns": make_layer((1, 8, 1, 1, 20000), 3),
    "planes": make_layer((1, 8, 20000, 1, 1), 3),
    "square": make_layer((1, 8, 1, 250, 250), (1, 1, 3)),
    "dilated": make_layer((1, 8, 1, 200, 200), (1, 2, 2), dilation=(1, 40, 40)),
    "multiplier": make_layer((1, 1, 1, 3, 3), (1, 3, 3), multiplier=3000),
    "multiplier-1000": make_layer((1, 1, 1, 8, 8), (1, 7, 7), multiplier=1000),
    "taps": make_layer((1, 2, 1, 32, 32), (1, 32, 32), padding=0),
    "bands": make_layer((1, 16, 1, 70, 70), (1, 64, 64), padding=0),
    "deep-taps": make_layer((1, 2, 1000, 4, 4), (1000, 4, 4), padding=0),
    # A dilation equal to the stride brings all taps to the same few results.
    "one-phase": make_layer(
        (1, 16, 1, 17, 17),
        (1, 16, 16),
        (1, 16, 16),
        padding=(0, 240, 240),
        dilation=(1, 16, 16),
        multiplier=64,
    ),
}


@each_layout
@each_case(BEYOND_EVERY_WINDOW | LONG)
@pytest.mark.parametrize("value", [0.1, 0.7])
def test_equal_terms_stay_within_the_bound(backend, layer, channels_last, value):
    operands = draw(layer, torch.float32).map(lambda tensor: tensor.fill_(value))
    placed, expected = place_all(operands, backend, channels_last), oracle(layer, operands)
    assert_results(run(layer, placed, channels_last), expected, assert_close)
    for mask in ((False, True, True), (False, False, True)):
        assert_close("db", backward(layer, placed, channels_last, mask)[2], expected.db)


def test_db_alone_does_not_visit_the_input(backend):
    dy, weight = (
        torch.ones(1, 1, 1, 1, 2, device=backend),
        torch.ones(1, 1, 1, 1, 1, device=backend),
    )
    geometry = (2**15, 2**15, 2**14), (0,) * 6, (1, 1, 1), False, False
    arguments = (dy, None, weight, 1, (2**15,) * 3, *geometry, False, False, True)
    assert torch.ops.dwconv3d.conv_backward(*arguments)[2].tolist() == [2]
