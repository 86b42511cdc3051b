"""What only a real GPU can show: streams, graph capture and a second device."""

import pytest
import torch

from tests.support.calls import backward, forward, run, train_step
from tests.support.cases import FAMILIES, GEOMETRIES, each_case, each_dtype, each_layout
from tests.support.operands import draw, place_all
from tests.support.oracle import Results, assert_results, oracle

pytestmark = pytest.mark.gpu

SOME_TENS_OF_MILLISECONDS = 50_000_000  # in clock cycles


def both_passes(layer, operands, channels_last):
    return Results(
        forward(layer, operands, channels_last), *backward(layer, operands, channels_last)
    )


def overwrite(destinations, sources):
    for destination, source in zip(destinations, sources, strict=True):
        if destination is not None:
            destination.copy_(source)


@each_layout
@each_case(FAMILIES)
def test_kernels_run_on_the_current_stream(layer, channels_last):
    late = place_all(draw(layer, torch.float32, seed=1), "cuda", channels_last)
    operands = place_all(draw(layer, torch.float32), "cuda", channels_last)
    both_passes(layer, operands, channels_last)  # Loading a kernel may wait for the whole device.
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # A kernel on any other stream would read the operands before they change.
        torch.cuda._sleep(SOME_TENS_OF_MILLISECONDS)
        overwrite(operands, late)
        results = both_passes(layer, operands, channels_last)
    stream.synchronize()
    assert_results(results, oracle(layer, late))


@each_dtype([torch.float32, torch.bfloat16])
@each_layout
@each_case(FAMILIES)
def test_a_captured_graph_replays_on_new_values(layer, channels_last, dtype):
    # Capture also fails on any host synchronisation, and on any launch outside its stream.
    operands = place_all(draw(layer, dtype), "cuda", channels_last)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(layer, operands, channels_last)
    for seed in (1, 2):
        fresh = draw(layer, dtype, seed=seed)
        overwrite(operands, fresh)
        graph.replay()
        assert_results(results, oracle(layer, fresh))


def test_a_training_step_can_be_captured():
    layer = FAMILIES["k3"]
    operands = place_all(draw(layer, torch.float32), "cuda", False)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train_step(layer, operands)
    with torch.cuda.graph(graph, stream=stream):
        results = train_step(layer, operands)
    fresh = draw(layer, torch.float32, seed=1)
    overwrite(operands, fresh)
    graph.replay()
    assert_results(results, oracle(layer, fresh))


needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


@needs_two_gpus
@each_layout
@each_case(GEOMETRIES)
def test_a_device_that_is_not_the_current_one(layer, channels_last):
    operands = draw(layer, torch.float32)
    expected = oracle(layer, operands)
    for device in ("cuda:0", "cuda:1"):  # Each device needs its own shared-memory opt-in.
        results = run(layer, place_all(operands, device, channels_last), channels_last)
        assert torch.cuda.current_device() == 0
        assert_results(results, expected)


@needs_two_gpus
def test_operands_on_two_devices_raise():
    layer = FAMILIES["k3"]
    operands = place_all(draw(layer, torch.float32), "cuda:0", False)
    with pytest.raises(RuntimeError, match="same device"):
        forward(layer, operands._replace(weight=operands.weight.to("cuda:1")), False)
