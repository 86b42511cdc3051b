"""Times seeded random geometries beside PyTorch, and prints the worst ratios."""

import contextlib
import dataclasses
import itertools
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks import contenders, machine, report
from benchmarks.measure import Bench, Settings
from benchmarks.operands import draw
from benchmarks.random_layers import random_layers
from benchmarks.worker import Worker
from dwconv3d._diagnostics.timing import seconds_each, wall_seconds
from tools.layers import Layer

# The rule: where PyTorch takes this long, no pass of ours takes more than this many times as long.
LEAST_SECONDS, WORST_RATIO = 1e-3, 1.5
# PyTorch is timed once, unless that leaves the ratio above this.
CLOSE_RATIO = 0.2
PYTORCH_TIME_LIMIT = 60
SHOWN = 15


@dataclass(frozen=True)
class Result:
    call: str
    seconds: float
    pytorch_seconds: float
    plan: str

    @property
    def ratio(self) -> float:
        return self.seconds / self.pytorch_seconds

    def __str__(self) -> str:
        ours, pytorch = map(report.microseconds, (self.seconds, self.pytorch_seconds))
        return f"{self.ratio:6.2f} {ours:>10} {pytorch:>10}  {self.call}: {self.plan}"


def pytorch_seconds(
    layer: Layer, dtype: str, layout: str, pass_name: str, settings: Settings, our_seconds: float
) -> float:
    """Runs in a worker, as oneDNN crashes or hangs on some geometries."""
    operands = draw(layer, settings.device).to(dtype, layout)
    pytorch = contenders.pytorch_layer(layer, operands, layer.mask(pass_name))
    seconds = seconds_each(pytorch, settings.device)
    # The first call also sets up PyTorch's kernels, which takes up to a tenth of a second.
    if our_seconds > CLOSE_RATIO * (seconds - 0.1):
        return wall_seconds(pytorch, settings.device, settings.seconds)
    return seconds


def measure(
    bench: Bench, worker: Worker, dtype: str, layout: str, pass_name: str
) -> Result | str | None:
    """Or what went wrong with our call, or None if PyTorch's did not finish."""
    layer, key = bench.layer, (dtype, layout, pass_name)
    name = f"{layer.spec}, {dtype} {layout} {pass_name}"
    measured = bench.measure(contenders.our_layer, *key, ours=True)
    if measured.seconds is None:
        return f"    ! ours: {name}: {measured.problem}"
    arguments = (layer, *key, bench.settings, measured.seconds)
    seconds = worker.call(pytorch_seconds, *arguments, seconds=PYTORCH_TIME_LIMIT)
    if seconds is None:
        print(f"    ! PyTorch: {name}: crashed, or took over {PYTORCH_TIME_LIMIT} s", flush=True)
        return None
    return Result(name, measured.seconds, seconds, str(bench.plans(*key)[0]))


def run(
    count: int, seed: int, settings: Settings, minutes: float | None, json_path: Path | None
) -> bool:
    """Each layer gets one of the dtypes and layouts. Only a wrong result fails the run."""
    if settings.device.type == "cpu":
        machine.keep_freed_memory()
    title = machine.describe(settings.device)
    header = f"{'ratio':>6} {'ours us':>10} {'PyTorch us':>10}  call"
    print(f"{title}\nEager calls, in the same layout on both sides.\n\n{header}")
    dice, results, failures = random.Random(seed), [], 0
    layers = list(itertools.islice(random_layers(seed), count))
    with contextlib.closing(Worker()) as worker:
        for place, layer in report.with_progress(layers, minutes):
            dtype, layout = dice.choice(settings.dtypes), dice.choice(settings.layouts)
            bench = Bench(layer, settings)
            for pass_name in settings.passes:
                result = measure(bench, worker, dtype, layout, pass_name)
                if isinstance(result, str):
                    failures += 1
                    print(result, flush=True)
                elif result and result.pytorch_seconds >= LEAST_SECONDS:
                    results.append(result)
                    if result.ratio > 1:
                        print(f"{result}  {place}", flush=True)

    results.sort(key=lambda result: -result.ratio)
    print(f"\nThe worst:\n{header}", *results[:SHOWN], sep="\n")
    if results:
        slow = sum(result.ratio > WORST_RATIO for result in results)
        mean = statistics.geometric_mean(result.ratio for result in results)
        print(
            f"\nOf {len(results)} passes that take PyTorch {LEAST_SECONDS * 1e3:g} ms or more, "
            f"{slow} take over {WORST_RATIO} times its time. The geometric mean is {mean:.3f}."
        )
    rows = list(map(dataclasses.asdict, results))
    report.write_json(json_path, {"machine": title, "seed": seed, "rows": rows})
    return not failures
