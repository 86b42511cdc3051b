"""Small layers that, between their plans, reach every compiled kernel."""

import torch

from tests.support.cases import case

TUNED_DTYPES = [torch.float32, torch.float16, torch.bfloat16]

MARCH = {
    "k3": case((3, 20, 4, 9, 16), 3),
    "k133": case((2, 16, 2, 7, 10), (1, 3, 3)),
    "k533": case((2, 16, 6, 5, 7), (5, 3, 3), padding=(2, 0, 0)),
    "k5": case((1, 16, 5, 6, 8), 5),
    "k155": case((2, 16, 2, 10, 10), (1, 5, 5), padding=0),
    "k7": case((1, 16, 5, 5, 8), 7),
    "k177": case((1, 12, 2, 9, 10), (1, 7, 7)),
    "k155-stride122": case((1, 16, 2, 11, 13), (1, 5, 5), (1, 2, 2), 0),
    "k211": case((1, 12, 5, 3, 9), (2, 1, 1), (2, 1, 1), 0),
    "k511": case((2, 18, 6, 3, 8), (5, 1, 1)),
    "k331": case((1, 12, 3, 7, 8), (3, 3, 1)),
    "k113": case((1, 12, 2, 5, 9), (1, 1, 3)),
    "k151": case((1, 12, 2, 9, 4), (1, 5, 1)),
    "k115": case((1, 12, 2, 3, 12), (1, 1, 5)),
    "k3-stride221": case((1, 12, 3, 9, 8), 3, (2, 2, 1)),
    "k3-stride112": case((1, 12, 3, 5, 11), 3, (1, 1, 2)),
    "k4-transposed": case((1, 12, 2, 3, 4), 4, 2, 1, transposed=True),
    "k3-stride2": case((2, 16, 5, 9, 16), 3, 2),
    "k3-transposed": case((2, 16, 3, 4, 7), 3, 2, transposed=True),
    "k533-stride122": case((1, 16, 6, 11, 11), (5, 3, 3), (1, 2, 2), (2, 0, 0)),
    "k5-stride2": case((1, 16, 6, 9, 12), 5, 2),
    "k2-stride2": case((2, 16, 4, 6, 9), 2, 2, 0),
    "k121": case((1, 16, 2, 9, 8), (1, 2, 1), (1, 2, 1), 0),
    "k112": case((1, 16, 2, 5, 17), (1, 1, 2), (1, 1, 2), 0),
    "k3-stride144": case((1, 16, 3, 14, 16), 3, (1, 4, 4)),
    "k3-stride188": case((1, 16, 3, 17, 24), 3, (1, 8, 8)),
    "k3-dilated": case((2, 16, 5, 7, 10), 3, dilation=2),
}

OTHERS = {
    "wide": case((2, 2, 4, 9, 13), (3, 9, 11)),
    "wide-strided": case((1, 2, 5, 12, 20), (2, 9, 7), (2, 3, 1), dilation=(1, 1, 2)),
    "wide-stride2": case((1, 2, 5, 12, 15), 7, 2),
    "flat": case((3, 24, 5, 7, 7), 3),
    "k1": case((2, 5, 3, 4, 7), 1),
    "k1-multiplier4": case((2, 3, 3, 4, 8), 1, multiplier=4),
    "k1-multiplier7": case((2, 3, 3, 3, 5), 1, multiplier=7),
}

TENSOR = {
    "k5": case((2, 2, 3, 18, 24), 5),
    "k7": case((1, 2, 7, 17, 20), 7),
}
