"""A layer's geometry; the listed layers; and the way to type one.

benchmarks/layers.json holds the depthwise layers of public models at training size. `count` is
how often a model has the layer, and `core` marks those for quick runs.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Which of dx, dw and db a pass computes; None is the forward pass.
Mask = tuple[bool, bool, bool] | None
PASSES = ("forward", "backward", "dx", "dw")


@dataclass(frozen=True)
class Layer:
    """`padding` is three (before, after) pairs. A transposed layer's may be negative after."""

    shape: tuple[int, ...]  # of the input
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    multiplier: int = 1
    transposed: bool = False
    bias: bool = True
    model: str = "custom"
    count: int = 1
    core: bool = False
    padding_mode: tuple[int, ...] = ()  # the operators' codes; none for zeros alone
    has_state: bool = False

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[2:]

    @property
    def pytorch_padding(self) -> tuple[int, ...]:
        assert all(before == after for before, after in self.padding), self.padding
        return tuple(before for before, _ in self.padding)

    @property
    def filters(self) -> int:
        return self.channels * self.multiplier

    @property
    def span(self) -> tuple[int, ...]:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        leading = (self.channels, self.multiplier) if self.transposed else (self.filters, 1)
        return (*leading, *self.kernel)

    @property
    def output_shape(self) -> tuple[int, ...]:
        sizes = (
            (size - 1) * s + span - sum(p) if self.transposed else (size + sum(p) - span) // s + 1
            for size, span, s, p in zip(
                self.size, self.span, self.stride, self.padding, strict=True
            )
        )
        return (self.batch, self.filters, *sizes)

    @property
    def operator_geometry(self) -> tuple[list[int], list[int], list[int], bool]:
        """The operators' stride, padding, dilation and transposed arguments."""
        sides = [side for pair in self.padding for side in pair]
        return list(self.stride), sides, list(self.dilation), self.transposed

    def geometry(self, channels_last: bool) -> tuple[Any, ...]:
        """The same, and those that follow them in the operator that the layer needs."""
        padded = [list(self.padding_mode)] if self.padding_mode else []
        return (*self.operator_geometry, channels_last, *padded)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (*self.shape[:2], self.padding[0][0], *self.shape[3:])

    @property
    def macs(self) -> int:
        """Of the forward pass. Taps on padding count."""
        coarse = self.size if self.transposed else self.output_shape[2:]
        return self.batch * self.filters * math.prod(coarse) * math.prod(self.kernel)

    @property
    def reach(self) -> float:
        """The fraction of the fine side that some window meets."""
        coarse, fine = self.output_shape[2:], self.size
        if self.transposed:
            coarse, fine = fine, coarse
        fraction = 1.0
        for axis, k in enumerate(self.kernel):
            s, d, p = self.stride[axis], self.dilation[axis], self.padding[axis][0]
            met = {o * s + t * d - p for o in range(coarse[axis]) for t in range(k)}
            fraction *= len(met.intersection(range(fine[axis]))) / fine[axis]
        return fraction

    def mask(self, pass_name: str) -> Mask:
        masks: dict[str, Mask] = {
            "forward": None,
            "backward": (True, True, self.bias),
            "dx": (True, False, False),
            "dw": (False, True, self.bias),
        }
        return masks[pass_name]

    def pass_macs(self, pass_name: str) -> int:
        return self.macs * (2 if pass_name == "backward" else 1)

    def compulsory_bytes(self, pass_name: str, element_bytes: int) -> int:
        """Each result written once, and each element that a window meets read once."""
        x, y = math.prod(self.shape), math.prod(self.output_shape)
        weight = math.prod(self.weight_shape)
        x_read = x if self.transposed else x * self.reach
        dy_read = y * self.reach if self.transposed else y
        elements = {
            "forward": x_read + weight + y,
            "backward": dy_read + x_read + 2 * weight + x,
            "dx": dy_read + weight + x,
            "dw": dy_read + x_read + weight,
        }
        return round(elements[pass_name] * element_bytes)

    @property
    def spec(self) -> str:
        """The layer as `parse_layer` reads it, defaults left out."""
        words = [_join(self.shape), "k" + _triple(self.kernel)]
        for letter, values, default in (
            ("s", self.stride, (1, 1, 1)),
            ("p", self.pytorch_padding, tuple(span // 2 for span in self.span)),
            ("d", self.dilation, (1, 1, 1)),
            ("m", (self.multiplier,), (1,)),
        ):
            if values != default:
                words.append(letter + _triple(values))
        return " ".join(words + ["transposed"] * self.transposed + ["bias"] * self.bias)

    @property
    def label(self) -> str:
        return f"{self.model} {self.spec}"


def _join(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


def _triple(values: tuple[int, ...]) -> str:
    return _join(values[:1] if len(set(values)) == 1 else values)


def make_layer(
    shape: Sequence[int],
    kernel: Any,
    stride: Any = 1,
    padding: Any = None,
    dilation: Any = 1,
    **rest: Any,
) -> Layer:
    """An int stands for all three axes, or for both sides. Padding defaults to k // 2 taps."""
    kernel, stride, dilation = (
        (value,) * 3 if isinstance(value, int) else tuple(value)
        for value in (kernel, stride, dilation)
    )
    if padding is None:
        padding = [d * (k // 2) for k, d in zip(kernel, dilation, strict=True)]
    elif isinstance(padding, int):
        padding = [padding] * 3
    pairs = tuple((side, side) if isinstance(side, int) else side for side in padding)
    return Layer(tuple(shape), kernel, stride, pairs, dilation, **rest)


def load_layers() -> list[Layer]:
    entries = json.loads((Path(__file__).parents[1] / "benchmarks/layers.json").read_text())
    return [
        make_layer((entry.pop("batch"), entry.pop("channels"), *entry.pop("size")), **entry)
        for entry in entries
    ]


def parse_layer(text: str) -> Layer:
    """Reads "NxCxDxHxW k3 s1x2x2 p1 d1 m1 transposed bias"; all but the shape may be left out."""
    first, *words = text.replace(",", "x").split() or [""]
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){4}", first):
        raise ValueError(f"a layer starts with five positive sizes, NxCxDxHxW, got {first!r}")
    values: dict[str, tuple[int, ...]] = {"k": (3, 3, 3), "s": (1, 1, 1), "d": (1, 1, 1), "m": (1,)}
    for word in words:
        if word in ("transposed", "bias"):
            continue
        if not re.fullmatch(r"[ksd][1-9]\d*((x[1-9]\d*){2})?|p\d+((x\d+){2})?|m[1-9]\d*", word):
            raise ValueError(
                f"expected k, s, p or d with one number or three (k3, s1x2x2), m with one, "
                f"'transposed' or 'bias', got {word!r}"
            )
        numbers = tuple(map(int, word[1:].split("x")))
        values[word[0]] = numbers * (3 // len(numbers))
    halves = tuple((d * (k - 1) + 1) // 2 for k, d in zip(values["k"], values["d"], strict=True))
    layer = make_layer(
        [int(size) for size in first.split("x")],
        values["k"],
        values["s"],
        values.get("p", halves),
        values["d"],
        multiplier=values["m"][0],
        transposed="transposed" in words,
        bias="bias" in words,
    )
    if min(layer.output_shape) < 1:
        raise ValueError(f"{text!r} has no output: its shape would be {layer.output_shape}")
    return layer
