"""The main job: real models take training steps on every device, with the gradients of float64."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import dwconv3d
from tests.api.twins import operator_names, volume
from tests.support.cases import each_layout
from tests.support.oracle import assert_close

pytestmark = pytest.mark.ci


def x3d():
    models = pytest.importorskip("pytorchvideo.models.x3d")
    sizes = {"input_clip_length": 4, "input_crop_size": 64, "depth_factor": 0.2}
    model = models.create_x3d(**sizes, model_num_class=5, dropout_rate=0, head_activation=None)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm3d):  # X3D starts some at zero, which hides a block.
            nn.init.uniform_(norm.weight, 0.5, 1)
    return model, (2, 3, 4, 64, 64)


def mednext_k5():
    nets = pytest.importorskip("monai.networks.nets")
    blocks = {"blocks_down": (1, 1), "blocks_bottleneck": 1, "blocks_up": (1, 1)}
    return nets.MedNeXt(3, 16, 2, 2, kernel_size=5, **blocks), (1, 2, 8, 32, 32)


def is_depthwise(layer):
    return isinstance(layer, (nn.Conv3d, nn.ConvTranspose3d)) and layer.groups > 1


def record_layers(model):
    """Gives each depthwise layer's x, y, dy and dx of the latest step."""
    seen = {layer: {} for layer in model.modules() if is_depthwise(layer)}

    def before(layer, inputs):
        x = inputs[0].view_as(inputs[0])  # whose gradient is this layer's alone
        x.register_hook(lambda dx: seen[layer].update(dx=dx.clone()))
        return x

    def after(layer, inputs, y):
        seen[layer].update(x=inputs[0].detach().clone(), y=y.detach().clone())
        y.register_hook(lambda dy: seen[layer].update(dy=dy.clone()))

    for layer in seen:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)
    return seen


def check_layer(layer, seen, exact, dtype, is_routed):
    """Against float64 on the very operands that it met, so its own bounds hold."""
    for own, given in zip(exact.parameters(), layer.parameters(), strict=True):
        own.data, own.grad = given.detach().cpu().to(dtype).double(), None
    x = seen["x"].cpu().to(dtype).double().requires_grad_()
    (y := exact(x)).backward(seen["dy"].cpu().double())
    assert_close("y", seen["y"], y.detach())
    assert_close("dx", seen["dx"].to(dtype), x.grad)
    # db is left out: before a norm it is all cancellation, and has no relative error.
    assert_close(
        "dw", layer.weight.grad.to(dtype if is_routed else torch.float32), exact.weight.grad
    )


def relative_error(actual, expected):
    actual, expected = (
        torch.cat([t.cpu().double().flatten() for t in ts]) for ts in (actual, expected)
    )
    return (actual - expected).norm() / expected.norm()


@pytest.fixture
def side_stream(real_device):
    with contextlib.ExitStack() as stack:
        if real_device.type == "cuda":
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


@pytest.mark.usefixtures("side_stream")
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("is_routed", [False, True], ids=["convert", "enable"])
@pytest.mark.parametrize("make", [x3d, mednext_k5])
def test_training_steps_have_the_gradients_of_float64(
    real_device, make, is_routed, dtype, channels_last
):
    torch.manual_seed(0)
    model, shape = make()
    exact = copy.deepcopy(model).double()
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    model.to(real_device, memory_format=layout)
    seen = record_layers(model if is_routed else dwconv3d.convert(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for seed in range(2):
        x = volume(*shape, dtype=torch.float32, seed=seed)
        optimizer.zero_grad()
        with operator_names() as names:
            with (
                dwconv3d.enable() if is_routed else contextlib.nullcontext(),
                torch.autocast(real_device.type, torch.bfloat16, dtype is torch.bfloat16),
            ):
                y = model(x.to(real_device, memory_format=layout))
            y.float().sin().mean().backward()
        assert names.count("dwconv3d::conv_backward") == len(seen)
        if real_device.type == "cuda":  # On a CPU, `enable` may leave a forward pass to oneDNN.
            assert names.count("dwconv3d::conv") == len(seen)

        # In 16 bits, a new network's gradients are mostly the other layers' amplified rounding.
        if dtype is torch.float32:
            exact.load_state_dict(model.state_dict())
            gradients = torch.autograd.grad(
                exact(x.double()).sin().mean(), list(exact.parameters())
            )
            assert relative_error([p.grad for p in model.parameters()], gradients) < 1e-2
        for layer, twin in zip(seen, filter(is_depthwise, exact.modules()), strict=True):
            check_layer(layer, seen[layer], twin, dtype, is_routed)
        optimizer.step()
