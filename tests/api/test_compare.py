"""`compare`. Times are only checked to be there."""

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
from dwconv3d import _backends, _ops, _routing
from dwconv3d._diagnostics import compare as _compare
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
    for words in ("whole step", "depthwise share", report.calls[0].backward.kernel, "torch "):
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
    with _routing.Switch(enabled):
        dwconv3d.compare(model, inputs)
        assert _routing.is_enabled() == enabled
    assert_close(state(), before, rtol=0, atol=0)
    assert model.depthwise.weight.grad is gradient
    assert not _backends.stock_only


@pytest.mark.parametrize("prepare", [lambda model: model, dwconv3d.convert], ids=["stock", "ours"])
def test_each_side_of_the_step_runs_its_own_kernels(prepare):
    step = _compare._Step(prepare(Block()), [[volume(dtype=torch.float32)]])
    for ours in (False, True):
        with _compare._on_kernels(ours), operator_names() as names:
            step()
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


def test_a_large_call_is_checked_on_a_slice(monkeypatch):
    monkeypatch.setattr(_compare, "REFERENCE_MACS", 100)
    (call,) = dwconv3d.compare(nn.Conv3d(4, 4, 3, groups=4).double(), volume(4, 4, 8, 8, 8)).calls
    assert call.error_on_a_slice
    assert call.error <= call.bound


def test_a_wrong_result_is_marked(monkeypatch):
    right = _ops.conv_backward
    monkeypatch.setattr(_ops, "conv_backward", lambda *a: [1.001 * g for g in right(*a)])
    assert "WRONG" in str(dwconv3d.compare(nn.Conv3d(4, 4, 3, groups=4).double(), volume()))


def test_a_model_without_depthwise_calls_says_so():
    assert "No depthwise" in str(dwconv3d.compare(nn.Tanh(), volume()))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((torch.tanh, volume()), TypeError, "must be a torch.nn.Module"),
        ((nn.Tanh(),), TypeError, "needs example inputs"),
        ((nn.Tanh(), volume().to("meta")), ValueError, "got tensors on meta"),
        ((nn.LazyConv3d(4, 1), volume()), ValueError, "lazy parameters"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        dwconv3d.compare(*arguments)
