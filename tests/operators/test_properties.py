"""Seeded random calls: geometry, dtype, layout, strides, offsets, masks and switches at once."""

import dataclasses
import math
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dwconv3d import _cpu
from tests.support.backends import BACKENDS
from tests.support.calls import check
from tests.support.cases import DTYPES, HALF_DTYPES, MASKS
from tests.support.operands import PLACEMENTS, integers, positive
from tools.emulator.backend import emulated
from tools.emulator.library import ARCHITECTURES, Gpu
from tools.layers import Layer

# What real models use, and so what has kernels of its own: a kernel and its usual strides.
UNIT, PLANE, ALL_AXES = (1, 1, 1), (1, 2, 2), (2, 2, 2)
USUAL_STRIDES = {
    (3, 3, 3): [UNIT, UNIT, UNIT, PLANE, ALL_AXES, ALL_AXES, (1, 4, 4), (1, 8, 8)],
    (5, 5, 5): [UNIT, UNIT, ALL_AXES],
    (7, 7, 7): [UNIT, UNIT],
    (5, 3, 3): [UNIT, PLANE],
    (1, 3, 3): [UNIT, PLANE],
    (1, 5, 5): [UNIT, PLANE],
    (3, 5, 5): [UNIT],
    (5, 7, 7): [UNIT],
    (3, 11, 11): [UNIT],
    (5, 1, 1): [UNIT],
    (3, 1, 1): [UNIT],
    (1, 1, 1): [UNIT, UNIT],
    **{kernel: [kernel] for kernel in ((2, 2, 2), (2, 1, 1), (1, 2, 1), (1, 1, 2))},
}
USUAL_WINDOWS = [(kernel, s) for kernel, strides in USUAL_STRIDES.items() for s in strides]
USUAL_DILATIONS = [*[UNIT] * 9, (2, 2, 2), (3, 3, 3), (1, 2, 2)]
USUAL_CHANNELS = [2, 1, 3, 4, 8, 16, 17, 24, 32, 34, 54, 64, 72]
USUAL_SIZES = [8, 4, 7, 14, 16, 28, 32, 56, 64]
MAX_MACS = 1_000_000
MAX_ELEMENTS = 40_000


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def with_output(layer):
    """Grows any axis that is too short to give an output."""
    for axis in (2, 3, 4):
        while layer.output_shape[axis] < 1:
            layer = resized(layer, axis, layer.shape[axis] + 1)
    return layer


def resized(layer, axis, size):
    return dataclasses.replace(layer, shape=(*layer.shape[:axis], size, *layer.shape[axis + 1 :]))


def is_cheap(layer):
    elements = max(math.prod(layer.shape), math.prod(layer.output_shape))
    return layer.macs <= MAX_MACS and elements <= MAX_ELEMENTS


def within_budget(layer, order):
    """Halves the axes in `order`, one after the other, until the layer is cheap."""
    for axis in order:
        while not is_cheap(layer):
            smaller = with_output(resized(layer, axis, (layer.shape[axis] + 1) // 2))
            if smaller == layer:
                break
            layer = smaller
    return layer


@st.composite
def usual_layers(draw):
    kernel, stride = draw(st.sampled_from(USUAL_WINDOWS))
    dilation = draw(st.sampled_from(USUAL_DILATIONS)) if stride == UNIT else UNIT
    halves = [d * (k // 2) for k, d in zip(kernel, dilation, strict=True)]
    padding = st.one_of(
        st.just(tuple((half, half) for half in halves)),
        st.just(((0, 0),) * 3),
        st.tuples(*(st.tuples(*[st.integers(0, half + 1)] * 2) for half in halves)),
    )
    size = st.sampled_from(USUAL_SIZES) | st.integers(1, 140)
    shape = (st.integers(1, 4), st.sampled_from(USUAL_CHANNELS), st.integers(1, 20), size, size)
    return Layer(
        draw(st.tuples(*shape)),
        kernel,
        stride,
        draw(padding),
        dilation,
        multiplier=draw(st.sampled_from([1, 2, 4, 7] if kernel == UNIT else [1] * 11 + [2])),
        transposed=draw(st.sampled_from([False, False, True])),
        bias=draw(st.booleans()),
    )


@st.composite
def odd_layers(draw):
    transposed = draw(st.booleans())
    pair = st.tuples(st.integers(0, 7), st.integers(-3 if transposed else 0, 7))
    return Layer(
        (draw(st.integers(1, 3)), draw(st.integers(1, 9)), *draw(triples(1, 19))),
        draw(triples(1, 6)),
        draw(triples(1, 4)),
        draw(st.tuples(pair, pair, pair)),
        draw(triples(1, 3)),
        multiplier=draw(st.integers(1, 3)),
        transposed=transposed,
        bias=draw(st.booleans()),
    )


@st.composite
def calls(draw):
    layer = draw(draw(st.sampled_from([*[usual_layers()] * 3, odd_layers()])))
    dtype = draw(st.sampled_from(DTYPES + [torch.float32, *HALF_DTYPES] * 2))
    placement = st.sampled_from(["dense"] * 8 + list(PLACEMENTS))
    return {
        "case": within_budget(with_output(layer), draw(st.permutations(range(5)))),
        "dtype": dtype,
        "channels_last": draw(st.booleans()),
        "values": draw(st.sampled_from([integers, integers, positive])),
        "mask": draw(st.sampled_from(MASKS[::-1] + MASKS[-1:] * 3)),
        "parameter_dtype": torch.float32 if dtype in HALF_DTYPES and draw(st.booleans()) else dtype,
        "placements": draw(st.tuples(*[placement] * 4)),
        "seed": draw(st.integers(0, 255)),
    }


def surroundings(name):
    """A call's switches, and its emulated GPU if it has one."""
    if name == "cpu":
        switches = {"DWCONV3D_CPU_ISA": st.sampled_from(_cpu.available_isas())}
    else:
        switches = {"DWCONV3D_TENSOR_CORES": st.sampled_from(["0", "1"])}
    # With few SMs, small tensors get the large blocks of real layers.
    gpus = st.builds(Gpu, st.sampled_from(ARCHITECTURES), st.sampled_from([1, 2, 7, 0]))
    return st.tuples(st.fixed_dictionaries(switches), gpus if name == "emulator" else st.none())


@pytest.mark.parametrize("examples", [300, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BACKENDS)
def test_random_calls_match_the_oracle(name, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(calls(), surroundings(name))
    def matches(call, surrounding):
        environment, gpu = surrounding
        with mock.patch.dict(os.environ, environment), emulated(gpu) if gpu else nullcontext():
            check("cuda" if name == "cuda" else "cpu", **call)

    matches()
