"""DDP, FSDP2 and DTensor. Each `check_` function runs on every rank of a process group."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dwconv3d
from tests.api.twins import model_twins, operands, operator_names, ours, stock, trainable, volume
from tests.integrations.ranks import run_on_ranks
from tests.support.cases import MASKS
from tools.layers import make_layer

pytestmark = pytest.mark.ci

R, BATCH, CHANNEL = Replicate(), Shard(0), Shard(1)


def train(model, batch, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def my_share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def check_ddp():
    model, original = model_twins()
    batch = volume(4, 4, 3, 6, 5)
    assert_close(train(DistributedDataParallel(model), my_share(batch)), train(original, batch))


def check_ddp_with_channels_last_weights_gives_no_stride_warning():
    for bucket_view, input_needs_grad in itertools.product([False, True], repeat=2):
        layer = dwconv3d.DepthwiseConv3d(1024, 1024, 3).to(memory_format=torch.channels_last_3d)
        model = DistributedDataParallel(layer, gradient_as_bucket_view=bucket_view)
        train(model, torch.ones(1, 1024, 3, 3, 3, requires_grad=input_needs_grad))
        assert layer.weight.grad.stride() == layer.weight.stride() == (27, 1, 9, 3, 1)


def sharded_fully(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=line(), **options)
    return model


def check_fsdp():
    batch = volume(4, 4, 3, 6, 5)
    expected = train(model_twins()[1], batch)
    converted_before, converted_after = map(sharded_fully, model_twins())
    for model in (converted_before, dwconv3d.convert(converted_after)):
        with operator_names() as names:
            assert_close(train(model, my_share(batch)), expected)
        assert "aten::convolution" not in names


def check_fsdp_in_bfloat16():
    model, original = model_twins(torch.float32)
    batch = volume(4, 4, 3, 6, 5, dtype=torch.float32)
    model = sharded_fully(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_close(train(model, my_share(batch)), train(original, batch), rtol=0, atol=2e-3)


def check_a_sharded_stream_with_a_padding_mode():
    def stream(x, weight):
        outputs, state = [], None
        for chunk in x.split([1, 1, 3], 2):
            y, state = dwconv3d.causal_depthwise_conv3d(
                chunk, weight, None, 2, 1, state=state, padding_mode="reflect"
            )
            outputs.append(y)
        y = torch.cat(outputs, 2)
        return y, *torch.autograd.grad(y.sin().sum(), (x, weight))

    whole = trainable([volume(4, 4, 5, 3, 4), volume(4, 1, 3, 3, 3)])
    for placements in ((BATCH, R), (CHANNEL, Shard(0))):
        shards = trainable(
            distributed(t.detach(), line(), [p]) for t, p in zip(whole, placements, strict=True)
        )
        assert_close([result.full_tensor() for result in stream(*shards)], list(stream(*whole)))


def layers(batch=4, channels=4, multiplier=2):
    for transposed in (False, True):
        yield make_layer(
            (batch, channels, 4, 3, 5),
            (3, 2, 3),
            (1, 2, 2),
            multiplier=multiplier,
            transposed=transposed,
        )


def distributed(tensor, mesh, placements):
    if Partial() not in placements:
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    whole = distributed(tensor, mesh, [R if p == Partial() else p for p in placements])
    copies = mesh.size(placements.index(Partial()))
    return DTensor.from_local(
        whole.to_local() / copies, mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


def sharded_step(layer, mesh, data, parameters, mask=(True, True, True), gradient=None):
    """Checks a step against stock's. Gives y's and the gradients' placements, and the traffic."""
    whole, dy = trainable(operands(layer)), volume(*layer.output_shape, seed=3)
    y = stock(layer)(*whole)
    expected = [y, *itertools.compress(torch.autograd.grad(y, whole, dy), mask)]

    tensors = [
        distributed(tensor.detach(), mesh, placements).requires_grad_(needed)
        for tensor, placements, needed in zip(
            whole, (data, parameters, parameters), mask, strict=True
        )
    ]
    with CommDebugMode() as traffic, operator_names() as names:
        y = ours(layer)(*tensors)
        dy = distributed(dy, mesh, gradient or y.placements)
        results = [y, *torch.autograd.grad(y, list(itertools.compress(tensors, mask)), dy)]
    assert "dwconv3d::conv_backward" in names
    assert "aten::convolution" not in names
    assert_close([result.full_tensor() for result in results], expected)
    return [list(result.placements) for result in results], traffic.get_total_counts()


@functools.cache  # DTensor's caches mix up equal meshes, which torch.compile cannot bear.
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def check_batch_shards_give_partial_parameter_gradients():
    mesh = line()
    for layer in (*layers(), *layers(batch=3)):
        assert sharded_step(layer, mesh, [BATCH], [R]) == (
            [[BATCH], [BATCH], [Partial()], [Partial()]],
            0,
        )


def check_channel_shards_need_no_communication():
    mesh = line()
    for layer in (*layers(), *layers(channels=5, multiplier=1)):
        assert sharded_step(layer, mesh, [CHANNEL], [Shard(0)]) == (
            [[CHANNEL], [CHANNEL], [Shard(0)], [Shard(0)]],
            0,
        )


