"""Where a NaN or Inf arrives, on each back end."""

import pytest
import torch

from tests.support.backends import on
from tests.support.calls import run
from tests.support.cases import FAMILIES, each_case, each_layout
from tests.support.nonfinite import CHANNEL, check_spread
from tests.support.operands import draw, place_all
from tools.layers import parse_layer

POISONS = pytest.mark.parametrize(
    ("dtype", "poison"),
    [(torch.float32, torch.nan), (torch.float16, torch.inf), (torch.bfloat16, torch.nan)],
    ids=["float32-nan", "float16-inf", "bfloat16-nan"],
)


def check(device, layer, channels_last, *how):
    def placed_run(operands):
        return run(layer, place_all(operands, device, channels_last), channels_last)

    check_spread(placed_run, layer, *how)


@POISONS
@each_layout
@each_case(FAMILIES)
def test_activations_spoil_just_their_windows(backend, layer, channels_last, dtype, poison):
    check(backend, layer, channels_last, dtype, poison, ["x", "dy"], "window")


@pytest.mark.parametrize("name", ["x", "dy"])
@each_layout
@each_case(FAMILIES)
def test_one_activation_leaves_the_other_pass_alone(backend, layer, channels_last, name):
    check(backend, layer, channels_last, torch.float32, -torch.inf, [name], "window")


@each_layout
@each_case(FAMILIES)
def test_a_weight_spoils_just_its_channel(backend, layer, channels_last):
    check(backend, layer, channels_last, torch.float32, torch.nan, ["weight"], "channel")


@each_layout
@each_case(FAMILIES)
def test_a_bias_spoils_just_its_output_channel(backend, layer, channels_last):
    check(backend, layer, channels_last, torch.float16, torch.inf, ["bias"], "window")


@on(["cpu"])
@each_layout
def test_an_infinite_bias_gradient_keeps_its_sign(backend, channels_last):
    layer = parse_layer("1x8x4x64x64 k3 bias")
    operands = draw(layer, torch.float32)
    operands.dy[0, CHANNEL, 0, 0, 0] = -torch.inf
    results = run(layer, place_all(operands, backend, channels_last), channels_last)
    assert results.db[CHANNEL] == -torch.inf
