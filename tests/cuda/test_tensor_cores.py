"""The tensor-core kernels: when they run, their fragment maps, and how far a NaN spreads."""

import contextlib
import importlib.metadata
import itertools
import shutil
import subprocess

import pytest
import torch

from dwconv3d._operators import backends
from tests.cuda.plans import emulated_plans, real_plans
from tests.support.calls import ALL, backward, forward
from tests.support.cases import HALF_DTYPES, each_case, each_dtype, each_layout
from tests.support.nonfinite import check_spread
from tests.support.operands import Operands, draw, integers, normal, place_all, positive
from tests.support.oracle import Results, assert_close, assert_exact, assert_results, oracle
from tools.cmake import ROOT
from tools.emulator import library
from tools.layers import make_layer, parse_layer

DW_AND_DB = (False, True, True)
LARGE = parse_layer("2x64x64x64x64 k5 bias")
EACH_GPU = pytest.mark.parametrize(
    ("each_plan", "device"),
    [
        pytest.param(emulated_plans(library.Gpu(sms=1), finite=False), "cpu", id="emulator"),
        pytest.param(real_plans, "cuda", id="cuda", marks=pytest.mark.gpu),
    ],
)


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")


def families(layer, dtype, channels_last=False, mask=None, gpu=library.H100, plans=slice(None)):
    found = library.plans(library.call_fields(layer, dtype, channels_last, mask), gpu)
    return {family for plan in found[plans] for family in plan.families}


def on_tensor_cores(each_plan, device, layer, operands, last, mask, most=None):
    """The results of each plan that runs wholly on tensor cores, chosen or not."""
    if each_plan is real_plans and not backends.cuda.has_tensor_cores(torch.cuda.current_device()):
        pytest.skip("needs code for sm_80 or newer")
    placed = place_all(operands, device, last)

    def run():
        if mask is None:
            return Results(forward(layer, placed, last), None, None, None)
        return Results(None, *backward(layer, placed, last, mask))

    with contextlib.closing(each_plan(layer, operands.x.dtype, last, mask, 16)) as plans:
        results = list(itertools.islice((run() for p in plans if p.families == {"mma"}), most))
    assert results
    return results


@each_layout
@pytest.mark.parametrize("mask", [None, ALL])
@pytest.mark.parametrize(
    "text", [LARGE.spec, "2x48x48x48x48 k7 bias", "8x128x8x28x28 k5 bias", "8x64x16x56x56 k3"]
)
def test_large_layers_choose_them(text, mask, channels_last):
    assert families(parse_layer(text), torch.bfloat16, channels_last, mask, plans=slice(1)) == {
        "mma"
    }


@pytest.mark.parametrize("mask", [None, ALL])
@pytest.mark.parametrize("architecture", [a for a in library.ARCHITECTURES if a >= 80])
def test_k3_gets_them_only_where_they_are_fast(architecture, mask):
    chosen = families(
        parse_layer("8x64x16x56x56 k3"),
        torch.bfloat16,
        False,
        mask,
        library.Gpu(architecture),
        slice(1),
    )
    assert chosen == ({"march"} if architecture in (86, 89, 120) else {"mma"})


def test_64_fma_lanes_make_an_estimate_longer(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "0")
    fields = library.call_fields(LARGE, torch.float32, False)
    for architecture, lanes in ((70, 64), (75, 64), (80, 64), (86, 128), (90, 128)):
        (launch,) = library.plans(fields, library.Gpu(architecture, sms=16))[0].launches
        assert 0.9 < launch.figures["cycles"] / (LARGE.macs / 16 / lanes) < 1.8


def test_they_never_run_elsewhere(monkeypatch):
    assert "mma" not in families(LARGE, torch.float32)
    assert "mma" not in families(LARGE, torch.float16, gpu=library.Gpu(75))
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "0")
    assert "mma" not in families(LARGE, torch.float16)


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "yes")
    with pytest.raises(RuntimeError, match="DWCONV3D_TENSOR_CORES must be 0 or 1, got 'yes'"):
        families(LARGE, torch.float16)


GEOMETRIES = {
    "k3": make_layer((3, 4, 3, 9, 36), 3),
    "k3-odd": make_layer((2, 2, 2, 13, 13), 3),
    "k3-valid": make_layer((1, 8, 3, 20, 14), 3, padding=0),
    "k3-stride2": make_layer((2, 4, 5, 9, 16), 3, 2),
    "k5": make_layer((2, 2, 3, 18, 28), 5),
    "k5-deep": make_layer((1, 2, 40, 4, 8), 5),
    "k5-dilated": make_layer((1, 2, 6, 15, 18), 5, dilation=2),
    "k5-stride2": make_layer((1, 4, 6, 11, 20), 5, 2),
    "k5-transposed": make_layer((1, 2, 3, 5, 10), 5, 2, transposed=True),
    "k177": make_layer((1, 2, 2, 23, 26), (1, 7, 7), padding=0),
    "k376-uneven": make_layer((1, 2, 4, 9, 21), (3, 7, 6), padding=((2, 0), (1, 4), (5, 1))),
    "k13-along-depth": make_layer((1, 2, 20, 3, 12), (13, 1, 1)),
    "k13-along-width": make_layer((1, 2, 2, 3, 36), (1, 1, 13)),
}


