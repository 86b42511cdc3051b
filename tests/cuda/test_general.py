"""The general kernel is exact on geometries from far outside the tuned ones."""

import dataclasses
import math
import random

import pytest
import torch

from tests.cuda.plans import check_every_plan
from tests.support.cases import DTYPES, each_case, each_layout
from tools.emulator import library
from tools.emulator.backend import emulated
from tools.layers import make_layer

pytestmark = pytest.mark.ci


def general_plans(gpu):
    def each(layer, dtype, channels_last, mask, alignment):
        plans = library.plans(
            library.call_fields(layer, dtype, channels_last, mask), gpu, alignment
        )
        for index, plan in enumerate(plans):
            if plan.families <= {"general", "pointwise"}:
                with emulated(dataclasses.replace(gpu, plan=index)):
                    yield plan

    return each


def random_layer(rng):
    def number(*options):
        return rng.choice([*options, rng.randint(1, max(options))])

    while True:
        transposed = rng.random() < 0.4
        kernel = [number(1, 1, 2, 3, 4, 5, 40) for _ in range(3)]
        dilation = [number(1, 1, 1, 1, 2, 3, 4, 6, 30) for _ in range(3)]
        reach = [d * (k - 1) + rng.choice([0, 0, 5]) for k, d in zip(kernel, dilation, strict=True)]
        layer = make_layer(
            (number(1, 1, 2, 70), number(1, 2, 3, 40), *(number(1, 2, 7, 90) for _ in range(3))),
            kernel,
            [number(1, 1, 1, 2, 3, 4, 6, 8, 30) for _ in range(3)],
            [(rng.randint(0, r), rng.randint(-3 * transposed, r)) for r in reach],
            dilation,
            multiplier=number(1, 1, 1, 2, 3, 20),
            transposed=transposed,
            bias=rng.random() < 0.7,
        )
        elements = max(math.prod(layer.shape), math.prod(layer.output_shape))
        uncropped = math.prod(
            n * s + r for n, s, r in zip(layer.size, layer.stride, reach, strict=True)
        )
        if min(layer.output_shape) > 0 and layer.macs < 5e5 and elements < 4e4 and uncropped < 1e6:
            return layer


@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 2000), marks=pytest.mark.slow)], ids=str
)
def test_random_geometries(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        gpu = library.Gpu(rng.choice(library.ARCHITECTURES), sms=rng.choice([1, 1, 2, 0]))
        layer, dtype = random_layer(rng), rng.choice(DTYPES)
        check_every_plan(general_plans(gpu), "cpu", layer, dtype, rng.random() < 0.5)


@each_layout
@each_case(
    {
        "many-rounds": make_layer((1, 2, 1, 130, 130), (1, 120, 120), padding=0),
        "rounds-on-padding": make_layer((1, 1, 1, 2, 2), (1, 150, 150), padding=0, transposed=True),
        "sparse": make_layer(
            (1, 2, 1, 3, 3), (1, 3, 3), (1, 70, 90), dilation=(1, 45, 60), transposed=True
        ),
        "one-long-axis": make_layer(
            (1, 1, 1, 1, 16), (1, 1, 4096), (1, 1, 4096), 0, transposed=True
        ),
        "patches": make_layer((1, 1, 2, 2, 2), 24, 24, 0, transposed=True),
        "many-samples": make_layer((9000, 2, 1, 1, 1), 1, multiplier=9),
    }
)
def test_the_ends_of_its_range(layer, channels_last):
    check_every_plan(general_plans(library.Gpu(sms=1)), "cpu", layer, torch.float32, channels_last)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("step", [2, 3])
@pytest.mark.parametrize(("depth", "padding"), [(1, 2), (1, 3), (2, 5), (5, 4)])
def test_skipping_rounds_on_padding_stops_at_the_first_plane(depth, padding, step, transposed):
    """A round has one plane here, and its window only every `step`-th plane of the source."""
    size = depth + 2 * padding * transposed
    dilated = make_layer(
        (2, 17, size, 5, 24), (3, 3, 3), 1, (padding, 3, 1), (step, 3, 1), transposed=transposed
    )
    strided = make_layer((1, 1, size, 70, 70), (5, 70, 70), (step, 1, 1), (padding, 0, 0))
    each_plan = general_plans(library.Gpu(75, sms=1))
    for layer in (dilated, strided):
        if min(layer.output_shape) > 0:
            check_every_plan(each_plan, "cpu", layer, torch.float64, True)
