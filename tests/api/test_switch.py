"""When `enable` applies: blocks, decorators, threads, and the backward pass of each."""

import asyncio
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dwconv3d
from dwconv3d._routing import router
from tests.api.twins import run_python, small_model, step, volume


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    dwconv3d.disable()
    assert not dwconv3d.is_enabled()


def taken(work):
    before = router.counts[router.TAKEN]
    work()
    return router.counts[router.TAKEN] - before


def is_routed():
    on = taken(lambda: small_model()(volume())) > 0
    assert on == dwconv3d.is_enabled()
    return on


def test_it_is_on_while_a_block_is_open_or_a_bare_call_stands():
    assert not is_routed()
    with dwconv3d.enable():
        with dwconv3d.enable():
            assert is_routed()
        assert is_routed()
    assert not is_routed()

    dwconv3d.enable()
    dwconv3d.enable()
    with pytest.raises(KeyError), dwconv3d.enable():
        raise KeyError
    assert is_routed()
    with dwconv3d.enable():
        dwconv3d.disable()
        assert is_routed()
    assert not is_routed()

    with dwconv3d.enable():
        dwconv3d.enable()
    assert is_routed()
    dwconv3d.disable()
    dwconv3d.disable()
    assert not is_routed()


def test_a_call_that_was_undone_can_still_become_a_block():
    block = dwconv3d.enable()
    dwconv3d.disable()
    dwconv3d.enable()
    for _ in range(2):
        with block:
            pass
        assert is_routed()


def test_blocks_may_overlap():
    def block():
        with dwconv3d.enable():
            yield

    first, second = block(), block()
    next(first), next(second)
    first.close()
    assert is_routed()
    thread = threading.Thread(target=second.close)
    thread.start()
    thread.join()
    assert not is_routed()


def test_it_decorates_functions_generators_and_coroutines():
    @dwconv3d.enable()
    def function(value):
        """Kept."""
        return value, is_routed()

    @dwconv3d.enable()
    def generator():
        yield is_routed()

    @dwconv3d.enable()
    async def coroutine():
        await asyncio.sleep(0)
        return is_routed()

    assert not is_routed()
    assert (function(1), function(value=2), function.__doc__) == ((1, True), (2, True), "Kept.")
    assert list(generator()) == [asyncio.run(coroutine())] == [True]
    with pytest.raises(TypeError, match="cannot decorate"):
        dwconv3d.enable()(torch.nn.Tanh)
    assert not is_routed()


def test_it_prints_nothing():
    program = "import dwconv3d as d; d.enable(); d.enable(); d.disable(); d.enable()"
    done = run_python("-W", "error", "-c", program)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_other_threads_are_routed_and_survive_switching():
    model, x, stop, seen = small_model(), volume(), threading.Event(), []
    expected = step(model, x)

    def train():
        seen.append(is_routed())
        while not stop.is_set():
            assert_close(step(model, x), expected)
        seen.append("ended")

    dwconv3d.enable()
    thread = threading.Thread(target=train)
    thread.start()
    while not seen:
        stop.wait(0.01)
    for _ in range(200):
        dwconv3d.disable()
        dwconv3d.enable()
        stop.wait(0.001)
    stop.set()
    thread.join()
    assert seen == [True, "ended"]


# With the passes of `small_model` that the backward pass runs.
FORWARDS = {
    "plain": (lambda model, x: model(x), 2),
    "reentrant": (lambda model, x: checkpoint(model, x, use_reentrant=True), 4),
    "checkpoint": (
        lambda model, x: checkpoint(lambda x: model(x).sin(), x, use_reentrant=False),
        4,
    ),
    "compiled": (lambda model, x: torch.compile(model, backend="aot_eager")(x), 2),
}


@pytest.mark.parametrize(("forward", "passes"), FORWARDS.values(), ids=FORWARDS)
def test_a_backward_pass_follows_its_forward_pass(real_device, forward, passes):
    model, x = small_model().to(real_device), volume().to(real_device).requires_grad_()
    before = forward(model, x)
    with dwconv3d.enable():
        inside = forward(model, x)
    after = forward(model, x)
    gradients = []
    for y, expected in ((before, 0), (inside, passes), (after, 0)):
        x.grad = None
        assert taken(y.sum().backward) == expected
        gradients.append(x.grad)
    assert_close(gradients[1], gradients[0])


def test_a_forward_pass_outside_keeps_its_backward_pass_and_a_second_derivative_follows():
    model, x = small_model(), volume().requires_grad_()
    y = model(x)
    with dwconv3d.enable():
        assert taken(y.sum().backward) == 0
        y = model(x)
    (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    assert taken(dx.square().sum().backward) > 2


def test_it_follows_a_forward_pass_of_another_thread():
    model, x, outputs = small_model(), volume().requires_grad_(), []
    thread = threading.Thread(target=lambda: outputs.append(model(x)))
    with dwconv3d.enable():
        thread.start()
        thread.join()
    assert taken(outputs[0].sum().backward) == 2


@pytest.mark.ci
@pytest.mark.parametrize("theirs_first", [False, True])
def test_another_librarys_kernel_may_come_and_go(theirs_first):
    program = f"""
import warnings, torch, dwconv3d
warnings.simplefilter("ignore")
x, depthwise, dense = (torch.ones(*sizes, 1, 1, 1) for sizes in ((1, 2), (2, 1), (2, 2)))
def results():
    return torch.conv3d(x, depthwise, groups=2).sum().item(), torch.conv3d(x, dense).sum().item()
if not {theirs_first}:
    dwconv3d.enable()
library = torch.library.Library("aten", "IMPL")
library.impl("_convolution", lambda input, *_: input * 100, "CPU")
dwconv3d.enable()
assert results() == (2, 200)
dwconv3d.disable()
assert results() == (200, 200)
dwconv3d.enable()
library._destroy()
assert results() == (2, 4)
dwconv3d.disable()
assert results() == (2, 4)
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr
