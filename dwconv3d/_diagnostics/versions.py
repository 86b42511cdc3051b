"""The versions, back ends and devices that a report should name."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import _backends

VERSION = "0.1.0"


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def versions() -> Iterator[tuple[str, str]]:
    cpu = _backends.cpu
    yield "dwconv3d", VERSION
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    available, threads = ", ".join(cpu.available_isas()), torch.get_num_threads()
    yield "CPU", f"{processor_name()}: {cpu.isa()} in use, of {available}; threads: {threads}"
    if _backends.cuda is None:
        yield "CUDA", f"no kernels: {_backends.cuda_absence}"
    else:
        toolkit = _backends.toolkit_version()
        yield "CUDA", f"built by toolkit {toolkit} for {_backends.built_architectures()}"
    if torch.cuda.device_count() == 0:
        yield "GPU", "none visible"
    elif not torch.cuda.is_available():
        yield "GPU", "visible, but torch cannot use it; is the driver too old for this torch?"
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        state = _backends.cuda_obstacle(index) or "runs our kernels"
        yield f"cuda:{index}", f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}: {state}"
