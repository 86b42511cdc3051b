"""Every compiled kernel runs, under every plan that the planner could choose, and is exact."""

import random

import pytest
import torch

from tests.cuda.layers import LAYERS, TUNED_DTYPES
from tests.cuda.plans import check_every_plan, emulated_plans, real_plans
from tests.support.calls import ALL
from tests.support.cases import DTYPES, MASKS, each_case, each_dtype, each_layout
from tools.emulator import library
from tools.layers import make_layer

pytestmark = pytest.mark.ci


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")


@each_dtype()
def test_every_kernel_is_reached_and_exact(dtype):
    symbols = set()
    each_plan = emulated_plans(library.Gpu(sms=2), symbols)
    for layer in LAYERS.values():
        for channels_last in (False, True):
            check_every_plan(each_plan, "cpu", layer, dtype, channels_last)

    compiled = library.compiled_kernels()
    types = dict(zip(DTYPES, ("float", "double", "Half", "BFloat16"), strict=True))
    assert all(any(name in kernel for name in types.values()) for kernel in compiled)
    assert set(library.kernel_names(symbols)) == {k for k in compiled if types[dtype] in k}


@pytest.mark.gpu
@each_case(LAYERS)
@each_layout
@each_dtype(TUNED_DTYPES)
def test_every_plan_is_exact_on_a_gpu(layer, channels_last, dtype):
    check_every_plan(real_plans, "cuda", layer, dtype, channels_last)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(17, 8, 1), (2, 100, 2), (3, 40, 7), (1, 4, 16), (2, 2, 200)])
@pytest.mark.parametrize("side", [2, 4, 7])
@each_dtype([torch.float32, torch.bfloat16])
def test_flat_planes_at_any_depth(side, shape, transposed, dtype):
    symbols, layer = set(), make_layer((*shape, side, side), 3, transposed=transposed)
    each_plan = emulated_plans(library.Gpu(sms=1), symbols, "flat")
    check_every_plan(each_plan, "cpu", layer, dtype, False)
    assert sum(name.startswith("flat") for name in library.kernel_names(symbols)) == 2


@pytest.mark.parametrize("padding", [0, 1, (1, 2, 3)], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 3, 41, 8), (1, 2, 3, 70, 56), (3, 1, 4, 9, 48)], ids=str)
@pytest.mark.parametrize("stride", [(1, 4, 4), (1, 8, 8)], ids=str)
@each_dtype([torch.float32, torch.bfloat16])
def test_aligned_rows_between_the_gaps_of_a_stride(stride, shape, padding, dtype):
    each_plan = emulated_plans(library.Gpu(sms=1), family="march")
    check_every_plan(each_plan, "cpu", make_layer(shape, 3, stride, padding), dtype, False)


