"""Static figures for one launch of a CUDA plan: from the planner, the emulator and machine code."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dwconv3d import _plans
from tools.emulator import library
from tools.layers import Layer
from tools.machine_code import Resources

# An H100.
SMS = 132
BYTES_PER_US = 3.0e6
FMAS_PER_US = 33.5e6
SECTOR = 32


@dataclass(frozen=True)
class Call:
    layer: Layer
    pass_name: str
    dtype: torch.dtype
    channels_last: bool

    @property
    def fields(self) -> Sequence[int]:
        mask = self.layer.mask(self.pass_name)
        return library.call_fields(self.layer, self.dtype, self.channels_last, mask)

    @property
    def compulsory_bytes(self) -> int:
        return self.layer.compulsory_bytes(self.pass_name, self.dtype.itemsize)

    @property
    def fma_us(self) -> float:
        return self.layer.pass_macs(self.pass_name) / FMAS_PER_US

    @property
    def memory_bound(self) -> bool:
        return self.compulsory_bytes / BYTES_PER_US > self.fma_us

    @property
    def compulsory_sectors(self) -> float:
        """A stride beyond the kernel reads whole sectors for the few columns that it wants."""
        layer, size = self.layer, self.dtype.itemsize
        unread = 0.0
        if not self.channels_last and not layer.transposed and layer.stride[2] > layer.kernel[2]:
            per_sector = SECTOR // size
            columns = {
                o * layer.stride[2] + tap - layer.stock_padding[2]
                for o in range(layer.output_shape[4])
                for tap in range(layer.kernel[2])
            } & set(range(layer.size[2]))
            touched = min(len({c // per_sector for c in columns}) * per_sector, layer.size[2])
            unread = math.prod(layer.shape) * layer.reach[1] * (touched / len(columns) - 1)
        return (self.compulsory_bytes + unread * size) / SECTOR


@dataclass
class Launch:
    """`plan` and `counts` are the emulator library's answers for it."""

    plan: _plans.Launch
    counts: dict[str, Any]
    resources: Resources | None = None
    loop: Counter[str] | None = None

    @property
    def aligned(self) -> bool:
        return self.plan.figures.get("narrowest_copy") == 16

    @property
    def ffma_share(self) -> float:
        return self.loop["FFMA"] / self.loop.total() if self.loop else 0.0

    @property
    def conflicts(self) -> float:
        return self.counts["wavefronts"] / max(self.counts["ideal_wavefronts"], 1) or 1.0

    @property
    def waves(self) -> float:
        return self.plan.figures["blocks"] / (SMS * self.plan.figures["resident"])


def launches_of(call: Call) -> list[Launch]:
    """Sectors vary from block to block, so memory-bound layers get the larger sample."""
    plan = library.plans(call.fields)[0]
    counts = library.count(call.fields, 24 if call.memory_bound else 4)
    return [Launch(*pair) for pair in zip(plan.launches, counts, strict=True)]
