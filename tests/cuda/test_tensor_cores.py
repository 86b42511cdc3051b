"""The tensor-core kernels: when they run, their fragment maps, and how far a NaN spreads."""

import importlib.metadata
import shutil
import subprocess

import pytest
import torch

from tests.cuda.plans import emulated_plans, real_plans
from tests.support.calls import ALL, backward, forward
from tests.support.cases import HALF_DTYPES, each_case, each_dtype
from tests.support.operands import Operands, draw, integers, normal, place_all
from tests.support.oracle import Results, assert_close, assert_exact, assert_results, oracle
from tools.cmake import ROOT
from tools.emulator import library
from tools.layers import make_layer, parse_layer

LARGE = parse_layer("2x64x64x64x64 k5 bias")
EACH_GPU = pytest.mark.parametrize(
    ("each_plan", "device"),
    [
        pytest.param(emulated_plans(library.Gpu(sms=1)), "cpu", id="emulator"),
        pytest.param(real_plans, "cuda", id="cuda", marks=pytest.mark.gpu),
    ],
)


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")


def families(layer, dtype, channels_last=False, mask=None, gpu=library.H100, plans=slice(None)):
    found = library.plans(library.call_fields(layer, dtype, channels_last, mask), gpu)
    return {family for plan in found[plans] for family in plan.families}


def on_tensor_cores(each_plan, layer, dtype, mask, run):
    """The results of each plan that runs wholly on tensor cores."""
    if each_plan is real_plans and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80 or newer")
    results = [
        run() for plan in each_plan(layer, dtype, False, mask, 16) if plan.families == {"mma"}
    ]
    assert results
    return results


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("mask", [None, ALL])
@pytest.mark.parametrize("text", [LARGE.spec, "2x48x48x48x48 k7 bias", "8x128x8x28x28 k5 bias"])
def test_large_kernels_choose_them(text, mask, dtype):
    assert families(parse_layer(text), dtype, mask=mask, plans=slice(1)) == {"mma"}


def test_they_are_not_chosen_without_a_clear_gain():
    assert "mma" not in families(parse_layer("2x384x6x6x6 k7"), torch.float16, plans=slice(1))


def test_they_never_run_elsewhere(monkeypatch):
    assert "mma" not in families(LARGE, torch.float32)
    assert "mma" not in families(LARGE, torch.float16, gpu=library.Gpu(75))
    assert "mma" not in families(parse_layer("2x64x64x64x64 k5 s2"), torch.float16)
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "0")
    assert "mma" not in families(LARGE, torch.float16)


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "yes")
    with pytest.raises(RuntimeError, match="DWCONV3D_TENSOR_CORES must be 0 or 1, got 'yes'"):
        families(LARGE, torch.float16)


@EACH_GPU
@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("values", [integers, normal])
@each_case(
    {
        "k5": make_layer((2, 2, 3, 28, 28), 5),
        "k5-ragged": make_layer((1, 2, 3, 30, 46), 5, bias=False),
        "k7": make_layer((1, 2, 4, 17, 20), 7),
        "k177-valid": make_layer((1, 2, 2, 38, 46), (1, 7, 7), padding=0),
        "k259": make_layer((1, 2, 4, 17, 20), (2, 5, 9)),
        "k376": make_layer((1, 2, 4, 17, 20), (3, 7, 6)),
    }
)
def test_they_meet_the_same_bounds(each_plan, device, dtype, values, layer):
    operands = draw(layer, dtype, values, parameter_dtype=torch.float32)
    compare = assert_exact if values is integers else assert_close
    placed, expected = place_all(operands, device, False), oracle(layer, operands)
    for y in on_tensor_cores(each_plan, layer, dtype, None, lambda: forward(layer, placed, False)):
        compare("y", y, expected.y)
    for grads in on_tensor_cores(
        each_plan, layer, dtype, ALL, lambda: backward(layer, placed, False)
    ):
        assert_results(Results(None, *grads), expected, compare)


@EACH_GPU
def test_long_sums_are_flushed_before_truncation_shows(each_plan, device):
    layer, mask = make_layer((1, 1, 640, 16, 16), (1, 5, 5)), (False, True, True)
    operands = draw(layer, torch.float16, parameter_dtype=torch.float32)
    operands = operands._replace(x=operands.x.fill_(0.7), dy=operands.dy.fill_(0.1))
    placed, expected = place_all(operands, device, False), oracle(layer, operands)
    for grads in on_tensor_cores(
        each_plan, layer, torch.float16, mask, lambda: backward(layer, placed, False, mask)
    ):
        assert_results(Results(None, *grads), expected, assert_close)


@EACH_GPU
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("kernel", "column"), [(5, 0), (5, 19), (5, 20), (7, 11), (7, 12)])
def test_a_nan_spreads_only_along_its_rows_and_at_most_15_minus_padding_columns(
    each_plan, device, poison, kernel, column
):
    layer, reach = make_layer((2, 2, 8, 12, 40), kernel, bias=False), kernel // 2
    x = torch.ones(layer.shape, dtype=torch.bfloat16)
    x[0, 1, 4, 5, column] = poison
    weight = torch.ones(layer.weight_shape, dtype=x.dtype)
    placed = place_all(Operands(x, weight, None, x), device, False)

    def box(columns):
        inside = torch.zeros(layer.shape, dtype=torch.bool)
        depth, height = slice(4 - reach, 5 + reach), slice(5 - reach, 6 + reach)
        inside[0, 1, depth, height, max(column - columns, 0) : column + columns + 1] = True
        return inside

    for y in on_tensor_cores(
        each_plan, layer, x.dtype, None, lambda: forward(layer, placed, False)
    ):
        spoilt = ~y.isfinite().cpu()
        assert spoilt[box(reach)].all()
        assert not spoilt[~box(15 - reach)].any()
        assert spoilt.sum(-1).max() <= 16


def test_the_fragment_maps_agree_with_cute(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("CuTe includes the CUDA toolkit's headers, and there is no nvcc")
    try:
        files = importlib.metadata.files("nvidia-cutlass")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cutlass")
    header = next(f.locate() for f in files if f.as_posix().endswith("include/cute/tensor.hpp"))
    source, program = ROOT / "tools/emulator/cute_check.cpp", tmp_path / "cute_check"
    subprocess.run(
        ["nvcc", "-std=c++17", f"-I{header.parents[1]}", source, "-o", program], check=True
    )
    done = subprocess.run([program], capture_output=True, text=True)
    assert done.stdout == "1536 compared, 0 mismatches\n"
