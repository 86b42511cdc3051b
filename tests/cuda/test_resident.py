"""The resident kernel is exact wherever it offers itself, and keeps NaNs in their windows."""

import contextlib
import math
import random

import pytest
import torch

from tests.cuda.layers import TUNED_DTYPES
from tests.cuda.plans import check_every_plan, emulated_plans
from tests.support.calls import ALL, backward, forward
from tests.support.cases import MASKS, each_case, each_layout
from tests.support.nonfinite import check_spread
from tests.support.operands import draw, place_all
from tests.support.oracle import Results, assert_close, assert_results, oracle
from tools.emulator import library
from tools.layers import make_layer


def random_layer(rng):
    while True:
        kernel = [rng.randint(1, 9), rng.randint(1, 9), rng.choice([1, 2, 3, 4, 5, 7, 11])]
        stride = [rng.choice([1, 1, 2, 3, 4]), rng.choice([1, 1, 2, 4]), rng.choice([1, 1, 1, 2])]
        dilation = [rng.choice([1, 1, 1, 2, 3]) for _ in kernel]
        transposed = rng.random() < 0.3
        spans = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
        padding = [(rng.randint(0, s + 2), rng.randint(-2 * transposed, s + 2)) for s in spans]
        if rng.random() < 0.7:
            padding[2] = spans[2] // 2
        size = [rng.randint(1, 9), rng.choice([rng.randint(1, 9), 40]), rng.randint(1, 16)]
        shape = (rng.choice([1, 2, 3, 11]), rng.choice([1, 2, 5, 9]), *size)
        options = {"transposed": transposed, "bias": rng.random() < 0.7}
        layer = make_layer(shape, kernel, stride, padding, dilation, **options)
        if min(layer.output_shape) > 0 and math.prod(layer.output_shape) < 2e4 and layer.macs < 1e6:
            return layer


@pytest.mark.ci
@pytest.mark.parametrize("count", [400, pytest.param(4000, marks=pytest.mark.slow)])
def test_random_geometries(count):
    symbols = set()
    for seed in range(count):
        rng = random.Random(seed)
        gpu = library.Gpu(rng.choice(library.ARCHITECTURES), sms=rng.choice([1, 2, 7, 0]))
        plans, masks = emulated_plans(gpu, symbols, "resident"), (None, ALL, rng.choice(MASKS))
        call = random_layer(rng), rng.choice(TUNED_DTYPES), rng.random() < 0.5
        check_every_plan(plans, "cpu", *call, masks, offset=rng.randint(0, 1))
    compiled = {name for name in library.compiled_kernels() if name.startswith("resident")}
    assert compiled <= set(library.kernel_names(symbols))


@pytest.mark.parametrize("offset", [0, 1, 4])
@pytest.mark.parametrize(("width", "stride"), [(4, 1), (8, 1), (12, 1), (16, 1), (8, 2), (16, 2)])
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
def test_rows_of_whole_vectors_at_any_alignment(dtype, width, stride, offset):
    symbols, layer = set(), make_layer((3, 2, 2, 3, width), 3, stride)
    plans = emulated_plans(library.Gpu(sms=1), symbols, "resident")
    check_every_plan(plans, "cpu", layer, dtype, False, offset=offset)
    assert any(name.startswith("resident") for name in library.kernel_names(symbols))


def run(layer, operands, channels_last):
    """On this family alone."""
    placed = place_all(operands, "cpu", channels_last)

    def first(mask, call):
        plans = emulated_plans(library.Gpu(sms=1))(layer, operands.x.dtype, channels_last, mask, 16)
        with contextlib.closing(plans):
            return next(call() for plan in plans if plan.families == {"resident"})

    y = first(None, lambda: forward(layer, placed, channels_last))
    return Results(y, *first(ALL, lambda: backward(layer, placed, channels_last)))


@each_layout
@pytest.mark.parametrize(("names", "reach"), [(["x", "dy"], "window"), (["weight"], "channel")])
@each_case(
    {
        "k3": make_layer((2, 3, 4, 5, 7), 3),
        "k7": make_layer((2, 3, 4, 4, 4), 7),
        "k5-dilated": make_layer((2, 3, 7, 8, 15), 5, dilation=3),
    }
)
def test_a_nan_stays_in_its_window_and_channel(layer, names, reach, channels_last):
    def run_layer(operands):
        return run(layer, operands, channels_last)

    check_spread(run_layer, layer, torch.float32, torch.nan, names, reach)


def test_equal_terms_of_a_large_batch_stay_within_the_bound():
    layer = make_layer((48, 1, 8, 8, 8), 3)
    operands = draw(layer, torch.float32)
    operands = operands._replace(x=operands.x.fill_(0.7), dy=operands.dy.fill_(0.1))
    assert_results(run(layer, operands, False), oracle(layer, operands), assert_close)
