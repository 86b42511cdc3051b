"""`compare`. Times are only checked to be there."""

import contextlib
import copy
import json
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dwconv3d
from dwconv3d._diagnostics import compare as _compare
from dwconv3d._diagnostics.dry_run import Subject
from dwconv3d._diagnostics.step import Step, on_kernels
from dwconv3d._operators import fallback, ops
from tests.api.twins import operator_names, volume


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(_compare, "CALL_SECONDS", 1e-4)


class Block(nn.Module):
    """Calls one layer twice and a function once, and changes all that it can."""

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv3d(4, 4, 3, padding=1, groups=4)
        self.rest = nn.Sequential(nn.Conv3d(4, 4, 1), nn.BatchNorm3d(4), nn.Dropout())

    def forward(self, inputs):
        self.depthwise.bias.data += random.random() + numpy.random.rand()
        x = self.rest(inputs.pop().mul_(2))
        x = self.depthwise(checkpoint(self.depthwise, x, use_reentrant=False))
        return {"blurred": F.conv_transpose3d(x, x.new_ones(4, 2, 1, 2, 2), stride=2, groups=4)}


@pytest.mark.parametrize("prepare", [lambda model: model, dwconv3d.convert], ids=["stock", "ours"])
def test_it_reports_each_distinct_call_and_the_step(real_device, prepare, tmp_path, capsys):
    model, x = prepare(Block().to(real_device)), volume(dtype=torch.float32).to(real_device)
    report = dwconv3d.compare(model, [x])
    assert [(call.call, call.count) for call in report.calls] == [
        ("2x4x3x6x5 k3 p1 float32 NCDHW", 2),
        ("2x4x3x6x5 k1x2x2 s2 m2 transposed float32 NCDHW", 1),
    ]
    for call in report.calls:
        assert 0 < call.error <= call.bound == 2e-5
        assert min(call.forward.seconds, call.backward.stock_seconds) > 0
    assert min(report.seconds, report.stock_seconds, report.share_before, report.share_after) > 0
    for words in ("whole step", "depthwise part", report.calls[0].backward.kernel, "torch "):
        assert words in str(report)
    assert "[3/3] the whole step" in capsys.readouterr().err

    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["versions"]["dwconv3d"] == dwconv3d.__version__
    assert saved["calls"][0]["forward"]["seconds"] == report.calls[0].forward.seconds


@pytest.mark.parametrize("enabled", [False, True])
def test_it_leaves_everything_as_it_was(enabled):
    model, inputs = Block(), [volume(dtype=torch.float32).requires_grad_()]
    gradient = model.depthwise.weight.grad = torch.ones_like(model.depthwise.weight)

    def state():
        generators = torch.get_rng_state(), random.getstate()[1], numpy.random.get_state()[1]
        gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
        return copy.deepcopy([model.state_dict(), gradients, inputs, generators])

    before = state()
    with dwconv3d.enable() if enabled else contextlib.nullcontext():
        dwconv3d.compare(model, inputs)
        assert dwconv3d.is_enabled() == enabled
    assert_close(state(), before, rtol=0, atol=0)
    assert model.depthwise.weight.grad is gradient
    assert not fallback.is_forced


@pytest.mark.parametrize("prepare", [lambda model: model, dwconv3d.convert], ids=["stock", "ours"])
def test_each_side_of_the_step_runs_its_own_kernels(prepare):
    step = Step(Subject(prepare(Block()), [[volume(dtype=torch.float32)]], {}))
    for ours in (False, True):
        with on_kernels(ours), operator_names() as names:
            step.prepared()()
        assert ("dwconv3d::conv" in names) == ("dwconv3d::conv_backward" in names) == ours


def test_it_respects_autocast_memory_format_and_no_grad():
    model = dwconv3d.DepthwiseConv3d(4, 4, 3).to(memory_format=torch.channels_last_3d)
    with torch.autocast("cpu"):
        (call,) = dwconv3d.compare(model, volume(dtype=torch.float32)).calls
    assert call.call.endswith("bfloat16 NDHWC")
    assert 1e-4 < call.error < call.bound
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert dwconv3d.compare(model, volume(dtype=torch.float32)).calls[0].backward is None


class Result:
    __slots__ = ("parts",)


