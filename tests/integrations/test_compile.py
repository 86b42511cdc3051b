"""torch.compile and opcheck. Inductor takes seconds a graph, so most tests stop before it."""

import copy

import numpy as np
import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dwconv3d
from tests.api.twins import (
    PLAIN,
    TRANSPOSED,
    assert_same_step,
    each_direction,
    model_twins,
    operands,
    ours,
    step,
    stock,
    trainable,
    volume,
)
from tests.support.cases import each_mask
from tests.support.operands import place

pytestmark = pytest.mark.ci

LAST = torch.channels_last_3d


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with (
        # A cached graph would hide a change to the autograd formulas.
        torch._functorch.config.patch(enable_autograd_cache=False),
        # Probing for vector instructions would take longer than all of these tests.
        torch._inductor.config.patch({"cpp.vec_isa_ok": False}),
    ):
        yield


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_inductor_with_dynamic_shapes(real_device):
    model, original = (twin.to(real_device) for twin in model_twins())
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 4, 3, 6, 5), (3, 4, 5, 9, 8), (5, 4, 2, 7, 7)]:
        assert_same_step(compiled, original, volume(*shape).to(real_device))
    assert counter.frame_count == 1


def test_inductor_predicts_the_real_strides(real_device):
    """Inductor asserts the strides of every result of an operator that it calls."""

    def convolve_all(inputs, weights):
        return [
            dwconv3d.depthwise_conv3d(x, w, padding=1) for x, w in zip(inputs, weights, strict=True)
        ]

    def run(function):
        shapes = [(2, 4, 3, 6, 5), (2, 1, 3, 6, 5), (2, 4, 1, 1, 1), (2, 4, 3, 1, 1)]
        forms = [
            (False, "dense", False),
            (True, "dense", False),
            (False, "dense", True),
            (False, "sliced", False),
            (True, "every-other", True),
        ]
        inputs = trainable(
            place(volume(*s), real_device, last, how) for s in shapes for last, how, _ in forms
        )
        weights = trainable(
            place(volume(s[1], 1, 3, 3, 3), real_device, last) for s in shapes for *_, last in forms
        )
        outputs = function(inputs, weights)
        gradients = torch.autograd.grad(sum(y.sin().sum() for y in outputs), inputs + weights)
        return [*outputs, *gradients]

    assert_close(
        run(torch.compile(convolve_all, fullgraph=True)), run(convolve_all), check_stride=True
    )


def test_inductor_under_autocast_keeps_float32_gradients():
    layer = dwconv3d.DepthwiseConv3d(2, 2, 1)
    x = torch.ones(1, 2, 10, 100, 100)
    with torch.autocast("cpu", torch.float16):
        y = torch.compile(layer, fullgraph=True)(x)
        assert_close(y, layer(x), rtol=0, atol=0)
    y.sum().backward()
    assert layer.weight.grad.flatten().tolist() == layer.bias.grad.tolist() == [1e5, 1e5]


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager", "inductor"])
def test_jvp_inside_the_graph(backend_name):
    def tangent(convolve):
        return lambda primals, tangents: torch.func.jvp(convolve, primals, tangents)[1]

    arguments = operands(PLAIN), operands(PLAIN, seed=1)
    compiled = torch.compile(tangent(ours(PLAIN)), fullgraph=True, backend=backend_name)
    assert_close(compiled(*arguments), tangent(stock(PLAIN))(*arguments))


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager"])
def test_dual_tensors_inside_the_graph(backend_name):
    def tangent(convolve, primals, tangents):
        with forward_ad.dual_level(), torch.no_grad():
            duals = [forward_ad.make_dual(p, t) for p, t in zip(primals, tangents, strict=True)]
            return forward_ad.unpack_dual(convolve(*duals)).tangent

    arguments = operands(PLAIN), operands(PLAIN, seed=1)
    compiled = torch.compile(tangent, fullgraph=True, backend=backend_name)
    assert_close(compiled(ours(PLAIN), *arguments), tangent(stock(PLAIN), *arguments))


def test_per_sample_gradients_inside_the_graph():
    def per_sample(convolve):
        gradient = torch.func.grad(lambda *t: convolve(*t).sin().sum(), (0, 1, 2))
        return torch.func.vmap(gradient, (0, None, None))

    x, weight, bias = operands(TRANSPOSED)
    arguments = torch.stack((x, x.sin())), weight, bias
    assert_close(
        traced(per_sample(ours(TRANSPOSED)))(*arguments), per_sample(stock(TRANSPOSED))(*arguments)
    )


@each_mask
def test_frozen_tensors(mask):
    def gradients(convolve):
        tensors = [
            t.requires_grad_(needed) for t, needed in zip(operands(PLAIN), mask, strict=True)
        ]
        return torch.autograd.grad(
            convolve(*tensors).sin().sum(), [t for t in tensors if t.requires_grad]
        )

    assert_close(gradients(traced(ours(PLAIN))), gradients(stock(PLAIN)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: dwconv3d.DepthwiseConv3d(4, 4, 3, 2, "same"),
        lambda: dwconv3d.DepthwiseConv3d(4, 4, 3, padding=1).to(memory_format=LAST),
        lambda: dwconv3d.DepthwiseConvTranspose3d(4, 4, 3, 2, "same", data_format="NDHWC"),
    ],
    ids=["strided-same", "channels-last", "transposed-NDHWC"],
)
def test_no_recompilation_for_a_new_size(make):
    layer = make().double()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 4, 5, 6, 7), (3, 4, 8, 9, 6), (5, 4, 7, 7, 10)]:
        x = (
            volume(*shape).movedim(1, -1).contiguous()
            if layer.data_format == "NDHWC"
            else volume(*shape)
        )
        assert_same_step(compiled, layer, x)
    assert counter.frame_count == 1


def test_a_symbolic_output_size_and_groups():
    layer = dwconv3d.DepthwiseConvTranspose3d(4, 4, 3, 2, 1, dtype=torch.float64)

    def down_and_up(x):
        small = dwconv3d.depthwise_conv3d(x, layer.weight, None, 2, 1, groups=x.shape[1])
        return layer(small, output_size=x.shape)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(down_and_up, fullgraph=True, dynamic=True, backend=counter)
    for x in (volume(2, 4, 5, 6, 7), volume(3, 4, 8, 9, 6)):
        assert_close(compiled(x), down_and_up(x))
    assert counter.frame_count == 1


def test_the_backward_function_and_the_autograd_function_compile():
    def both(x, weight, bias):
        y = dwconv3d.DepthwiseConv3dFunction.apply(x, weight, bias, *geometry, False)
        gradients = dwconv3d.depthwise_conv3d_backward(
            y, x, weight, PLAIN.stride, PLAIN.padding, PLAIN.dilation
        )
        return sum(gradient.square().sum() for gradient in gradients)

    geometry, tensors = PLAIN.operator_geometry, trainable(operands(PLAIN))
    assert_close(
        torch.autograd.grad(traced(both)(*tensors), tensors),
        torch.autograd.grad(both(*tensors), tensors),
    )


def test_checkpointing_inside_the_graph():
    model, original = model_twins()
    wrapped = torch.nn.Module()
    wrapped.model, wrapped.forward = (
        model,
        traced(lambda x: checkpoint(model, x, use_reentrant=False)),
    )
    assert_same_step(wrapped, original, volume())


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_backward_pass_inside_a_compiled_function(compiled_autograd):
    model, original = model_twins()
    loss = model(volume()).sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close(tuple(p.grad for p in model.parameters()), step(original, volume())[2:])


def test_a_call_that_the_compiler_leaves_to_eager_mode():
    """The compiler then tries each function further down, as after a transform around it."""
    compiled, tensors = torch.compile(ours(PLAIN), backend="aot_eager"), trainable(operands(PLAIN))
    arguments = operands(PLAIN), operands(PLAIN, seed=1)
    assert_close(torch.func.jvp(compiled, *arguments), torch.func.jvp(stock(PLAIN), *arguments))
    actual, expected = (f(*tensors).sin().sum() for f in (compiled, stock(PLAIN)))
    assert_close(torch.autograd.grad(actual, tensors), torch.autograd.grad(expected, tensors))


def test_a_converted_layer_that_holds_numpy_ints():
    original = torch.nn.Conv3d(4, 4, 3, np.int64(2), np.int32(1), groups=4, dtype=torch.float64)
    compiled = torch.compile(dwconv3d.convert(copy.deepcopy(original)), backend="aot_eager")
    assert_same_step(compiled, original, volume())


def test_explain_looks_inside_a_compiled_model():
    assert dwconv3d.explain(traced(model_twins()[0]), volume()).count("forward: ") == 2


def test_a_fallback_compiles(monkeypatch):
    tensors = [tensor.to(torch.complex128) for tensor in operands(PLAIN)]
    with pytest.raises(RuntimeError, match="DWCONV3D_STRICT"):
        traced(ours(PLAIN))(*tensors)
    monkeypatch.delenv("DWCONV3D_STRICT")
    assert_close(traced(ours(PLAIN))(*tensors), stock(PLAIN)(*tensors))


@each_direction
def test_opcheck(real_device, layer):
    x, weight, bias = trainable(t.to(real_device) for t in operands(layer))
    geometry = (*layer.operator_geometry, layer.transposed)
    torch.library.opcheck(torch.ops.dwconv3d.conv, (x, weight, bias, *geometry))

    dy = volume(*layer.output_shape).to(real_device).requires_grad_()
    saved, mask = (None, (True, False, False)) if layer.transposed else (x, (True, True, True))
    sizes = layer.multiplier, layer.shape[2:]
    torch.library.opcheck(
        torch.ops.dwconv3d.conv_backward, (dy, saved, weight, *sizes, *geometry, *mask)
    )
