"""Inconsistent and absurd calls raise at once, with the cause; extreme legal ones just work."""

import pytest
import torch

import dwconv3d
from tests.support.calls import check
from tests.support.cases import each_case, each_layout
from tests.support.memory import memory_cap, needs_glibc
from tools.layers import make_layer

GIB = 1 << 30
GEOMETRY = {
    "stride": [1, 1, 1],
    "padding": [1] * 6,
    "dilation": [1, 1, 1],
    "transposed": False,
    "channels_last": False,
}


def ones(*shape, dtype=torch.float32):
    """A recipe for a tensor. It is a view of one element, so any shape costs nothing."""
    return lambda device: torch.ones((), dtype=dtype, device=device).expand(shape)


def freed(*shape):
    def make(device):
        tensor = torch.ones(shape, device=device)
        tensor.untyped_storage().resize_(0)
        return tensor

    return make


FORWARD = {"input": ones(2, 4, 3, 5, 6), "weight": ones(4, 1, 3, 3, 3), "bias": ones(4), **GEOMETRY}
BACKWARD = {
    "grad_output": ones(2, 4, 3, 5, 6),
    "input": ones(2, 4, 3, 5, 6),
    "weight": ones(4, 1, 3, 3, 3),
    "multiplier": 1,
    "input_size": [3, 5, 6],
    **GEOMETRY,
    "need_input": True,
    "need_weight": True,
    "need_bias": True,
}
OPERATORS = {"conv": FORWARD, "conv_backward": BACKWARD}

# label: (changed arguments, words of the message)
WRONG_FOR_BOTH = {
    "input-rank": ({"input": ones(4, 3, 5, 6)}, "input"),
    "input-channels": ({"input": ones(2, 3, 3, 5, 6)}, "shape"),
    "input-empty-axis": ({"input": ones(2, 4, 0, 5, 6)}, "input"),
    "input-integer": ({"input": ones(2, 4, 3, 5, 6, dtype=torch.int32)}, "input"),
    "input-freed": ({"input": freed(2, 4, 3, 5, 6)}, "storage"),
    "input-freed-and-to-be-copied": (
        {"input": freed(2, 4, 3, 5, 6), "channels_last": True},
        "storage",
    ),
    "weight-rank": ({"weight": ones(4, 1, 3, 3)}, "weight"),
    "weight-scalar": ({"weight": ones()}, "weight"),
    "weight-too-few-filters": ({"weight": ones(2, 1, 3, 3, 3)}, "weight"),
    "weight-grouped": ({"weight": ones(4, 2, 3, 3, 3)}, "weight"),
    "weight-empty": ({"weight": ones(4, 1, 3, 0, 3)}, "weight"),
    "weight-beyond-input": ({"weight": ones(4, 1, 7, 3, 3)}, "kernel"),
    "weight-dtype": ({"weight": ones(4, 1, 3, 3, 3, dtype=torch.float16)}, "weight"),
    "weight-freed": ({"weight": freed(4, 1, 3, 3, 3)}, "storage"),
    "weight-transposed": ({"weight": ones(8, 1, 3, 3, 3), "transposed": True}, "weight"),
    "stride-count": ({"stride": [1, 1]}, "stride"),
    "stride-zero": ({"stride": [1, 0, 1]}, "stride"),
    "stride-negative": ({"stride": [1, 1, -1]}, "stride"),
    "padding-count": ({"padding": [1, 1, 1]}, "padding"),
    "padding-negative-before": ({"padding": [-1, 3, 1, 1, 1, 1]}, "padding"),
    "padding-negative-after": ({"padding": [3, -1, 1, 1, 1, 1]}, "padding"),
    "padding-crops-all": ({"padding": [3] * 6, "transposed": True}, "padding"),
    "dilation-empty": ({"dilation": []}, "dilation"),
    "dilation-zero": ({"dilation": [0, 1, 1]}, "dilation"),
}
WRONG_FOR_FORWARD = {
    "bias-length": ({"bias": ones(3)}, "bias"),
    "bias-rank": ({"bias": ones(4, 1)}, "bias"),
    "bias-dtype": ({"bias": ones(4, dtype=torch.float64)}, "bias"),
    "bias-freed": ({"bias": freed(4)}, "storage"),
}
WRONG_FOR_BACKWARD = {
    "gradient-rank": ({"grad_output": ones(2)}, "grad_output"),
    "gradient-batch": ({"grad_output": ones(3, 4, 3, 5, 6)}, "shape"),
    "gradient-smaller": ({"grad_output": ones(2, 4, 3, 5, 5)}, "grad_output"),
    "gradient-larger": ({"grad_output": ones(2, 4, 4, 5, 6)}, "grad_output"),
    "gradient-dtype": ({"grad_output": ones(2, 4, 3, 5, 6, dtype=torch.bfloat16)}, "float"),
    "gradient-freed": ({"grad_output": freed(2, 4, 3, 5, 6)}, "storage"),
    "input-missing": ({"input": None}, "input"),
    "input-smaller": ({"input": ones(2, 4, 3, 5, 5)}, "input"),
    "input-size-count": ({"input_size": [3, 5]}, "input_size"),
    "input-size-wrong": ({"input_size": [3, 5, 60]}, "shape"),
    "input-size-negative": ({"input_size": [3, -5, 6]}, "input"),
    "multiplier-zero": ({"multiplier": 0}, "multiplier"),
    "multiplier-indivisible": ({"multiplier": 3}, "multiplier"),
    "multiplier-wrong": ({"multiplier": 2}, "shape"),
}
ABSURD = {
    "stride": ({"stride": [1, 1, 2**62]}, "stride"),
    "stride-transposed": ({"stride": [2**27] * 3, "transposed": True}, "stride"),
    "padding": ({"padding": [2**63 - 1] * 6}, "padding"),
    "padding-most-negative": ({"padding": [0, -(2**63)] * 3, "transposed": True}, "padding"),
    "padding-overflows-output": ({"padding": [2**26] * 6}, "too large"),
    "padding-beyond-memory": ({"padding": [2**12] * 6}, "out of memory|grad_output"),
    "dilation": ({"dilation": [2**62, 1, 1]}, "dilation"),
    "dilation-overflows-span": ({"dilation": [2**28] * 3}, "dilation"),
    "input-axis": ({"input": ones(2, 4, 1, 1, 2**40)}, "input"),
    "input-volume": ({"input": ones(2, 4, *[2**19] * 3)}, "input"),
    "input-beyond-memory": ({"input": ones(2, 4, *[2**12] * 3)}, "out of memory|input"),
    "weight": ({"weight": ones(4, 1, *[2**19] * 3), "padding": [2**18] * 6}, "weight"),
}