def check_frozen_tensors():
    mesh = line()
    for layer, mask in itertools.product(layers(), MASKS):
        assert sharded_step(layer, mesh, [CHANNEL], [Shard(0)], mask)[1] == 0
        assert sharded_step(layer, mesh, [BATCH], [R], mask)[1] == 0


def check_shards_that_split_a_group_or_are_empty():
    mesh = line()
    for layer in (*layers(channels=3), *layers(channels=1), *layers(channels=1, multiplier=1)):
        assert sharded_step(layer, mesh, [CHANNEL], [Shard(0)], gradient=[CHANNEL])[1] > 0
    for layer in layers(batch=1):
        sharded_step(layer, mesh, [BATCH], [R], gradient=[BATCH])


def check_any_other_placement():
    mesh = line()
    activations = [R, BATCH, CHANNEL, Shard(2), Shard(4), Partial()]
    for layer, parameters in zip(layers(), (Shard(0), Partial()), strict=True):
        for data, gradient in itertools.product(activations, [R, CHANNEL, Shard(3), Partial()]):
            sharded_step(layer, mesh, [data], [parameters], gradient=[gradient])


def check_layers_that_differ_only_in_geometry():
    mesh = line()
    for stride, padding, dilation in itertools.product([1, 2], repeat=3):
        sharded_step(make_layer((2, 2, 5, 5, 5), 3, stride, padding, dilation), mesh, [BATCH], [R])


def check_a_sharded_module_in_ndhwc_under_autocast_and_double_backward():
    def penalty_gradients(layer, x):
        with torch.autocast("cpu"):
            y = layer(x.requires_grad_())
        (dx,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(layer.parameters()))

    torch.manual_seed(0)
    mesh, layer = line(), dwconv3d.DepthwiseConv3d(4, 4, 3, 2, "same", data_format="NDHWC")
    x = volume(2, 3, 6, 5, 4, dtype=torch.float32)
    expected = penalty_gradients(layer, x.clone())
    layer.weight, layer.bias = (
        nn.Parameter(distributed(p.detach(), mesh, [Shard(0)])) for p in layer.parameters()
    )
    actual = penalty_gradients(layer, distributed(x, mesh, [Shard(4)]))
    assert_close(tuple(gradient.full_tensor() for gradient in actual), expected)


def check_a_compiled_sharded_step():
    mesh, layer = line(), next(layers())
    whole = trainable(operands(layer))
    tensors = trainable(
        distributed(t.detach(), mesh, [p])
        for t, p in zip(whole, (CHANNEL, Shard(0), Shard(0)), strict=True)
    )
    y = torch.compile(ours(layer), fullgraph=True, backend="aot_eager")(*tensors)
    actual = torch.autograd.grad(y.sin().sum(), tensors)
    expected = torch.autograd.grad(stock(layer)(*whole).sin().sum(), whole)
    assert_close(tuple(gradient.full_tensor() for gradient in actual), expected)


def check_batch_by_channel():
    mesh = init_device_mesh("cpu", (2, 2))
    for layer in (*layers(), *layers(batch=3, channels=3, multiplier=1)):
        placements, traffic = sharded_step(layer, mesh, [BATCH, CHANNEL], [R, Shard(0)])
        assert (placements, traffic) == ([[BATCH, CHANNEL]] * 2 + [[Partial(), Shard(0)]] * 2, 0)


def check_one_axis_sharded_twice():
    mesh = init_device_mesh("cpu", (2, 2))
    for layer in layers(channels=8):
        assert sharded_step(layer, mesh, [CHANNEL] * 2, [Shard(0)] * 2)[1] == 0
        assert sharded_step(layer, mesh, [BATCH] * 2, [R] * 2)[1] == 0
    # Each mesh axis alone splits these evenly; both together do not.
    for layer in (*layers(channels=6), *layers(channels=2, multiplier=1)):
        assert sharded_step(layer, mesh, [CHANNEL] * 2, [Shard(0)] * 2)[1] > 0


def check_space_by_channel():
    mesh = init_device_mesh("cpu", (2, 2))
    for layer in layers():
        sharded_step(layer, mesh, [Shard(2), CHANNEL], [Shard(0), R], gradient=[Partial(), BATCH])


def check_a_last_rank_without_channels():
    for layer in layers(channels=5, multiplier=1):
        sharded_step(layer, line(), [CHANNEL], [Shard(0)], gradient=[CHANNEL])


ON_FOUR = [
    check_batch_by_channel,
    check_one_axis_sharded_twice,
    check_space_by_channel,
    check_a_last_rank_without_channels,
]
ON_TWO = [
    f for name, f in dict(globals()).items() if name.startswith("check_") and f not in ON_FOUR
]


@pytest.mark.parametrize(("size", "checks"), [(2, ON_TWO), (4, ON_FOUR)], ids=["two", "four"])
def test_on_ranks(tmp_path, size, checks):
    run_on_ranks(size, tmp_path, checks)
