"""The eager module repeats Python's decisions, for the very facts that they were made for."""

import copy
import functools
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dwconv3d
from dwconv3d import _functional
from dwconv3d._operators import backends
from tests.api.twins import model_twins, run_python, step, volume

PACKAGE = str(Path(dwconv3d.__file__).parent)


def our_python_in(work):
    """The functions of ours that its second run calls."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_name)

    work()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


@pytest.mark.parametrize("run", [nn.Module.__call__, under_autocast])
def test_a_call_that_was_seen_runs_no_python_beyond_the_layers_method(run):
    assert backends.eager is not None
    (model, stock), x = model_twins(torch.float32), volume(dtype=torch.float32).requires_grad_()
    assert our_python_in(lambda: run(model, x).sum().backward()) == ["_conv_forward", "forward"]
    stock.append(nn.Conv3d(8, 8, 1))
    with dwconv3d.enable():
        assert our_python_in(lambda: run(stock, x).sum().backward()) == []


def test_so_does_every_other_form():
    padded = dwconv3d.DepthwiseConv3d(
        5, 5, 2, 2, "same", padding_mode="reflect", data_format="NDHWC"
    )
    x, weight = volume(dtype=torch.float32).requires_grad_(), torch.ones(4, 1, 1, 1, 1)
    assert our_python_in(lambda: padded(x[0]).sum().backward()) == ["_conv_forward"]
    saving = functools.partial(checkpoint, padded, x, use_reentrant=False)
    assert set(our_python_in(lambda: saving().sum().backward())) == {"_conv_forward"}
    with torch.inference_mode():
        assert our_python_in(lambda: dwconv3d.depthwise_conv3d(x, weight)) == ["depthwise_conv3d"]


def test_each_fact_gets_what_python_would_do():
    def outcome(convolve, facts):
        last, trained, autocast, grad_mode, mode, batched, dtype = facts
        x = volume(dtype=dtype).to(memory_format=torch.channels_last_3d if last else None)
        tensors = [x if batched else x[0], volume(4, 1, 3, 1, 2).float(), volume(4).float()]
        leaves = [tensors[index].requires_grad_() for index in trained]
        try:
            with torch.autocast("cpu", autocast, autocast is not None), grad_mode():
                y = convolve(*tensors, 1, 1, 0, None, 1, False, "NCDHW", mode, None, None)
        except RuntimeError as error:
            return torch.tensor([len(str(error))])
        return y, *(torch.autograd.grad(y.sin().sum(), leaves) if y.requires_grad else ())

    for facts in itertools.product(
        (False, True),
        ((), (0,), (1,), (2,), (0, 1, 2)),
        (None, torch.bfloat16, torch.float16),
        (torch.enable_grad, torch.no_grad, torch.inference_mode),
        ("zeros", "circular", "replicate"),
        (True, False),
        (torch.float32, torch.bfloat16),
    ):
        actual, expected = (
            outcome(f, facts) for f in (_functional.eager_convolve, _functional.convolve)
        )
        assert_close(actual, expected, rtol=0, atol=0, check_stride=True, msg=str(facts))


def test_a_changed_attribute_or_a_value_of_another_type_is_noticed():
    (layer, *_), (stock, *_) = model_twins()
    x, stride = volume(), [1, 1, 1]
    layer.stride = stock.stride = stride
    for stride[0] in (1, 2):
        assert_close(layer(x), stock(x))
    dwconv3d.depthwise_conv3d(x, layer.weight, stride=1)
    for stride in (True, 1.0):
        with pytest.raises(TypeError, match="stride takes ints"):
            dwconv3d.depthwise_conv3d(x, layer.weight, stride=stride)


def test_a_weight_that_is_frozen_during_a_first_call_leaves_no_trace():
    layer, x = dwconv3d.DepthwiseConv3d(11, 11, 1), torch.ones(1, 11, 1, 1, 13)

    def freeze(frame, *_):  # as another thread could
        if frame.f_code.co_name == "recipe_for":
            layer.requires_grad_(False)

    sys.setprofile(freeze)
    try:
        layer(x)
    finally:
        sys.setprofile(None)
    assert not layer.weight.requires_grad
    assert layer.requires_grad_()(x).requires_grad


@pytest.mark.ci
def test_an_eager_forward_pass_under_compiled_autograd():
    model, original = model_twins()
    for size in (5, 7):
        x = volume(2, 4, 3, size, 5).requires_grad_()
        loss = copy.deepcopy(model)(x).sin().sum()
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="aot_eager", fullgraph=True)
        ):
            loss.backward()
        assert_close(x.grad, step(original, x)[1])


WITHOUT_THE_MODULE = """
import sys, pytest
sys.modules[sys.argv.pop(1)] = None
import dwconv3d
assert dwconv3d._operators.backends.eager is None
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.ci
def test_python_alone_behaves_the_same():
    here = Path(__file__).parent
    files = [here / f"test_{name}.py" for name in ("switch", "enable", "autograd", "as_pytorch")]
    left_out = "not (inductor or random_calls or librarys or prints_nothing or exit or cuda)"
    done = run_python(
        "-c",
        WITHOUT_THE_MODULE,
        backends.eager.__name__,
        "-q",
        "-p",
        "no:cacheprovider",
        *files,
        "-k",
        left_out,
    )
    assert done.returncode == 0, done.stdout + done.stderr
