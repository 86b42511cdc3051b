"""The causal layer and padding modes under the compiler and the exporters."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import dwconv3d
from tests.api.twins import trainable, volume


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def causal(**options):
    torch.manual_seed(0)
    return dwconv3d.CausalDepthwiseConv3d(4, 4, 3, padding=1, **options)


def clip(frames=6, seed=0):
    return volume(2, 4, frames, 5, 6, dtype=torch.float32, seed=seed)


def train(call, layer, frames, state=None):
    (x,), outputs = trainable([clip()]), []
    for chunk in x.split(frames, 2):
        y, state = call(chunk.contiguous(), state)
        outputs.append(y)
    y = torch.cat(outputs, 2)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.ci)])
@pytest.mark.parametrize(
    ("frames", "options"),
    [(1, {"past": "replicate", "padding_mode": "reflect"}), (2, {"stride": 2}), (3, {})],
)
def test_chunks_of_one_size_compile_once_after_the_first(backend, frames, options):
    layer, counter = causal(**options), CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    assert_close(train(compiled, layer, frames), train(layer, layer, frames))
    assert counter.frame_count == 2


def test_a_first_state_of_zeros_shares_the_graph():
    layer, counter = causal(), CompileCounterWithBackend("aot_eager")
    compiled, state = (
        torch.compile(layer, fullgraph=True, backend=counter),
        torch.zeros(2, 4, 2, 5, 6),
    )
    with torch.no_grad():
        for seed in range(3):
            expected = layer(clip(1, seed), state)
            y, state = compiled(clip(1, seed), state)
            assert_close((y, state), expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_chunks_of_any_size_compile_whole(stride):
    layer = causal(stride=(stride, 1, 1))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(train(compiled, layer, [1, 2, 3]), train(layer, layer, 6))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_streams_and_trains(strict):
    layer, state = causal(padding_mode="replicate"), torch.zeros(2, 4, 2, 5, 6)
    shapes = {2: torch.export.Dim("frames", min=1)}, None
    program = torch.export.export(layer, (clip(4), state), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    assert_close(train(loaded, loaded, [1, 2, 3], state), train(layer, layer, 6))


@pytest.mark.parametrize("past", ["zeros", "replicate"])
def test_an_exported_first_chunk_may_be_shorter_than_its_state(past):
    layer = causal(past=past)
    program = torch.export.export(layer, (clip(4),), dynamic_shapes=({2: torch.export.Dim.AUTO},))
    for frames in (1, 2, 3):
        assert_close(program.module()(clip(frames)), layer(clip(frames)))


@pytest.mark.ci
def test_thop_counts_the_layer():
    thop = pytest.importorskip("thop")
    plain = torch.nn.Conv3d(4, 4, 3, padding=1, groups=4)
    assert thop.profile(causal(), (clip(),), verbose=False) == thop.profile(
        plain, (clip(),), verbose=False
    )


def test_autocast_reaches_a_graph_that_holds_the_operator():
    layer, inputs = causal(), (clip(2), clip(2, seed=1))
    program = torch.export.export(layer, inputs).module()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(program(*inputs)[0], layer(*inputs)[0])


def test_fx_traces_the_layer_and_jit_refuses_to():
    layer, inputs = causal(), (clip(1), clip(2, seed=1))
    assert_close(torch.fx.symbolic_trace(layer)(*inputs), layer(*inputs))
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(layer, inputs)
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.script(layer)


@pytest.mark.ci
def test_onnx_runs_a_chunk():
    layer, inputs = causal(padding_mode="replicate").eval(), (clip(1), clip(2, seed=1))
    assert_close(tuple(torch.onnx.export(layer, inputs, dynamo=True)(*inputs)), layer(*inputs))


@pytest.mark.parametrize("has_state", [False, True])
def test_opcheck(has_state):
    x, weight, state = trainable(
        [clip(2), volume(4, 1, 3, 3, 3, dtype=torch.float32), clip(2, seed=1)]
    )
    geometry = [1, 1, 1], [2, 0, 1, 1, 1, 1], [1, 1, 1], False, False, [0 if has_state else 1, 2, 3]
    torch.library.opcheck(
        torch.ops.dwconv3d.padded_conv, (x, weight, None, *geometry, state if has_state else None)
    )
    torch.library.opcheck(
        torch.ops.dwconv3d.padded_conv_backward,
        (state, x, weight, 1, [2, 5, 6], *geometry, True, True, True),
    )


def test_flops_are_those_of_zero_padding():
    def flops(mode):
        layer = dwconv3d.DepthwiseConv3d(4, 4, 3, padding=1, padding_mode=mode)
        with FlopCounterMode(display=False) as counter:
            layer(*trainable([clip()])).sum().backward()
        return counter.get_total_flops()

    assert flops("reflect") == flops("zeros") == 3 * 2 * 27 * clip().numel()


def test_the_function_scripts_with_a_mode():
    def convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return dwconv3d.depthwise_conv3d(x, weight, None, 1, 1, padding_mode="reflect")

    inputs = volume(), volume(4, 1, 3, 3, 3)
    assert_close(torch.jit.script(convolve)(*inputs), convolve(*inputs))
