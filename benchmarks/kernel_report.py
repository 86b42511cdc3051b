"""Static analysis of the CUDA kernels on the core layers, for an H100. Nothing here is timed.

docs/static-analysis.md says how each figure is found, and what they cannot show.
"""

import argparse
import importlib.util
import itertools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.kernel_figures import SMS, Call, Launch, launches_of
from tools import machine_code
from tools.layers import load_layers, parse_layer

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
PASSES = ("forward", "backward")
MISS = " **!**"

Analysis = dict[Call, list[Launch]]


def cell(text: str, meets_target: bool) -> str:
    return text if meets_target else text + MISS


def ffma_cell(call: Call, launch: Launch) -> str:
    taps = math.prod(call.layer.kernel)
    if not (launch.aligned and taps >= 27 and set(call.layer.stride) == {1}):
        return ""
    return cell(f"{launch.ffma_share:.0%}", launch.ffma_share >= (0.8 if taps >= 125 else 0.7))


def fma_rows(call: Call, launches: list[Launch]) -> Iterator[list[str]]:
    """One row for each launch; figures of the whole pass stand in the first."""
    sectors = sum(launch.counts["sectors"] for launch in launches) / call.compulsory_sectors
    for launch in launches:
        first, plan = launch is launches[0], launch.plan.figures
        sums_only_bias = launch.plan.results == ["db"]
        streams = call.memory_bound and not sums_only_bias
        local = launch.resources.local_bytes if launch.resources else 0
        yield [
            f"{'NDHWC' if call.channels_last else 'NCDHW'} {NAMES[call.dtype]}" if first else "",
            launch.plan.text,
            cell(str(local), local == 0),
            ffma_cell(call, launch),
            cell(f"{plan['useful_share']:.0%}", plan["useful_share"] >= 0.7 or sums_only_bias),
            cell(f"{sectors:.2f}", sectors <= 1.6) if first and call.memory_bound else "",
            cell(f"{launch.conflicts:.2f}", launch.conflicts <= 1.3),
            cell(f"{plan['bytes_in_flight'] / 1024:.0f}", plan["bytes_in_flight"] >= 16384)
            if streams
            else "",
            cell(f"{launch.waves:.2f}", plan["blocks"] >= SMS and not 1 < launch.waves < 1.5),
        ]


def tensor_row(call: Call, launches: list[Launch]) -> list[str]:
    loads = sum(launch.counts["matrix_wavefronts"] for launch in launches) / max(
        sum(launch.counts["ideal_matrix_wavefronts"] for launch in launches), 1
    )
    local = sum(launch.resources.local_bytes for launch in launches if launch.resources)
    return [
        f"{call.layer.spec}, {NAMES[call.dtype]}",
        " + ".join(launch.plan.text for launch in launches),
        cell(str(local), local == 0),
        cell(f"{loads:.2f}", loads == 1),
        " + ".join(f"{launch.plan.figures['useful_share']:.0%}" for launch in launches),
    ]


def table(header: str, rows: list[list[str]]) -> str:
    names = header.split(", ")
    return "\n".join("| " + " | ".join(row) + " |" for row in [names, ["---"] * len(names), *rows])


def analyse(calls: list[Call], tensor_cores: bool) -> Analysis:
    os.environ["DWCONV3D_TENSOR_CORES"] = str(int(tensor_cores))
    with ProcessPoolExecutor() as pool:
        return dict(zip(calls, pool.map(launches_of, calls), strict=True))


def attach_machine_code(launches: list[Launch]) -> dict[str, machine_code.Resources]:
    module = importlib.util.find_spec("dwconv3d._cuda")
    resources = machine_code.resources(Path(module.origin), 90) if module and module.origin else {}
    if not (module and module.origin and resources):
        raise SystemExit("the report reads sm_90 code: run TORCH_CUDA_ARCH_LIST=9.0 make build")
    symbols = {launch.counts["kernel"] for launch in launches}
    loops = machine_code.main_loops(Path(module.origin), 90, symbols)
    for launch in launches:
        launch.resources = resources[launch.counts["kernel"]]
        launch.loop = loops[launch.counts["kernel"]]
    return resources


def suits_tensor_cores(call: Call) -> bool:
    layer = call.layer
    large = layer.kernel in ((5, 5, 5), (7, 7, 7)) and min(layer.size[1:]) >= 28
    return (
        large and set(layer.stride) == {1} and call.dtype.itemsize == 2 and not call.channels_last
    )


def report(calls: list[Call]) -> str:
    fma = analyse(calls, tensor_cores=False)
    tensor = analyse(list(filter(suits_tensor_cores, calls)), tensor_cores=True)
    resources = attach_machine_code([*itertools.chain(*fma.values(), *tensor.values())])

    sections = []
    header = "Call, Plan, Local, FFMA, Useful, Sectors, Conflicts, KB in flight, Waves"
    for layer, group in itertools.groupby(fma, key=lambda call: call.layer):
        rows = [row for call in group for row in fma_rows(call, fma[call])]
        sections += [f"### {layer.label}", table(header, rows)]
    if tensor:
        rows = [tensor_row(*item) for item in tensor.items()]
        sections += ["### Tensor cores", table("Call, Plan, Local, Conflicts, Useful", rows)]
    spilling = sum(kernel.local_bytes > 0 for kernel in resources.values())
    body = "\n\n".join(sections)
    return (
        f"Static analysis for sm_90. {spilling} of {len(resources)} kernels use local memory. "
        f"{body.count(MISS)} figures, marked{MISS}, miss their target.\n\n{body}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only layers whose label holds this text")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--all", action="store_true", help="every layer, not just the core ones")
    parser.add_argument("--shape", type=parse_layer, help='one layer, such as "2x32x16x56x56 k5"')
    options = parser.parse_args()
    listed = [layer for layer in load_layers() if layer.core or options.all]
    layers = [options.shape] if options.shape else [x for x in listed if options.match in x.label]
    if not layers:
        parser.error(f"no layer's label holds {options.match!r}")
    kinds = itertools.product(layers, (False, True), options.dtype, PASSES)
    print(report([Call(layer, name, DTYPES[dtype], last) for layer, last, dtype, name in kinds]))


if __name__ == "__main__":
    main()