class Distilled(nn.Module):
    """Of its four equal calls, two have a backward pass. It returns an object of its own."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv3d(4, 4, 3, padding=1, groups=4)

    def forward(self, x):
        with torch.no_grad():
            target = self.layer(x)
        result = Result()
        result.parts = {checkpoint(self.layer, self.layer(x), use_reentrant=True) - target}
        self.layer(x)
        return result


@pytest.mark.parametrize("prepare", [lambda model: model, dwconv3d.convert], ids=["stock", "ours"])
def test_a_call_has_a_backward_pass_if_the_step_runs_one(prepare):
    model, x = prepare(Distilled()), volume(dtype=torch.float32)
    calls = dwconv3d.compare(model, x).calls
    assert all(isinstance(call, dwconv3d.CallReport) for call in calls)
    assert sorted((call.backward is None, call.count) for call in calls) == [
        (False, 1),
        (False, 1),
        (True, 2),
    ]
    with on_kernels(True), operator_names() as names:
        Step(Subject(model, [x], {})).prepared()()
    assert names.count("dwconv3d::conv_backward") == 2


@pytest.mark.ci
@pytest.mark.parametrize("frozen", [False, True])
def test_a_compiled_model_is_timed_compiled_with_inductor(frozen):
    torch.compiler.reset()
    model = torch.compile(nn.Sequential(nn.Conv3d(4, 4, 3, groups=4), nn.ReLU()).eval())
    with torch._inductor.config.patch(freezing=frozen), torch.no_grad():
        report = dwconv3d.compare(model, volume(dtype=torch.float32))
    assert (report.unreached, report.calls[0].forward.taken) == (frozen, not frozen)
    assert ("The compiled model runs 1 of these calls" in str(report)) == frozen


def test_each_side_of_a_compiled_converted_model_runs_its_own_kernels():
    model = torch.compile(dwconv3d.DepthwiseConv3d(4, 4, 3), backend="aot_eager")
    step = Step(Subject(model, [volume(dtype=torch.float32)], {}))
    for ours in (True, False, True):
        with on_kernels(ours):
            step.prepared()()
            with operator_names() as names:
                step.prepared()()
        assert ("dwconv3d::conv" in names) == ("dwconv3d::conv_backward" in names) == ours


@pytest.mark.parametrize("prepare", [lambda model: model, dwconv3d.convert], ids=["stock", "ours"])
def test_an_empty_batch_has_no_calls(prepare):
    report = dwconv3d.compare(prepare(nn.Conv3d(4, 4, 3, groups=4).double()), volume(0, 4, 3, 3, 3))
    assert (report.calls, report.share_before) == ([], 0)


@pytest.mark.ci
def test_a_sliding_window_function_with_keyword_inputs():
    infer = pytest.importorskip("monai.inferers").sliding_window_inference
    model, x = nn.Conv3d(4, 4, 3, padding=1, groups=4), volume(1, 4, 8, 4, 4, dtype=torch.float32)
    options = {"roi_size": 4, "sw_batch_size": 1, "predictor": model, "overlap": 0}
    with torch.no_grad():
        (call,) = dwconv3d.compare(infer, x, **options).calls
    assert (call.call, call.count) == ("1x4x4x4x4 k3 p1 float32 NCDHW", 2)
    assert "2x Conv3d [Conv3d]: 1x4x4x4x4 k3" in dwconv3d.explain(infer, x, **options)


def test_a_large_call_is_checked_on_a_slice(monkeypatch):
    monkeypatch.setattr(_compare, "REFERENCE_MACS", 100)
    (call,) = dwconv3d.compare(nn.Conv3d(4, 4, 3, groups=4).double(), volume(4, 4, 8, 8, 8)).calls
    assert call.error_on_a_slice
    assert call.error <= call.bound


def test_a_wrong_result_is_marked(monkeypatch):
    right = ops.conv_backward
    monkeypatch.setattr(ops, "conv_backward", lambda *a: [1.001 * g for g in right(*a)])
    assert "WRONG" in str(dwconv3d.compare(nn.Conv3d(4, 4, 3, groups=4).double(), volume()))


def test_a_model_without_depthwise_calls_says_so():
    assert "No depthwise" in str(dwconv3d.compare(nn.Tanh(), volume()))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("tanh", volume()), TypeError, "must be a torch.nn.Module, got str .a callable"),
        ((nn.Tanh(),), TypeError, "needs example inputs"),
        ((nn.Tanh(), volume().to("meta")), ValueError, "got tensors on meta"),
        ((nn.LazyConv3d(4, 1), volume()), ValueError, "lazy parameters"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        dwconv3d.compare(*arguments)
