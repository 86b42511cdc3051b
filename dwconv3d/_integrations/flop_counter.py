"""The formulas for torch's `FlopCounterMode`."""

from typing import Any

from .._flops import count_macs
from .._operators import ops
from .._operators.geometry import Ints


def _conv_flops(input: Ints, weight: Ints, *options: Any, out_shape: Ints) -> int:
    return 2 * count_macs(input, weight, out_shape, transposed=options[4])


def _backward_flops(
    dy: Ints, input: Ints | None, weight: Ints, *options: Any, out_shape: Any
) -> int:
    size, transposed, (need_input, need_weight, _) = options[1], options[5], options[-3:]
    return 2 * count_macs([*dy[:2], *size], weight, dy, transposed) * (need_input + need_weight)


def register_formulas() -> None:
    """Like torch's formulas for PyTorch's convolution, these leave out the bias."""
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula([each.overloadpacket for each in ops.CONVS])(_conv_flops)
    register_flop_formula([each.overloadpacket for each in ops.BACKWARDS])(_backward_flops)
