"""Loads the compiled kernels, and decides which calls go to `torch.nn.functional` instead."""

import functools
import importlib
import json
import os
import re
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import internals, ops, sources
from .library import cpu
from .plans import Plan

_REINSTALL = "pip install --force-reinstall --no-deps --no-build-isolation ."
DTENSOR = "torch.distributed.tensor.DTensor"

# Subclasses whose own handling of operators is known to pass ours through. Any other may give
# convolution a meaning of its own, as tensors sharded in space do, and must meet PyTorch's.
_TRANSPARENT_SUBCLASSES = internals.TRANSPARENT_SUBCLASSES | {
    "torch.nn.parameter.Parameter",
    "torch.nn.parameter.Buffer",
    DTENSOR,
    "monai.data.meta_tensor.MetaTensor",
}
# Those that could not be taught our operators, and why.
broken_subclasses: dict[str, str] = {}


def _load_cuda() -> tuple[ModuleType | None, str]:
    """The CUDA module, or None and the reason."""
    if torch.version.cuda is None:
        return None, "this torch is not a CUDA build"
    try:
        return importlib.import_module("dwconv3d._cuda"), ""
    except ModuleNotFoundError:
        cause = "dwconv3d was built without CUDA"
    except (ImportError, OSError) as error:
        cause = f"dwconv3d's CUDA kernels did not load ({error})"
    fix = f"put nvcc on PATH and run `{_REINSTALL}` in its source folder"
    return None, f"{cause}; {fix}"


def _load_eager() -> ModuleType | None:
    try:
        return importlib.import_module(f"dwconv3d.{sources.eager_name(torch.__version__)}")
    except ImportError:
        return None


eager = _load_eager()
cuda, cuda_absence = _load_cuda()
if cuda is not None:
    # The module has a CUDA runtime of its own, which must not start inside a graph's capture.
    internals.when_cuda_starts(cuda.start_runtime)


@functools.cache
def warn_of_slow_calls() -> None:
    warnings.warn(
        f"dwconv3d was not built for torch {torch.__version__}, so each eager call takes tens of "
        f"microseconds more. To avoid that, upgrade it or run `{_REINSTALL}` in its source folder.",
        stacklevel=2,
    )


def built_architectures() -> str:
    return ", ".join(f"sm_{number}" for number in cuda.architectures()) if cuda else "no GPU"


