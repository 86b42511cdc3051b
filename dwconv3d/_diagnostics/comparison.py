"""The report that `compare` returns."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PassTimes:
    """Of a forward or a backward pass, in seconds."""

    kernel: str
    seconds: float
    stock_seconds: float
    taken: bool  # or `enable` leaves it to PyTorch


@dataclass(frozen=True)
class CallReport:
    """What `compare` measured of one distinct call, which the model makes `count` times."""

    call: str
    count: int
    forward: PassTimes
    backward: PassTimes | None
    error: float
    bound: float
    error_on_a_slice: bool

    @property
    def passes(self) -> dict[str, PassTimes]:
        both = {"forward": self.forward, "backward": self.backward}
        return {name: times for name, times in both.items() if times is not None}


def _times(pytorch: float, ours: float) -> list[str]:
    return [f"{pytorch * 1e3:,.3f}", f"{ours * 1e3:,.3f}", f"{pytorch / ours:.2f}x"]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. It prints as a table; times are in seconds."""

    versions: dict[str, str]
    calls: list[CallReport]
    seconds: float  # of a whole step
    stock_seconds: float
    unreached: int = 0  # calls that the model makes eagerly, but not as it is compiled

    def _share(self, after: bool) -> float:
        depthwise = sum(
            call.count * (times.seconds if after and times.taken else times.stock_seconds)
            for call in self.calls
            for times in call.passes.values()
        )
        # The calls were timed apart from the step, so their sum can exceed it.
        return min(depthwise / (self.seconds if after else self.stock_seconds), 1)

    @property
    def share_before(self) -> float:
        """Of a step on PyTorch's kernels, that its depthwise calls take."""
        return self._share(after=False)

    @property
    def share_after(self) -> float:
        return self._share(after=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole report as JSON."""
        shares = {"share_before": self.share_before, "share_after": self.share_after}
        Path(path).write_text(json.dumps(dataclasses.asdict(self) | shares, indent=1) + "\n")

    def __repr__(self) -> str:
        rows = [["call", "count", "error", "pass", "PyTorch ms", "ours ms", "speed-up", "kernel"]]
        for call in self.calls:
            error = f"{call.error:.1e}" + ("" if call.error <= call.bound else " WRONG")
            head = [call.call, str(call.count), error]
            for name, times in call.passes.items():
                kernel = times.kernel if times.taken else f"(left to PyTorch) {times.kernel}"
                rows.append([*head, name, *_times(times.stock_seconds, times.seconds), kernel])
                head = [""] * len(head)
        rows.append(["whole step", "", "", "", *_times(self.stock_seconds, self.seconds), ""])
        shares = f"{self.share_before:.0%}", f"{self.share_after:.0%}"
        rows.append(["depthwise part", "", "", "", *shares, "", ""])

        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, "<>><>>><", widths, strict=True))
            for row in rows
        ]
        header = [f"{label:<10}{text}" for label, text in self.versions.items()]
        footer = [] if self.calls else ["No depthwise 3D convolution ran that dwconv3d could take."]
        if self.unreached:
            footer.append(
                f"The compiled model runs {self.unreached} of these calls on kernels of its own, "
                "which dwconv3d.enable() does not reach; dwconv3d.convert keeps them ours."
            )
        return "\n".join(line.rstrip() for line in [*header, "", *table, *footer])
