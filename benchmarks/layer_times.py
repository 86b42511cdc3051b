"""Times layers beside PyTorch's kernels, after checking each result against float64."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, report
from benchmarks.measure import Bench, Row, Settings
from benchmarks.worker import Worker
from tools.layers import Layer

CPU_ELEMENTS = 4_200_000
CPU_MACS = 600_000_000


def scaled_down(layer: Layer, budget: float = 1.0) -> Layer:
    """A layer that a CPU measures quickly. Width and geometry never change.

    What matters least to a kernel is halved first: batch, then depth and height while they hold
    the kernel twice, then channels. Only very large kernels need the last two stages.
    """
    depth_span, height_span, _ = layer.span
    stages = (
        (0, 1),
        (2, max(8, 2 * depth_span)),
        (3, max(24, 2 * height_span)),
        (1, 16),
        (2, max(12, depth_span - 2 * layer.pytorch_padding[0] + 11)),
        (3, max(24, height_span - 2 * layer.pytorch_padding[1] + 11)),
    )
    for axis, least in stages:
        while layer.shape[axis] > least and (
            max(math.prod(layer.shape), math.prod(layer.output_shape)) > CPU_ELEMENTS * budget
            or layer.macs > CPU_MACS * budget
        ):
            shape = list(layer.shape)
            shape[axis] = max(least, shape[axis] // 2)
            layer = dataclasses.replace(layer, shape=tuple(shape))
    return layer


def run(
    layers: Sequence[Layer],
    settings: Settings,
    *,
    scale: float | None = None,
    minutes: float | None = None,
    json_path: Path | None = None,
    chart_path: Path | None = None,
) -> bool:
    """`scale` multiplies the size that layers are scaled down to; None keeps them whole."""
    device = settings.device
    if device.type == "cpu":
        machine.keep_freed_memory()
    title = machine.describe(device) + ("" if scale is None else "; shapes scaled down")
    ceilings = {"bytes_per_s": machine.bandwidth(device), "fma_per_s": machine.fma_rate(device)}
    method = "graph replay on a cold L2" if settings.graphs else "eager calls through autograd"
    print(
        f"{title}\nMeasured ceilings: {ceilings['bytes_per_s'] / 1e9:,.0f} GB/s from memory, "
        f"{ceilings['fma_per_s'] / 1e9:,.0f} G FMA/s. Times are microseconds, medians of {method}."
    )

    table = report.Table(settings)
    rows: list[Row] = []
    is_tuned = any(peer.tuned for peer in settings.peers_by_name.values())
    with contextlib.closing(Worker()) if is_tuned else contextlib.nullcontext() as tuner:
        for place, whole in report.with_progress(layers, minutes):
            layer = whole if scale is None else scaled_down(whole, scale)
            origin = "" if layer == whole else f" (scaled down from {whole.spec.split()[0]})"
            print(f"\n{place} {layer.label}{origin}\n{table.header()}", flush=True)
            bench = Bench(layer, settings)
            for dtype in settings.dtypes:
                for row in bench.rows(dtype, tuner):
                    print(table.line(row), flush=True)
                    rows.append(row)
            del bench
            # After every layer, so that a run that is cut short keeps its figures.
            document = {"machine": title, "method": method, "ceilings": ceilings}
            report.write_json(json_path, {**document, "rows": list(map(dataclasses.asdict, rows))})

    core = [row for row in rows if row.layer.core]
    if core:
        print("\n" + report.summary("Core layers", core, settings))
    if len(core) < len(rows):
        print("\n" + report.summary("All layers", rows, settings))
    if chart_path is not None and rows:
        from benchmarks.chart import draw_chart  # Only a chart needs matplotlib.

        draw_chart(rows, settings.passes, title, chart_path)
    failed = sum(row.failed for row in rows)
    if failed:
        print(f"\nFAILED: dwconv3d is wrong or raises in {failed} rows, marked with '!'.")
    return not failed
