"""`padding_mode` in the functions and the layer."""

import dataclasses
import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dwconv3d
from tests.api.twins import PLAIN, assert_twins_agree, operands, ours, stock, trainable, volume

MODES = ["replicate", "reflect", "circular"]
each_mode = pytest.mark.parametrize("mode", MODES)


def in_mode(mode):
    return dataclasses.replace(PLAIN, padding_mode=(1 + MODES.index(mode),) * 3)


@each_mode
def test_derivatives_of_every_order_and_mode(mode):
    layer = dataclasses.replace(in_mode(mode), shape=(1, 2, 2, 3, 3))
    tensors = trainable(operands(layer))
    assert torch.autograd.gradcheck(
        ours(layer), tensors, check_forward_ad=True, check_batched_grad=False
    )
    assert torch.autograd.gradgradcheck(ours(layer), tensors, check_fwd_over_rev=True)


@each_mode
def test_per_sample_gradients(mode):
    x, weight, bias = operands(layer := in_mode(mode))

    def gradients(convolve):
        gradient = torch.func.grad(lambda x, w: convolve(x[None], w, bias).sin().sum(), (0, 1))
        return torch.vmap(gradient, (0, None))(x, weight)

    assert_twins_agree(layer, gradients)


@each_mode
def test_the_backward_function(mode):
    x, weight, bias = tensors = trainable(operands(layer := in_mode(mode)))
    dy = volume(*layer.output_shape)
    geometry = layer.stride, layer.padding, layer.dilation
    actual = dwconv3d.depthwise_conv3d_backward(dy, x, weight, *geometry, padding_mode=mode)
    assert_close(actual, torch.autograd.grad(stock(layer)(x, weight, bias), tensors, dy))


@each_mode
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_a_step_allocates_and_keeps_no_padded_tensor(mode, layout):
    layer = dwconv3d.DepthwiseConv3d(16, 16, 3, padding=1, padding_mode=mode).to(
        memory_format=layout
    )
    (x,) = trainable([torch.randn(2, 16, 4, 14, 14).contiguous(memory_format=layout)])
    dy, kept = torch.ones_like(x), []
    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.data_ptr()) or t, lambda t: t
        ):
            y = layer(x)
        results = y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)
    assert sorted(kept) == sorted([x.data_ptr(), layer.weight.data_ptr()])
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == sum(
        t.nbytes for t in results
    )
    assert "padded copy" not in dwconv3d.explain(layer, x)


@each_mode
def test_the_function_follows_the_inputs_layout(mode):
    x = volume().contiguous(memory_format=torch.channels_last_3d)
    y = dwconv3d.depthwise_conv3d(x, volume(4, 1, 3, 3, 3), padding=1, padding_mode=mode)
    assert y.stride() == x.stride()


def test_an_unknown_mode_is_named():
    with pytest.raises(ValueError, match=r"padding_mode must be .* got 'edge'"):
        dwconv3d.depthwise_conv3d(volume(), volume(4, 1, 3, 3, 3), padding_mode="edge")


def residual_in_place(layer):
    def block(x):
        x = x * 2
        y = layer(x)
        x += y[0] if isinstance(y, tuple) else y
        return x.sin()

    return block


def under_save_on_cpu(block, x):
    with torch.autograd.graph.save_on_cpu():
        return block(x)


@pytest.mark.parametrize("mode", [*MODES, "causal"])
@pytest.mark.parametrize(
    "hooked",
    [under_save_on_cpu, functools.partial(checkpoint, use_reentrant=False)],
    ids=["save_on_cpu", "checkpoint"],
)
def test_changing_the_input_in_place_never_gives_a_wrong_dw(mode, hooked):
    if mode == "causal":
        layer = dwconv3d.CausalDepthwiseConv3d(4, 4, 3, padding=1).double()
    else:
        layer = dwconv3d.DepthwiseConv3d(4, 4, 3, padding=1, padding_mode=mode).double()
    (x,) = trainable([volume()])
    expected = torch.autograd.grad(
        residual_in_place(lambda x: layer(x.clone()))(x).sum(), layer.weight
    )
    for _ in range(2):  # The second call repeats the first one's decision.
        assert_close(
            torch.autograd.grad(hooked(residual_in_place(layer), x).sum(), layer.weight), expected
        )
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            residual_in_place(layer)(x).sum().backward()


@each_mode
def test_a_layer_trains_on_features_from_inference_mode(mode):
    layer = dwconv3d.DepthwiseConv3d(4, 4, 3, padding=1, padding_mode=mode).double()
    expected = torch.autograd.grad(layer(volume()).sum(), layer.weight)
    with torch.inference_mode():
        features = volume()
    assert_close(torch.autograd.grad(layer(features).sum(), layer.weight), expected)
