"""The emulator's C library: plans, runs and access counts for a call."""

import ctypes
import dataclasses
import functools
import json
import re
import subprocess
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dwconv3d._operators.geometry import Ints
from dwconv3d._operators.plans import Plan
from tools.cmake import built
from tools.layers import Layer, Mask

ARCHITECTURES = (70, 75, 80, 86, 89, 90, 100, 120)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A small `sms` makes the planner pick, for small tensors, the large blocks of real layers."""

    architecture: int = 90
    sms: int = 0  # 0 keeps the nominal card's
    plan: int = -1  # -1 leaves it to the planner
    last_blocks: int = 0  # 0 runs whole grids
    index: int = 0  # a new one has not been probed yet
    mma_fault: int = 0  # MmaFault of machine.h
    capturing: bool = False
    finite: bool = False  # the data, so that a kernel that finds a NaN has read unwritten memory


H100 = Gpu()


def call_fields(
    layer: Layer,
    dtype: torch.dtype,
    channels_last: bool,
    mask: Mask = None,
    parameter_dtype: torch.dtype | None = None,
) -> Ints:
    """The fields of call.h. No mask means the forward pass."""
    call = layer.shape, layer.weight_shape, layer.geometry(channels_last)
    return raw_fields(
        *call, dtype, parameter_dtype or dtype, mask, layer.has_state and mask is None
    )


def raw_fields(
    input_shape: Ints,
    weight_shape: Ints,
    geometry: Sequence[Any],
    dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    mask: Sequence[bool] | None,
    has_state: bool = False,
) -> Ints:
    stride, padding, dilation, transposed, channels_last, *padded = geometry
    codes = padded[0] if padded else (0, 0, 0)
    bits = -1 if mask is None else mask[0] + 2 * mask[1] + 4 * mask[2]
    flags = (
        transposed,
        channels_last,
        *codes,
        has_state,
        *map(_DTYPES.index, (dtype, parameter_dtype)),
        bits,
    )
    return [int(n) for n in (*input_shape, *weight_shape, *stride, *padding, *dilation, *flags)]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(built("libemulator.so")))


def _ask(name: str, *arguments: Any) -> Any:
    function = getattr(_library(), f"emulator_{name}")
    function.restype = ctypes.c_char_p
    text = function(*arguments).decode()
    if text.startswith("!"):
        raise RuntimeError(text[1:])
    return json.loads(text)


def _ask_about(gpu: Gpu, name: str, fields: Ints, *arguments: Any) -> Any:
    with _LOCK:
        facts(gpu)
        return _ask(name, (ctypes.c_int64 * len(fields))(*fields), *arguments)


def facts(gpu: Gpu) -> dict[str, int]:
    return _ask("configure", *dataclasses.astuple(gpu))


def plans(fields: Ints, gpu: Gpu = H100, alignment: int = 16) -> list[Plan]:
    return [Plan.of(plan) for plan in _ask_about(gpu, "plans", fields, alignment)]


def run(fields: Ints, addresses: Sequence[int | None], gpu: Gpu = H100) -> list[str]:
    """Returns the symbols of the kernels that ran."""
    symbols, texts = _ask_about(gpu, "run", fields, (ctypes.c_void_p * len(addresses))(*addresses))
    for text in texts:
        warnings.warn(text, stacklevel=2)
    return symbols


def sectors(fields: Ints, blocks: int, gpu: Gpu = H100) -> int:
    """Of 32 bytes, that the warps of the chosen plan request; from a sample of its blocks."""
    return sum(_ask_about(gpu, "count", fields, blocks))


def kernel_names(symbols: Iterable[str]) -> list[str]:
    """Such as "march<0, 1, float>"; the same for the host's symbols and the GPU's."""
    text = subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True)
    text = text.replace("dwconv3d::cuda::", "")
    return [re.sub(r"^void |\(.*", "", line) for line in text.splitlines()]


def compiled_kernels() -> set[str]:
    """Every kernel in the library: what takes a struct of parameters by value and is a template."""
    listing = subprocess.check_output(["nm", "-D", built("libemulator.so")], text=True)
    text = subprocess.check_output(["c++filt"], input=listing, text=True)
    return set(re.findall(r"void (\w+<.*>)\(\w+Params,", text.replace("dwconv3d::cuda::", "")))
