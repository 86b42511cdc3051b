"""Seeded layers from a wide range of geometries, most of which no model has."""

import math
import random
from collections.abc import Iterator

from tools.layers import Layer, make_layer

# Elements of the larger activation, and products. PyTorch then takes milliseconds to seconds.
ELEMENTS = range(1, 4_000_000)
MACS = range(300_000, 400_000_000)
MOST_WEIGHTS = 4_000_000
# PyTorch unfolds a channel's windows in memory.
MOST_UNFOLDED = 30_000_000


def _spread(dice: random.Random, low: int, high: int) -> int:
    """Even in the logarithm, and often a power of two."""
    exponent = dice.uniform(math.log2(low), math.log2(high))
    return max(low, min(high, round(2 ** (round(exponent) if dice.random() < 0.4 else exponent))))


def _kernel(dice: random.Random) -> list[int]:
    side = _spread(dice, 1, 64) if dice.random() < 0.5 else dice.randint(1, 7)
    along_one_axis = dice.sample([_spread(dice, 2, 4096), 1, 1], 3)
    return dice.choice(
        [[side] * 3, [1, side, side], along_one_axis, [_spread(dice, 1, 16) for _ in range(3)]]
    )


def _layer(dice: random.Random) -> Layer:
    kernel, transposed = _kernel(dice), dice.random() < 0.3
    step, gap = _spread(dice, 2, 16), _spread(dice, 2, 32)
    mixed = [_spread(dice, 1, 8) for _ in kernel]
    halves = [(k + 1) // 2 for k in kernel]
    stride = dice.choice([[1] * 3] * 3 + [[2] * 3, [1, step, step], kernel, halves, mixed])
    dilation = dice.choice([[1] * 3] * 5 + [[gap] * 3, [_spread(dice, 1, 8) for _ in kernel]])
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = dice.choice([[0] * 3, [s // 2 for s in spans], [dice.randrange(s) for s in spans]])

    # The coarse side, from one position to a large volume.
    side = _spread(dice, 1, 128)
    along_one_axis = dice.sample([_spread(dice, 1, 100_000), 1, 1], 3)
    size = dice.choice([[side] * 3, [_spread(dice, 1, 16), side, side], along_one_axis])
    if not transposed:
        axes = zip(size, stride, spans, padding, strict=True)
        size = [max(1, (n - 1) * s + span - 2 * p) for n, s, span, p in axes]
    batch = dice.choice([1, 1, 2, _spread(dice, 1, 64), _spread(dice, 1, 8192)])
    return make_layer(
        (batch, _spread(dice, 1, 4096), *size),
        kernel,
        stride,
        padding,
        dilation,
        multiplier=dice.choice([1, 1, _spread(dice, 2, 8), _spread(dice, 2, 1024)]),
        transposed=transposed,
        bias=dice.random() < 0.5,
    )


def random_layers(seed: int) -> Iterator[Layer]:
    dice = random.Random(seed)
    while True:
        layer = _layer(dice)
        if (
            min(layer.output_shape) > 0
            and max(math.prod(layer.shape), math.prod(layer.output_shape)) in ELEMENTS
            and math.prod(layer.weight_shape) <= MOST_WEIGHTS
            and layer.macs in MACS
            and layer.macs // (layer.channels if layer.transposed else layer.filters)
            <= MOST_UNFOLDED
        ):
            yield layer
