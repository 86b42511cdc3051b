"""Where a NaN or Inf must arrive, and where it must not.

Products with padding may be computed or skipped, so the tests hold results to these rules rather
than to the oracle's own pattern of NaN.
"""

import torch

from tests.support.operands import draw
from tests.support.oracle import Results, assert_exact, oracle

CHANNEL = 1


def in_channel(layer, tensor, channel_axis):
    """The elements of `tensor` that belong to input channel CHANNEL."""
    group = tensor.shape[channel_axis] // layer.shape[1]
    mask = torch.zeros(tensor.shape, dtype=torch.bool)
    mask.narrow(channel_axis, CHANNEL * group, group).fill_(True)
    return mask


def spots(layer, operands, names):
    """Where to plant: corners and the middle of one channel, in the first sample."""
    masks = operands.map(lambda tensor: torch.zeros(tensor.shape, dtype=torch.bool))
    for name in names:
        mask = getattr(masks, name)
        if name in ("x", "dy"):
            volume = mask[0, CHANNEL * mask.shape[1] // layer.shape[1]]
            volume[0, 0, 0] = volume[-1, -1, -1] = True
            volume[tuple(size // 2 for size in volume.shape)] = True
        else:
            one_filter = mask.view(layer.filters, -1)[CHANNEL * layer.multiplier]
            one_filter[len(one_filter) // 2] = True
    return masks


def dependants(layer, masks):
    """The results that depend on a marked element: those that change when it is left out."""
    ones = masks.map(lambda mask: torch.ones(mask.shape, dtype=torch.float64))
    whole, holed = oracle(layer, ones), oracle(layer, masks.map(lambda mask: (~mask).double()))
    return Results(*(a != b for a, b in zip(whole, holed, strict=True)))


def check_spread(run, layer, dtype, poison, names, reach):
    """`reach` is how far y and dx may be spoilt: the "window" or the "channel"."""
    clean = draw(layer, dtype)
    masks = spots(layer, clean, names)
    dirty = clean._replace(
        **{name: getattr(clean, name).masked_fill(getattr(masks, name), poison) for name in names}
    )
    results = run(dirty)
    for name, actual, expected, must in zip(
        Results._fields, results, oracle(layer, clean), dependants(layer, masks), strict=True
    ):
        actual = actual.cpu()
        missed = (must & actual.isfinite()).nonzero()
        assert not len(missed), f"{name} is finite at {missed[0].tolist()}"
        if not must.any() or name == "db":
            may = must
        elif name == "dw":
            may = in_channel(layer, actual, 0)
        else:
            may = must if reach == "window" else in_channel(layer, actual, 1)
        assert_exact(name, actual.masked_fill(may, 0), expected.masked_fill(may, 0))
