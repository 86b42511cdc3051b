"""Checks and times one layer: ours and every peer, in each dtype, layout and pass."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from benchmarks import contenders, timing
from benchmarks.machine import floor_seconds
from benchmarks.operands import DTYPES, LAYOUTS, draw, reference_for
from benchmarks.worker import Worker
from dwconv3d._diagnostics.check import tensor_cores
from dwconv3d._diagnostics.reference import BOUNDS
from dwconv3d._diagnostics.timing import wall_seconds
from dwconv3d._operators import backends
from dwconv3d._operators.plans import Plan
from tools.layers import Layer

OURS = "ours"
ONE_THREAD = "ours 1 thread"
FMA_ONLY = "ours FMA"
BOTH = "fwd+bwd"
# Peers may sum in 16 bits, so only an error far above rounding marks one as wrong.
PEER_BOUND = 0.05
# Beyond this, one 16-bit call of PyTorch on a CPU takes minutes and gigabytes.
PYTORCH_16_BIT_TAPS = 5000
TUNING_TIME_LIMIT = 300


class Peer(NamedTuple):
    contender: contenders.Contender
    layout: str
    tuned: bool = False  # under cudnn.benchmark


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtypes: Sequence[str]
    layouts: Sequence[str]
    passes: Sequence[str]
    seconds: float
    eager: bool = False
    peers: bool = True

    @property
    def graphs(self) -> bool:
        return self.device.type == "cuda" and not self.eager

    @property
    def peers_by_name(self) -> dict[str, Peer]:
        """PyTorch on its defaults, and on a GPU all else that a user could get from it."""
        if not self.peers:
            return {}
        pytorch = contenders.pytorch_operators if self.graphs else contenders.pytorch_layer
        peers = {f"PyTorch {layout}": Peer(pytorch, layout) for layout in LAYOUTS}
        if self.graphs:
            peers["native"] = Peer(contenders.native, "NCDHW")
        if self.device.type == "cuda":
            tuned = contenders.cudnn if self.graphs else pytorch
            peers |= {f"tuned {layout}": Peer(tuned, layout, tuned=True) for layout in LAYOUTS}
        return peers


@dataclass(frozen=True)
class Measurement:
    """`seconds` is None for a call that failed, and for one of ours that is wrong."""

    seconds: float | None = None
    error: float | None = None
    problem: str = ""
    peak_bytes: int | None = None
    plan: str = ""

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

    def speedup(self, *names: str) -> float | None:
        """Over the fastest of `names`."""
        ours, theirs = self.seconds(OURS), [s for name in names if (s := self.seconds(name))]
        return min(theirs) / ours if ours and theirs else None

    @property
    def over_best_peer(self) -> float | None:
        return self.speedup(*(name for name in self.measured if not name.startswith(OURS)))

    @property
    def over_same_layout(self) -> float | None:
        return self.speedup(f"PyTorch {self.layout}")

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
        self._our_graphs = timing.GraphSeries()
        self.drawn = draw(layer, settings.device)
        self.reference = reference_for(layer, self.drawn)
        self._operands = functools.lru_cache(maxsize=1)(self.drawn.to)

    def measure(
        self, contender: contenders.Contender, dtype: str, layout: str, pass_name: str, ours: bool
    ) -> Measurement:
        settings = self.settings
        try:
            call = contender(self.layer, self._operands(dtype, layout), self.layer.mask(pass_name))
            error, worst = self.reference.error(call())
            wrong = error > (BOUNDS[DTYPES[dtype]] if ours else PEER_BOUND)
            problem = f"wrong {worst}: relative error {error:.2g}" if wrong else ""
            if wrong and ours:
                return Measurement(error=error, problem=problem)
            if settings.graphs:
                graph_seconds = self._our_graphs if ours else timing.graph_seconds
                seconds = graph_seconds(call, settings.seconds)
            else:
                seconds = wall_seconds(call, settings.device, settings.seconds)
            peak = timing.cuda_peak_bytes(call) if settings.device.type == "cuda" else None
            return Measurement(seconds, error, problem, peak)
        except RuntimeError as failure:  # One refusal, or one lack of memory, need not end a run.
            return Measurement(problem=f"failed: {str(failure).partition(chr(10))[0]}")

    def plans(self, dtype: str, layout: str, pass_name: str) -> list[Plan]:
        """Our legal plans, the chosen one first."""
        layer = self.layer
        geometry = (*layer.operator_geometry, layout == "NDHWC")
        call = (DTYPES[dtype], layer.shape, layer.weight_shape, geometry, layer.mask(pass_name))
        return backends.plans(self.drawn.x.device, *call)

    def ours(self, dtype: str, layout: str, pass_name: str) -> dict[str, Measurement]:
        key = (dtype, layout, pass_name)
        if self.settings.graphs:
            contender = contenders.our_operators(layout)
        else:
            contender = contenders.our_layer

        def measure() -> Measurement:
            plan = str(self.plans(*key)[0])
            return dataclasses.replace(self.measure(contender, *key, ours=True), plan=plan)

        measured = {OURS: measure()}
        if self.settings.device.type == "cuda":
            with tensor_cores(False):
                if str(self.plans(*key)[0]) != measured[OURS].plan:
                    measured[FMA_ONLY] = measure()
        elif torch.get_num_threads() > 1:
            with one_thread():
                measured[ONE_THREAD] = measure()
        return measured

    def peer(self, peer: Peer, dtype: str, pass_name: str, tuner: Worker | None) -> Measurement:
        on_cpu, taps = self.settings.device.type == "cpu", math.prod(self.layer.kernel)
        if on_cpu and dtype != "float32" and taps > PYTORCH_16_BIT_TAPS:
            return Measurement(problem="left out, as it would take minutes")
        call = (peer.contender, dtype, peer.layout, pass_name, False)
        if not peer.tuned:
            return self.measure(*call)
        assert tuner is not None
        torch.cuda.empty_cache()
        found = tuner.call(
            measure_tuned, self.layer, self.settings, call, seconds=TUNING_TIME_LIMIT
        )
        return found or Measurement(problem=f"crashed, or took over {TUNING_TIME_LIMIT} s")

    def rows(self, dtype: str, tuner: Worker | None) -> Iterator[Row]:
        settings = self.settings
        peers = {
            pass_name: {
                name: self.peer(peer, dtype, pass_name, tuner)
                for name, peer in settings.peers_by_name.items()
            }
            for pass_name in settings.passes
        }
        for layout in settings.layouts:
            rows = {
                name: Row(
                    self.layer,
                    dtype,
                    layout,
                    name,
                    floor_seconds(self.layer, name, dtype, settings.device),
                    self.ours(dtype, layout, name) | peers[name],
                )
                for name in settings.passes
            }
            yield from rows.values()
            if "forward" in rows and "backward" in rows:
                yield sum_of(rows["forward"], rows["backward"])


_latest_bench = functools.lru_cache(maxsize=1)(Bench)


def measure_tuned(layer: Layer, settings: Settings, call: Sequence[Any]) -> Measurement:
    """For a process of its own, since PyTorch keeps the first cuDNN plan that a shape got."""
    torch.backends.cudnn.benchmark = True
    measured = _latest_bench(layer, settings).measure(*call)
    torch.cuda.empty_cache()
    return measured


def sum_of(first: Row, second: Row) -> Row:
    # Where tensor cores serve one pass alone, the other has no FMA twin.
    measured = {
        name: first.measured.get(name, first.measured[OURS])
        + second.measured.get(name, second.measured[OURS])
        for name in first.measured | second.measured
    }
    return dataclasses.replace(
        first, pass_name=BOTH, floor=first.floor + second.floor, measured=measured
    )
