"""Inputs on which other depthwise convolutions have given wrong answers."""

import math

import pytest
import torch

import dwconv3d
from tests.support.calls import backward, check, forward, run
from tests.support.cases import each_case, each_dtype, each_layout
from tests.support.operands import Operands, draw, normal, place, place_all
from tests.support.oracle import assert_close, assert_exact, assert_results, oracle
from tools.layers import make_layer


@each_case({"k7": make_layer((2, 384, 6, 6, 6), 7), "k3": make_layer((2, 16, 2, 7, 7), 3)})
def test_bfloat16_channels_last_with_depth_under_the_kernels(backend, layer):
    check(backend, layer, torch.bfloat16, True, normal)


def test_bfloat16_channels_last_with_windows_wholly_in_the_padding(backend):
    layer = make_layer((2, 2, 1, 1, 5), (3, 3, 2), 3, (3, 1, 1), multiplier=2)
    check(backend, layer, torch.bfloat16, True, normal)


@pytest.mark.ci
@pytest.mark.parametrize("kernel", [1, 3])
@each_layout
def test_ten_million_terms_of_one_sign(backend, channels_last, kernel):
    layer = make_layer((1, 2, 160, 250, 250), kernel)
    tenth = torch.tensor(0.1)
    operands = Operands(
        x=place(torch.ones(layer.shape), backend, channels_last),
        weight=torch.ones(layer.weight_shape, device=backend),
        bias=None,
        dy=place(tenth.expand(layer.shape), backend, channels_last),
    )
    # A tap meets one position fewer along each axis on which it is off the centre.
    off_centre = (torch.arange(kernel) - kernel // 2).abs()
    d, h, w = (size - off_centre for size in layer.shape[2:])
    dw = (d[:, None, None] * h[:, None] * w * tenth.double()).expand(layer.weight_shape)
    db = (math.prod(layer.shape[2:]) * tenth.double()).expand(2)
    _, actual_dw, actual_db = backward(layer, operands, channels_last)
    assert_close("dw", actual_dw, dw)
    assert_close("db", actual_db, db)
    assert_close("db alone", backward(layer, operands, channels_last, (False, False, True))[2], db)


@each_layout
def test_float16_sums_that_overflow_halfway_and_cancel(backend, channels_last):
    layer = make_layer((1, 2, 64, 64, 64), 1, bias=False)
    ones = torch.ones(layer.shape, dtype=torch.float16)
    dy = torch.cat([ones[:, :, :32], -ones[:, :, 32:]], dim=2)
    weight = torch.ones(layer.weight_shape, dtype=torch.float16)
    operands = place_all(Operands(ones, weight, None, dy), backend, channels_last)
    _, dw, db = backward(layer, operands, channels_last, (False, True, True))
    assert_exact("dw", dw, torch.zeros(layer.weight_shape))
    assert_exact("db", db, torch.zeros(2))


def test_autocast_parameter_gradients_above_the_float16_range(backend):
    layer = make_layer((1, 2, 40, 50, 50), 3)
    module = dwconv3d.DepthwiseConv3d(2, 2, 3, padding=1, device=backend)
    ones = torch.ones(layer.shape, device=backend)
    with torch.autocast(backend.type, torch.float16):
        y = module(ones)
    y.sum().backward()
    expected = oracle(layer, Operands(ones, module.weight, module.bias, ones))
    assert y.dtype == torch.float16
    assert expected.dw.min() > torch.finfo(torch.float16).max
    assert_exact("dw", module.weight.grad, expected.dw)
    assert_exact("db", module.bias.grad, expected.db)


@each_layout
def test_local_variance_keeps_float32_precision(backend, channels_last):
    layer = make_layer((1, 2, 16, 16, 16), 3, padding=0, bias=False)
    drawn = draw(layer, torch.float32, normal)
    box = torch.full(layer.weight_shape, 1 / 27)
    moments = []
    for x in (1000 + drawn.x, (1000 + drawn.x) ** 2):
        operands = drawn._replace(x=x, weight=box)
        y = forward(layer, place_all(operands, backend, channels_last), channels_last)
        assert_close("y", y, oracle(layer, operands).y)
        moments.append(y.double())
    # The true variance is near 1. Float32 resolves 1e6 to 1/16 at each of 27 steps; TF32, to 512.
    variance = moments[1] - moments[0] ** 2
    assert variance.min() > -1
    assert abs(variance.mean() - 26 / 27) < 0.25


@each_dtype([torch.float32, torch.bfloat16])
@each_layout
@each_case(
    {
        "k335": make_layer((1, 4, 4, 6, 12), (3, 3, 5)),
        "k353": make_layer((1, 4, 4, 6, 12), (3, 5, 3)),
        "k533": make_layer((1, 4, 4, 6, 12), (5, 3, 3)),
        "stride112": make_layer((1, 4, 4, 6, 12), 3, (1, 1, 2)),
        "stride121": make_layer((1, 4, 4, 6, 12), 3, (1, 2, 1)),
        "stride211": make_layer((1, 4, 4, 6, 12), 3, (2, 1, 1)),
        "dilation112": make_layer((1, 4, 4, 6, 12), 3, dilation=(1, 1, 2)),
        "dilation121": make_layer((1, 4, 4, 6, 12), 3, dilation=(1, 2, 1)),
        "dilation211": make_layer((1, 4, 4, 6, 12), 3, dilation=(2, 1, 1)),
    }
)
def test_one_axis_unlike_the_others(backend, layer, channels_last, dtype):
    check(backend, layer, dtype, channels_last)


@each_layout
def test_transposed_rows_of_odd_length(backend, channels_last):
    layer = make_layer((2, 64, 8, 8, 8), 3, 2, transposed=True)
    assert layer.output_shape[2:] == (15, 15, 15)
    check(backend, layer, torch.float16, channels_last)


@each_layout
def test_an_input_gradient_that_is_mostly_zero(backend, channels_last):
    check(backend, make_layer((2, 96, 8, 56, 56), 3, (1, 8, 8)), torch.float32, channels_last)


@each_layout
def test_a_kernel_larger_than_the_volume(backend, channels_last):
    check(backend, make_layer((2, 8, 6, 6, 6), 21), torch.float32, channels_last)


@pytest.mark.parametrize("channels", [54, 58, 116])
@each_dtype([torch.float32, torch.float16])
def test_channels_that_are_no_multiple_of_a_vector(backend, dtype, channels):
    check(backend, make_layer((1, channels, 3, 4, 5), 3), dtype, True)


LONG = 65_540


@pytest.mark.ci
@each_layout
@each_case(
    {
        "batch-times-channels": make_layer((260, 256, 1, 2, 2), 3),
        "batch": make_layer((LONG, 1, 1, 1, 2), 3),
        "depth": make_layer((1, 2, LONG, 1, 2), 3),
        "height": make_layer((1, 2, 1, LONG, 2), 3),
        "width": make_layer((1, 2, 1, 2, LONG), 3),
    }
)
def test_sizes_beyond_a_grid_dimension(backend, layer, channels_last):
    check(backend, layer, torch.float32, channels_last)


@each_layout
def test_channels_beyond_a_grid_dimension(backend, channels_last):
    # Stock loops over groups, so its answer for 29 channels is repeated instead.
    few, many = make_layer((1, 29, 1, 2, 2), 3), make_layer((1, LONG, 1, 2, 2), 3)

    def repeated(tensors):
        kind, tensors = type(tensors), tensors[:4]
        axes = (1 if tensor.shape[0] == 1 else 0 for tensor in tensors)
        return kind(
            *(torch.cat([t] * (LONG // 29), axis) for t, axis in zip(tensors, axes, strict=True))
        )

    operands = draw(few, torch.float32)
    results = run(many, place_all(repeated(operands), backend, channels_last), channels_last)
    assert_results(results, repeated(oracle(few, operands)))
