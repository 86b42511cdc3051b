"""The versions, back ends and devices that a report should name."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from .._operators import backends

VERSION = "0.2.0"


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def _code_for(index: int) -> str:
    """By the build's list alone: loading the kernels would take memory on every GPU."""
    if backends.cuda is None:
        return "no kernels"
    major, minor = torch.cuda.get_device_capability(index)
    older = [built for built in backends.cuda.architectures() if built <= 10 * major + minor]
    if any(built // 10 == major for built in older):
        return "the build has its machine code"
    hope = "runs only if the driver can compile its PTX" if older else "has no code for it"
    return f"the build {hope}; {backends.rebuild_advice(index)}"


def versions() -> Iterator[tuple[str, str]]:
    """It opens no CUDA context."""
    cpu = backends.cpu
    yield "dwconv3d", VERSION
    yield "libraries", f"in {Path(str(cpu.__file__)).parent}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    available, threads = ", ".join(cpu.available_isas()), torch.get_num_threads()
    yield "CPU", f"{processor_name()}: {cpu.isa()} in use, of {available}; threads: {threads}"
    if backends.eager is None:
        yield "eager", "runs through Python; for less overhead, reinstall under this torch"
    else:
        yield "eager", "runs without Python"
    if backends.cuda is None:
        yield "CUDA", f"no kernels: {backends.cuda_absence}"
    else:
        toolkit = backends.toolkit_version()
        yield "CUDA", f"built by toolkit {toolkit} for {backends.built_architectures()}"
    if torch.cuda.device_count() == 0:
        yield "GPU", "none visible"
    elif not torch.cuda.is_available():
        yield "GPU", "visible, but torch cannot use it; is the driver too old for this torch?"
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        name = torch.cuda.get_device_name(index)
        yield f"cuda:{index}", f"{name}, sm_{major}{minor}: {_code_for(index)}"
