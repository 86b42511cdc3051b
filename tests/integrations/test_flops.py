"""count_flops, and the counters of other packages."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dwconv3d import DepthwiseConv3d, DepthwiseConvTranspose3d, count_flops
from tests.api.twins import each_direction, model_twins, operands, ours, run_python, volume
from tests.support.cases import each_mask

UP = {
    "kernel_size": (1, 3, 3),
    "stride": (1, 2, 2),
    "padding": (0, 1, 1),
    "output_padding": (0, 1, 1),
    "groups": 4,
}
X = volume(1, 4, 3, 6, 5, dtype=torch.float32)
# Of the two layers of `model_twins` on X: 8 filters of 27 taps at 27 positions each.
MODEL_MACS = 2 * 8 * 27 * 27


@pytest.mark.parametrize("kind", [DepthwiseConvTranspose3d, nn.ConvTranspose3d])
def test_a_transposed_layer_counts_inputs_and_its_bias_counts_outputs(kind):
    count = count_flops(kind(4, 4, **UP), (2, 4, 1, 8, 8))
    assert count._asdict() == {
        "macs": 4608,
        "forward": 11264,
        "grad_input": 9216,
        "grad_weight": 9216,
        "grad_bias": 2048,
    }


@pytest.mark.parametrize(
    ("data_format", "shape", "batch"),
    [
        ("NCDHW", (2, 3, 5, 6, 7), 2),
        ("NCDHW", (3, 5, 6, 7), 1),
        ("NDHWC", (2, 5, 6, 7, 3), 2),
        ("NCDHW", (0, 3, 5, 6, 7), 0),
    ],
)
def test_a_plain_layer_counts_outputs(data_format, shape, batch):
    layer = DepthwiseConv3d(3, 6, (1, 2, 3), 2, "same", bias=False, data_format=data_format)
    macs = batch * 6 * (3 * 3 * 4) * 6
    assert count_flops(layer, shape) == (macs, 2 * macs, 2 * macs, 2 * macs, 0)


@pytest.mark.parametrize(
    ("layer", "shape", "error", "words"),
    [
        (nn.Linear(2, 2), (2, 2), TypeError, "got Linear"),
        (nn.Conv3d(4, 4, 1), (1, 4, 2, 2, 2), ValueError, "not depthwise"),
        (DepthwiseConv3d(4, 4, 1), (1, 2, 2, 2, 2), ValueError, "must have 4 channels"),
        (DepthwiseConv3d(4, 4, 1), (4, 2, 2), ValueError, "input_shape must have 5 dimensions"),
        (DepthwiseConv3d(4, 4, 3), (4, 2, 2, 2), RuntimeError, "the kernel spans"),
    ],
)
def test_what_cannot_be_counted(layer, shape, error, words):
    with pytest.raises(error, match=words):
        count_flops(layer, shape)


@pytest.mark.parametrize("parent", [nn.Conv3d, DepthwiseConv3d])
def test_a_subclass_that_pads_is_counted_by_what_it_runs(parent):
    class Padding(parent):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, [1] * 6))

    class Peeking(parent):
        def forward(self, x):
            return super().forward(x if x.any() else x[..., 1:])

    shape = (1, 4, 16, 16, 16)
    count = count_flops(Padding(4, 4, 3, groups=4), shape)
    assert count == count_flops(parent(4, 4, 3, padding=1, groups=4), shape)
    assert count.macs == 442_368
    with pytest.raises(ValueError, match="cannot count Peeking"):
        count_flops(Peeking(4, 4, 3, groups=4), shape)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


def test_flop_counter_mode_needs_no_set_up():
    model, original = model_twins(torch.float32)
    forward, y = counted(lambda: model(X.clone().requires_grad_()))
    assert forward == counted(lambda: original(X))[0] == 2 * MODEL_MACS
    assert counted(y.sum().backward)[0] == 2 * forward


@each_direction
@each_mask
def test_flop_counter_mode_counts_only_the_gradients_that_are_computed(layer, mask):
    y = ours(layer)(
        *(t.requires_grad_(needed) for t, needed in zip(operands(layer), mask, strict=True))
    )
    assert counted(y.sum().backward)[0] == 2 * layer.macs * sum(mask[:2])


def test_torchinfo_needs_no_set_up():
    torchinfo = pytest.importorskip("torchinfo")
    actual, expected = (
        torchinfo.summary(twin, input_data=X, verbose=0).total_mult_adds
        for twin in model_twins(torch.float32)
    )
    assert actual == expected > 0


def by_thop(model, x):
    return pytest.importorskip("thop").profile(model, (x,), verbose=False)


def by_ptflops(backend, model, x):
    count = pytest.importorskip("ptflops").get_model_complexity_info
    options = {"backend": backend, "as_strings": False, "print_per_layer_stat": False}
    return count(model, tuple(x.shape[1:]), **options)


def by_calflops(model, x):
    count = pytest.importorskip("calflops").calculate_flops
    return count(model, args=[x], print_results=False, output_as_string=False)


def by_torch_pruning(model, x):
    return pytest.importorskip("torch_pruning").utils.count_ops_and_params(model, x)


def by_tracing(module, names, model, x):
    analyses = (getattr(pytest.importorskip(module), name)(model, x) for name in names)
    return [analysis.by_module_and_operator()[""]["conv"] for analysis in analyses]


def by_deepspeed(model, x):
    profiler = pytest.importorskip("deepspeed.profiling.flops_profiler.profiler")
    return profiler.get_model_profile(model, args=[x], print_profile=False, as_string=False)


COUNTERS = {
    "thop": by_thop,
    "ptflops": partial(by_ptflops, "pytorch"),
    "ptflops-aten": partial(by_ptflops, "aten"),
    "calflops": by_calflops,
    "torch-pruning": by_torch_pruning,
    "fvcore": partial(by_tracing, "fvcore.nn", ["FlopCountAnalysis", "ActivationCountAnalysis"]),
    "mmengine": partial(by_tracing, "mmengine.analysis", ["FlopAnalyzer", "ActivationAnalyzer"]),
    "deepspeed": by_deepspeed,
}


@pytest.mark.parametrize("count", COUNTERS.values(), ids=COUNTERS)
def test_a_counter_counts_a_converted_layer_as_pytorchs(count):
    model, original = model_twins(torch.float32)
    actual = count(model, X)
    assert actual == count(original, X)
    assert actual[0] >= MODEL_MACS / 2


@pytest.mark.parametrize("count", COUNTERS.values(), ids=COUNTERS)
def test_and_a_layer_of_another_data_format(count):
    ours, stock = DepthwiseConv3d(4, 4, 2, data_format="NDHWC"), nn.Conv3d(4, 4, 2, groups=4)
    assert count(nn.Sequential(ours), X.movedim(1, -1)) == count(nn.Sequential(stock), X)


@pytest.mark.ci
def test_a_counter_that_was_imported_first_counts_too():
    pytest.importorskip("thop")
    program = """
import thop, torch, dwconv3d
model = torch.nn.Sequential(dwconv3d.DepthwiseConv3d(2, 2, 1))
assert thop.profile(model, (torch.ones(1, 2, 3, 3, 3),)) == (54, 4)
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr
