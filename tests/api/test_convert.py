"""convert, revert and explain."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from dwconv3d import (
    DepthwiseConv3d,
    DepthwiseConvTranspose3d,
    convert,
    depthwise_conv3d,
    explain,
    revert,
)
from dwconv3d._operators import backends
from tests.api.twins import assert_same_step, model_twins, operator_names, small_model, volume


class Initialised(nn.Conv3d):
    """A subclass that computes as its parent does."""

    def __init__(self, channels):
        super().__init__(channels, channels, 3, padding=1, groups=channels, dtype=torch.float64)

    def describe(self):
        return "mine"


class OwnForward(Initialised):
    def forward(self, x):
        return self._conv_forward(x, self.weight, None) + 1


class OwnConvForward(Initialised):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


def with_attribute(name, value):
    layer = Initialised(4)
    setattr(layer, name, value)
    return layer


def runs_our_kernels(model):
    with operator_names() as names:
        model(volume())
    return "dwconv3d::conv" in names and "aten::convolution" not in names


def test_convert_changes_only_the_class():
    model = small_model()
    model[0].note = "kept"
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append("hook"))
    before = [dict(vars(layer)) for layer in model]
    parameters, keys, rng = (
        list(model.parameters()),
        list(model.state_dict()),
        torch.get_rng_state(),
    )

    assert convert(model) is model
    assert [type(layer) for layer in model] == [DepthwiseConv3d, nn.Tanh, DepthwiseConvTranspose3d]
    assert [vars(layer) for layer in model] == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert torch.equal(torch.get_rng_state(), rng)
    assert runs_our_kernels(model)
    assert calls == ["hook"]
    assert_same_step(convert(model), small_model(), volume())


def test_an_earlier_optimizer_and_tied_weights_survive():
    def trained(change):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Conv3d(4, 4, 3, 1, 1, groups=4) for _ in range(2))).double()
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        change(model)(volume()).square().mean().backward()
        optimizer.step()
        return model.state_dict()

    assert_close(trained(convert), trained(lambda model: model))


def test_checkpoints_load_both_ways():
    model, original = model_twins()
    for source, target in ((original, model), (model, original)):
        nn.init.normal_(source[0].weight)
        target.load_state_dict(source.state_dict())
        assert_same_step(model, original, volume())


@pytest.mark.parametrize("index", [0, 2])
def test_parametrizations_stay_and_can_be_removed(index):
    original = small_model()
    parametrizations.weight_norm(original[index])
    model = convert(copy.deepcopy(original))
    assert not isinstance(original[index], (DepthwiseConv3d, DepthwiseConvTranspose3d))
    assert runs_our_kernels(model)
    assert_same_step(model, original, volume())

    restored = revert(copy.deepcopy(model))
    assert parametrize.type_before_parametrizations(restored[index]) is type(small_model()[index])
    assert_same_step(restored, original, volume())
    parametrize.remove_parametrizations(model[index], "weight")
    assert type(model[index]) in (DepthwiseConv3d, DepthwiseConvTranspose3d)
    assert_close(model(volume()), original(volume()))


def test_a_pruned_layer():
    model, original = small_model(), small_model()
    for twin in (model, original):
        prune.l1_unstructured(twin[0], "weight", 0.5)
    assert_same_step(convert(model), original, volume())


def test_a_subclass_without_a_forward_keeps_its_identity():
    original = Initialised(4)
    layer = convert(copy.deepcopy(original))
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(twin, Initialised)
        assert twin.describe() == "mine"
        assert runs_our_kernels(twin)
        assert_same_step(twin, original, volume())
        assert type(revert(twin)) is Initialised


def test_a_parametrized_subclass_is_copied_whole():
    layer = convert(parametrizations.weight_norm(Initialised(4)))
    assert_same_step(copy.deepcopy(layer), layer, volume())
    with pytest.raises(RuntimeError, match="state_dict"):
        pickle.dumps(layer)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Conv3d(8, 2, 3, groups=2), "not depthwise: 8 input channels, groups=2"),
        (lambda: nn.ConvTranspose3d(8, 2, 3, groups=2), "not depthwise"),
        (lambda: nn.Conv3d(4, 4, 3), "not depthwise"),
        (lambda: nn.Conv3d(1, 8, 3), "one input channel"),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), "not three-dimensional"),
        (lambda: nn.LazyConv3d(4, 3, groups=4), "lazy"),
        (lambda: OwnForward(4), "a forward of its own"),
        (lambda: OwnConvForward(4), "a _conv_forward of its own"),
        (lambda: with_attribute("forward", torch.relu), "a forward of its own"),
        (lambda: with_attribute("data_format", "channels_first"), "a data_format attribute"),
    ],
)
def test_what_convert_leaves_alone_and_why(make, reason):
    layer = make()
    kind = type(layer)
    assert type(convert(layer)) is kind
    assert reason in explain(layer)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DepthwiseConv3d, {"padding": "SAME", "padding_mode": "reflect"}),
        (DepthwiseConv3d, {"padding": ((1, 1), (0, 0), (2, 2)), "padding_mode": "circular"}),
        (DepthwiseConv3d, {"padding": "valid", "stride": 2}),
        (DepthwiseConvTranspose3d, {"padding": "valid", "stride": 2, "output_padding": 1}),
        (DepthwiseConvTranspose3d, {"padding": "same", "dilation": 2}),
    ],
)
def test_revert_gives_the_stock_class(kind, options):
    layer = kind(4, 8, 3, dtype=torch.float64, **options)
    reverted = revert(copy.deepcopy(layer))
    assert type(reverted) is kind.__base__
    assert_same_step(reverted, layer, volume())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DepthwiseConv3d(4, 4, 3, padding=((0, 1), (1, 1), (1, 1))),
        lambda: DepthwiseConv3d(4, 4, 3, 2, "same"),
        lambda: DepthwiseConv3d(4, 4, 3, data_format="NDHWC"),
        lambda: DepthwiseConvTranspose3d(4, 4, 2, padding="same"),
        lambda: type("Derived", (DepthwiseConv3d,), {})(4, 4, 3),
    ],
)
def test_revert_raises_before_it_changes_anything(make):
    model = nn.Sequential(DepthwiseConv3d(4, 4, 3), make())
    with pytest.raises(RuntimeError, match="cannot revert 1"):
        revert(model)
    assert type(model[0]) is DepthwiseConv3d


def test_revert_lets_fuse_modules_match_the_type():
    model = nn.Sequential(DepthwiseConv3d(4, 4, 3), nn.BatchNorm3d(4), nn.ReLU()).double().eval()
    expected = model(volume())
    fused = torch.ao.quantization.fuse_modules(revert(model), [["0", "1", "2"]])
    assert isinstance(fused[1], nn.Identity)
    assert_close(fused(volume()), expected)


def test_explain_names_every_convolution_and_its_plans():

    model = (
        model_twins()[0].append(nn.Conv3d(8, 2, 1)).append(nn.Conv3d(2, 2, 1, groups=2)).double()
    )
    model[0].unused = DepthwiseConv3d(2, 2, 1)
    text = explain(model, volume().contiguous(memory_format=torch.channels_last_3d))
    call = volume().shape, (8, 1, 3, 3, 3), ((1, 2, 2), (1,) * 6, (1,) * 3, False, True)
    (forward,), (backward,) = (
        backends.plans(torch.device("cpu"), torch.float64, *call, mask)
        for mask in (None, [True] * 3)
    )
    summary, first, second, *_ = text.splitlines()
    assert summary == (
        "Depthwise 3D calls: 3, of which 3 distinct; 2 on our kernels; "
        "1 on PyTorch's until enable()."
    )
    assert "1x 0 [DepthwiseConv3d]: 2x4x3x6x5 k3 s1x2x2 p1 m2 float64 NDHWC on cpu | " in first
    assert f"| forward: {forward} (not lanes, as it has no float64 kernels" in first
    assert f"| backward: {backward}" in first
    assert "0.unused [DepthwiseConv3d]: did not run" in text
    assert "2 [DepthwiseConvTranspose3d]: 2x8x3x3x3 k3" in second
    assert "3 [Conv3d]: PyTorch, skipped because it is not depthwise" in text
    assert "4 [Conv3d]: PyTorch; dwconv3d.convert would switch it" in text


def test_explain_gives_equal_calls_and_equal_verdicts_one_line():
    layers = [
        layer
        for n in range(5, 9)
        for layer in (nn.Conv3d(4, n, 1), nn.Conv3d(n, 4, 1), DepthwiseConv3d(4, 4, 1))
    ]
    summary, calls, dense = explain(nn.Sequential(*layers).double(), volume()).splitlines()
    assert summary == "Depthwise 3D calls: 4, of which 1 distinct; 4 on our kernels."
    assert calls.startswith("  4x 2 [DepthwiseConv3d] and 3 more: 2x4x3x6x5 k1 float64")
    assert dense.startswith("  8x 0 [Conv3d] and 7 more: PyTorch, skipped")


def test_explain_sees_autocast_and_the_meta_device():
    layer, x = DepthwiseConv3d(4, 4, 3), volume(dtype=torch.float32)
    with torch.autocast("cpu"):
        assert "bfloat16 NCDHW" in explain(layer, x)
    assert "no kernel runs on the meta device" in explain(layer.to("meta"), x.to("meta"))


def test_explain_leaves_no_trace_even_when_the_model_fails():
    model = nn.Sequential(nn.BatchNorm3d(4), nn.Dropout(), DepthwiseConv3d(4, 4, 3)).double()
    state, buffers, rng = (
        copy.deepcopy(model.state_dict()),
        list(model.buffers()),
        torch.get_rng_state(),
    )
    explain(model, volume())
    with pytest.raises(RuntimeError, match="the kernel spans"):
        explain(model, volume(2, 4, 1, 1, 1))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    assert torch.equal(torch.get_rng_state(), rng)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


class EndsInParent(nn.Conv3d):
    def forward(self, x):
        return super().forward(2 * x)


class EndsElsewhere(nn.Conv3d):
    def forward(self, x):
        return torch.conv3d(x, self.weight, self.bias, groups=self.groups)


def test_a_forward_that_ends_in_the_parents_is_taken_and_others_are_warned_of_once():
    layers = [kind(4, 4, 1, groups=4) for kind in (EndsInParent, EndsElsewhere, EndsElsewhere)]
    original = nn.Sequential(*layers, nn.Conv3d(4, 4, 1)).double()
    with pytest.warns(UserWarning, match=r"left 2 of 3 .* 1, because.*enable\(\)") as caught:
        model = convert(copy.deepcopy(original))
    assert len(caught) == 1
    with operator_names() as names:
        assert_same_step(model, original, volume())
    assert names.count("dwconv3d::conv") == 1
    assert type(revert(model)[0]) is EndsInParent


@pytest.mark.parametrize("wrap", [lambda m: m, torch.jit.script, torch.fx.symbolic_trace])
@pytest.mark.parametrize("padding", [1, "same"])
def test_a_padding_mode_reads_what_stock_reads(wrap, padding):
    original = nn.Conv3d(2, 2, 3, padding=padding, groups=2, padding_mode="replicate").double()
    original._reversed_padding_repeated_twice = [1, 1, 1, 1, 2, 0]
    model = wrap(convert(copy.deepcopy(original)))
    assert_same_step(model, original, volume(1, 2, 6, 7, 8))


@pytest.mark.parametrize(
    ("layer", "changes", "call"),
    [
        (nn.Conv3d(4, 4, 1, groups=2), {"in_channels": 2}, {}),
        (nn.ConvTranspose3d(4, 4, 1, groups=2), {"in_channels": 2}, {}),
        (
            nn.ConvTranspose3d(4, 4, 1, 2, groups=4),
            {"kernel_size": (2, 2, 2)},
            {"output_size": (6, 12, 10)},
        ),
        (
            nn.Conv3d(4, 4, 1, groups=4, padding_mode="replicate"),
            {"_reversed_padding_repeated_twice": [-1, 1] * 3},
            {},
        ),
    ],
)
def test_a_layer_whose_attributes_mislead_is_left(layer, changes, call):
    vars(layer.double()).update(changes)
    with pytest.warns(UserWarning, match="does not describe what it computes"):
        model = convert(copy.deepcopy(layer))
    torch.testing.assert_close(model(volume(), **call), layer(volume(), **call))


def test_revert_rewrites_an_fx_graph():
    class Blur(nn.Module):
        def forward(self, x):
            return depthwise_conv3d(x, torch.ones(8, 1, 3, 3, 3).double(), padding="same")

    padded = nn.Conv3d(8, 8, 3, padding=1, groups=8, padding_mode="circular").double()
    original = nn.Sequential(small_model(), padded, Blur())
    graph = revert(torch.fx.symbolic_trace(convert(copy.deepcopy(original))))
    assert "dwconv3d" not in graph.code
    assert_same_step(graph, original, volume())


def test_revert_says_what_it_cannot_do_to_a_graph():
    graph = torch.fx.symbolic_trace(DepthwiseConv3d(4, 4, 3, 2, "same"))
    with pytest.raises(ValueError, match=r"cannot revert convolve.*'same'"):
        revert(graph)
    model = convert(small_model())
    for graph in (torch.jit.script(model), torch.export.export(model, (volume(),)).module()):
        with pytest.warns(UserWarning, match="cannot take our operators out"):
            revert(graph)
