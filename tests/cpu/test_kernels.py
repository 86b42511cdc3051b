"""The vector kernels of every instruction set that this processor has, through the operators."""

from pathlib import Path

import pytest
import torch

from dwconv3d import _cpu
from tests.api.twins import run_python
from tests.support.calls import check, forward, run
from tests.support.cases import GEOMETRIES, HALF_DTYPES, each_case, each_dtype, each_layout
from tests.support.operands import draw, normal, place_all
from tests.support.oracle import assert_exact, assert_results
from tools.layers import make_layer

# Several tiles and tasks each, in every family.
TILED = {
    "k3": make_layer((1, 19, 9, 70, 75), 3),
    "k3-stride2": make_layer((1, 70, 9, 45, 45), 3, 2),
    "k3-transposed": make_layer((1, 5, 6, 50, 70), 3, 2, transposed=True),
    "k3-dilated": make_layer((2, 24, 13, 20, 21), 3, dilation=3),
    "k511": make_layer((1, 3, 9, 90, 101), (5, 1, 1)),
    "k1-multiplier": make_layer((2, 18, 7, 30, 33), 1, multiplier=4),
    "patches": make_layer((1, 2, 16, 32, 32), 8, 8, 0, multiplier=150),
    "large-plane": make_layer((1, 1, 2, 50, 60), (1, 33, 33)),
    "upsampling": make_layer(
        (1, 3, 2, 8, 8), (1, 64, 64), (1, 32, 32), (0, 16, 16), transposed=True
    ),
}


@pytest.fixture(params=["avx512", "avx2", "portable"])
def isa(request, monkeypatch):
    if request.param not in _cpu.available_isas():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("DWCONV3D_CPU_ISA", request.param)
    assert _cpu.isa() == request.param


def test_the_fastest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("DWCONV3D_CPU_ISA", raising=False)
    assert _cpu.isa() == _cpu.available_isas()[0]
    assert _cpu.available_isas()[-1] == "portable"


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_instruction_sets_are_those_that_the_operating_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    needs = {"avx512": avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "avx2": avx2}
    expected = [name for name, wanted in needs.items() if wanted <= flags]
    assert _cpu.available_isas() == [*expected, "portable"]


@each_dtype([torch.float32, torch.float64])
def test_an_unknown_instruction_set_is_refused(monkeypatch, dtype):
    monkeypatch.setenv("DWCONV3D_CPU_ISA", "sse9")
    layer = GEOMETRIES["k3"]
    with pytest.raises(RuntimeError, match=r"DWCONV3D_CPU_ISA must be one of .*portable.*'sse9'"):
        forward(layer, draw(layer, dtype), False)


@each_layout
@each_dtype()
def test_small_integers_are_exact(isa, dtype, channels_last):
    for layer in GEOMETRIES.values():
        check("cpu", layer, dtype, channels_last, placements=("offset-1",) * 4)


@pytest.mark.ci
@each_layout
@each_case(TILED)
def test_tiles_join_up(isa, layer, channels_last):
    check("cpu", layer, torch.bfloat16, channels_last, parameter_dtype=torch.float32)


@each_layout
@each_case(TILED)
def test_the_thread_count_does_not_change_a_bit(isa, layer, channels_last):
    operands = place_all(draw(layer, torch.float32, normal), "cpu", channels_last)
    previous = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = run(layer, operands, channels_last)
        torch.set_num_threads(3)
        assert_results(run(layer, operands, channels_last), alone)
    finally:
        torch.set_num_threads(previous)


@each_layout
def test_an_earlier_call_leaves_nothing_in_scratch(isa, channels_last):
    large = TILED["k3"]
    poison = draw(large, torch.float32).map(lambda tensor: tensor.fill_(torch.nan))
    poison = place_all(poison, "cpu", channels_last)
    for name in ("k3-odd-rows", "k3-stride2", "k3-transposed", "k3-padding-beyond-kernel"):
        run(large, poison, channels_last)
        check("cpu", GEOMETRIES[name], torch.float32, channels_last)


@each_layout
@pytest.mark.parametrize("value", [0.1, 0.3, 0.7])
def test_equal_terms_do_not_drift(isa, channels_last, value):
    """Equal terms all round the same way, so one float32 chain of them would be 1e-4 off."""
    layer = make_layer((1, 16, 21, 21, 22), 21, padding=0)
    many = make_layer((1, 16, 40, 64, 64), 3, padding=0)
    for chosen, names in ((layer, ("y",)), (many, ("dw", "db"))):
        operands = draw(chosen, torch.float32).map(lambda tensor: tensor.fill_(value))
        results = run(chosen, place_all(operands, "cpu", channels_last), channels_last)
        term = operands.x.flatten()[0].item()
        positions = operands.dy[0, 0].numel()
        expected = {"y": 21**3 * term**2 + term, "dw": positions * term**2, "db": positions * term}
        for name in names:
            assert (getattr(results, name).double() / expected[name] - 1).abs().max() < 2e-5, name


@each_layout
@each_dtype(HALF_DTYPES)
def test_every_16_bit_value_rounds_as_torch_does(isa, dtype, channels_last):
    """Times 1.5, half the values are ties; subnormals, overflows and NaNs are among them."""
    layer = make_layer((1, 16, 16, 16, 16), 1, bias=False)
    x = torch.arange(1 << 16).to(torch.int16).view(dtype).view(layer.shape)
    operands = draw(layer, dtype)._replace(x=x)
    operands.weight.fill_(1.5)
    y = forward(layer, place_all(operands, "cpu", channels_last), channels_last)
    expected = (x.float() * 1.5).to(dtype)
    assert torch.equal(y.isnan(), expected.isnan())
    assert_exact("y", y.masked_fill(y.isnan(), 0), expected.masked_fill(expected.isnan(), 0))


@pytest.mark.ci
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_thread_flushes_denormals_as_the_caller_does(dtype):
    program = f"""
import torch, dwconv3d
torch.set_num_threads(2)
x = torch.full((2, 64, 8, 32, 32), torch.finfo({dtype}).tiny / 16, dtype={dtype})
weight = x.new_ones(64, 1, 3, 3, 3)
assert dwconv3d.depthwise_conv3d(x, weight).all()
if torch.set_flush_denormal(True):
    results = [dwconv3d.depthwise_conv3d(x, weight) for _ in range(10)]
    torch.set_flush_denormal(False)
    assert not any(y.any() for y in results)
assert dwconv3d.depthwise_conv3d(x, weight).all()
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.ci
def test_a_failed_allocation_says_what_and_how_much():
    program = """
import resource, torch, dwconv3d
torch.set_num_threads(1)
x, weight = torch.ones(1, 1, 1, 1, 2**26, dtype=torch.bfloat16), torch.ones(1, 1, 1, 1, 2**26)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, -1))
with torch.autocast("cpu"):
    dwconv3d.depthwise_conv3d(x, weight)
"""
    assert "could not allocate 134217728 bytes of rounded" in run_python("-c", program).stderr
