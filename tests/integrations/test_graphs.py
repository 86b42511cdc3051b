"""torch.export, FX, TorchScript and fake tensors."""

import io
import pickle
import warnings

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from dwconv3d import (
    DepthwiseConv3d,
    DepthwiseConvTranspose3d,
    depthwise_conv3d,
    depthwise_conv3d_backward,
    depthwise_conv_transpose3d,
)
from tests.api.twins import assert_same_step, model_twins, operator_names, step, volume

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated")

OTHER_SIZE = (3, 4, 4, 7, 8)


class Everything(nn.Module):
    """Both modules and both functions, with each kind of padding."""

    def __init__(self):
        super().__init__()
        self.same = DepthwiseConv3d(4, 4, 3, 2, "same")
        self.pairs = DepthwiseConv3d(
            4, 4, 2, padding=((0, 1), (1, 0), (1, 1)), padding_mode="replicate"
        )
        self.last = DepthwiseConvTranspose3d(4, 4, 3, 2, 1, 1, data_format="NDHWC")
        self.weight = nn.Parameter(torch.randn(4, 1, 3, 1, 2))
        self.double()

    def forward(self, x):
        x = self.last(self.pairs(self.same(x)).permute(0, 2, 3, 4, 1))
        x = depthwise_conv3d(x, self.weight, padding=(1, 0, 1), groups=4, data_format="NDHWC")
        return depthwise_conv_transpose3d(x.permute(0, 4, 1, 2, 3), self.weight, None, [2], "SAME")


def saved_and_loaded(graph, save, load):
    file = io.BytesIO()
    save(graph, file)
    return load(io.BytesIO(file.getvalue()))


def named_step(model, x):
    names = ["y", "dx", *dict(model.named_parameters())]
    return dict(zip(names, step(model, x), strict=True))


def assert_same_model(graph, model):
    """At another size than the example's, and on our kernels."""
    x = volume(*OTHER_SIZE)
    with operator_names() as names:
        actual = named_step(graph, x)
    assert_close(actual, named_step(model, x))
    assert {"dwconv3d::conv", "dwconv3d::conv_backward"} <= set(names)


@pytest.mark.ci
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes_then_train(strict):
    model = Everything()
    sizes = {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC, 4: Dim.DYNAMIC}
    program = torch.export.export(
        model, (volume(2, 4, 5, 6, 9),), dynamic_shapes=(sizes,), strict=strict
    )
    assert_same_model(program.module(), model)


def test_an_exported_program_saves_decomposes_and_differentiates():
    model, original = model_twins()
    program = torch.export.export(model, (volume(),))
    program = saved_and_loaded(program, torch.export.save, torch.export.load).run_decompositions()
    assert [node.target for node in program.graph.nodes].count(torch.ops.dwconv3d.conv.default) == 2
    assert_same_step(program.module(), original, volume())
    arguments = (volume(),), (volume(seed=1),)
    assert_close(torch.func.jvp(program.module(), *arguments), torch.func.jvp(original, *arguments))


def test_an_exported_program_follows_autocast():
    model, x = model_twins(torch.float32)[0], volume(dtype=torch.float32)
    exported = torch.export.export(model, (x,)).module()
    with torch.autocast("cpu"):
        assert_close(step(exported, x), step(model, x), rtol=0, atol=0)


def test_fx():
    model = Everything()
    graph = fx.symbolic_trace(model)
    for form in (graph, pickle.loads(pickle.dumps(graph)), torch.jit.script(graph)):
        assert_same_model(form, model)


def test_fx_with_arguments_that_are_computed_in_the_graph():
    def gradients(x, weight):
        y = depthwise_conv3d(x, weight, padding=weight.shape[-1] // 2, groups=x.shape[1])
        return depthwise_conv3d_backward(y, x, weight, padding=1, output_mask=(True, True, False))

    arguments = volume(), volume(4, 1, 3, 3, 3)
    assert_close(fx.symbolic_trace(gradients)(*arguments), gradients(*arguments))


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str
)
def test_make_fx_records_the_operator(options):
    def convolve(x, weight):
        return depthwise_conv3d(x, weight)

    graph = make_fx(convolve, **options)(volume(), volume(4, 1, 2, 2, 2))
    arguments = volume(seed=1), volume(4, 1, 2, 2, 2, seed=2)
    assert_close(graph(*arguments), convolve(*arguments))


@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript_saves_and_follows_the_size(method):
    model = Everything()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        graph = torch.jit.script(model) if method == "script" else torch.jit.trace(model, volume())
    graph = saved_and_loaded(graph, torch.jit.save, torch.jit.load)
    for _ in range(3):  # The executor optimises the graph after two runs.
        assert_same_model(graph, model)


def test_a_scripted_converted_model_freezes_and_takes_an_output_size():
    model, original = model_twins()
    assert_close(torch.jit.freeze(torch.jit.script(model).eval())(volume()), original(volume()))
    x, size = volume(2, 8, 3, 3, 3), [3, 5, 6]
    assert_close(torch.jit.script(model[2])(x, size), original[2](x, size))


def test_the_backward_function_traces_and_exports():
    class Gradients(nn.Module):
        def forward(self, x, weight):
            return depthwise_conv3d_backward(x, x, weight, 1, 1, output_mask=(False, True, True))[
                1:
            ]

    example, other = ((volume(seed=seed), volume(4, 1, 3, 3, 3)) for seed in (0, 1))
    program = torch.export.export(Gradients(), example)
    for graph in (
        torch.jit.trace(Gradients(), example),
        saved_and_loaded(program, torch.export.save, torch.export.load).module(),
    ):
        assert_close(graph(*other), Gradients()(*other))


def test_a_scripted_function_refuses_a_float():
    with pytest.raises(torch.jit.Error, match="stride takes an int"):
        torch.jit.script(depthwise_conv3d)(volume(), volume(4, 1, 1, 1, 1), None, 1.5)


def test_fake_and_meta_tensors_train():
    expected = [(t.shape, t.stride()) for t in step(Everything(), volume())]
    with FakeTensorMode():
        fake = step(nn.Sequential(DepthwiseConv3d(4, 8, 3)), torch.empty(2, 4, 300, 4000, 5000))
    assert [t.shape for t in fake[:3]] == [
        (2, 8, 298, 3998, 4998),
        (2, 4, 300, 4000, 5000),
        (8, 1, 3, 3, 3),
    ]
    assert [
        (t.shape, t.stride()) for t in step(Everything().to("meta"), volume().to("meta"))
    ] == expected
