"""Checks and times one layer: ours and every peer, in each dtype, layout and pass."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks import contenders, timing
from benchmarks.machine import floor_seconds
from benchmarks.operands import DTYPES, LAYOUTS, draw, reference_for, stock_conv
from dwconv3d._diagnostics.check import tensor_cores
from dwconv3d._diagnostics.reference import BOUNDS
from dwconv3d._diagnostics.timing import wall_seconds
from tools.layers import Layer

OURS = "ours"
ONE_THREAD = "ours 1 thread"
TENSOR_CORES = "ours mma"
BOTH = "fwd+bwd"
# Peers may sum in 16 bits, so only an error far above rounding marks one as wrong.
PEER_BOUND = 0.05
# Beyond this, one 16-bit call of stock on a CPU takes minutes and gigabytes.
STOCK_16_BIT_TAPS = 5000


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtypes: Sequence[str]
    layouts: Sequence[str]
    passes: Sequence[str]
    seconds: float
    eager: bool = False
    peers: bool = True
    kernel_names: bool = False

    @property
    def graphs(self) -> bool:
        return self.device.type == "cuda" and not self.eager

    @property
    def peer_names(self) -> list[str]:
        if not self.peers:
            return []
        return ["native", "cuDNN"] if self.graphs else [f"stock {layout}" for layout in LAYOUTS]


@dataclass(frozen=True)
class Measurement:
    """`seconds` is None for a call that failed, and for one of ours that is wrong."""

    seconds: float | None = None
    error: float | None = None
    problem: str = ""
    peak_bytes: int | None = None
    plan: str = ""
    kernels: list[str] = field(default_factory=list)

    def __add__(self, other: "Measurement") -> "Measurement":
        if self.seconds is None or other.seconds is None:
            return Measurement()
        return Measurement(self.seconds + other.seconds)


@dataclass(frozen=True)
class Row:
    layer: Layer
    dtype: str
    layout: str
    pass_name: str
    floor: float
    measured: dict[str, Measurement]

    def seconds(self, name: str) -> float | None:
        return self.measured[name].seconds if name in self.measured else None

    def speedup(self, *names: str, of: str = OURS) -> float | None:
        """Over the fastest of `names`."""
        ours, theirs = self.seconds(of), [s for name in names if (s := self.seconds(name))]
        return min(theirs) / ours if ours and theirs else None

    @property
    def over_best_peer(self) -> float | None:
        return self.speedup(*(name for name in self.measured if not name.startswith(OURS)))

    @property
    def over_same_layout(self) -> float | None:
        return self.speedup(f"stock {self.layout}")

    @property
    def share_of_floor(self) -> float | None:
        return self.floor / ours if (ours := self.seconds(OURS)) else None

    @property
    def failed(self) -> bool:
        return any(m.problem for name, m in self.measured.items() if name.startswith(OURS))


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


class Bench:
    """One layer's operands and reference."""

    def __init__(self, layer: Layer, settings: Settings) -> None:
        self.layer, self.settings = layer, settings
        self.drawn = draw(layer, settings.device)
        self.reference = reference_for(layer, self.drawn)

    def measure(
        self, contender: contenders.Contender, dtype: str, layout: str, pass_name: str, ours: bool
    ) -> Measurement:
        settings = self.settings
        try:
            call = contender(self.layer, self.drawn.to(dtype, layout), self.layer.mask(pass_name))
            error, worst = self.reference.error(call())
            wrong = error > (BOUNDS[DTYPES[dtype]] if ours else PEER_BOUND)
            problem = f"wrong {worst}: relative error {error:.2g}" if wrong else ""
            if wrong and ours:
                return Measurement(error=error, problem=problem)
            if settings.graphs:
                seconds = timing.graph_seconds(call, settings.seconds)
            else:
                seconds = wall_seconds(call, settings.device, settings.seconds)
            if settings.device.type != "cuda":
                return Measurement(seconds, error, problem)
            names = timing.cuda_kernel_names(call) if settings.kernel_names and not ours else []
            return Measurement(seconds, error, problem, timing.cuda_peak_bytes(call), kernels=names)
        except RuntimeError as failure:  # One refusal, or one lack of memory, need not end a run.
            return Measurement(problem=f"failed: {str(failure).partition(chr(10))[0]}")

    def plans(self, dtype: str, layout: str, pass_name: str) -> list[str]:
        mask = self.layer.mask(pass_name)
        return list(
            map(str, contenders.plans(self.layer, dtype, layout, mask, self.settings.device))
        )

    def ours(self, dtype: str, layout: str, pass_name: str) -> dict[str, Measurement]:
        key = (dtype, layout, pass_name)
        if self.settings.graphs:
            contender = contenders.our_operators(layout)
        else:
            contender = contenders.through_autograd(contenders.our_conv)

        def measure() -> Measurement:
            plan = self.plans(*key)[0]
            return dataclasses.replace(self.measure(contender, *key, ours=True), plan=plan)

        with tensor_cores(False):
            measured = {OURS: measure()}
        if self.settings.device.type == "cuda":
            with tensor_cores(True):
                if self.plans(*key)[0] != measured[OURS].plan:
                    measured[TENSOR_CORES] = measure()
        elif torch.get_num_threads() > 1:
            with one_thread():
                measured[ONE_THREAD] = measure()
        return measured

    def peers(self, dtype: str, pass_name: str) -> dict[str, dict[str, Measurement]]:
        """By our layout. Kernel against kernel keeps to that layout; eager stock runs in both."""
        settings = self.settings
        if not settings.peers:
            return {layout: {} for layout in settings.layouts}
        if settings.graphs:
            kernels = {"native": contenders.native, "cuDNN": contenders.cudnn}
            return {
                layout: {
                    name: self.measure(contender, dtype, layout, pass_name, ours=False)
                    for name, contender in kernels.items()
                }
                for layout in settings.layouts
            }
        taps = math.prod(self.layer.kernel)
        if settings.device.type == "cpu" and dtype != "float32" and taps > STOCK_16_BIT_TAPS:
            left_out = Measurement(problem="left out, as it would take minutes")
            return dict.fromkeys(settings.layouts, dict.fromkeys(settings.peer_names, left_out))
        stock = contenders.through_autograd(stock_conv)
        both = {
            f"stock {layout}": self.measure(stock, dtype, layout, pass_name, ours=False)
            for layout in LAYOUTS
        }
        return dict.fromkeys(settings.layouts, both)

    def rows(self, dtype: str) -> Iterator[Row]:
        settings = self.settings
        peers = {pass_name: self.peers(dtype, pass_name) for pass_name in settings.passes}
        for layout in settings.layouts:
            rows = {
                name: Row(
                    self.layer,
                    dtype,
                    layout,
                    name,
                    floor_seconds(self.layer, name, dtype, settings.device),
                    self.ours(dtype, layout, name) | peers[name][layout],
                )
                for name in settings.passes
            }
            yield from rows.values()
            if "forward" in rows and "backward" in rows:
                yield sum_of(rows["forward"], rows["backward"])


def sum_of(first: Row, second: Row) -> Row:
    # Where tensor cores serve one pass alone, the other pass is the ordinary one.
    measured = {
        name: first.measured.get(name, first.measured[OURS])
        + second.measured.get(name, second.measured[OURS])
        for name in first.measured | second.measured
    }
    return dataclasses.replace(
        first, pass_name=BOTH, floor=first.floor + second.floor, measured=measured
    )
