"""Tensors whose offsets do not fit in 32 bits.

The operands are zero but for their last corner, so the right answer is that of the corner alone.
"""

import dataclasses
import math

import numpy as np
import pytest
import torch

from tests.support.backends import CUDA, on
from tests.support.calls import backward, forward
from tests.support.cases import each_case, each_layout
from tests.support.operands import dense_strides, draw
from tests.support.oracle import assert_exact, oracle
from tools.layers import make_layer

DTYPE = torch.bfloat16
CORNER = 8


def corner_of(tensor, like):
    return tensor[(..., *(slice(-size, None) for size in like.shape[2:]))]


def embedded(corner, shape, device, channels_last):
    if device.type == "cpu":  # NumPy's zero pages take no memory until they are written.
        flat = torch.from_numpy(np.zeros(math.prod(shape), np.int16)).view(DTYPE)
    else:
        flat = torch.zeros(math.prod(shape), dtype=DTYPE, device=device)
    tensor = flat.as_strided(shape, dense_strides(shape, channels_last))
    corner_of(tensor, corner).copy_(corner)
    return tensor


def assert_corner_and_zeros(name, actual, expected):
    corner = corner_of(actual, expected)
    assert_exact(f"the last corner of {name}", corner, expected)
    corner.zero_()
    pieces = actual.as_strided((actual.numel(),), (1,)).split(1 << 27)
    assert not any(piece.any() for piece in pieces), f"{name} is not zero outside its last corner"


@on([pytest.param("cpu", marks=pytest.mark.slow), CUDA])
@each_layout
@each_case(
    {
        "over-2^31-bytes": make_layer((1, 32, 324, 324, 324), 3, bias=False),
        "over-2^31-elements": make_layer((1, 32, 416, 416, 416), 3, bias=False),
        "one-channel": make_layer((1, 1, 1296, 1296, 1296), 3, bias=False),
        "stride2": make_layer((1, 32, 416, 416, 416), 3, 2, bias=False),
        "k511": make_layer((1, 32, 416, 416, 416), (5, 1, 1), bias=False),
    }
)
def test_the_last_voxels_are_right(backend, layer, channels_last):
    if backend.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 8 * math.prod(layer.shape):
            pytest.skip("needs more free GPU memory")
    small = dataclasses.replace(layer, shape=(*layer.shape[:2], CORNER, CORNER, CORNER))
    corners = draw(small, DTYPE, parameter_dtype=torch.float32)
    for tensor in (corners.x, corners.dy):  # A margin keeps every window inside the corner.
        for axis in (2, 3, 4):
            tensor.narrow(axis, 0, 2).zero_()
    expected = oracle(small, corners)
    operands = corners._replace(
        x=embedded(corners.x, layer.shape, backend, channels_last),
        weight=corners.weight.to(backend),
        dy=embedded(corners.dy, layer.output_shape, backend, channels_last),
    )

    assert_corner_and_zeros("y", forward(layer, operands, channels_last), expected.y)
    dx, dw, db = backward(layer, operands, channels_last)
    assert_corner_and_zeros("dx", dx, expected.dx)
    assert_exact("dw", dw, expected.dw)
    assert_exact("db", db, expected.db)
