"""Times calls so small that Python, the dispatcher and the binding decide their cost."""

import copy
import statistics
from pathlib import Path

import torch
from torch import Tensor, nn

import dwconv3d
from benchmarks import machine, report
from dwconv3d._diagnostics.timing import Work, wall_seconds

# The second has next to no arithmetic, so it is all host work.
SHAPES = ((2, 16, 8, 8, 8), (1, 16, 1, 1, 1))
ROUNDS = 5


def calls(module: nn.Module, x: Tensor) -> dict[str, Work]:
    leaves = [x, *module.parameters()]
    dy = torch.ones_like(x)

    def inference() -> Tensor:
        with torch.no_grad():
            return module(x)

    return {
        "inference": inference,
        "forward": lambda: module(x),
        "fwd+bwd": lambda: torch.autograd.grad(module(x), leaves, dy),
    }


def added_by_enable(device: torch.device, seconds: float) -> list[dict[str, object]]:
    """To a call that it leaves to PyTorch."""
    print(f"\n{'dense, one pixel':<25}{'enabled':>9}{'stock':>9}{'added':>10}")
    records: list[dict[str, object]] = []
    for kind, dimensions in ((nn.Conv2d, 2), (nn.Conv3d, 3)):
        x = torch.randn(1, 4, *[1] * dimensions, device=device, requires_grad=True)
        for name, work in calls(kind(4, 4, 1, device=device), x).items():
            rounds = []
            for _ in range(ROUNDS):
                with dwconv3d.enable():
                    enabled = wall_seconds(work, device, seconds)
                rounds.append((enabled, wall_seconds(work, device, seconds)))
            enabled, stock = map(statistics.median, zip(*rounds, strict=True))
            cells = map(report.microseconds, (enabled, stock, enabled - stock))
            print("{:<14}{:<11}{:>9}{:>9}{:>10}".format(kind.__name__, name, *cells))
            records.append(
                {"layer": kind.__name__, "call": name, "enabled": enabled, "stock": stock}
            )
    return records


def run(device: torch.device, seconds: float, json_path: Path | None = None) -> bool:
    title = machine.describe(device)
    print(f"{title}\nMicroseconds an eager call of a float32 k3 module with bias.\n")
    print(f"{'input':<14}{'call':<11}{'ours':>9}{'stock':>9}{'speed-up':>10}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    records = []
    for shape in SHAPES:
        stock = nn.Conv3d(shape[1], shape[1], 3, padding=1, groups=shape[1], device=device)
        x = torch.randn(shape, device=device, requires_grad=True)
        ours, theirs = calls(dwconv3d.convert(copy.deepcopy(stock)), x), calls(stock, x)
        for name in ours:
            pair = (ours[name], theirs[name])
            torch.testing.assert_close(pair[0](), pair[1](), rtol=1e-3, atol=1e-3)
            # In turns, so that a drift of the machine's speed reaches both.
            rounds = [[wall_seconds(work, device, seconds) for work in pair] for _ in range(ROUNDS)]
            our_time, stock_time = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{'x'.join(map(str, shape)):<14}{name:<11}{report.microseconds(our_time):>9}"
                f"{report.microseconds(stock_time):>9}{report.times(stock_time / our_time):>10}"
            )
            records.append({"shape": shape, "call": name, "ours": our_time, "stock": stock_time})
    passed_on = added_by_enable(device, seconds)
    report.write_json(json_path, {"machine": title, "rows": records, "passed_on": passed_on})
    return True
