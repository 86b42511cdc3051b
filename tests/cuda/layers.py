"""The layers of `python -m dwconv3d check`, whose plans reach every compiled kernel."""

import torch

from dwconv3d._diagnostics.check_cases import CASES
from tools.layers import make_layer

TUNED_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def layer_of(case):
    stride, sides, dilation, transposed = case.geometry
    padding = list(zip(sides[::2], sides[1::2], strict=True))
    options = {"multiplier": case.multiplier, "transposed": transposed}
    options |= {"padding_mode": case.codes, "has_state": case.has_state}
    return make_layer(case.shape, case.kernel, stride, padding, dilation, **options)


LAYERS = {
    f"{index}-k{'x'.join(map(str, layer.kernel))}": layer
    for index, layer in enumerate(map(layer_of, CASES))
}
