"""With DWCONV3D_TENSOR_CORES unset, tensor cores run once they have passed a probe."""

import dataclasses
import itertools
import re

import pytest
import torch

from dwconv3d._operators import backends
from tests.api.twins import run_python
from tests.support.calls import forward
from tests.support.cases import HALF_DTYPES, each_dtype
from tests.support.operands import draw
from tests.support.oracle import assert_exact, oracle
from tools.emulator import library
from tools.emulator.backend import emulated
from tools.layers import make_layer

SWAPPED_COLUMNS, COARSE_ROUNDING = 1, 2
SMALL = make_layer((1, 2, 3, 32, 32), 7)
INDICES = itertools.count(1)

pytestmark = pytest.mark.filterwarnings("error")


def unprobed(**settings):
    return library.Gpu(sms=1, index=next(INDICES), **settings)


def call(gpu, dtype=torch.bfloat16, layer=SMALL):
    """Whether a probe ran, and the kernels that ran. The result must be right."""
    operands = draw(layer, dtype)
    with emulated(gpu) as symbols:
        y = forward(layer, operands, False)
    assert_exact("y", y, oracle(layer, operands).y)
    names = set(library.kernel_names(symbols))
    return any(re.match("general", name) for name in names), names


def kernels_with(setting, monkeypatch, dtype=torch.bfloat16):
    with monkeypatch.context() as patch:
        patch.setenv("DWCONV3D_TENSOR_CORES", setting)
        probed, names = call(unprobed(), dtype)
    assert not probed
    return names


@each_dtype(HALF_DTYPES)
def test_sound_tensor_cores_are_probed_once_and_then_used(dtype, monkeypatch):
    gpu, state = unprobed(), torch.get_rng_state()
    assert call(gpu, dtype)[0]
    assert torch.equal(state, torch.get_rng_state())
    assert call(gpu, dtype) == (False, kernels_with("1", monkeypatch, dtype))
    assert kernels_with("1", monkeypatch, dtype) != kernels_with("0", monkeypatch, dtype)


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize(
    ("fault", "words"), [(SWAPPED_COLUMNS, "small integers"), (COARSE_ROUNDING, "a long sum")]
)
def test_faulty_tensor_cores_warn_once_and_are_not_used(dtype, fault, words, monkeypatch):
    gpu = unprobed(mma_fault=fault)
    with pytest.warns(UserWarning, match=f"failed their probe.*{words}") as caught:
        call(gpu, dtype)
    assert len(caught) == 1
    for later in HALF_DTYPES:
        assert call(gpu, later) == (False, kernels_with("0", monkeypatch, later))


def test_after_a_failed_probe_a_forced_plan_is_one_of_those_without_them(monkeypatch):
    gpu = unprobed(mma_fault=SWAPPED_COLUMNS)
    with pytest.warns(UserWarning, match="failed their probe"):
        call(gpu)
    forced = [dataclasses.replace(gpu, plan=index) for index in range(3)]
    ran = [call(each) for each in forced]
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "0")
    assert ran == [call(each) for each in forced]


def test_one_forces_them_without_a_probe(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")
    with pytest.raises(AssertionError):
        call(unprobed(mma_fault=SWAPPED_COLUMNS))


def test_a_capture_puts_the_probe_off(monkeypatch):
    gpu = unprobed()
    capturing = dataclasses.replace(gpu, capturing=True)
    assert call(capturing) == (False, kernels_with("0", monkeypatch))
    assert call(gpu)[0]
    assert call(capturing) == (False, kernels_with("1", monkeypatch))


def test_calls_that_cannot_use_them_do_not_probe():
    assert not call(unprobed(), torch.float32)[0]
    assert not call(unprobed(), layer=make_layer((1, 2, 3, 32, 32), 3, 3))[0]


@pytest.mark.gpu
def test_a_first_call_inside_a_graph_and_the_probe_after_it_on_a_gpu():
    if not backends.cuda.has_tensor_cores(0):
        pytest.skip("needs code for sm_80 or newer")
    program = """
import torch, dwconv3d
from dwconv3d._operators import backends
shapes = (2, 8, 8, 32, 32), (8, 1, 5, 5, 5)
x, w = (torch.randint(-3, 4, shape, device="cuda").half() for shape in shapes)
state, graph = torch.cuda.get_rng_state(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = dwconv3d.depthwise_conv3d(x, w, padding=2)
graph.replay()

# Some cards never choose tensor cores for this layer. The probe shows by its allocations.
geometry = (1,) * 3, (2,) * 6, (1,) * 3, False, False
plans = backends.plans(x.device, x.dtype, *shapes, geometry, None)
backends.cuda.force_plan([plan.families for plan in plans].index({"mma"}))
allocations = []
for _ in range(2):
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    y = dwconv3d.depthwise_conv3d(x, w, padding=2)
    allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)
    assert torch.equal(y, captured)
assert allocations[0] > allocations[1] == 1, allocations
assert torch.equal(state, torch.cuda.get_rng_state())
"""
    done = run_python("-W", "error:dwconv3d", "-c", program)
    assert done.returncode == 0, done.stderr
