"""Real models give stock's outputs and gradients after `convert`."""

import copy

import pytest
import torch
from torch.testing import assert_close

import dwconv3d
from tests.api.twins import operator_names, volume

pytestmark = pytest.mark.ci


def x3d_m():
    x3d = pytest.importorskip("pytorchvideo.models.x3d")
    return x3d.create_x3d(input_clip_length=4, input_crop_size=64, head_activation=None), (
        2,
        3,
        4,
        64,
        64,
    )


def mednext_s():
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.mednext.create_mednext("S", in_channels=1, out_channels=2, kernel_size=3)
    return model, (1, 1, 16, 16, 32)


def mvit_v2():
    mvit = pytest.importorskip("torchvision.models.video.mvit")
    # One block of each of MViTv2-S's stages: heads, channels in and out, query and key strides.
    stages = [(1, 96, 96, 1, 8), (2, 96, 192, 2, 4), (4, 192, 384, 2, 2), (8, 384, 768, 2, 1)]
    blocks = [
        mvit.MSBlockConfig(heads, first, last, [3] * 3, [3] * 3, [1, q, q], [1, kv, kv])
        for heads, first, last, q, kv in stages
    ]
    return mvit.MViT((64, 64), 4, blocks, True, False, True, True), (2, 3, 4, 64, 64)


def training_step(model, x):
    torch.manual_seed(1)  # for dropout
    y = model(x)
    y.sin().sum().backward()
    return {"y": y, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


@pytest.mark.parametrize(("make", "layers"), [(x3d_m, 27), (mednext_s, 26), (mvit_v2, 12)])
def test_a_converted_model_trains_as_the_original(make, layers):
    torch.manual_seed(0)
    original, shape = make()
    for norm in original.modules():
        if isinstance(norm, torch.nn.BatchNorm3d):  # X3D starts some at zero, which hides a block.
            torch.nn.init.uniform_(norm.weight, 0.5, 1)
    model = dwconv3d.convert(copy.deepcopy(original.double()))
    x = volume(*shape)
    with operator_names() as names:
        actual = training_step(model, x)
    assert names.count("DepthwiseConv3dFunction") == layers
    assert_close(actual, training_step(original, x), rtol=1e-7, atol=1e-7)


def test_a_meta_tensor_reaches_our_kernels_and_keeps_its_metadata():
    data = pytest.importorskip("monai.data")
    model, shape = mednext_s()
    x = volume(*shape, dtype=torch.float32)
    affine = torch.diag(torch.tensor([2.0, 3.0, 4.0, 1.0], dtype=torch.float64))
    batch = data.list_data_collate([data.MetaTensor(x[0], affine, {"subject": "one"})])
    expected = training_step(dwconv3d.convert(copy.deepcopy(model)), x)
    with operator_names() as names:
        actual = training_step(dwconv3d.convert(model), batch)
    assert names.count("DepthwiseConv3dFunction") == 26
    assert actual["y"].meta["subject"] == ["one"]
    assert_close(actual["y"].affine[0], affine)
    assert_close({name: t.as_subclass(torch.Tensor) for name, t in actual.items()}, expected)
