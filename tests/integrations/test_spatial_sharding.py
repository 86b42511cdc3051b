"""`enable` beneath the engines that shard space, and what docs/large-volumes.md says of them.

Each `check_` function runs on every rank. Only the reference ever holds a whole volume.
"""

import copy
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.testing import assert_close

import dwconv3d
from tests.api.twins import volume
from tests.integrations.ranks import run_on_ranks

pytestmark = pytest.mark.ci

PAGE = Path(__file__).resolve().parents[2] / "docs/large-volumes.md"
DEPTH, HEIGHT, WIDTH = 2, 3, 4
FLOAT64 = {"rtol": 1e-10, "atol": 1e-10}

on_two_and_four = pytest.mark.parametrize("size", [2, 4], ids=["two", "four"])


class Trace(NamedTuple):
    """What one rank did: the shapes of x at our two operators, and its largest allocation."""

    forward: list
    backward: list
    largest_bytes: int


def traced(function):
    with torch.autograd.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        result = function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    forward, backward = (
        [tuple(event.shapes()[x_at]) for event in events if event.name() == name]
        for name, x_at in (("dwconv3d::conv", 0), ("dwconv3d::conv_backward", 1))
    )
    return result, Trace(forward, backward, max(event.nbytes() for event in events))


def loss(y):
    """The recipes' loss. ShardTensor's own `mean` rounds 1/n to the default dtype in backward."""
    return y.square().sum() / y.numel()


def results(model, x, y):
    return [y, x.grad, *(parameter.grad for parameter in model.parameters())]


def step(model, x):
    model.zero_grad()
    y = model(x)
    loss(y).backward()
    return results(model, x, y)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def in_one_stock_process(model, x):
    dwconv3d.disable()
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(whole(parameter).double()))
    return step(model, x.detach().double().requires_grad_())


def assert_same_step(actual, expected, **tolerances):
    """The gradients of a mean are tiny, so each tensor is compared at the scale of its largest."""
    for got, wanted in zip(actual, expected, strict=True):
        scale = wanted.abs().max().item()
        assert_close(whole(got).double() / scale, wanted / scale, **(tolerances or FLOAT64))


def depthwise(*arguments, kind=nn.Conv3d, multiplier=1, **options):
    torch.manual_seed(0)
    return kind(4, 4 * multiplier, *arguments, groups=4, dtype=torch.float64, **options)


def transposed(*arguments):
    return depthwise(*arguments, kind=nn.ConvTranspose3d)


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def line():
    return mesh_of(dist.get_world_size())


def slabs(axis, thicknesses):
    """A volume, and this rank's part of it. One thickness stands for all."""
    if isinstance(thicknesses, int):
        thicknesses = [thicknesses] * dist.get_world_size()
    shape = [2, 4, 6, 6, 6]
    shape[axis] = sum(thicknesses)
    x = volume(*shape)
    return x, x.split(thicknesses, axis)[dist.get_rank()].contiguous()


def widened(shape, axis, halo, padding):
    """A slab with a halo towards each neighbour, and the layer's padding where there is none."""
    outer_faces = dist.get_rank() in (0, dist.get_world_size() - 1)
    extra = halo + (padding if outer_faces else halo)
    return tuple(size + extra * (at == axis) for at, size in enumerate(shape))


def check_layer(layer, x, sharded_layer, sharded_x, seen, **tolerances):
    """Gives the stock result on our kernels, which meet one input, of the shape `seen`."""
    expected = in_one_stock_process(layer, x)
    with dwconv3d.enable():
        actual, trace = traced(lambda: step(sharded_layer, sharded_x))
    assert trace.forward == trace.backward == [tuple(seen)], (layer, trace, seen)
    assert actual[0].placements == actual[1].placements == sharded_x.placements
    assert_same_step(actual, expected, **tolerances)


