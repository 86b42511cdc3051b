"""Seeded values for a case, and the ways of laying them out in memory."""

from typing import NamedTuple

import torch


class Operands(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    dy: torch.Tensor
    state: torch.Tensor | None = None

    def map(self, function):
        return Operands(*(None if tensor is None else function(tensor) for tensor in self))


def integers(shape, generator):
    """Every partial sum is exact in float32, so any order of summation gives the same bits."""
    return torch.randint(-3, 4, shape, generator=generator, dtype=torch.int8)


def normal(shape, generator):
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def positive(shape, generator):
    """Nothing cancels, so a relative bound holds even for a result of one element."""
    return torch.rand(shape, generator=generator, dtype=torch.float64) / 2 + 0.125


def draw(case, dtype, values=integers, parameter_dtype=None, seed=0):
    """Contiguous CPU tensors."""
    generator = torch.Generator().manual_seed(seed)
    parameter_dtype = parameter_dtype or dtype
    return Operands(
        values(case.shape, generator).to(dtype),
        values(case.weight_shape, generator).to(parameter_dtype),
        values((case.filters,), generator).to(parameter_dtype) if case.bias else None,
        values(case.output_shape, generator).to(dtype),
        values(case.state_shape, generator).to(dtype) if case.has_state else None,
    )


def dense_strides(shape, channels_last):
    order = (1, 4, 3, 2, 0) if channels_last and len(shape) == 5 else range(len(shape))[::-1]
    return strides_in_order(shape, order)


def strides_in_order(shape, order, gap=0):
    """`order` lists the axes, innermost first; `gap` unused elements follow each."""
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step = step * max(shape[axis], 1) + gap
    return tuple(strides)


# name: (shape, channels_last) -> (strides, offset in elements)
PLACEMENTS = {
    "dense": lambda shape, last: (dense_strides(shape, last), 0),
    "fenced": lambda shape, last: (dense_strides(shape, last), 64),
    "offset-1": lambda shape, last: (dense_strides(shape, last), 1),
    "offset-2": lambda shape, last: (dense_strides(shape, last), 2),
    "offset-4": lambda shape, last: (dense_strides(shape, last), 4),
    "other-layout": lambda shape, last: (dense_strides(shape, not last), 0),
    "reversed-axes": lambda shape, last: (strides_in_order(shape, range(len(shape))), 0),
    "sliced": lambda shape, last: (strides_in_order(shape, range(len(shape))[::-1], gap=3), 5),
    "every-other": lambda shape, last: (tuple(2 * s for s in dense_strides(shape, last)), 0),
}


def place(tensor, device, channels_last, placement="dense"):
    """A copy on `device`. NaN fills its gaps, and as much before and after it as its offset."""
    if tensor is None:
        return None
    strides, offset = PLACEMENTS[placement](tensor.shape, channels_last)
    extent = 1 + sum(max(size - 1, 0) * s for size, s in zip(tensor.shape, strides, strict=True))
    memory = torch.full((extent + 2 * offset,), torch.nan, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def place_all(operands, device, channels_last, placements=("dense",) * 4):
    layouts = Operands(
        x=channels_last, weight=False, bias=False, dy=channels_last, state=channels_last
    )
    return Operands(
        *(
            place(tensor, device, layout, placement)
            for tensor, layout, placement in zip(
                operands, layouts, (*placements, placements[0]), strict=True
            )
        )
    )
