"""`compare` and `explain` never write to what the user owns."""

import argparse
import collections
import copy
import functools
import mmap
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import dwconv3d
from dwconv3d._diagnostics import compare
from dwconv3d._operators import fallback
from tests.api.twins import volume
from tests.integrations.ranks import run_on_ranks

each_tool = pytest.mark.parametrize("tool", [dwconv3d.compare, dwconv3d.explain])
X = volume(dtype=torch.float32)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(compare, "CALL_SECONDS", 1e-4)


class Momentum(nn.Module):
    """Changes a parameter, a buffer, a plain tensor and a list as it runs."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv3d(4, 4, 3, groups=4), nn.BatchNorm3d(4))
        self.average = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.calls, self.log = torch.zeros(()), []

    def forward(self, x):
        self.average.add_(1)
        self.calls.add_(1)
        self.log.append(1)
        return self.body(x)


def state_of(model):
    """Versions show a write even if it was undone."""
    tensors = [*model.parameters(), *model.buffers()]
    gradients = [tensor.grad for tensor in tensors]
    versions = [(t._version, t.data_ptr()) for t in (*tensors, *gradients) if t is not None]
    own = [(part.calls, part.log) for part in model.modules() if isinstance(part, Momentum)]
    return copy.deepcopy([[t.detach() for t in tensors], gradients, versions, own])


def assert_untouched(tool, model, *inputs, subject=None):
    before = state_of(model)
    report = tool(model if subject is None else subject, *inputs)
    assert_close(state_of(model), before, rtol=0, atol=0)
    assert "2x4x3x6x5 k3 float32" in str(report)


GLOBAL = Momentum()


def by_a_global(x):
    return GLOBAL(x)


class Predictor:
    def __init__(self, model):
        self.model, self.lock = model, threading.Lock()

    def predict(self, x):
        with self.lock:
            return self.model(x)


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


CALLABLES = {
    "module": lambda model: model,
    "closure": lambda model: lambda x: model(x),
    "default": lambda model: lambda x, network=model: network(x),
    "global": lambda model: torch.no_grad()(by_a_global),
    "partial": lambda model: functools.partial(nn.Module.__call__, model),
    "method": lambda model: Predictor(model).predict,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled-function": lambda model: torch.compile(by_a_global, backend="eager"),
    "compiled-in-place": compiled_in_place,
}


@each_tool
@pytest.mark.parametrize("wrap", CALLABLES.values(), ids=CALLABLES)
def test_a_model_is_copied_however_it_is_reached(tool, wrap, monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL", model := Momentum())
    subject = wrap(model)
    assert_untouched(tool, model, X, subject=subject)
    subject(X)
    assert model.log == [1]


@each_tool
def test_a_model_that_cannot_be_reached_is_refused_before_it_runs(tool):
    class Outsourcing(nn.Module):
        def forward(self, x):
            return GLOBAL(nn.Sequential(nn.BatchNorm3d(4))(x))

    with pytest.raises(ValueError, match="calls a Momentum that it does not hold"):
        tool(Outsourcing(), X)
    assert GLOBAL.log == []


@each_tool
def test_hooks_reach_neither_an_optimizer_nor_a_list_of_the_users(tool):
    model, outputs = Momentum(), []
    optimizer = torch.optim.Adam(model.body.parameters())
    model.body[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model.body[1].register_full_backward_hook(lambda *_: optimizer.step())
    model.body[0].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
    for parameter in model.body.parameters():
        parameter.grad = torch.ones_like(parameter)
    assert_untouched(tool, model, X)
    assert (optimizer.state, outputs) == ({}, [])


@each_tool
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_expanded_read_only_and_computed_tensors(tool, tmp_path):
    model = Momentum()
    (tmp_path / "weights").write_bytes(bytes(4 * 4 * 27))
    with open(tmp_path / "weights", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    model.body[0].weight.data = torch.frombuffer(mapped, dtype=torch.float32).view(4, 1, 3, 3, 3)
    model.body[1].weight.data = torch.ones(1).expand(4)
    model.body[0].bias.grad = torch.ones(4)
    prune.l1_unstructured(model.body[1], "bias", 0.5)
    model.body.append(parametrizations.spectral_norm(nn.Conv3d(4, 4, 1)))
    assert_untouched(tool, model, X)


@each_tool
def test_inputs_of_any_structure_stay(tool):
    Pair = collections.namedtuple("Pair", "volume rest")

    def run(pair, *, options):
        options["seen"] = pair.rest.pop().zero_()
        return Momentum()(pair.volume.mul_(2))

    pair, options = Pair(X.clone(), [X.clone()]), {}
    assert "k3 float32" in str(tool(run, pair, options=options))
    assert_close((pair.volume, pair.rest, options), (X, [X], {}), rtol=0, atol=0)


@each_tool
def test_what_frees_something_is_shared(tool):
    model = Momentum()
    with tempfile.NamedTemporaryFile() as model.file:
        assert_untouched(tool, model, X)
        assert Path(model.file.name).exists()


@each_tool
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_scripted_model_gets_no_gradients(tool):
    scripted = torch.jit.script(Momentum().body)
    for model in (scripted, nn.Sequential(scripted)):
        assert_untouched(tool, model, X)
    with pytest.raises(ValueError, match="pass its module"):
        tool(scripted.forward, X)
    assert "backward" in str(tool(scripted, X))


@each_tool
def test_a_whole_training_step(tool):
    accelerate = pytest.importorskip("accelerate")
    model = Momentum()
    plain = torch.optim.SGD(model.body.parameters(), lr=0.1)
    optimizer = accelerate.Accelerator(cpu=True).prepare(plain)
    schedule = torch.optim.lr_scheduler.StepLR(plain, 1)
    model(X).square().sum().backward()

    def step(x):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss

    assert_untouched(tool, model, X, subject=step)
    assert plain.param_groups[0]["lr"] == 0.1


TEMPERATURE = nn.Parameter(torch.ones(()))


class Settings(dict):
    __getattr__ = dict.__getitem__


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Local(threading.local):
    pass


class Absent:
    pass


ABSENT = Absent()


class Unusual(Momentum):
    def __init__(self):
        super().__init__()
        self.settings, self.wrapped, self.local = Settings(seen=[]), Forwarding([]), Local()
        self.options, self.noise = argparse.Namespace(steps=0), np.random.default_rng(0)
        self.mask, self.state, self.offloaded = ABSENT, 0, torch.empty(1, device="meta")

    def forward(self, x):
        assert self.mask is ABSENT
        self.settings.seen.append(self.noise.random())
        self.wrapped.append(1)
        self.options.steps += 1
        self.state = super().forward(x) * self.state
        return self.state * TEMPERATURE


@each_tool
def test_unusual_attributes_and_a_global_parameter(tool):
    assert_untouched(tool, model := Unusual(), X)
    assert (model.settings.seen, model.wrapped.inner, model.options.steps) == ([], [], 0)
    assert model.noise.random() == np.random.default_rng(0).random()
    assert TEMPERATURE.grad is None
    TEMPERATURE.square().backward()
    assert TEMPERATURE.grad == 2
    TEMPERATURE.grad = None


def test_a_lazy_model_stays_lazy():
    layer = nn.LazyConv3d(4, 3, groups=4)
    assert "2x4x3x6x5 k3 float32" in dwconv3d.explain(layer, X)
    assert layer.has_uninitialized_params()
    assert layer(X).shape[1] == 4


@pytest.mark.parametrize("after", range(4))
def test_an_interrupt_leaves_the_switch_as_it_was(after, monkeypatch):
    def interrupt(*_, calls=iter(range(after))):  # noqa: B008
        if next(calls, None) is None:
            raise KeyboardInterrupt

    model = Momentum()
    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        dwconv3d.compare(model, X)
    with torch.autograd.profiler.profile() as profile:
        model.body(X)
    assert "dwconv3d::conv" not in [event.name for event in profile.function_events]
    assert not (dwconv3d.is_enabled() or fallback.is_forced)


def check_ddp_on_one_rank_and_fsdp():
    compare.CALL_SECONDS = 1e-4
    model = nn.parallel.DistributedDataParallel(Momentum(), gradient_as_bucket_view=True)
    for _ in range(2):
        model(X).square().sum().backward()
        if dist.get_rank() == 0:
            assert_untouched(dwconv3d.compare, model, X)
    with pytest.raises(ValueError, match="before FSDP"):
        dwconv3d.compare(fully_shard(nn.Sequential(nn.Conv3d(4, 4, 1))), X)


@pytest.mark.ci
def test_distributed_models(tmp_path):
    run_on_ranks(2, tmp_path, [check_ddp_on_one_rank_and_fsdp])
