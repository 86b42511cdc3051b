"""Padding modes and the state, on every back end."""

import dataclasses
import random

import pytest
import torch

from dwconv3d._operators import backends
from tests.cuda.plans import check_every_plan, emulated_plans
from tests.support.calls import ALL, check, forward, run
from tests.support.cases import DTYPES, MASKS, each_case, each_dtype, each_layout, each_mask
from tests.support.nonfinite import check_spread
from tests.support.operands import draw, normal, place_all
from tools.emulator import library
from tools.layers import load_layers, make_layer

ZEROS, REPLICATE, REFLECT, CIRCULAR = range(4)
each_mode = pytest.mark.parametrize(
    "mode", [REPLICATE, REFLECT, CIRCULAR], ids=["replicate", "reflect", "circular"]
)

LAYERS = {
    "k3": make_layer((2, 8, 4, 9, 16), 3),
    "k3-odd": make_layer((2, 5, 3, 8, 7), 3),
    "k3-stride122": make_layer((1, 8, 4, 14, 9), 3, (1, 2, 2)),
    "k3-stride2": make_layer((1, 3, 5, 9, 12), 3, 2),
    "k3-multiplier": make_layer((1, 3, 3, 7, 6), 3, multiplier=3),
    "k3-dilated": make_layer((1, 4, 5, 7, 10), 3, dilation=2),
    "k3-tiny": make_layer((3, 4, 2, 2, 2), 3),
    "k5": make_layer((1, 3, 4, 6, 12), 5),
    "k511": make_layer((2, 8, 7, 4, 8), (5, 1, 1)),
    "k1-padded": make_layer((1, 3, 3, 4, 5), 1, padding=2),
    "irregular": make_layer((2, 3, 5, 6, 7), (2, 3, 4), (1, 2, 3), ((1, 0), 2, (0, 3)), (2, 1, 1)),
}


def in_mode(layer, mode):
    return dataclasses.replace(layer, padding_mode=(mode,) * 3)


def causal(layer, mode=ZEROS, frames=None):
    shape = (*layer.shape[:2], frames or layer.shape[2], *layer.shape[3:])
    padding = ((layer.span[0] - 1, 0), *layer.padding[1:])
    return dataclasses.replace(
        layer, shape=shape, padding=padding, padding_mode=(ZEROS, mode, mode), has_state=True
    )


@each_case(LAYERS)
@each_mode
@each_layout
@each_dtype([torch.float32, torch.bfloat16])
def test_a_mode_is_exact(backend, layer, mode, channels_last, dtype):
    check(backend, in_mode(layer, mode), dtype, channels_last)


@each_case(LAYERS)
@pytest.mark.parametrize(("frames", "mode"), [(1, ZEROS), (3, ZEROS), (2, REPLICATE)])
@each_layout
@each_dtype([torch.float32, torch.bfloat16])
def test_a_state_is_exact(backend, layer, frames, mode, channels_last, dtype):
    check(backend, causal(layer, mode, frames), dtype, channels_last)


@pytest.mark.parametrize("name", ["k3", "k5", "irregular"])
@each_mode
@each_dtype()
def test_fractions_stay_within_their_bound(backend, name, mode, dtype):
    for layer in (in_mode(LAYERS[name], mode), causal(LAYERS[name], mode)):
        check(backend, layer, dtype, mode == REFLECT, normal)


@each_mask
@each_mode
def test_each_gradient_alone(backend, mode, mask):
    for name in ("k3-odd", "k3-stride2"):
        check(backend, in_mode(LAYERS[name], mode), torch.float32, False, mask=mask)


@each_layout
@pytest.mark.parametrize("placement", ["offset-1", "sliced", "other-layout"])
def test_the_state_may_lie_anywhere(backend, placement, channels_last):
    check(
        backend,
        causal(LAYERS["k3-odd"]),
        torch.bfloat16,
        channels_last,
        placements=(placement,) * 4,
    )


