"""DTensor rules: a call is replicated, sharded by sample, or sharded by channel, per mesh axis.

DTensor redistributes any other placement to the cheapest of these.
"""

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import Partial, Replicate, Shard

from .._operators import internals, ops

# The placements of an activation, of a parameter, and of a parameter's gradient.
_MODES = (
    (Replicate(), Replicate(), Replicate()),
    (Shard(0), Replicate(), Partial()),
    (Shard(1), Shard(0), Shard(0)),
)


def _channel_shards(count: int, mesh: Any, placements: Sequence[Any]) -> list[int]:
    """How many of `count` channels each rank holds. DTensor splits as `torch.chunk` does."""
    shards = [count]
    for axis, placement in enumerate(placements):
        if placement == Shard(1):
            ranks = mesh.size(axis)
            shards = [
                max(0, min(-(-size // ranks), size - rank * -(-size // ranks)))
                for size in shards
                for rank in range(ranks)
            ]
    return shards


def _keeps_groups(mesh: Any, placements: Sequence[Any], channels: int, multiplier: int) -> bool:
    """Whether every rank has some channels, and exactly the filters of those channels."""
    inputs = _channel_shards(channels, mesh, placements)
    filters = _channel_shards(channels * multiplier, mesh, placements)
    return min(inputs) > 0 and [count * multiplier for count in inputs] == filters


def _conv_choices(input: Any, weight: Any, bias: Any, *options: Any) -> list[list[Any]]:
    states = 1 if ops.is_padded(options) and options[6] is not None else 0
    parameters = 1 if bias is None else 2
    return [
        [data, data, *[parameter] * parameters, *[data] * states] for data, parameter, _ in _MODES
    ]


def _conv_accepts(
    mesh: Any, placements: Sequence[Any], input: Any, weight: Any, *rest: Any
) -> bool:
    channels = input.shape[1]
    return _keeps_groups(mesh, placements, channels, weight.shape[0] * weight.shape[1] // channels)


def _backward_choices(dy: Any, input: Any, weight: Any, *options: Any) -> list[list[Any]]:
    mask, activations = options[-3:], 1 if input is None else 2
    return [
        [result if need else None for result, need in zip((data, sums, sums), mask, strict=True)]
        + [*[data] * activations, parameter]
        for data, parameter, sums in _MODES
    ]


def _backward_accepts(
    mesh: Any,
    placements: Sequence[Any],
    dy: Any,
    input: Any,
    weight: Any,
    multiplier: int,
    *rest: Any,
) -> bool:
    return _keeps_groups(mesh, placements, dy.shape[1] // multiplier, multiplier)


for _operator, _backward in zip(ops.CONVS, ops.BACKWARDS, strict=True):
    internals.register_placements(_operator, 1, _conv_choices, _conv_accepts)
    internals.register_placements(_backward, 3, _backward_choices, _backward_accepts)
