"""`enable`: stock models and functions on our kernels, with nothing else changed."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import dwconv3d
from dwconv3d._operators import backends
from dwconv3d._routing import router
from tests.api.twins import operator_names, run_python, small_model, step, volume

OURS = {"dwconv3d::conv", "dwconv3d::conv_backward"}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    dwconv3d.disable()


def routed(work):
    """The results of `work` under `enable`, which must be stock's, and our operators that ran."""
    expected = work()
    with dwconv3d.enable(), operator_names() as names:
        actual = work()
    assert_close(actual, expected, check_stride=True)
    return OURS & set(names)


needs_onednn = pytest.mark.skipif(
    "avx2" not in backends.cpu.available_isas(), reason="oneDNN's fast kernel is for x86"
)


@needs_onednn
@pytest.mark.parametrize(
    ("shape", "options", "last", "is_left"),
    [
        ((1, 8, 32, 32, 32), {"stride": (1, 2, 2)}, True, True),
        ((8, 32, 1, 32, 32), {}, True, True),
        ((1, 8, 32, 32, 32), {}, True, False),
        ((1, 8, 32, 32, 32), {"stride": 2}, False, False),
        ((1, 8, 32, 32, 32), {"stride": 2, "dilation": 2}, True, False),
        ((1, 8, 8, 8, 8), {"stride": 2}, True, False),
    ],
)
def test_a_large_channels_last_forward_pass_with_few_products_is_left(
    shape, options, last, is_left
):
    x = torch.ones(shape).to(memory_format=torch.channels_last_3d if last else None)
    layer = nn.Conv3d(shape[1], shape[1], 3, padding=1, groups=shape[1], **options)
    names = routed(lambda: torch.autograd.grad(layer(x.requires_grad_()).sum(), x))
    assert names == OURS - ({"dwconv3d::conv"} if is_left else set())
    assert ("forward: left alone" in dwconv3d.explain(layer, x)) == is_left


@needs_onednn
def test_only_depthwise_calls_are_counted():
    stem, dense, depthwise = (
        nn.Conv3d(1, 32, 1),
        nn.Conv3d(32, 8, 1),
        nn.Conv3d(8, 8, 2, 2, groups=8),
    )
    model = nn.Sequential(stem, dense, depthwise).to(memory_format=torch.channels_last_3d)
    before = list(router.counts)
    with dwconv3d.enable():
        model(torch.ones(1, 1, 32, 32, 32)).sum().backward()
    assert [now - then for now, then in zip(router.counts, before, strict=True)] == [1, 1]


CALLERS = {
    "module": lambda model: model,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, volume()),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (volume(),)).module(),
    "inductor": torch.compile,
}


@pytest.mark.ci
@pytest.mark.parametrize("wrap", CALLERS.values(), ids=CALLERS)
def test_every_caller_is_routed(wrap):
    model, x = wrap(small_model()), volume()
    assert routed(lambda: step(model, x)) == OURS


@pytest.mark.parametrize("padding", ["same", "valid", 2])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_padding_batched_or_not(padding, mode):
    layer = nn.Conv3d(4, 4, (2, 3, 3), padding=padding, padding_mode=mode, groups=4).double()
    for x in (volume(), volume()[0]):
        assert routed(lambda x=x: step(layer, x)) == OURS


def test_autocast_inference_mode_and_short_lists():
    model, x = small_model(torch.float32), torch.ones(2, 4, 3, 6, 5)
    weight = model[0].weight.detach().round()
    with torch.autocast("cpu"):
        assert routed(lambda: F.conv3d(x, weight, groups=4)) == {"dwconv3d::conv"}
    with torch.inference_mode():
        assert routed(lambda: model(x)) == {"dwconv3d::conv"}
    assert routed(lambda: torch.convolution(x, weight, None, [1], [1], [1], False, [0], 4))


def test_transforms_and_double_backward():
    model, x = small_model(), volume()

    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample).sin().sum()

    parameters = dict(model.named_parameters())
    assert routed(lambda: func.vmap(func.grad(loss), (None, 0))(parameters, x)) == OURS
    assert routed(lambda: func.jvp(model, (x,), (x,))) == {"dwconv3d::conv"}
    with dwconv3d.enable():
        assert torch.autograd.gradgradcheck(model, volume(1, 4, 2, 3, 3).requires_grad_())


def test_nothing_that_is_saved_mentions_us():
    model, x = small_model(), volume()
    with dwconv3d.enable():
        traced, exported = torch.jit.trace(model, x), torch.export.export(model, (x,))
        texts = [
            str(traced.inlined_graph),
            str(torch.jit.freeze(traced.eval()).graph),
            str(exported.run_decompositions()),
            make_fx(lambda x: step(model, x))(x).code,
            pickle.dumps(model).decode("latin-1"),
        ]
        torch.onnx.export(model.float(), (x.float(),), file := io.BytesIO(), dynamo=False)
    for text in [*texts, file.getvalue().decode("latin-1")]:
        assert "conv" in text.lower()
        assert "dwconv3d" not in text.replace(__file__, "").replace("dwconv3d/", "")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 4, 3, groups=4), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 9, 9)),
        (lambda: nn.Conv3d(4, 4, 3), (2, 4, 5, 5, 5)),
        (lambda: nn.Conv3d(4, 4, 3, groups=2), (2, 4, 5, 5, 5)),
        (lambda: nn.ConvTranspose3d(4, 4, 3, groups=2), (2, 4, 5, 5, 5)),
        (lambda: nn.Conv3d(4, 4, 3, groups=4), (0, 4, 5, 5, 5)),
        (lambda: nn.Conv3d(1, 48, 4, stride=2), (1, 1, 48, 48, 48)),
    ],
)
def test_everything_else_is_stock_bit_for_bit(layer, shape):
    layer, x = layer(), volume(*shape, dtype=torch.float32)
    expected = step(layer, x)
    with dwconv3d.enable(), operator_names() as names:
        assert_close(step(layer, x), expected, rtol=0, atol=0, check_stride=True)
    assert not OURS & set(names)


def test_a_filter_on_one_channel_is_ours():
    x, weight = volume(1, 1, 24, 24, 24), volume(1, 1, 7, 7, 7)
    assert routed(lambda: F.conv3d(x.float().round(), weight.float().round(), padding=3))


def test_random_calls_have_stocks_strides_and_errors(real_device):
    # With AVX-512, stock's own forward can crash on these degenerate shapes. oneDNN reads its limit
    # once per process, and the limit has no effect on our kernels. On a GPU, a blocking launch
    # blames a fault on the call that made it.
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "CUDA_LAUNCH_BLOCKING": "1"}
    done = run_python("-m", "tests.api.random_calls", real_device.type, **variables)
    assert done.returncode == 0, done.stderr


def test_explain_sees_functional_calls():
    class Blur(nn.Module):
        def forward(self, x):
            return F.conv3d(x, x.new_ones(4, 1, 3, 3, 3), groups=4)

    x = volume(dtype=torch.float32)
    assert "dwconv3d.enable() would give it | forward: " in dwconv3d.explain(Blur(), x)
    with dwconv3d.enable(), torch.inference_mode():
        assert "through dwconv3d.enable()" in dwconv3d.explain(Blur(), x)
        assert "convert" not in dwconv3d.explain(small_model(torch.float32), x)