@EACH_GPU
@each_layout
@each_dtype(HALF_DTYPES)
@each_case(GEOMETRIES)
def test_they_meet_the_same_bounds(each_plan, device, dtype, layer, channels_last):
    operands = draw(layer, dtype, normal, parameter_dtype=torch.float32)
    expected = oracle(layer, operands)
    for mask in (None, ALL):
        for results in on_tensor_cores(each_plan, device, layer, operands, channels_last, mask, 2):
            assert_results(results, expected, assert_close)


@EACH_GPU
@each_layout
@pytest.mark.parametrize("kernel", [3, 7])
@pytest.mark.parametrize(
    ("dtype", "values", "parameter_dtype"),
    [
        (torch.float16, integers, None),
        (torch.bfloat16, integers, torch.float32),
        (torch.float16, positive, torch.float32),
    ],
    ids=["exact", "exact-autocast", "one-sign"],  # One sign shows truncation.
)
def test_a_larger_layer_meets_them_too(
    each_plan, device, dtype, values, parameter_dtype, kernel, channels_last
):
    layer = make_layer((1, 2, 7, 32, 32) if device == "cpu" else (2, 16, 16, 32, 32), kernel)
    operands = draw(layer, dtype, values, parameter_dtype)
    expected = oracle(layer, operands)
    for mask in (None, ALL):
        (results,) = on_tensor_cores(each_plan, device, layer, operands, channels_last, mask, 1)
        assert_results(results, expected, assert_exact if values is integers else assert_close)


@EACH_GPU
@each_layout
@pytest.mark.parametrize(
    ("stride", "dilation", "padding"),
    [(2, 2, 4), (2, 4, 8), (4, 2, 2), ((2, 1, 3), (2, 2, 3), ((0, 3), (1, 2), (6, 1)))],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_stride_with_a_dilation_reads_a_lattice(
    each_plan, device, transposed, stride, dilation, padding, channels_last
):
    shape = (2, 2, 4, 5, 6) if transposed else (2, 2, 11, 14, 19)
    layer = make_layer(shape, 5, stride, padding, dilation, transposed=transposed)
    operands = draw(layer, torch.float16)
    towards_coarse = (True, False, False) if transposed else None
    for mask in (towards_coarse, (False, True, not transposed)):
        for results in on_tensor_cores(each_plan, device, layer, operands, channels_last, mask, 2):
            assert_results(results, oracle(layer, operands))


@EACH_GPU
@pytest.mark.parametrize("kernel", [3, (1, 5, 5)])
def test_truncation_does_not_add_up_in_long_sums(each_plan, device, kernel):
    layer = make_layer((1, 1, 1100, 16, 16), kernel)
    operands = draw(layer, torch.float16, parameter_dtype=torch.float32)
    operands = operands._replace(x=operands.x.fill_(0.7), dy=operands.dy.fill_(0.1))
    for results in on_tensor_cores(each_plan, device, layer, operands, False, DW_AND_DB, 2):
        assert_results(results, oracle(layer, operands), assert_close)


@EACH_GPU
@each_layout
@pytest.mark.parametrize(("dtype", "poison"), [(torch.bfloat16, "inf"), (torch.float16, "nan")])
@pytest.mark.parametrize("kernel", [3, 7])
def test_one_bad_element_spoils_its_window_and_no_more(
    each_plan, device, dtype, poison, kernel, channels_last
):
    layer = make_layer((2, 4, 8, 9, 16), kernel, bias=False)
    x, weight = torch.ones(layer.shape, dtype=dtype), torch.ones(layer.weight_shape, dtype=dtype)
    x[1, 1, 4, 5, 9] = float(poison)
    operands = Operands(x, weight, None, x)
    for y, *_ in on_tensor_cores(each_plan, device, layer, operands, channels_last, None, 2):
        same = y.isinf() if poison == "inf" else y.isnan()
        assert same.sum() == (~y.isfinite()).sum() == kernel**3


@EACH_GPU
@each_layout
@pytest.mark.parametrize(
    ("names", "reach"), [(["x", "dy"], "window"), (["weight"], "channel")], ids=["data", "weight"]
)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@each_case(GEOMETRIES)
def test_a_nan_or_inf_stays_in_its_window_and_channel(
    each_plan, device, layer, poison, names, reach, channels_last
):
    def run(operands):
        (outputs,), (gradients,) = (
            on_tensor_cores(each_plan, device, layer, operands, channels_last, mask, 1)
            for mask in (None, ALL)
        )
        return gradients._replace(y=outputs.y)

    check_spread(run, layer, torch.bfloat16, poison, names, reach)


def test_the_emulator_lets_no_repair_pass_on_finite_data():
    layer = GEOMETRIES["k3"]
    operands = draw(layer, torch.bfloat16)
    operands.x[0, 0, 0, 0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="a NaN among finite data"):
        on_tensor_cores(emulated_plans(library.H100), "cpu", layer, operands, False, None)


@pytest.mark.ci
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
