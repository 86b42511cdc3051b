"""The direct kernel is exact wherever it offers itself."""

import math
import random

import pytest

from tests.cuda.layers import TUNED_DTYPES
from tests.cuda.plans import check_every_plan, emulated_plans
from tools.emulator import library
from tools.layers import make_layer


def random_layer(rng):
    while True:
        transposed = rng.random() < 0.3
        stride = [rng.randint(1, 4), rng.randint(1, 5), rng.randint(3, 9)]
        kernel = [rng.randint(1, 6), *(rng.randint(1, min(2 * s, 7)) for s in stride[1:])]
        layer = make_layer(
            (rng.randint(1, 3), rng.randint(1, 5), *(rng.randint(1, n) for n in (9, 20, 60))),
            kernel,
            stride,
            [(rng.randint(0, k + 1), rng.randint(-2 * transposed, k + 1)) for k in kernel],
            [rng.choice([1, 1, 3]), rng.choice([1, 1, 2]), 1],
            multiplier=1 if transposed else rng.choice([1, 1, 3]),
            transposed=transposed,
            bias=rng.random() < 0.7,
        )
        if min(layer.output_shape) > 0 and math.prod(layer.output_shape) < 4e4 and layer.macs < 3e5:
            return layer


@pytest.mark.ci
def test_random_geometries():
    symbols = set()
    for seed in range(60):
        rng = random.Random(seed)
        layer, gpu = random_layer(rng), library.Gpu(rng.choice(library.ARCHITECTURES), sms=2)
        mask = (True, False, False) if layer.transposed else None
        plans, dtype = emulated_plans(gpu, symbols, "direct"), rng.choice(TUNED_DTYPES)
        check_every_plan(plans, "cpu", layer, dtype, False, masks=[mask], offset=rng.randint(0, 1))
    assert sum(name.startswith("direct") for name in library.kernel_names(symbols)) >= 10