@each_layout
@each_mode
@pytest.mark.parametrize("name", ["k3", "k3-odd", "k3-stride122"])
@each_dtype([torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_windows(backend, name, mode, channels_last, dtype):
    for layer in (in_mode(LAYERS[name], mode), causal(LAYERS[name], mode)):

        def results(operands, layer=layer):
            return run(layer, place_all(operands, backend, channels_last), channels_last)

        check_spread(results, layer, dtype, torch.nan, ("x", "dy"), "window")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("changes", "state", "words"),
    [
        ({"padding_mode": (1, 1)}, None, "padding_mode must have 3 entries"),
        ({"padding_mode": (0, 4, 0)}, None, r"padding_mode must lie in \[0, 3\]"),
        (
            {"padding": ((3, 0), (1, 1), (1, 1))},
            None,
            "reflect padding along D must be below the input's size of 3",
        ),
        (
            {"padding_mode": (3, 3, 3), "padding": ((1, 1), (1, 1), (0, 8))},
            None,
            "circular padding along W must be at most",
        ),
        ({"transposed": True}, None, "transposed convolution takes no padding mode"),
        ({}, (2, 5, 1, 8, 7), "with a state, D takes no padding mode"),
        (
            {"padding_mode": (0, 0, 0), "padding": ((2, 0), (1, 1), (1, 1))},
            (2, 5, 1, 8, 7),
            r"state must have shape \(2, 5, 2, 8, 7\)",
        ),
    ],
)
def test_the_operator_refuses(device, changes, state, words):
    layer = in_mode(LAYERS["k3-odd"], REFLECT)
    operands = draw(layer, torch.float32)._replace(state=state and torch.zeros(state))
    with pytest.raises(RuntimeError, match=words):
        forward(dataclasses.replace(layer, **changes), operands.map(lambda t: t.to(device)), False)


def real_layers():
    listed = [layer for layer in load_layers() if layer.kernel == (3, 3, 3)]
    yield from (in_mode(layer, REPLICATE) for layer in listed if layer.model == "X3D-M")
    for layer in (layer for layer in listed if layer.model == "Flash-VAED-Wan"):
        _, channels, frames, height, width = layer.shape
        chunk = make_layer((1, channels, frames - 2, height - 2, width - 2), 3)
        yield from (causal(chunk), causal(chunk, REPLICATE))


@each_layout
@each_dtype([torch.float32, torch.bfloat16])
def test_real_layers_make_no_padded_copy(channels_last, dtype):
    for layer in real_layers():
        for mask in (None, ALL):
            call = layer.shape, layer.weight_shape, layer.geometry(channels_last), mask
            on_cpu = backends.plans(torch.device("cpu"), dtype, *call, False, layer.has_state)
            on_gpu = library.plans(library.call_fields(layer, dtype, channels_last, mask))
            assert not on_cpu[0].pads, layer
            assert not on_gpu[0].pads, layer


def random_layer(rng):
    """Mostly what the marching kernels take, at sizes that put an edge anywhere in a tile."""
    while True:
        plane, step = rng.choice([(3, 1)] * 6 + [(3, 2)] * 3 + [(1, 1), (5, 1), (7, 1)])
        kernel = (rng.choice([3, 3, 3, 1, 2, 5]), plane, plane)
        stride = (rng.choice([1, 1, 1, 2, 3]), step, step)
        dilation = [rng.choice([1] * 7 + [2]) if s == 1 else 1 for s in stride]
        halves = [d * (k // 2) for k, d in zip(kernel, dilation, strict=True)]
        padding = [
            h if rng.random() < 0.7 else (rng.randint(0, h + 1), rng.randint(0, h + 1))
            for h in halves
        ]
        sizes = (
            rng.choice([1, 2, 3, 4, 5, 9, 40]),
            rng.randint(1, rng.choice([9, 70])),
            rng.randint(1, rng.choice([9, 70])),
        )
        shape = rng.choice([1, 2, 3, 6]), rng.choice([1, 3, 8, 14, 24, 54]), *sizes
        layer = make_layer(
            shape, kernel, stride, padding, dilation, multiplier=rng.choice([1, 1, 1, 1, 2, 3])
        )
        mode = rng.choice([REPLICATE, REFLECT, CIRCULAR])
        if rng.random() < 0.35:
            layer = causal(layer, rng.choice([ZEROS, ZEROS, mode]))
        else:
            layer = dataclasses.replace(
                layer,
                padding_mode=rng.choice(
                    [(mode,) * 3] * 4 + [(REPLICATE, ZEROS, ZEROS), (REPLICATE, mode, mode)]
                ),
            )
        limits = [
            {REFLECT: size - 1, CIRCULAR: size}.get(code, 99)
            for size, code in zip(sizes, layer.padding_mode, strict=True)
        ]
        is_legal = all(
            max(sides) <= limit for sides, limit in zip(layer.padding, limits, strict=True)
        )
        if (
            is_legal
            and min(layer.output_shape) > 0
            and layer.macs < 1e6
            and torch.Size(shape).numel() < 4e4
        ):
            return layer


@pytest.mark.ci
@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1000), marks=pytest.mark.slow)], ids=str
)
def test_every_plan_of_random_layers_is_exact(seeds, monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")
    for seed in seeds:
        rng = random.Random(seed)
        layer, dtype, channels_last = (
            random_layer(rng),
            rng.choice([*DTYPES, torch.float32, torch.bfloat16]),
            rng.random() < 0.5,
        )
        mask = rng.choice(MASKS + [ALL] * 6)
        check(torch.device("cpu"), layer, dtype, channels_last, mask=mask)
        gpu = library.Gpu(rng.choice(library.ARCHITECTURES), sms=rng.choice([1, 1, 2, 5, 0]))
        offset = rng.choice([0, 0, 0, 1, 2, 4])
        check_every_plan(
            emulated_plans(gpu), "cpu", layer, dtype, channels_last, (None, mask), offset
        )
