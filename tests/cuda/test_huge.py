"""Index arithmetic beyond 2^31 elements: the last blocks of each grid run over sparse memory."""

import dataclasses
import math
import mmap

import pytest
import torch

from tests.support.calls import ALL
from tests.support.cases import each_layout
from tests.support.operands import dense_strides, draw
from tests.support.oracle import assert_exact, oracle
from tools.emulator import library
from tools.layers import make_layer

DTYPE = torch.bfloat16
CORNER = 6

BLOCKS = 4  # to run
MANY = 20_000  # SMs, so that each block has little to do

# name: (layer, the families that take it)
LAYERS = {
    "k3": (make_layer((1, 32, 416, 416, 416), 3), ["march", "mma"]),
    "k3-over-2^31-bytes": (make_layer((1, 32, 336, 320, 320), 3), ["march", "mma"]),
    "k3-many-samples": (make_layer((70_000, 16, 8, 16, 16), 3), ["march", "mma"]),
    "k3-7x7": (make_layer((6000, 512, 16, 7, 7), 3), ["flat"]),
    "k1x21x21": (make_layer((8200, 1, 64, 64, 64), (1, 21, 21)), ["wide", "mma"]),
    "k33x1x1": (make_layer((1, 32, 416, 416, 416), (33, 1, 1)), ["general"]),
    "many-samples": (make_layer((2**31 + 9, 1, 1, 1, 2), (1, 1, 11)), ["general"]),
}


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")


def sparse(shape, channels_last, dtype=DTYPE):
    """Zeros that take no memory until they are touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat.as_strided(shape, dense_strides(shape, channels_last))


def corner(tensor):
    return tensor[-1:, -1:, -CORNER:, -CORNER:, -CORNER:]


def run(family, layer, channels_last, mask, tensors, **gpu):
    fields = library.call_fields(layer, DTYPE, channels_last, mask)
    plans = library.plans(fields, library.Gpu(**gpu))
    index = [plan.families for plan in plans].index({family})
    library.run(fields, [tensor.data_ptr() for tensor in tensors], library.Gpu(plan=index, **gpu))


@pytest.mark.ci
@each_layout
@pytest.mark.parametrize(
    ("name", "family"), [(name, each) for name in LAYERS for each in LAYERS[name][1]]
)
def test_the_last_voxel_is_right(name, family, channels_last):
    layer = LAYERS[name][0]
    if family == "flat" and channels_last:
        pytest.skip("the flat kernel is for NCDHW")
    small = dataclasses.replace(layer, shape=(1, 1, *(min(n, CORNER) for n in layer.size)))
    operands = draw(small, DTYPE)
    # With dy at the last voxel alone, the blocks that do not run add nothing to dw.
    operands.dy.zero_()[..., -1, -1, -1] = 2
    expected = oracle(small, operands)

    x, y, dy, dx = (sparse(layer.shape, channels_last) for _ in range(4))
    corner(x).copy_(operands.x)
    corner(dy).copy_(operands.dy)
    weight = operands.weight.expand(layer.weight_shape).contiguous()
    bias = operands.bias.expand(layer.filters).contiguous()
    dw, db = torch.zeros_like(weight), torch.zeros_like(bias)
    last = (..., -1, -1, -1)

    run(family, layer, channels_last, None, (x, weight, bias, y), last_blocks=BLOCKS, sms=MANY)
    assert expected.y[last] != 0
    assert_exact("y", corner(y)[last], expected.y[last])
    if layer.kernel != (3, 3, 3):
        return
    # The blocks that finish db and the last filter's dw must run too. Each has 8 elements or more.
    finishing = 5 + math.ceil(layer.filters / 8)
    tensors = (dy, x, weight, dx, dw, db)
    run(family, layer, channels_last, ALL, tensors, last_blocks=finishing, sms=MANY)
    assert_exact("dx", corner(dx)[last], expected.dx[last])
    assert_exact("dw", dw[-1:], expected.dw)
    assert_exact("db", db[-1:], expected.db)


def test_the_direct_kernel_passes_2_31_results():
    layer = make_layer((70_000, 8, 48, 48, 48), 3, 3, 0)
    small = dataclasses.replace(layer, shape=(1, 1, *[CORNER] * 3))
    operands = draw(small, DTYPE)
    x, y = sparse(layer.shape, False), sparse(layer.output_shape, False)
    corner(x).copy_(operands.x)
    weight = operands.weight.expand(layer.weight_shape).contiguous()
    bias = operands.bias.expand(layer.filters).contiguous()
    run("direct", layer, False, None, (x, weight, bias, y), last_blocks=BLOCKS)
    assert_exact("y", y[-1:, -1:, -1, -1, -1], oracle(small, operands).y[..., -1, -1, -1])


def test_a_block_of_channels_that_lie_far_apart():
    # A channel takes 2^28 bytes, so a block of 16 would pass 32-bit offsets.
    layer = make_layer((1, 64, 2**20, 8, 8), 3)
    small = dataclasses.replace(layer, shape=(1, 64, 4, 8, 8))
    operands = draw(small, torch.float32)
    operands.x[:, :, 0] = 0
    x, y = (sparse(layer.shape, False, torch.float32) for _ in range(2))
    x[:, :, -4:] = operands.x
    fields = library.call_fields(layer, torch.float32, False)
    addresses = [tensor.data_ptr() for tensor in (x, operands.weight, operands.bias, y)]
    for index, plan in enumerate(library.plans(fields)):
        y[:, :, -1] = 0
        library.run(fields, addresses, library.Gpu(plan=index, last_blocks=2))
        assert_exact(str(plan), y[0, -1, -1, -1, -1], oracle(small, operands).y[0, -1, -1, -1, -1])


@each_layout
def test_the_pointwise_kernel_strides_beyond_2_31_elements(channels_last):
    # On a GPU this large, a block's share of the positions is small, and spread over the tensor.
    layer = make_layer((1, 16, 520, 512, 512), 1)
    x, y = sparse(layer.shape, channels_last), sparse(layer.shape, channels_last)
    x_tail, y_tail = (t.as_strided((t.numel() - 2**31,), (1,), 2**31) for t in (x, y))
    x_tail.fill_(3)
    weight, bias = torch.full(layer.weight_shape, 2, dtype=DTYPE), torch.ones(16, dtype=DTYPE)
    run("pointwise", layer, channels_last, None, (x, weight, bias, y), sms=500, last_blocks=1)
    assert set(y_tail[y_tail != 0].tolist()) == {7}
