"""The clock of `compare` and of the benchmarks."""

import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

CUDA_BATCH = 20  # Eager calls between two synchronisations.


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_each(work: Work, device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def wall_seconds(work: Work, device: torch.device, budget: float) -> float:
    """The median time of an eager call that has run before. A slow one gets fewer samples."""
    calls = CUDA_BATCH if device.type == "cuda" else 1
    samples: list[float] = []
    while calls * sum(samples) < (budget if len(samples) >= 5 else 4 * budget):
        samples.append(seconds_each(work, device, calls))
    return statistics.median_low(samples)
