"""Tables and summaries of measured rows."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks.measure import BOTH, FMA_ONLY, ONE_THREAD, OURS, Row, Settings

T = TypeVar("T")
Figure = Callable[[Row], float | None]


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-3)}f}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def with_progress(pieces: Sequence[T], minutes: float | None) -> Iterator[tuple[str, T]]:
    """Each piece of work with its place in the run. None starts once the time is up."""
    start = time.monotonic()
    for index, piece in enumerate(pieces):
        if index > 0 and minutes is not None and time.monotonic() - start > 60 * minutes:
            print(f"\nOut of time: {len(pieces) - index} of {len(pieces)} are left out.")
            return
        yield f"[{index + 1}/{len(pieces)}]", piece


def write_json(path: Path | None, document: dict[str, object]) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document) + "\n")


class Table:
    """Columns have fixed widths, so that rows can be printed as they are measured."""

    def __init__(self, settings: Settings) -> None:
        on_gpu = settings.device.type == "cuda"
        names = [OURS, *[FMA_ONLY] * on_gpu, *settings.peers_by_name]
        self.columns: dict[str, Callable[[Row], str]] = {name: self._time(name) for name in names}
        if settings.peers:
            self.columns["vs same"] = lambda row: times(row.over_same_layout)
            self.columns["vs best"] = lambda row: times(row.over_best_peer)
        self.columns["of floor"] = lambda row: percent(row.share_of_floor)
        if on_gpu:
            self.columns |= {f"MB {n}": self._memory(n) for n in names if n != FMA_ONLY}
        else:
            self.columns["vs 1 thread"] = lambda row: times(row.speedup(ONE_THREAD))

    @staticmethod
    def _time(name: str) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            flagged = name in row.measured and row.measured[name].problem
            return ("!" if flagged else "") + microseconds(row.seconds(name))

        return cell

    @staticmethod
    def _memory(name: str) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            peak = row.measured[name].peak_bytes
            return "-" if peak is None else f"{peak / 1e6:,.1f}"

        return cell

    def _line(self, key: Sequence[str], cells: Sequence[str], plan: str) -> str:
        padded = (c.rjust(max(9, len(t))) for c, t in zip(cells, self.columns, strict=True))
        return f"  {key[0]:<8} {key[1]:<6} {key[2]:<8} {' '.join(padded)}  {plan}".rstrip()

    def header(self) -> str:
        return self._line(("dtype", "layout", "pass"), list(self.columns), "plan")

    def line(self, row: Row) -> str:
        key = (row.dtype, row.layout, row.pass_name)
        cells = [cell(row) for cell in self.columns.values()]
        notes = (f"\n    ! {name}: {m.problem}" for name, m in row.measured.items() if m.problem)
        return self._line(key, cells, row.measured[OURS].plan) + "".join(notes)


def figures(
    rows: Sequence[Row], settings: Settings
) -> Iterator[tuple[str, list[Row], Figure, Callable[[float], str]]]:
    """What the summary shows: a title, its rows, the figure of a row, and its format."""
    by_pass = {name: [r for r in rows if r.pass_name == name] for name in [*settings.passes, BOTH]}
    single = [row for row in rows if row.pass_name != BOTH]
    for name, chosen in by_pass.items():
        for layout in settings.layouts:
            here = [row for row in chosen if row.layout == layout]
            if settings.device.type == "cuda" or name not in ("forward", BOTH):
                yield f"{name} {layout} vs fastest peer", here, lambda r: r.over_best_peer, times
            if settings.device.type == "cuda" or name in ("forward", BOTH):
                yield f"{name} {layout} vs same layout", here, lambda r: r.over_same_layout, times
    for name in settings.passes:
        yield f"{name}, floor over time", by_pass[name], lambda r: r.share_of_floor, percent
    if settings.device.type == "cuda":
        yield "tensor cores vs FMA", single, lambda r: r.speedup(FMA_ONLY), times
    else:
        yield "all threads vs one", single, lambda r: r.speedup(ONE_THREAD), times


def summary(title: str, rows: Sequence[Row], settings: Settings) -> str:
    """Geometric means, by dtype and over all, and the worst row of each figure."""
    count = len({row.layer for row in rows})
    heads = "".join(f"{head:>9}" for head in [*settings.dtypes, "all", "worst"])
    lines = [f"{f'{title} ({count}), geometric means':<38}{heads}"]
    for name, chosen, figure, show in figures(rows, settings):
        known = [(value, row) for row in chosen if (value := figure(row))]
        if not known:
            continue
        groups = [[v for v, row in known if row.dtype == dtype] for dtype in settings.dtypes]
        groups.append([value for value, _ in known])
        least, worst = min(known, key=lambda pair: pair[0])
        cells = [show(statistics.geometric_mean(group)) if group else "-" for group in groups]
        lines.append(
            f"  {name:<36}{''.join(f'{cell:>9}' for cell in [*cells, show(least)])}  "
            f"{worst.layer.label}, {worst.dtype} {worst.layout} {worst.pass_name}"
        )
    return "\n".join(lines)
