"""The causal layer: any split of a clip gives the whole clip's results and gradients."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dwconv3d
from dwconv3d import CausalDepthwiseConv3d, causal_depthwise_conv3d
from tests.api.twins import trainable, volume

LAST = torch.channels_last_3d


def whole_clip(x, weight, bias, stride=1, dilation=1, past="zeros", padding_mode="zeros"):
    def pad(x, sides, mode):
        return F.pad(x, sides, "constant" if mode == "zeros" else mode)

    x = pad(x, (0, 0, 0, 0, dilation * (weight.shape[2] - 1), 0), past)
    x = pad(x, (1, 1, 1, 1, 0, 0), padding_mode)
    return F.conv3d(x, weight, bias, (stride, 1, 1), 0, (dilation, 1, 1), x.shape[1])


def streamed(layer, chunks, state=None):
    outputs = []
    for chunk in chunks:
        y, state = layer(chunk, state=state)
        outputs.append(y)
    return torch.cat(outputs, 2)


def operands(depth_taps=3, frames=9, device="cpu"):
    tensors = volume(2, 3, frames, 4, 5), volume(6, 1, depth_taps, 3, 3, seed=1), volume(6, seed=2)
    return trainable(tensor.to(device) for tensor in tensors)


def with_gradients(y, leaves):
    return y, *torch.autograd.grad(y.sin().sum(), leaves)


@pytest.mark.parametrize("past", ["zeros", "replicate"])
@pytest.mark.parametrize("split", [[9], [1] * 9, [1, 4, 4], [2, 1, 5, 1], [4, 3, 2]], ids=str)
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"),
    [
        (3, 1, 1),
        (3, 2, 1),
        (5, 3, 1),
        (3, 1, 3),
        (3, 2, 2),
        (2, 2, 1),
        (1, 1, 1),
        (1, 3, 1),
        (2, 4, 1),
    ],
)
def test_any_split_gives_the_whole_clip(real_device, taps, stride, dilation, split, past):
    x, weight, bias = leaves = operands(taps, device=real_device)

    def layer(chunk, state):
        return causal_depthwise_conv3d(
            chunk, weight, bias, (stride, 1, 1), 1, (dilation, 1, 1), state=state, past=past
        )

    expected = whole_clip(x, weight, bias, stride, dilation, past)
    assert_close(
        with_gradients(streamed(layer, x.split(split, 2)), leaves), with_gradients(expected, leaves)
    )


@pytest.mark.parametrize("mode", ["zeros", "replicate", "reflect", "circular"])
@pytest.mark.parametrize("past", ["zeros", "replicate"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
def test_float32_chunks_in_each_mode_and_layout(real_device, mode, past, layout):
    layer = CausalDepthwiseConv3d(
        3, 6, 3, padding=1, padding_mode=mode, past=past, device=real_device
    )
    (x,) = trainable([volume(2, 3, 6, 5, 7, dtype=torch.float32).to(real_device)])
    leaves = x, layer.weight, layer.bias
    chunks = [chunk.contiguous(memory_format=layout) for chunk in x.split([1, 2, 3], 2)]
    expected = whole_clip(*(leaf.double() for leaf in leaves), past=past, padding_mode=mode).float()
    assert_close(
        with_gradients(streamed(layer, chunks), leaves),
        with_gradients(expected, leaves),
        rtol=1e-4,
        atol=1e-4,
    )
    for chunk in chunks:
        assert all(
            each.is_contiguous(memory_format=layout) for each in layer(chunk, layer(chunk)[1])
        )


@pytest.mark.parametrize(
    ("taps", "stride", "depths"),
    [(3, 1, [2, 2, 2]), (3, 2, [1, 2, 1]), (1, 1, [0, 0, 0]), (5, 3, [2, 3, 4])],
)
def test_the_state_is_a_copy_of_the_frames_needed_and_no_more(taps, stride, depths):
    layer, x, state = (
        CausalDepthwiseConv3d(3, 3, (taps, 1, 1), (stride, 1, 1)).double(),
        volume(2, 3, 9, 4, 5),
        None,
    )
    for end, depth in zip((7, 8, 9), depths, strict=True):
        chunk = x[:, :, end - 1 if state is not None else 0 : end].clone()
        _, state = layer(chunk, state)
        chunk.fill_(torch.nan)
        assert torch.equal(state, x[:, :, end - depth : end])
        assert state.untyped_storage().nbytes() == state.nbytes


@pytest.mark.parametrize("strides", [(2, 1), (2, 2), (3, 4)], ids=str)
def test_a_layer_takes_the_empty_chunks_of_the_one_before(strides):
    first, second = (CausalDepthwiseConv3d(3, 3, 3, (s, 1, 1), 1).double() for s in strides)
    (x,) = trainable([volume(2, 3, 14, 4, 5)])

    def both(chunk, state):
        y, early = first(chunk, state and state[0])
        y, late = second(y, state and state[1])
        return y, (early, late)

    leaves = x, first.weight, second.weight
    assert_close(
        with_gradients(streamed(both, x.split(1, 2)), leaves),
        with_gradients(both(x, None)[0], leaves),
    )


def test_the_layer_runs_a_patch_on_conv3d(monkeypatch):
    layer, x = CausalDepthwiseConv3d(3, 3, 3, padding=1).double(), volume(2, 3, 4, 4, 5)
    expected = -layer(x)[0]
    monkeypatch.setattr(F, "conv3d", lambda *arguments: -torch.conv3d(*arguments))
    assert_close(streamed(layer, x.split(1, 2)), expected)


def test_frames_that_a_stride_skips_are_not_kept():
    _, state = CausalDepthwiseConv3d(3, 3, 1, 4).double()(volume(2, 3, 3, 4, 5))
    assert (state.shape[2], state.untyped_storage().nbytes()) == (3, 8)


@pytest.mark.parametrize("frames", [1, 2, 4])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
@pytest.mark.parametrize("past", ["zeros", "replicate"])
def test_only_the_output_and_the_state_are_allocated(frames, layout, past):
    layer = CausalDepthwiseConv3d(16, 16, 3, padding=1, padding_mode="replicate", past=past)
    x, state = torch.randn(2, 16, frames, 12, 20).contiguous(memory_format=layout), None
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            y, state = layer(x, state)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        assert 0 <= allocated - y.nbytes - state.nbytes <= 4  # the one zero that the past repeats


def test_one_layer_serves_two_streams_and_has_conv3ds_state_dict():
    plain = nn.Conv3d(3, 6, 3, groups=3).double()
    layer = CausalDepthwiseConv3d(3, 6, 3, padding=1).double()
    layer.load_state_dict(plain.state_dict())
    clips, states, outputs = (
        [volume(2, 3, 4, 4, 5, seed=seed) for seed in (0, 1)],
        [None, None],
        [[], []],
    )
    for frame, stream in itertools.product(range(4), range(2)):
        y, states[stream] = layer(clips[stream][:, :, frame : frame + 1], states[stream])
        outputs[stream].append(y)
    for clip, parts in zip(clips, outputs, strict=True):
        assert_close(torch.cat(parts, 2), whole_clip(clip, plain.weight, plain.bias))
    assert list(layer.state_dict()) == ["weight", "bias"]
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(twin(clips[0]), layer(clips[0]))


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("stride", [1, 2])
def test_ndhwc_and_unbatched_states_are_shaped_like_the_input(batched, stride):
    x, weight, bias = operands()
    expected = whole_clip(x, weight, bias, stride).movedim(1, -1)
    clip, state, outputs = (x if batched else x[0]).movedim(-4, -1), None, []
    for chunk in clip.split([1, 1, 3, 4], -4):
        y, state = causal_depthwise_conv3d(
            chunk, weight, bias, (stride, 1, 1), "same", state=state, data_format="NDHWC"
        )
        assert (state.dim(), state.shape[-3:]) == (clip.dim(), clip.shape[-3:])
        outputs.append(y)
    assert_close(torch.cat(outputs, -4), expected if batched else expected[0])


@pytest.mark.parametrize(
    ("padding", "size"),
    [
        (1, (4, 5)),
        ((0, 2), (2, 7)),
        (((1, 0), (0, 3)), (3, 6)),
        ("valid", (2, 3)),
        ("same", (4, 5)),
    ],
)
def test_the_padding_is_for_height_and_width(padding, size):
    y, _ = CausalDepthwiseConv3d(3, 3, 3, padding=padding).double()(volume(2, 3, 2, 4, 5))
    assert y.shape == (2, 3, 2, *size)


@pytest.mark.parametrize("trained", [(0,), (1,), (3,), (0, 1, 2, 3)], ids=str)
def test_derivatives_of_every_order_and_mode_reach_the_state(trained):
    tensors = volume(1, 2, 1, 3, 3), volume(2, 1, 3, 2, 2), volume(2), volume(1, 2, 2, 3, 3, seed=1)
    tensors = [tensor.requires_grad_(i in trained) for i, tensor in enumerate(tensors)]

    def call(x, weight, bias, state):
        y, following = causal_depthwise_conv3d(
            x, weight, bias, padding=1, state=state, padding_mode="reflect"
        )
        return torch.cat([y.flatten(), following.flatten()])

    assert torch.autograd.gradcheck(call, tensors, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(call, tensors, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "mapped", [(0, None, 0), (None, None, 0), (None, 0, None), (0, 0, None)], ids=str
)
def test_vmap(mapped):
    tensors = volume(3, 1, 2, 1, 3, 4), volume(3, 2, 1, 3, 3, 3), volume(3, 1, 2, 2, 3, 4, seed=1)
    given = [
        tensor if axis == 0 else tensor[0] for tensor, axis in zip(tensors, mapped, strict=True)
    ]

    def call(x, weight, state):
        return causal_depthwise_conv3d(x, weight, padding=1, state=state)

    each = [
        call(*(t[i] if axis == 0 else t for t, axis in zip(given, mapped, strict=True)))
        for i in range(3)
    ]
    assert_close(torch.vmap(call, mapped)(*given), tuple(map(torch.stack, zip(*each, strict=True))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_state_in_its_dtype(real_device, dtype):
    layer = CausalDepthwiseConv3d(3, 3, 3, padding=1, device=real_device)
    (x,) = trainable([volume(2, 3, 5, 4, 5, dtype=torch.float32).to(real_device)])
    with torch.autocast(real_device.type, dtype):
        whole, state = layer(x)
        chunked = streamed(layer, x.split(2, 2))
        from_zeros = streamed(layer, x.split(1, 2), x.new_zeros(state.shape))
    assert whole.dtype == state.dtype == dtype
    leaves = x, layer.weight, layer.bias
    expected = with_gradients(whole.float(), leaves)
    for y in (chunked, from_zeros):
        assert_close(with_gradients(y.float(), leaves), expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"state": torch.zeros(2, 3, 1, 4, 5)},
            RuntimeError,
            r"state must have shape \(2, 3, 2, 4, 5\), got \(2, 3, 1, 4, 5\)",
        ),
        (
            {"state": torch.zeros(1, 3, 2, 4, 5)},
            RuntimeError,
            r"state must have shape \(2, 3, 2, 4, 5\)",
        ),
        ({"state": torch.zeros(3)}, RuntimeError, r"state must have shape \(2, 3, 2, 4, 5\)"),
        (
            {"state": torch.zeros(2, 3, 3, 4, 5), "stride": 2},
            RuntimeError,
            r"shape \(2, 3, 1 to 2, 4, 5\)",
        ),
        (
            {"state": torch.zeros(2, 3, 2, 4, 5).half()},
            RuntimeError,
            "state must be float32, got float16",
        ),
        (
            {"state": torch.zeros(2, 3, 2, 4, 5, device="meta")},
            RuntimeError,
            "state must be on cpu, got meta",
        ),
        ({"state": [0]}, TypeError, "state must be a Tensor, got list"),
        ({"padding": (1, 1, 1)}, ValueError, "padding is for H and W"),
        ({"past": "reflect"}, ValueError, 'past must be "zeros" or "replicate"'),
        ({"padding_mode": "edge"}, ValueError, "padding_mode must be"),
    ],
)
def test_a_wrong_argument_is_named(options, error, words):
    with pytest.raises(error, match=words):
        causal_depthwise_conv3d(torch.zeros(2, 3, 1, 4, 5), torch.zeros(3, 1, 3, 3, 3), **options)


def test_the_fallback_streams_too(monkeypatch):
    monkeypatch.setenv("DWCONV3D_STRICT", "0")
    x, weight, bias = (tensor.detach().to(torch.complex128) for tensor in operands())

    def layer(chunk, state):
        return causal_depthwise_conv3d(
            chunk, weight, bias, (2, 1, 1), 1, state=state, past="replicate"
        )

    assert_close(
        streamed(layer, x.split([1, 1, 4, 3], 2)), whole_clip(x, weight, bias, 2, past="replicate")
    )


def test_the_diagnostics_know_the_layer():
    layer, x = CausalDepthwiseConv3d(8, 8, 3, padding=1), torch.randn(1, 8, 2, 9, 12)
    state = layer(x)[1]
    text = dwconv3d.explain(layer, x, state)
    assert "with state" in text
    assert "padded copy" not in text
    assert "padded copy" in dwconv3d.explain(
        copy.deepcopy(layer).double(), x.double(), state.double()
    )
    (call,) = dwconv3d.compare(layer, x, state).calls
    assert call.error <= call.bound
    assert call.backward is not None
    assert dwconv3d.count_flops(layer, x.shape).macs == 27 * x.numel()
    assert type(dwconv3d.convert(layer)) is CausalDepthwiseConv3d
    for model in (layer, torch.fx.symbolic_trace(layer)):
        with pytest.raises(ValueError, match="cannot revert"):
            dwconv3d.revert(model)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cuda_graph_streams_a_clip(dtype):
    layer = CausalDepthwiseConv3d(
        8, 8, 3, padding=1, padding_mode="replicate", device="cuda", dtype=dtype
    )
    clip = volume(1, 8, 3, 6, 8).to("cuda", dtype)
    chunk, state = clip[:, :, :1].clone(), clip.new_zeros(1, 8, 2, 6, 8)
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        expected = streamed(layer, clip.split(1, 2), state)
        with torch.cuda.graph(graph):
            y, following = layer(chunk, state)
            state.copy_(following)
        state.zero_()
        for frame in clip.split(1, 2):
            chunk.copy_(frame)
            graph.replay()
            outputs.append(y.clone())
    assert torch.equal(torch.cat(outputs, 2), expected)
