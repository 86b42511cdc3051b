"""Small layers that, between their plans, reach every compiled kernel."""

import torch

from tools.layers import make_layer

TUNED_DTYPES = [torch.float32, torch.float16, torch.bfloat16]

MARCH = {
    "k3": make_layer((3, 20, 4, 9, 16), 3),
    "k133": make_layer((2, 16, 2, 7, 10), (1, 3, 3)),
    "k533": make_layer((2, 16, 6, 5, 7), (5, 3, 3), padding=(2, 0, 0)),
    "k733": make_layer((1, 12, 8, 5, 7), (7, 3, 3)),
    "k2": make_layer((1, 12, 3, 9, 7), 2, padding=0),
    "k4": make_layer((1, 12, 5, 6, 9), 4),
    "k5": make_layer((1, 16, 5, 6, 8), 5),
    "k155": make_layer((2, 16, 2, 10, 10), (1, 5, 5), padding=0),
    "k7": make_layer((1, 16, 5, 5, 8), 7),
    "k177": make_layer((1, 12, 2, 9, 10), (1, 7, 7)),
    "k155-stride122": make_layer((1, 16, 2, 11, 13), (1, 5, 5), (1, 2, 2), 0),
    "k211": make_layer((1, 12, 5, 3, 9), (2, 1, 1), (2, 1, 1), 0),
    "k511": make_layer((2, 18, 6, 3, 8), (5, 1, 1)),
    "k331": make_layer((1, 12, 3, 7, 8), (3, 3, 1)),
    "k113": make_layer((1, 12, 2, 5, 9), (1, 1, 3)),
    "k151": make_layer((1, 12, 2, 9, 4), (1, 5, 1)),
    "k551": make_layer((1, 12, 6, 9, 4), (5, 5, 1)),
    "k115": make_layer((1, 12, 2, 3, 12), (1, 1, 5)),
    "k3-stride221": make_layer((1, 12, 3, 9, 8), 3, (2, 2, 1)),
    "k3-stride112": make_layer((1, 12, 3, 5, 11), 3, (1, 1, 2)),
    "k4-transposed": make_layer((1, 12, 2, 3, 4), 4, 2, 1, transposed=True),
    "k3-stride2": make_layer((2, 16, 5, 9, 16), 3, 2),
    "k3-transposed": make_layer((2, 16, 3, 4, 7), 3, 2, transposed=True),
    "k533-stride122": make_layer((1, 16, 6, 11, 11), (5, 3, 3), (1, 2, 2), (2, 0, 0)),
    "k5-stride2": make_layer((1, 16, 6, 9, 12), 5, 2),
    "k7-stride2": make_layer((1, 4, 8, 9, 12), 7, 2),
    "k7-stride4": make_layer((1, 4, 9, 13, 18), 7, 4),
    "k2-stride2": make_layer((2, 16, 4, 6, 9), 2, 2, 0),
    "k121": make_layer((1, 16, 2, 9, 8), (1, 2, 1), (1, 2, 1), 0),
    "k112": make_layer((1, 16, 2, 5, 17), (1, 1, 2), (1, 1, 2), 0),
    "k3-stride144": make_layer((1, 16, 3, 14, 16), 3, (1, 4, 4)),
    "k3-stride188": make_layer((1, 16, 3, 17, 24), 3, (1, 8, 8)),
    "k3-dilated": make_layer((2, 16, 5, 7, 10), 3, dilation=2),
    "k3-multiplier3": make_layer((2, 3, 4, 7, 14), 3, multiplier=3),
    "k3-stride2-multiplier8": make_layer((1, 2, 4, 7, 9), 3, 2, multiplier=8),
}

OTHERS = {
    "wide": make_layer((2, 2, 4, 9, 13), (3, 9, 11)),
    "wide-strided": make_layer((1, 2, 5, 12, 20), (2, 9, 7), (2, 3, 1), dilation=(1, 1, 2)),
    "wide-stride2": make_layer((1, 2, 5, 12, 15), 7, 2),
    "flat": make_layer((3, 24, 5, 7, 7), 3),
    "direct-k3": make_layer((2, 3, 7, 20, 37), 3, 3),
    "direct-k234": make_layer(
        (1, 3, 4, 9, 13), (2, 3, 4), (1, 2, 3), dilation=(2, 2, 1), multiplier=2
    ),
    "direct-k5": make_layer((1, 2, 9, 10, 19), 5, 4),
    "direct-transposed": make_layer((1, 2, 2, 3, 4), (3, 7, 6), (2, 4, 4), transposed=True),
    "k1": make_layer((2, 5, 3, 4, 7), 1),
    "k1-multiplier4": make_layer((2, 3, 3, 4, 8), 1, multiplier=4),
    "k1-multiplier7": make_layer((2, 3, 3, 3, 5), 1, multiplier=7),
}

# For the general kernel, with each length of strip.
GENERAL = {
    "k3-multiplier33": make_layer((1, 1, 3, 7, 14), 3, multiplier=33),
    "k4-stride4": make_layer((2, 3, 8, 16, 17), 4, 4, 0),
    "k1-11-1": make_layer((2, 2, 3, 28, 40), (1, 11, 1)),
    "stride-and-dilation": make_layer((1, 3, 7, 12, 20), (2, 3, 4), (2, 3, 4), dilation=(3, 2, 6)),
}

TENSOR = {
    "k5": make_layer((2, 2, 3, 18, 24), 5),
    "k7": make_layer((1, 2, 7, 17, 20), 7),
}