def run_recipe(heading):
    """Runs the manual's text in float64, and checks it against one stock process."""
    (text,) = re.findall(rf"^## {heading}\n.*?^```py\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())
    names = {}
    dwconv3d.disable()
    torch.set_default_dtype(torch.float64)
    with mock.patch.object(dist, "destroy_process_group"):
        _, trace = traced(lambda: exec(compile(text, PAGE.name, "exec"), names))
    torch.set_default_dtype(torch.float32)

    block, x, y = names["block"], names["x"], names["y"]
    assert y.placements == x.placements
    assert_same_step(results(block, x, y), in_one_stock_process(block, whole(x)))
    assert names["slab"].nbytes <= trace.largest_bytes < whole(x).nbytes, trace
    return trace, names


def assert_each_slab_is_convolved_alone(layer, sharded_layer, x, sharded_x):
    """DTensor's fault, in stock PyTorch. When this fails, the manual's warning is out of date."""
    with torch.no_grad():
        dwconv3d.disable()
        y = sharded_layer(sharded_x)
        assert y.placements == (Replicate(),), layer
        assert y.shape == layer(x).shape != y.to_local().shape
        assert_close(y.to_local(), layer(sharded_x.to_local()), **FLOAT64)


# DTensor


def as_dtensors(layer, axis, thickness):
    x, slab = slabs(axis, thickness)
    sharded_x = DTensor.from_local(slab, line(), [Shard(axis)]).requires_grad_()
    return x, distribute_module(copy.deepcopy(layer), line()), sharded_x


def check_dtensor_layers_that_need_no_halo():
    for layer in (
        depthwise((3, 3, 1), padding=(1, 1, 0)),
        depthwise((3, 2, 1), (2, 1, 1), (2, 0, 0), (2, 1, 1), multiplier=2, bias=False),
        depthwise(2, 2),
        depthwise(3, 3),
    ):
        x, sharded_layer, sharded_x = as_dtensors(layer, WIDTH, 6)
        check_layer(layer, x, sharded_layer, sharded_x, sharded_x.to_local().shape)


def check_stock_dtensor_is_wrong_for_other_layers():
    for layer, axis, thickness in (
        (depthwise(3, padding=1), WIDTH, 6),
        (depthwise(3), WIDTH, 6),
        (depthwise(2, 2), WIDTH, 5),
        (transposed(2, 2), WIDTH, 6),
        (depthwise(2, 2), DEPTH, 6),
        (depthwise(2, 2), HEIGHT, 6),
    ):
        x, sharded_layer, sharded_x = as_dtensors(layer, axis, thickness)
        assert_each_slab_is_convolved_alone(layer, sharded_layer, x, sharded_x)


@on_two_and_four
def test_dtensor(tmp_path, size):
    checks = [check_dtensor_layers_that_need_no_halo]
    if torch.__version__ >= "2.14":  # The release that the manual's warning is about.
        checks.append(check_stock_dtensor_is_wrong_for_other_layers)
    run_on_ranks(size, tmp_path, checks)


# PhysicsNeMo

# What `physicsnemo.domain_parallel` imports. The first group would bring its own torch and NumPy.
WITHOUT_DEPENDENCIES = "nvidia-physicsnemo==2.3.0 tensordict==0.15.7 timm==1.0.32 warp-lang==1.20.1"
WITH_DEPENDENCIES = (
    "cloudpickle==3.1.3 importlib-metadata==10.2.0 jaxtyping==0.3.11 nvtx==0.2.17 "
    "orjson==3.13.0 pyvers==0.2.3 requests==2.34.2 s3fs==2026.9.0"
)


@pytest.fixture(scope="module")
def physicsnemo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("physicsnemo")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    subprocess.run([*pip, "--no-deps", *WITHOUT_DEPENDENCIES.split()], check=True)
    subprocess.run([*pip, *WITH_DEPENDENCIES.split()], check=True)
    yield folder
    shutil.rmtree(folder)


def import_physicsnemo(folder):
    sys.path.append(str(folder))
    os.environ["WARP_CACHE_PATH"] = str(folder / "warp-cache")
    import physicsnemo.domain_parallel
    import physicsnemo.nn  # noqa: F401  (or the recipe's trace would hold this import)


def as_shard_tensor(slab, mesh, *axes):
    from physicsnemo.domain_parallel import ShardTensor

    return ShardTensor.from_local(slab, mesh, [Shard(axis) for axis in axes]).requires_grad_()


def check_physicsnemo_is_dtensor_until_its_operators_are_registered():
    if not torch.cuda.is_available():
        layer, (x, slab) = depthwise(3, padding=1), slabs(DEPTH, 6)
        assert_each_slab_is_convolved_alone(layer, layer, x, as_shard_tensor(slab, line(), DEPTH))


def wrong_strides():
    return (depthwise(3, 2, 1), 5), (depthwise(2, 2), 5), (depthwise(3, 3), 6)


def check_the_physicsnemo_recipe():
    trace, names = run_recipe("PhysicsNeMo")
    seen = widened(names["slab"].shape, DEPTH, halo=2, padding=2)
    assert trace.forward == trace.backward == [seen]

    def guarded(layer, thicknesses):
        layer.register_forward_pre_hook(names["refuse_wrong_shards"])
        return layer(as_shard_tensor(slabs(DEPTH, thicknesses)[1], line(), DEPTH))

    one_odd = [5] + [6] * (dist.get_world_size() - 1)
    for layer, thicknesses in (*wrong_strides(), (depthwise(3, 2, 1), one_odd)):
        with pytest.raises(ValueError, match="cannot be sharded like this along dimension 2"):
            guarded(layer, thicknesses)
    for layer in (depthwise(3, 2, 1), depthwise(2, 2), depthwise(3, (1, 3, 3))):
        expected = layer(slabs(DEPTH, 6)[0])
        assert_close(whole(guarded(layer, 6)), expected, **FLOAT64)


def check_physicsnemo_layers_along_each_axis():
    uneven = [7, 3, 4, 5][: dist.get_world_size()]
    for axis in (DEPTH, HEIGHT, WIDTH):
        for layer, thicknesses, halo, padding in (
            (depthwise(3, padding=1), 6, 1, 1),
            (depthwise(7, padding=3), uneven, 3, 3),
            (depthwise(3, padding="same", multiplier=2, bias=False), uneven, 1, 1),
            (depthwise(3), uneven, 1, 0),
            (depthwise(3, padding=2, dilation=2), uneven, 2, 2),
            (depthwise(3, 2, 1), 6, 1, 1),
            (depthwise(5, 3, 2), 6, 2, 2),
            (depthwise(2, 2), 6, 0, 0),
            (transposed(2, 2), uneven, 0, 0),
        ):
            x, slab = slabs(axis, thicknesses)
            seen = widened(slab.shape, axis, halo, padding)
            check_layer(layer, x, layer, as_shard_tensor(slab, line(), axis), seen)


def check_physicsnemo_in_float32_and_channels_last():
    layer = depthwise(3, padding=1).to(torch.float32, memory_format=torch.channels_last_3d)
    x, slab = (
        tensor.to(torch.float32, memory_format=torch.channels_last_3d) for tensor in slabs(DEPTH, 6)
    )
    seen = widened(slab.shape, DEPTH, halo=1, padding=1)
    check_layer(layer, x, layer, as_shard_tensor(slab, line(), DEPTH), seen, rtol=0, atol=1e-5)


def check_physicsnemo_with_a_converted_layer():
    layer, (x, slab) = depthwise(3, padding=1), slabs(DEPTH, 6)
    converted = dwconv3d.convert(copy.deepcopy(layer))
    sharded_x = as_shard_tensor(slab, line(), DEPTH)
    with pytest.raises(RuntimeError, match="DWCONV3D_STRICT"):
        converted(sharded_x)
    with mock.patch.dict(os.environ, DWCONV3D_STRICT="0"):
        check_layer(layer, x, converted, sharded_x, widened(slab.shape, DEPTH, halo=1, padding=1))


def check_physicsnemo_along_two_axes():
    layer, x, mesh = depthwise(3, padding=1), volume(2, 4, 12, 6, 10), mesh_of(2, 2)
    row, column = mesh.get_coordinate()
    part = x.chunk(2, DEPTH)[row].chunk(2, WIDTH)[column].contiguous()
    sharded_x = as_shard_tensor(part, mesh, DEPTH, WIDTH)
    check_layer(layer, x, layer, sharded_x, (2, 4, 6 + 2, 6, 5 + 2))


def check_stock_physicsnemo_is_wrong_for_some_strides():
    """When this fails, the recipe's guard is needless."""
    dwconv3d.disable()
    for layer, thickness in wrong_strides():
        x, slab = slabs(DEPTH, thickness)
        y, expected = whole(layer(as_shard_tensor(slab, line(), DEPTH))), layer(x)
        assert y.shape != expected.shape or (y - expected).abs().max() > 0.1, layer


def check_what_physicsnemo_refuses():
    from physicsnemo.domain_parallel.shard_utils.patch_core import MissingShardPatch

    x = as_shard_tensor(slabs(DEPTH, 6)[1], line(), DEPTH)
    for layer in (
        depthwise(4, 2, 1),
        transposed(3, 2, 1, 1),
        depthwise(3, padding=1, padding_mode="circular"),
    ):
        with pytest.raises(MissingShardPatch):
            layer(x)
    with pytest.raises(IndexError):
        depthwise(7, padding=3)(as_shard_tensor(slabs(DEPTH, 2)[1], line(), DEPTH))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="PhysicsNeMo needs Python 3.11")
@on_two_and_four
def test_physicsnemo(tmp_path, physicsnemo_folder, size):
    set_up = functools.partial(import_physicsnemo, physicsnemo_folder)
    checks = [
        functools.update_wrapper(set_up, import_physicsnemo),
        check_physicsnemo_is_dtensor_until_its_operators_are_registered,
        check_the_physicsnemo_recipe,  # which registers them
        check_physicsnemo_layers_along_each_axis,
        check_physicsnemo_in_float32_and_channels_last,
        check_physicsnemo_with_a_converted_layer,
        *([check_physicsnemo_along_two_axes] if size == 4 else []),
        check_stock_physicsnemo_is_wrong_for_some_strides,
        check_what_physicsnemo_refuses,
    ]
    run_on_ranks(size, tmp_path, checks)
