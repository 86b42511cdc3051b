"""What the planner promises of real layers, on every architecture."""

import dataclasses
import itertools
import math
import subprocess

import pytest
import torch

from tests.cuda.layers import TUNED_DTYPES
from tools.cmake import built
from tools.emulator import library
from tools.layers import PASSES, load_layers, parse_layer

LAYERS = load_layers()
# Kinds of layer that the list lacks.
UNLISTED = [
    parse_layer(text)
    for text in (
        "8x64x16x56x56 k1x3x3",
        "8x64x16x56x56 k1x3x3 s1x2x2",
        "8x58x16x28x28 k3x1x1",
        "4x96x8x28x28 k3x5x5 bias",
        "4x96x8x28x28 k5x7x7",
        "1x32x128x128x128 k3 d2 bias",
        "2x32x64x64x24 k3x3x1 bias",
        "2x32x32x32x32 k1x1x5",
        "2x32x32x32x32 k1x11x1",
        "2x32x64x64x24 k3 s2x2x1 bias",
        "2x32x16x16x16 k4 s2 p1 transposed",
        "2x32x32x32x32 k7 s2 bias",
        "2x32x16x32x32 k3 m2 bias",
        "2x24x16x32x32 k3 m3",
        "2x8x16x32x32 k5 s2 m7",
        "2x48x40x40x40 k9",
        "2x48x20x33x47 k13 bias",
        "2x64x16x16x16 k2 s2 p0 transposed bias",
        "2x116x8x27x27 k3 s2 p0",
        "2x24x24x24x24 k1 m2 bias",
        "2x32x16x32x32 k3 p2x3x0 bias",
    )
]


def calls(layers, dtypes, passes=PASSES):
    for layer, dtype, last, name in itertools.product(layers, dtypes, (False, True), passes):
        yield layer, dtype, name, library.call_fields(layer, dtype, last, layer.mask(name))


def workspace_limit(layer, dtype, pass_name):
    tensors = math.prod(layer.output_shape)
    tensors += math.prod(layer.shape) * (2 if pass_name == "backward" else 1)
    return max(4e6, 0.05 * tensors * dtype.itemsize) + 4 * math.prod(layer.weight_shape)


def check_plans(gpu, layers, dtypes, passes):
    shared_limit = library.facts(gpu)["shared_per_block"]
    for layer, dtype, name, fields in calls(layers, dtypes, passes):
        plans = library.plans(fields, gpu)
        launches = [launch for plan in plans for launch in plan.launches]
        tuned = {result for x in launches if x.family != "general" for result in x.results}
        assert tuned == {result for x in launches for result in x.results}, (layer.label, name)
        for plan in plans:
            assert plan.workspace_bytes <= workspace_limit(layer, dtype, name), layer.label
            for launch in plan.launches:
                assert launch.figures["shared_bytes"] <= shared_limit, (layer.label, launch.text)


@pytest.mark.ci
@pytest.mark.parametrize("dtype", TUNED_DTYPES)
def test_every_real_layer_has_a_tuned_kernel_and_bounded_memory(dtype):
    check_plans(library.H100, LAYERS + UNLISTED, [dtype], PASSES)


@pytest.mark.ci
@pytest.mark.parametrize("architecture", [a for a in library.ARCHITECTURES if a != 90])
def test_on_every_architecture(architecture):
    check_plans(library.Gpu(architecture), LAYERS + UNLISTED, [torch.float32], PASSES[:2])


@pytest.mark.parametrize(
    ("text", "dtype", "name", "family", "reason"),
    [
        ("2x8x8x8x8 k3", torch.float64, "forward", "march", "no float64"),
        ("2x8x8x8x8 k9 m2", torch.float32, "dx", "wide", "multiplier"),
        ("2x8x8x8x8 k3 m33", torch.float32, "dx", "march", "multiplier above 32"),
        ("2x8x16x16x16 k3 s2 d2", torch.float32, "forward", "march", "a stride and a dilation"),
        ("2x8x16x16x16 k4 s4 p0", torch.float32, "dw", "march", "no instance"),
        ("2x8x8x8x8 k1 m33", torch.float32, "dx", "pointwise", "above 8"),
    ],
)
def test_the_general_kernel_takes_what_the_others_refuse(text, dtype, name, family, reason):
    for *_, fields in calls([parse_layer(text)], [dtype], [name]):
        plan = library.plans(fields)[0]
        assert plan.families == {"general"}
        assert reason in plan.refusals[family]


@pytest.mark.parametrize(
    ("text", "results"),
    [("2x32x64x64x64 k3 bias", ["dx", "dw", "db"]), ("2x32x16x32x32 k2 p0", ["dx", "dw"])],
)
def test_the_backward_of_small_kernels_is_one_fused_launch(text, results):
    for *_, fields in calls([parse_layer(text)], TUNED_DTYPES, ["backward"]):
        (launch,) = library.plans(fields)[0].launches
        assert launch.results == results


@pytest.mark.parametrize("channels_last", [False, True])
def test_absurd_geometry_is_planned_at_once_and_within_the_grid_limit(channels_last):
    base = parse_layer("1x2x4x4x4 k3 bias")
    for change in (
        {"stride": (2**28,) * 3},
        {"dilation": (2**26,) * 3, "padding": ((2**26,) * 2,) * 3},
        {"shape": (2**36, 2, 4, 4, 4)},
        {"shape": (1, 2**25, 4, 4, 4)},
        {"shape": (1, 2, 2**28, 1, 1)},
        {"shape": (1, 2, 1, 2**16, 2**16)},
        {"shape": (1, 2, 1, 1, 2**28), "kernel": (1, 9, 9), "padding": ((0, 0), (4, 4), (4, 4))},
    ):
        layer = dataclasses.replace(base, **change)
        for name in PASSES:
            fields = library.call_fields(layer, torch.float16, channels_last, layer.mask(name))
            for plan in library.plans(fields):
                assert all(1 <= launch.figures["blocks"] < 2**31 for launch in plan.launches)


@pytest.mark.parametrize("text", ["16x54x16x56x56 k3", "2x32x128x128x128 k3 s2 bias"])
def test_a_common_layer_requests_little_more_memory_than_it_must(text):
    for layer, dtype, name, fields in calls([parse_layer(text)], [torch.float32], PASSES[:2]):
        requested = 32 * library.sectors(fields, blocks=6)
        assert 0.8 < requested / layer.compulsory_bytes(name, dtype.itemsize) < 1.6


@pytest.mark.parametrize("text", ["8x96x8x56x56 k3 s1x4x4", "2x512x8x8x8 k3 bias"])
@pytest.mark.parametrize("name", PASSES[:2])
def test_short_rows_are_requested_in_whole_sectors(text, name):
    layer = parse_layer(text)
    fields = library.call_fields(layer, torch.bfloat16, False, layer.mask(name))
    assert 32 * library.sectors(fields, blocks=6) < 1.6 * layer.compulsory_bytes(name, 2)


@pytest.mark.parametrize("part", ["dividers", "cache"])
def test_small_parts_at_their_limits(part):
    done = subprocess.run([built("units"), part], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.ci
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_quick_search_misses_little(dtype, monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")
    patches = parse_layer("8x96x16x56x56 k4 s4 p0")
    for layer, _, name, fields in calls([*LAYERS, *UNLISTED, patches], [dtype], PASSES[:2]):
        plans = library.plans(fields)
        assert plans[0].cycles < 1.15 * min(plan.cycles for plan in plans), (layer.label, name)
        assert all(n >= 0 for p in plans for x in p.launches for n in x.counts.values())