def toolkit_version() -> str:
    return "{}.{}".format(*divmod(cuda.toolkit_version() // 10, 100)) if cuda else "none"


def rebuild_advice(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"set TORCH_CUDA_ARCH_LIST={major}.{minor} and run `{_REINSTALL}` in its source folder"


def _load_advice(error: str, index: int) -> str:
    """The cause of a CUDA error from loading the kernels, and its fix."""
    major, minor = torch.cuda.get_device_capability(index)
    no_code = (
        f"dwconv3d was built for {built_architectures()} and cuda:{index} is sm_{major}{minor}"
    )
    toolkit = f"CUDA {toolkit_version()}"
    causes = {
        # The last is the answer under lazy loading.
        "NoKernelImageForDevice InvalidDeviceFunction SymbolNotFound": f"{no_code};",
        "InsufficientDriver CallRequiresNewerDriver InvalidKernelImage": (
            f"the NVIDIA driver is too old for {toolkit}, which built dwconv3d; update the driver, "
            "or point CUDA_HOME at a toolkit no newer than `nvidia-smi` shows,"
        ),
        "UnsupportedPtxVersion": (
            f"{no_code}, and the driver is too old to compile the PTX of {toolkit}; update it, or"
        ),
        "InvalidPtx": f"{no_code}, and the driver failed to compile its PTX;",
        "JitCompilerNotFound": f"{no_code}, and the driver's PTX compiler is not installed;",
        "JitCompilationDisabled": f"{no_code}, and CUDA_DISABLE_PTX_JIT is set; unset it, or",
    }
    kind = error.removeprefix("cudaError")
    cause = next((text for kinds, text in causes.items() if kind in kinds.split()), None)
    return f"{cause or f'dwconv3d did not load on cuda:{index};'} {rebuild_advice(index)} ({error})"


# Errors that say nothing of the build: the device is full or busy, or earlier work has stopped it.
_DEVICE_TROUBLE = re.compile(
    "cudaError(MemoryAllocation|DevicesUnavailable|ECCUncorrectable|NvlinkUncorrectable|Assert"
    "|Illegal(Address|Instruction)|MisalignedAddress|Invalid(AddressSpace|Pc)|HardwareStackError"
    "|Launch(Failure|Timeout)|StreamCapture.*)"
)


def cuda_obstacle(index: int) -> str | None:
    """Why CUDA device `index` has no kernels, with the fix. It opens a context there."""
    if cuda is None:
        return cuda_absence
    if not torch.cuda.is_available():  # Fake tensors need no device.
        return None
    if (error := cuda.load_error(index)) is None:
        return None
    if error == "cudaErrorMemoryAllocation":
        raise torch.OutOfMemoryError(f"dwconv3d: CUDA out of memory, loading on cuda:{index}")
    if _DEVICE_TROUBLE.fullmatch(error):
        raise RuntimeError(f"dwconv3d: cuda:{index} cannot load kernels now ({error})")
    return _load_advice(error, index)


def plans(
    device: torch.device,
    dtype: torch.dtype,
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    geometry: Sequence[Any],
    mask: Sequence[bool] | None,
    every: bool = True,
    has_state: bool = False,
) -> list[Plan]:
    """The chosen plan; with `every`, then others that use every kernel that suits the call.

    No mask means the forward pass.
    """
    module = cuda if device.type == "cuda" else cpu
    assert module is not None  # or the call would have fallen back
    padded = (geometry[5], has_state and mask is None) if ops.is_padded(geometry) else ()
    problem = module.Problem(
        input_shape, weight_shape, *geometry[:5], ops.dtype_name(dtype), *padded
    )
    if module is cpu:
        texts = [cpu.plan(problem, mask)]
    else:
        call = problem, mask, device.index if torch.cuda.is_available() else -1
        texts = module.plans(*call) if every else [module.plan(*call)]
    return [Plan.of(json.loads(text)) for text in texts]


def _is_transparent(kind: type) -> bool:
    handlers = {
        f"{base.__module__}.{base.__qualname__}"
        for base in kind.__mro__
        if "__torch_function__" in vars(base) or "__torch_dispatch__" in vars(base)
    }
    for name in handlers & broken_subclasses.keys():
        raise RuntimeError(f"dwconv3d cannot take a {name} here: {broken_subclasses[name]}")
    return handlers <= _TRANSPARENT_SUBCLASSES


# The reasons for a fallback that a reinstall removes.
_repairable: set[str] = set()


@functools.lru_cache(maxsize=256)
def find_obstacle(
    device: torch.device, dtype: torch.dtype, layout: torch.layout, *kinds: type
) -> str | None:
    for kind in kinds:
        if not _is_transparent(kind):
            return f"the tensor subclass {kind.__name__} handles operators itself"
    if layout != torch.strided:
        return f"there is no kernel for the layout {layout}"
    if dtype not in ops.DTYPES:
        return f"there is no kernel for {ops.dtype_name(dtype)}"
    if device.type == "cuda":
        obstacle = cuda_obstacle(device.index or 0)
        if obstacle is not None:
            _repairable.add(obstacle)
        return obstacle
    return None if device.type in ("cpu", "meta") else f"there is no kernel for {device.type}"


@internals.constant_under_compile
def _obstacle(*facts: Any) -> str | None:
    return find_obstacle(*facts)


def fallback_reason(input: Tensor, weight: Tensor, other: Tensor | None) -> str | None:
    """Why a call on these tensors goes to `torch.nn.functional`; None if it runs our kernels."""
    kinds = type(input), type(weight), Tensor if other is None else type(other)
    return _obstacle(input.device, input.dtype, input.layout, *kinds)


_warned: set[str] = set()
# `explain` reports a fallback, so it must get past it.
explaining = ContextVar("explaining", default=False)


def is_repairable(reason: str) -> bool:
    return reason in _repairable


@internals.constant_under_compile
def admit_fallback(reason: str) -> None:
    """Raises under DWCONV3D_STRICT. Otherwise warns, once, of a reason that a reinstall removes."""
    if explaining.get():
        return
    if os.environ.get("DWCONV3D_STRICT", "0") not in ("", "0"):
        raise RuntimeError(
            f"dwconv3d: DWCONV3D_STRICT forbids the fallback to torch.nn.functional: {reason}"
        )
    if is_repairable(reason) and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"Using PyTorch's own convolution, because {reason}", stacklevel=2)