def each_call(**tables):
    return pytest.mark.parametrize(
        ("operator", "changes", "words"),
        [
            pytest.param(operator, *entry, id=f"{operator}-{label}")
            for operator, table in tables.items()
            for label, entry in table.items()
        ],
    )


def call(operator, changes, device):
    arguments = OPERATORS[operator] | changes
    built = {key: value(device) if callable(value) else value for key, value in arguments.items()}
    return getattr(torch.ops.dwconv3d, operator)(**built)


def test_the_calls_that_the_others_vary_are_legal(real_device):
    assert call("conv", {}, real_device)[0, 0, 1, 1, 1] == 28
    assert call("conv_backward", {}, real_device)[2].tolist() == [180] * 4


@each_call(
    conv=WRONG_FOR_BOTH | WRONG_FOR_FORWARD, conv_backward=WRONG_FOR_BOTH | WRONG_FOR_BACKWARD
)
def test_inconsistent_arguments_raise(real_device, operator, changes, words):
    with pytest.raises(RuntimeError, match=words):
        call(operator, changes, real_device)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("operator", "name"),
    [(op, name) for op, arguments in OPERATORS.items() for name in list(arguments)[:3]],
)
def test_mixed_devices_raise(operator, name, other):
    with pytest.raises(RuntimeError, match="device"):
        call(operator, {name: OPERATORS[operator][name](other)}, "cpu")


@needs_glibc
@each_call(conv=ABSURD, conv_backward=ABSURD)
def test_absurd_operator_calls_are_refused_under_a_memory_cap(operator, changes, words):
    with memory_cap(GIB), pytest.raises(RuntimeError, match=words):
        call(operator, changes, "cpu")


@needs_glibc
@pytest.mark.parametrize("value", [2**31, 2**40, 2**63 - 1, 2**63, 2**100, -(2**63)])
@pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
@pytest.mark.parametrize("function", ["depthwise_conv3d", "depthwise_conv_transpose3d"])
def test_absurd_function_calls_are_refused_under_a_memory_cap(function, name, value):
    x, weight = torch.ones(1, 2, 4, 4, 4), torch.ones(2, 1, 3, 3, 3)
    with memory_cap(GIB), pytest.raises(RuntimeError, match=name):
        getattr(dwconv3d, function)(x, weight, **{name: value})


FAR = 2**26
EXTREME = {
    "stride": make_layer((2, 3, 4, 5, 8), 3, FAR),
    "stride-one-axis": make_layer((2, 3, 4, 5, 8), 3, (1, 1, FAR)),
    "stride-and-padding": make_layer((2, 3, 4, 5, 8), 3, FAR, FAR),
    "dilation": make_layer((2, 3, 4, 5, 8), 3, dilation=FAR),
    "dilation-one-axis": make_layer((2, 3, 4, 5, 8), (3, 1, 1), dilation=FAR),
    "stride-transposed": make_layer((2, 3, 1, 1, 1), 3, FAR, transposed=True),
}


@each_layout
@each_case(EXTREME)
def test_extreme_legal_geometry_is_right(backend, layer, channels_last):
    check(backend, layer, torch.float32, channels_last)


@needs_glibc
@each_layout
@each_case(EXTREME)
def test_extreme_legal_geometry_needs_little_memory_on_the_cpu(layer, channels_last):
    with memory_cap(GIB):
        check("cpu", layer, torch.float32, channels_last)
