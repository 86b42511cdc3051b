"""The machine under a run: its description, its allocator and its measured ceilings."""

import ctypes
import functools
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.operands import DTYPES
from benchmarks.timing import graph_seconds
from dwconv3d import _cpu
from dwconv3d._diagnostics.timing import Work, wall_seconds
from dwconv3d._diagnostics.versions import processor_name
from tools.layers import Layer

LAUNCH_SECONDS = 4e-6
# Options of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4

# Eight independent chains keep the FMA pipes full.
CHAIN_STEPS = 2048
FMA_CHAINS = f"""
template <typename T> T fma_chains(T x) {{
  T chains[8];
  for (int j = 0; j < 8; ++j) chains[j] = x + T(j);
  #pragma unroll 32
  for (int i = 0; i < {CHAIN_STEPS}; ++i) {{
    for (int j = 0; j < 8; ++j) chains[j] = chains[j] * x + T(1);
  }}
  T sum = T(0);
  for (int j = 0; j < 8; ++j) sum += chains[j];
  return sum;
}}"""


def set_allocator(options: dict[int, int]) -> None:
    """Does nothing without glibc."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in options.items():
            mallopt(option, value)


def keep_freed_memory() -> None:
    """Else page faults, which depend on what ran before, are charged to whoever allocates next."""
    set_allocator({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})


def unbind_thread() -> None:
    """Under OMP_PROC_BIND, a new thread inherits a single core."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


def describe(device: torch.device) -> str:
    software = f"torch {torch.__version__}"
    if device.type == "cuda":
        cudnn = torch.backends.cudnn.version()
        return f"{torch.cuda.get_device_name()}, {software}, cuDNN {cudnn}"
    return f"{processor_name()}, {torch.get_num_threads()} threads, {_cpu.isa()}, {software}"


def _best_seconds(work: Work, device: torch.device) -> float:
    work()
    if device.type == "cuda":
        return graph_seconds(work, 0.1)
    return min(wall_seconds(work, device, 0.01) for _ in range(3))


@functools.cache
def bandwidth(device: torch.device, working_set: int = 1 << 29) -> float:
    """Bytes read plus bytes written a second, by a copy over `working_set` bytes."""
    source = torch.rand(working_set // 8, device=device)
    target = torch.empty_like(source)
    # The first is the system's memcpy and the second a kernel; either may be the faster.
    copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return working_set / min(_best_seconds(copy, device) for copy in copies)


def _cuda_probe_rate(device: torch.device) -> float:
    x = torch.rand(1 << 24, device=device)
    chains = torch.cuda.jiterator._create_jit_fn(FMA_CHAINS)
    return x.numel() * 8 * CHAIN_STEPS / _best_seconds(lambda: chains(x), device)


def _cpu_probe_rate() -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_probe.cpp"), Path(folder, "probe.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        probe = ctypes.CDLL(str(library)).fma_probe
    probe.restype = ctypes.c_int64

    def one_thread(_: int) -> int:
        unbind_thread()
        return int(probe(ctypes.c_int64(20_000_000), ctypes.byref(ctypes.c_float(0.5))))

    threads, rates = torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            done = sum(pool.map(one_thread, range(threads)))
            rates.append(done / (time.perf_counter() - start))
    return max(rates)


@functools.cache
def fma_rate(device: torch.device) -> float:
    """Float32 FMAs a second, by a loop of nothing else. A matrix product is well below that."""
    try:
        probed = _cuda_probe_rate(device) if device.type == "cuda" else _cpu_probe_rate()
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        print(f"The FMA ceiling is only a matrix product's, as the probe did not build: {error}")
        probed = 0.0
    n = 8192 if device.type == "cuda" else 1024
    a, b, out = torch.randn(3, n, n, device=device)
    return max(probed, n**3 / _best_seconds(lambda: torch.mm(a, b, out=out), device))


def floor_seconds(layer: Layer, pass_name: str, dtype: str, device: torch.device) -> float:
    """The larger of compulsory bytes over bandwidth and FMAs over peak, plus a GPU's launches."""
    traffic = layer.compulsory_bytes(pass_name, DTYPES[dtype].itemsize)
    # float64 runs at half the rate at best.
    arithmetic = layer.pass_macs(pass_name) / fma_rate(device) * (2 if dtype == "float64" else 1)
    if device.type == "cuda":
        return max(traffic / bandwidth(device), arithmetic) + LAUNCH_SECONDS
    # Repeated CPU calls find their operands in cache, so the copy gets a working set like theirs.
    working_set = 1 << min(29, max(20, int(math.log2(traffic))))
    return max(traffic / bandwidth(device, working_set), arithmetic)
