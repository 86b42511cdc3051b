"""The layers that `python -m dwconv3d check` runs."""

from dataclasses import dataclass
from typing import Any

from .._operators.arguments import Padding, Size, mode_code, resolve, triple


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int, int]
    kernel: Size
    stride: Size = 1
    padding: Padding = "same"
    dilation: Size = 1
    multiplier: int = 1
    transposed: bool = False
    padding_mode: str = "zeros"  # with a state, for H and W alone
    has_state: bool = False

    @property
    def weight_shape(self) -> tuple[int, ...]:
        channels, multiplier = self.shape[1], self.multiplier
        leading = (channels, multiplier) if self.transposed else (channels * multiplier, 1)
        return (*leading, *triple("kernel", self.kernel, 1))

    @property
    def geometry(self) -> tuple[Any, ...]:
        options = self.stride, self.padding, 0, self.dilation, self.transposed
        return (*resolve(self.shape, self.weight_shape, *options), self.transposed)

    @property
    def codes(self) -> tuple[int, ...]:
        """The operators' `padding_mode`; none for zeros alone."""
        code = mode_code(self.padding_mode)
        return (0, code, code) if self.has_state else (code,) * 3 if code else ()

    def in_layout(self, channels_last: bool) -> tuple[Any, ...]:
        return (*self.geometry, channels_last, *([self.codes] if self.codes else []))


# Between their plans, these reach every compiled kernel.
CASES = (
    Case((2, 16, 4, 12, 32), 3),
    Case((2, 14, 5, 9, 13), 3),
    Case((2, 72, 4, 7, 7), 3),
    Case((2, 16, 4, 10, 28), 3, (1, 2, 2), 1),
    Case((1, 13, 7, 15, 16), 3, 2, 1),
    Case((2, 16, 4, 14, 14), 3, (1, 4, 4), 1),
    Case((1, 16, 4, 7, 8), 3, 2, 1, transposed=True),
    Case((1, 16, 4, 8, 12), 5),
    Case((1, 16, 6, 11, 16), 5, 2, 2),
    Case((1, 16, 3, 5, 8), 5, 2, 2, transposed=True),
    Case((1, 12, 7, 6, 8), 7),
    Case((1, 2, 12, 13, 18), 11, padding=0),
    Case((1, 12, 3, 5, 12), (3, 9, 11)),
    Case((1, 16, 6, 7, 12), 3, dilation=2),
    Case((2, 16, 2, 14, 14), (1, 5, 5)),
    Case((2, 16, 8, 6, 12), (5, 1, 1)),
    Case((1, 12, 5, 3, 9), (2, 1, 1), (2, 1, 1), 0),
    Case((2, 16, 4, 6, 8), 1, multiplier=4),
    Case((2, 16, 4, 8, 10), 2, 2, 0),
    Case((2, 3, 5, 6, 7), (2, 3, 4), (1, 2, 3), ((1, 0), (2, 2), (0, 3)), (2, 1, 1), multiplier=2),
    Case((2, 16, 2, 7, 12), (1, 3, 3)),
    Case((1, 16, 6, 5, 7), (5, 3, 3), padding=(2, 0, 0)),
    Case((1, 16, 6, 11, 11), (5, 3, 3), (1, 2, 2), (2, 0, 0)),
    Case((1, 16, 2, 11, 13), (1, 5, 5), (1, 2, 2), 0),
    Case((1, 12, 2, 9, 10), (1, 7, 7)),
    Case((1, 12, 3, 7, 8), (3, 3, 1)),
    Case((1, 12, 3, 5, 9), (3, 1, 3)),
    Case((1, 12, 2, 9, 4), (1, 5, 1)),
    Case((1, 12, 2, 3, 12), (1, 1, 5)),
    Case((1, 12, 3, 9, 8), 3, (2, 2, 1), 1),
    Case((1, 12, 3, 5, 11), 3, (1, 1, 2), 1),
    Case((1, 12, 2, 3, 4), 4, 2, 1, transposed=True),
    Case((1, 16, 2, 9, 8), (1, 2, 1), (1, 2, 1), 0),
    Case((1, 16, 2, 5, 17), (1, 1, 2), (1, 1, 2), 0),
    Case((1, 12, 2, 3, 4), 2, 2, 0, transposed=True),
    Case((1, 12, 2, 4, 8), (1, 2, 1), (1, 2, 1), 0, transposed=True),
    Case((1, 12, 2, 5, 8), (1, 1, 2), (1, 1, 2), 0, transposed=True),
    Case((1, 16, 3, 17, 24), 3, (1, 8, 8), 1),
    Case((1, 12, 8, 5, 7), (7, 3, 3)),
    Case((1, 12, 5, 6, 9), 4),
    Case((1, 12, 6, 9, 4), (5, 5, 1)),
    Case((1, 2, 9, 10, 19), 5, 4),
    Case((1, 2, 5, 12, 17), (3, 7, 7), (2, 4, 4)),
    Case((1, 4, 8, 9, 12), 7, 2, 3),
    Case((1, 12, 3, 9, 7), 2, padding=0),
    Case((2, 3, 4, 7, 14), 3, multiplier=3),
    Case((2, 5, 3, 4, 7), 1),
    Case((2, 3, 3, 3, 5), 1, multiplier=7),
    Case((1, 2, 3, 30, 20), (1, 13, 1)),
    Case((1, 2, 3, 5, 36), (1, 1, 13)),
    Case((5, 8, 3, 2, 2), 3),
    Case((3, 8, 2, 4, 4), 3),
    Case((3, 5, 4, 4, 4), 7),
    Case((2, 3, 5, 8, 8), 7, dilation=2),
    Case((1, 2, 3, 19, 43), 5),
    Case((1, 2, 2, 13, 16), (2, 13, 13)),
    Case((1, 2, 2, 3, 4), 8, 4, 2, transposed=True),
    Case((2, 16, 2, 9, 12), 3, padding=((2, 0), (1, 1), (1, 1)), has_state=True),
    Case((2, 12, 4, 9, 7), 3, padding_mode="replicate"),
    Case((1, 16, 3, 7, 8), 3, padding_mode="circular"),
    Case((1, 16, 3, 14, 12), 3, padding_mode="reflect"),
    Case((1, 16, 3, 8, 12), 3, 2, 1, padding_mode="replicate"),
    Case((1, 16, 4, 8, 9), 3, (1, 2, 2), 1, padding_mode="reflect"),
    Case(
        (1, 12, 1, 5, 6),
        (5, 3, 3),
        padding=((4, 0), (1, 1), (1, 1)),
        padding_mode="replicate",
        has_state=True,
    ),
    Case((1, 12, 3, 8, 6), (5, 3, 3), (1, 2, 2), ((4, 0), (0, 1), (0, 1)), has_state=True),
    Case((1, 2, 3, 5, 6), 5, padding_mode="reflect"),
    Case((1, 2, 4, 4, 5), 7, padding_mode="circular"),
    Case((1, 12, 6, 3, 4), (5, 1, 1), padding_mode="replicate"),
)

# For GPUs: whole waves of blocks, with the shared memory of real layers.
REAL_CASES = (
    Case((4, 54, 16, 56, 56), 3),
    Case((2, 32, 32, 64, 64), 5),
)
