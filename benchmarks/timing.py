"""What a call on a GPU is measured by: graph replay and peak memory."""

import functools
import statistics

import torch
from torch import Tensor

from dwconv3d._diagnostics.timing import Work

MOST_REPLAYS = 50


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _cache_filler() -> Tensor:
    size = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.ones(max(4 * size, 256 << 20) // 4, device="cuda")


def _capture(work: Work, previous: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        if previous is None:
            work()  # Libraries set up their handles and workspaces stream by stream.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # During a capture, cached blocks cannot be given back.
        graph.capture_begin(pool=previous.pool() if previous else None)
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def graph_seconds(work: Work, budget: float) -> float:
    """The median GPU time of a captured call's replay, each on a cold L2."""
    return _replay_seconds(_capture(work, None), budget)


class GraphSeries:
    """A quicker `graph_seconds` for calls that have run before, and can share their memory."""

    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Work, budget: float) -> float:
        self._graph = _capture(work, self._graph)
        return _replay_seconds(self._graph, budget)


def _replay_seconds(graph: torch.cuda.CUDAGraph, budget: float) -> float:
    filler = _cache_filler()

    def replays(count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            # Reading evicts the operands and leaves no dirty lines for the replay to write back.
            # It also keeps the GPU busy while the host queues the replay.
            filler.sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    (first,) = replays(1)  # It also uploads the graph.
    count = min(MOST_REPLAYS, max(3, int(budget / max(first, 1e-6))))
    return statistics.median_low(replays(count))


def cuda_peak_bytes(work: Work) -> int:
    """What a call adds at its peak: results, copies and workspace."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before
