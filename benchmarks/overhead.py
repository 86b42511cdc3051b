"""Times calls so small that Python, the dispatcher and the binding decide their cost."""

import contextlib
import copy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import dwconv3d
from benchmarks import machine, report
from dwconv3d._diagnostics.timing import Work, wall_seconds

CHANNELS, LAYERS, ROUNDS = 4, 16, 9


class Chain(NamedTuple):
    """Layers on a single voxel, which have next to no arithmetic."""

    title: str
    layer: Callable[[], nn.Module]
    converted: bool = False
    enabled: bool = False


def dense() -> nn.Module:
    return nn.Conv3d(CHANNELS, CHANNELS, 1)


def depthwise() -> nn.Module:
    return nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)


# PyTorch's cheapest convolution is the yardstick of the others.
YARDSTICK = Chain("dense k1", dense)
CHAINS = (
    Chain("depthwise k3, converted", depthwise, converted=True),
    Chain("depthwise k3, enable()", depthwise, enabled=True),
    Chain("depthwise k3, PyTorch", depthwise),
    Chain("dense k1, enable()", dense, enabled=True),
)


class Trial:
    def __init__(self, chain: Chain, device: torch.device) -> None:
        self.device = device
        self.context = dwconv3d.enable if chain.enabled else contextlib.nullcontext
        pytorch = nn.Sequential(*(chain.layer() for _ in range(LAYERS))).to(device)
        self.model = dwconv3d.convert(copy.deepcopy(pytorch)) if chain.converted else pytorch
        self.x = torch.randn(1, CHANNELS, 1, 1, 1, device=device, requires_grad=True)
        self.leaves, self.dy = [self.x, *self.model.parameters()], torch.ones_like(self.x)
        expected = pytorch(self.x)
        with self.context():
            torch.testing.assert_close(self.model(self.x), expected, rtol=1e-2, atol=1e-2)

    @torch.no_grad()
    def inference(self) -> Tensor:
        return self.model(self.x)

    def training(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.model(self.x), self.leaves, self.dy)

    def seconds(self, name: str, budget: float) -> float:
        work: Work = getattr(self, name)
        with self.context():
            work()
            return wall_seconds(work, self.device, budget) / LAYERS


def run(device: torch.device, budget: float, minutes: float | None, json_path: Path | None) -> bool:
    title = machine.describe(device)
    print(f"{title}\nMicroseconds a layer, in chains of {LAYERS} float32 layers with bias.")
    yardstick, records = Trial(YARDSTICK, device), []
    for place, chain in report.with_progress(CHAINS, minutes):
        print(
            f"\n{place} {chain.title:<26}{'time':>8}{YARDSTICK.title:>10}{'ratio':>8}", flush=True
        )
        trial = Trial(chain, device)
        for name in ("inference", "training"):
            # In turns, so that a drift of the machine's speed reaches both.
            rounds = [[t.seconds(name, budget) for t in (trial, yardstick)] for _ in range(ROUNDS)]
            own, other = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(first / second for first, second in rounds)
            cells = report.microseconds(own), report.microseconds(other), report.times(ratio)
            print("      {:<26}{:>8}{:>10}{:>8}".format(name, *cells), flush=True)
            records.append({"chain": chain.title, "call": name, "seconds": own, "ratio": ratio})
        report.write_json(json_path, {"machine": title, "rows": records})
    return True
