"""A call repeats bit for bit: again, at any thread count, and from several threads at once."""

import concurrent.futures
import gc
import sys

import pytest
import torch

from tests.support.calls import run, train_step
from tests.support.cases import FAMILIES, each_case, each_dtype, each_layout
from tests.support.memory import heap_bytes, needs_glibc
from tests.support.operands import draw, normal, place_all
from tests.support.oracle import assert_results
from tools.layers import make_layer

# Enough work for several threads to share.
SHARED_OUT = {
    "k3": make_layer((3, 20, 12, 28, 28), 3),
    "k3-one-channel": make_layer((1, 1, 48, 64, 64), 3),
    "k3-tiny-planes": make_layer((16, 96, 4, 7, 7), 3),
    "k3-stride2": make_layer((2, 16, 24, 40, 40), 3, 2),
    "k3-transposed": make_layer((2, 16, 12, 20, 20), 3, 2, transposed=True),
    "k5": make_layer((1, 6, 24, 32, 32), 5),
    "k511": make_layer((2, 8, 16, 48, 48), (5, 1, 1)),
    "k1-multiplier": make_layer((2, 8, 16, 32, 32), 1, multiplier=4),
}


@each_dtype([torch.float32, torch.bfloat16])
@each_layout
@each_case(FAMILIES)
def test_a_second_call_gives_the_same_bits(backend, layer, channels_last, dtype):
    operands = place_all(draw(layer, dtype, normal, torch.float32), backend, channels_last)
    assert_results(run(layer, operands, channels_last), run(layer, operands, channels_last))


@pytest.mark.gpu
@each_layout
@each_case(SHARED_OUT)
def test_many_cuda_blocks_give_the_same_bits(layer, channels_last):
    operands = place_all(draw(layer, torch.float32, normal), "cuda", channels_last)
    first = run(layer, operands, channels_last)
    for _ in range(5):
        assert_results(run(layer, operands, channels_last), first)


@each_layout
@each_case(SHARED_OUT)
def test_the_cpu_thread_count_does_not_change_a_bit(layer, channels_last):
    operands = place_all(draw(layer, torch.float32, normal), "cpu", channels_last)
    previous, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run(layer, operands, channels_last))
    finally:
        torch.set_num_threads(previous)
    for other in results[1:]:
        assert_results(other, results[0])


def test_python_threads_do_not_disturb_each_other(real_device):
    layers = [*FAMILIES.values(), SHARED_OUT["k3-tiny-planes"], SHARED_OUT["k5"]]
    jobs = [
        (layer, place_all(draw(layer, torch.float32, normal), real_device, channels_last))
        for layer in layers
        for channels_last in (False, True)
    ]
    alone = [train_step(*job) for job in jobs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: train_step(*job), jobs * 5))
    for actual, expected in zip(together, alone * 5, strict=True):
        assert_results(actual, expected)


@needs_glibc
def test_ten_thousand_steps_leak_nothing(real_device):
    layer = make_layer((1, 4, 2, 4, 4), 3)
    # A sliced x and a permuted weight take the paths that copy.
    placements = ("sliced", "reversed-axes", "dense", "dense")
    operands = place_all(draw(layer, torch.float32), real_device, False, placements)

    def in_use_after(steps):
        for _ in range(steps):
            train_step(layer, operands)
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if real_device.type == "cuda" else 0
        return heap_bytes(), sys.getallocatedblocks(), on_gpu

    before = in_use_after(200)
    heap, objects, on_gpu = (b - a for a, b in zip(before, in_use_after(10_000), strict=True))
    assert heap < 10_000 * 16  # The smallest block that malloc gives is 32 bytes.
    assert objects < 1_000
    assert on_gpu == 0