def random_layer(rng):
    """One of the tuned geometries, with everything that is a run-time value drawn afresh."""
    base = rng.choice([layer for layer in LAYERS.values() if not layer.padding_mode])
    pointwise = base.kernel == (1, 1, 1)
    kernel, stride = list(base.kernel), list(base.stride)
    if not pointwise and rng.random() < 0.4:
        kernel[0], stride[0] = rng.randint(1, 9), rng.choice([1, 1, 2, 3])
    while True:
        dilation = [rng.choice([1, 1, 1, 2, 3] if s == 1 else [1, 1, 1, 1, s]) for s in stride]
        halves = [d * (k // 2) for k, d in zip(kernel, dilation, strict=True)]
        if not pointwise and rng.random() < 0.5:
            halves = [(rng.randint(0, 2 * h + 2), rng.randint(0, 2 * h + 2)) for h in halves]
        sizes = [rng.choice(options) for options in ([1, 2, 5, 9, 70], range(1, 40), range(1, 70))]
        sizes[2] = rng.choice([sizes[2], sizes[2] // 8 * 8 + 8])
        layer = make_layer(
            (rng.choice([1, 2, 3, 9]), rng.choice([1, 3, 8, 14, 17, 24, 54, 72]), *sizes),
            tuple(kernel),
            tuple(stride),
            halves,
            tuple(dilation),
            multiplier=rng.randint(1, 9) if pointwise else rng.choice([1, 1, 1, 1, 2, 3, 6]),
            transposed=rng.random() < 0.3,
        )
        elements = max(torch.Size(layer.shape).numel(), torch.Size(layer.output_shape).numel())
        if min(layer.output_shape) > 0 and layer.macs < 1e6 and elements < 6e4:
            return layer


@pytest.mark.parametrize(
    "seeds",
    [range(80)] + [pytest.param(range(n, n + 500), marks=pytest.mark.slow) for n in (80, 580)],
    ids=str,
)
def test_every_plan_of_random_layers_is_exact(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        gpu = library.Gpu(rng.choice(library.ARCHITECTURES), sms=rng.choice([1, 1, 2, 5, 0]))
        check_every_plan(
            emulated_plans(gpu),
            "cpu",
            random_layer(rng),
            rng.choice(TUNED_DTYPES),
            channels_last=rng.random() < 0.5,
            masks=(None, rng.choice(MASKS + MASKS[-1:] * 6)),
            offset=rng.choice([0, 0, 0, 1, 2, 4]),
        )


@each_layout
@pytest.mark.parametrize(
    "layer",
    [
        make_layer((1, 16, 9, 9, 9), 3, padding=3, dilation=3),
        make_layer((1, 8, 3, 5, 5), 3, padding=2, dilation=2),
        make_layer((1, 4, 6, 20, 20), 5, padding=4, dilation=2),
    ],
    ids=lambda layer: layer.spec,
)
def test_a_block_with_several_items(layer, channels_last):
    """Lattices of unequal size follow each other in one block, which keeps its sums and stages."""
    gpu = library.Gpu(sms=1)
    plans = library.plans(library.call_fields(layer, torch.float32, channels_last, ALL), gpu)
    launches = [launch for plan in plans for launch in plan.launches]
    assert max(launch.figures.get("items_of_a_block", 1) for launch in launches) > 1
    check_every_plan(emulated_plans(gpu), "cpu", layer, torch.float32, channels_last)


@pytest.mark.parametrize("family", ["march", "mma"])
@pytest.mark.parametrize("kernel", [3, (9, 3, 3)], ids=str)
def test_a_large_layer_takes_its_tiles_before_its_filters(family, kernel):
    gpu = library.Gpu(sms=1)

    def inner_groups(layer):
        plans = library.plans(library.call_fields(layer, torch.bfloat16, False, ALL), gpu)
        launches = [launch for plan in plans for launch in plan.launches]
        return {launch.figures["inner_groups"] for launch in launches if launch.family == family}

    small, large = (make_layer((1, 11, depth, 40, 72), kernel) for depth in (2, 7))
    assert max(inner_groups(small)) > 1
    assert inner_groups(large) == {1}
    check_every_plan(emulated_plans(gpu, family=family), "cpu", large, torch.bfloat16, False)


@each_layout
@pytest.mark.parametrize("multiplier", [2, 3, 5, 8, 17, 32])
@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
def test_dx_adds_up_the_filters_of_a_channel(stride, transposed, multiplier, channels_last):
    layer = make_layer((2, 3, 3, 5, 6), 3, stride, multiplier=multiplier, transposed=transposed)
    gpu, masks = library.Gpu(sms=2), (ALL, (True, False, False))
    for mask in masks:
        plans = library.plans(library.call_fields(layer, torch.float32, channels_last, mask), gpu)
        assert any(plan.families == {"march"} for plan in plans)
    check_every_plan(emulated_plans(gpu), "cpu", layer, torch.float32, channels_last, masks)


@each_layout
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("sides", [(1, 2), (2, 1), (0, 2), (2, 0), (2, 2), (1, 3), (3, 1)])
def test_db_takes_the_outputs_that_uneven_padding_adds(sides, axis, channels_last):
    padding = [sides if a == axis else 1 for a in range(3)]
    layer = make_layer((1, 2, 4, 8, 8), 3, padding=padding)
    check_every_plan(emulated_plans(library.H100), "cpu", layer, torch.float32, channels_last)
