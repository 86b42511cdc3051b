"""Every kind of layer gives float64's answer, in every dtype and layout."""

import pytest
import torch

from tests.support.backends import CUDA, CUDA_BACKENDS, EMULATOR, on
from tests.support.calls import check, run
from tests.support.cases import (
    FAMILIES,
    GEOMETRIES,
    HALF_DTYPES,
    TENSOR_CORE_LAYERS,
    each_case,
    each_dtype,
    each_layout,
    each_mask,
)
from tests.support.operands import draw, integers, normal, place_all, positive
from tools.layers import make_layer


@each_dtype()
@each_layout
@each_case(GEOMETRIES)
def test_small_integers_are_exact(backend, layer, channels_last, dtype):
    check(backend, layer, dtype, channels_last)


@each_dtype()
@each_layout
@each_case(FAMILIES)
def test_real_values_are_within_the_bound(backend, layer, channels_last, dtype):
    check(backend, layer, dtype, channels_last, normal)


@each_dtype(HALF_DTYPES)
@each_layout
@each_case(FAMILIES)
def test_float32_parameters_round_on_load_and_get_unrounded_gradients(
    backend, layer, channels_last, dtype
):
    check(backend, layer, dtype, channels_last, normal, parameter_dtype=torch.float32)


@each_mask
@each_layout
@each_case(FAMILIES)
def test_each_mask_gives_just_its_gradients(backend, layer, channels_last, mask):
    check(backend, layer, torch.float32, channels_last, mask=mask)


@on(CUDA_BACKENDS)
@pytest.mark.parametrize(
    ("values", "parameter_dtype"),
    [(integers, None), (normal, torch.float32)],
    ids=["exact", "autocast"],
)
@each_dtype(HALF_DTYPES)
def test_tensor_cores_meet_the_same_bounds(backend, dtype, values, parameter_dtype, monkeypatch):
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")
    check(
        backend,
        TENSOR_CORE_LAYERS[backend.type],
        dtype,
        False,
        values,
        parameter_dtype=parameter_dtype,
    )


@on([EMULATOR, CUDA])
@pytest.mark.parametrize("values", [integers, positive], ids=["exact", "one-sign"])
@each_dtype(HALF_DTYPES)
def test_long_weight_gradient_sums_on_tensor_cores(backend, dtype, values, monkeypatch):
    # Their sums truncate, which one sign exposes.
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")
    check(
        backend,
        TENSOR_CORE_LAYERS[backend.type],
        dtype,
        False,
        values,
        parameter_dtype=torch.float32,
    )


@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@each_layout
def test_an_empty_batch_gives_zero_parameter_gradients(backend, channels_last, transposed):
    layer = make_layer((0, 4, 3, 4, 5), 3, multiplier=2, transposed=transposed)
    operands = place_all(draw(layer, torch.float32), backend, channels_last)
    y, dx, dw, db = run(layer, operands, channels_last)
    assert (y.shape, dx.shape) == (layer.output_shape, layer.shape)
    assert torch.equal(dw.cpu(), torch.zeros(layer.weight_shape))
    assert torch.equal(db.cpu(), torch.zeros(layer.filters))
