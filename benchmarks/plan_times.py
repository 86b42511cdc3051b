"""Times the CUDA planner's candidates for each layer, which `make refit` fits its model to."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, machine, report
from benchmarks.measure import Bench, Settings
from dwconv3d._diagnostics.check import forced_plan
from dwconv3d._operators.plans import Plan
from tools.layers import Layer

# A plan that is estimated at over this many times the chosen one teaches the model nothing.
HOPELESS = 2
# Of x and y, for the operands, the results and their float64 reference, with room to spare.
BYTES_PER_ELEMENT = 64


def record(plan: Plan, seconds: float | None) -> dict[str, Any]:
    counts = [list(launch.counts.values()) for launch in plan.launches]
    return {"plan": str(plan), "seconds": seconds, "counts": counts}


def measure_plans(bench: Bench, dtype: str, layout: str, name: str) -> Iterator[dict[str, Any]]:
    """A plan that is wrong, or raises, has no time."""
    plans = bench.plans(dtype, layout, name)
    for index, plan in enumerate(plans):
        if plan.cycles <= HOPELESS * plans[0].cycles:
            with forced_plan(index):
                result = bench.measure(contenders.our_operators(layout), dtype, layout, name, True)
            print(f"  {report.microseconds(result.seconds):>10}  {plan}", flush=True)
            if result.problem:
                print(f"    ! ours: {result.problem}", flush=True)
            yield record(plan, result.seconds)


def fits(layer: Layer, memory: int) -> bool:
    elements = math.prod(layer.shape) + math.prod(layer.output_shape)
    return BYTES_PER_ELEMENT * elements < memory


def run(
    layers: Sequence[Layer], settings: Settings, minutes: float | None, json_path: Path | None
) -> bool:
    gpu = torch.cuda.get_device_properties(settings.device)
    calls: list[dict[str, Any]] = []
    document = {
        "source": f"Measured on {machine.describe(settings.device)}",
        "capability": 10 * gpu.major + gpu.minor,
        "cycles_per_second": 1e3 * gpu.clock_rate,
        "calls": calls,
    }
    print(
        f"{document['source']}: microseconds of graph replay on a cold L2, the chosen plan first."
    )
    layers = [layer for layer in layers if fits(layer, torch.cuda.mem_get_info()[0])]
    # Shuffled, so that a run that is cut short has met every kind.
    for place, layer in report.with_progress(random.Random(0).sample(layers, len(layers)), minutes):
        bench = Bench(layer, settings)
        for key in itertools.product(settings.dtypes, settings.layouts, settings.passes):
            print(f"{place} {layer.label}, {' '.join(key)}", flush=True)
            plans = list(measure_plans(bench, *key))
            calls.append({"layer": layer.spec, "call": " ".join(key), "plans": plans})
        document["terms"] = list(bench.plans(*key)[0].launches[0].counts)
        del bench
        report.write_json(json_path, document)
    return all(plan["seconds"] for call in calls for plan in call["plans"])
