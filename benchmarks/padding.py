"""Times padding modes and causal chunks beside zero padding, and beside the copies they replace."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import dwconv3d
from benchmarks import machine, report
from benchmarks.layer_times import scaled_down
from benchmarks.measure import Settings
from benchmarks.operands import LAYOUTS, Operands, draw
from dwconv3d._diagnostics.reference import BOUNDS
from dwconv3d._diagnostics.timing import wall_seconds
from tools.layers import Layer

MODELS = ("X3D-M", "Flash-VAED")
ROUNDS = 7

Pass = Callable[[], Sequence[Tensor]]
Rivals = dict[str, Pass]  # The first pads with zeros, and the last makes copies.


def _mode_rivals(layer: Layer, operands: Operands, mode: str, pass_name: str) -> Rivals:
    x, weight = (tensor.detach().requires_grad_() for tensor in operands[:2])
    sides = [side for pair in reversed(layer.padding) for side in pair]

    def prepare(input: Callable[[], Tensor], padding: Sequence[int], mode: str) -> Pass:
        def forward() -> list[Tensor]:
            geometry = layer.stride, padding, layer.dilation
            return [
                dwconv3d.depthwise_conv3d(
                    input(), weight, operands.bias, *geometry, padding_mode=mode
                )
            ]

        if pass_name == "forward":
            return forward
        y = forward()
        return lambda: torch.autograd.grad(y, (x, weight), operands.dy, retain_graph=True)

    return {
        "zeros": prepare(lambda: x, layer.pytorch_padding, "zeros"),
        mode: prepare(lambda: x, layer.pytorch_padding, mode),
        "F.pad": prepare(lambda: F.pad(x, sides, mode), (0,), "zeros"),
    }


def _chunk_rivals(layer: Layer, operands: Operands, layout: str) -> Rivals:
    """A decoder's layer is listed as it sees its input: after the cache and the padding."""
    padded, weight, bias, _ = operands
    past, rows, columns = layer.span[0] - 1, layer.span[1] // 2, layer.span[2] // 2
    inner = padded[..., rows:-rows, columns:-columns]
    state, x = (
        part.clone(memory_format=LAYOUTS[layout])
        for part in (inner[:, :, :past], inner[:, :, past:])
    )
    options = (
        layer.stride,
        (past, 0, rows, rows, columns, columns),
        layer.dilation,
        False,
        layout == "NDHWC",
    )

    def by_copies() -> tuple[Tensor, Tensor]:
        frames = torch.cat([state, x], 2)
        y = dwconv3d.depthwise_conv3d(F.pad(frames, (columns, columns, rows, rows)), weight, bias)
        return y, frames[:, :, -past:].clone()

    return {
        "zeros": lambda: [dwconv3d.depthwise_conv3d(padded, weight, bias)],
        "y alone": lambda: [
            torch.ops.dwconv3d.padded_conv(x, weight, bias, *options, (0, 0, 0), state)
        ],
        "y and state": lambda: dwconv3d.causal_depthwise_conv3d(
            x, weight, bias, padding=(rows, columns), state=state
        ),
        "cat, pad, clone": by_copies,
    }


def _agree(rivals: Rivals) -> bool:
    *_, ours, copying = rivals.values()
    return all(
        (a.double() - b.double()).norm() <= 2 * BOUNDS[a.dtype] * b.double().norm()
        for a, b in zip(ours(), copying(), strict=True)
    )


def _measure(rivals: Rivals, settings: Settings) -> tuple[float, dict[str, float]]:
    """The first one's seconds, and the others' times over it. They take turns, as speeds drift."""
    rounds = [
        [wall_seconds(work, settings.device, settings.seconds) for work in rivals.values()]
        for _ in range(ROUNDS)
    ]
    ratios = [statistics.median(each[i] / each[0] for each in rounds) for i in range(len(rivals))]
    return statistics.median(each[0] for each in rounds), dict(
        list(zip(rivals, ratios, strict=True))[1:]
    )


def run(
    layers: Sequence[Layer],
    settings: Settings,
    mode: str,
    minutes: float | None,
    json_path: Path | None,
) -> bool:
    """Padded layers get the `mode`, and the others a state."""
    on_cpu = settings.device.type == "cpu"
    if on_cpu:
        machine.keep_freed_memory()
    title = machine.describe(settings.device)
    print(f"{title}\nMicroseconds of eager calls with zero padding, and other times over those.")
    records: list[dict[str, object]] = []
    groups: dict[tuple[str, ...], list[float]] = {}
    suited = [layer for layer in layers if min(layer.kernel) > 1 and not layer.transposed]
    for place, whole in report.with_progress(suited, minutes):
        is_padded = any(whole.pytorch_padding)
        layer = scaled_down(whole) if on_cpu and is_padded else whole
        print(f"\n{place} {layer.label}", flush=True)
        drawn = draw(layer, settings.device)
        for dtype in settings.dtypes:
            for layout in settings.layouts:
                operands = drawn.to(dtype, layout)
                for name in ("forward", "backward") if is_padded else ("chunk",):
                    rivals = (
                        _mode_rivals(layer, operands, mode, name)
                        if is_padded
                        else _chunk_rivals(layer, operands, layout)
                    )
                    if not _agree(rivals):
                        print(f"FAILED: the {name} and its copies differ in {dtype} {layout}.")
                        return False
                    seconds, ratios = _measure(rivals, settings)
                    cells = "".join(
                        f"{rival:>17} {report.times(ratio)}" for rival, ratio in ratios.items()
                    )
                    print(
                        f"{dtype:>10} {layout} {name:<9}{report.microseconds(seconds):>8}{cells}",
                        flush=True,
                    )
                    records.append(
                        {
                            "layer": layer.label,
                            "dtype": dtype,
                            "layout": layout,
                            "pass": name,
                            "seconds": seconds,
                            **ratios,
                        }
                    )
                    for rival, ratio in ratios.items():
                        groups.setdefault((name, rival, dtype, layout), []).append(ratio)
        report.write_json(json_path, {"machine": title, "rows": records})

    print("\nGeometric means, and the worst rows")
    for key, values in sorted(groups.items()):
        figures = map(report.times, (statistics.geometric_mean(values), max(values)))
        print("{:<10}{:<17}{:<10}{:<7}{:>7}{:>8}".format(*key, *figures))
    return True
