"""Real tools, each against stock: under `enable`, and after `convert` where that should work."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close

import dwconv3d
from tests.api.twins import model_twins, operator_names, step, volume

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def assert_routed(work, backward=True, **tolerances):
    torch.manual_seed(0)
    expected = work()
    torch.manual_seed(0)
    with dwconv3d.enable(), operator_names() as names:
        actual = work()
    assert_close(actual, expected, **({"rtol": 1e-4, "atol": 1e-4} | tolerances))
    assert "dwconv3d::conv" in names
    assert ("dwconv3d::conv_backward" in names) == backward


def floats(*shape, seed=0):
    return volume(*shape, dtype=torch.float32, seed=seed)


def gradient_of(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, torch.autograd.grad(y.square().sum(), x)


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(8, 8, 3, padding=1, groups=8), nn.BatchNorm3d(8), nn.ReLU())


def test_mmcv_by_both_ways_in():
    cnn = pytest.importorskip("mmcv.cnn")
    model = nn.Sequential(
        cnn.ConvModule(4, 4, 3, padding=1, groups=4, conv_cfg={"type": "Conv3d"}),
        cnn.ConvTranspose3d(4, 4, 3, stride=2, groups=4),
    )
    assert_routed(lambda: step(model, floats()))
    converted = dwconv3d.convert(copy.deepcopy(model))
    with operator_names() as names:
        actual = step(converted, floats())
    assert_close(actual, step(model, floats()), rtol=1e-4, atol=1e-4)
    assert "aten::convolution" not in names


@pytest.mark.slow
def test_every_layer_of_timm_3d_efficientnet():
    timm_3d = pytest.importorskip("timm_3d")
    model = timm_3d.create_model("tf_efficientnet_b0", num_classes=3).eval()
    x = floats(1, 3, 32, 32, 32)
    assert_routed(lambda: step(model, x))
    with dwconv3d.enable(), operator_names() as names:
        model(x)
    assert names.count("dwconv3d::conv") == 16
    with pytest.warns(UserWarning, match=r"left 4 of 16 depthwise layers.*enable\(\)"):
        dwconv3d.convert(model)


def test_monai_losses_and_filters():
    monai = pytest.importorskip("monai")
    x, target = (floats(1, 2, 14, 15, 16, seed=seed).sigmoid() for seed in range(2))
    ssim = monai.losses.SSIMLoss(spatial_dims=3)
    assert_routed(lambda: gradient_of(lambda x: ssim(x, target), x))
    assert_routed(lambda: gradient_of(monai.networks.layers.GaussianFilter(3, 1.5), x))
    assert_routed(lambda: gradient_of(lambda x: ssim(x, target), monai.data.MetaTensor(x)))
    assert "enable() would give it" in dwconv3d.explain(ssim, x, target)
    assert len(dwconv3d.compare(ssim, x.requires_grad_(), target).calls) == 2


def test_kornia():
    filters = pytest.importorskip("kornia.filters")
    assert_routed(lambda: gradient_of(lambda x: filters.filter3d(x, floats(1, 3, 3, 3)), floats()))


def test_peft_builds_the_stock_adapter_by_both_ways_in():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It cannot merge grouped layers.
            return peft.get_peft_model(model, config)

    stock, converted, x = (
        adapted(block()),
        adapted(dwconv3d.convert(block())),
        floats(2, 8, 4, 5, 6),
    )
    assert converted.base_model.model[0].lora_A["default"].weight.shape == (8, 8, 3, 3, 3)
    assert_close(converted.state_dict(), stock.state_dict())
    assert_close(gradient_of(converted, x), gradient_of(stock, x), rtol=1e-4, atol=1e-4)
    assert_routed(lambda: gradient_of(stock, x))


def eager_qat(model):
    model = nn.Sequential(quantization.QuantStub(), model, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def fx_qat(model):
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return prepare_qat_fx(model, quantization.get_default_qat_qconfig_mapping("x86"), (floats(),))


@pytest.mark.parametrize("prepare", [eager_qat, fx_qat])
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_quantization_aware_training(prepare):
    x = floats(2, 8, 4, 5, 6)

    def train():
        model = prepare(block())
        assert any(hasattr(module, "weight_fake_quant") for module in model.modules())
        return step(model, x)[0]

    assert_routed(train, atol=0.05)  # One step of the fake quantizer.
    with pytest.warns(UserWarning, match=r"revert\(model\).*enable\(\)"):
        prepare(dwconv3d.convert(block()))


def test_int8_input_names_the_ways_out(monkeypatch):
    monkeypatch.delenv("DWCONV3D_STRICT")
    x = torch.quantize_per_tensor(floats(2, 8, 4, 5, 6), 0.1, 128, torch.quint8)
    with pytest.raises(RuntimeError, match=r"quint8.*revert\(model\).*enable\(\)"):
        dwconv3d.convert(block())(x)


def test_folding_batch_norm():
    from torch.fx.experimental.optimization import fuse

    for fold in (fuse, lambda model: quantization.fuse_modules(model, [["0", "1"]])):
        with dwconv3d.enable():
            folded = fold(block().eval())
        assert not any(isinstance(module, nn.BatchNorm3d) for module in folded.modules())
        assert_routed(lambda folded=folded: step(folded, floats(2, 8, 4, 5, 6)))


def test_thop():
    thop = pytest.importorskip("thop")
    x = floats(2, 8, 4, 5, 6)
    assert_routed(lambda: thop.profile(block()[0], (x,), verbose=False), backward=False)


def test_accelerate_offload_by_both_ways_in():
    accelerate = pytest.importorskip("accelerate")
    converted, stock = model_twins()
    x = volume()
    expected = stock(x)
    for model in (converted, stock):
        accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert_routed(lambda: stock(x), backward=False)
    assert_close(converted(x), expected)
    dwconv3d.revert(converted)
    with operator_names() as names:
        assert_close(converted(x), expected)
    assert "dwconv3d::conv" not in names


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    model, x = model_twins(torch.float32)[1], floats()
    path = str(tmp_path / "model.pt2")
    with dwconv3d.enable():
        torch._inductor.aoti_compile_and_package(
            torch.export.export(model, (x,)), package_path=path
        )
    loaded = torch._inductor.aoti_load_package(path)
    assert_routed(lambda: loaded(x), backward=False)
