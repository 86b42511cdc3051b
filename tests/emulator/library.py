"""The emulator's C library: plans, runs and access counts for a call."""

import ctypes
import dataclasses
import functools
import json
import re
import subprocess
import threading
import warnings

import torch

from tests.emulator.build import built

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


H100 = Gpu()


def call_fields(layer, dtype, channels_last, mask=None, parameter_dtype=None):
    """The fields of call.h, for a test case or a benchmark layer. `mask` None is the forward."""
    shape = layer.shape if hasattr(layer, "shape") else layer.input_shape
    geometry = (*layer.operator_geometry, channels_last)
    return raw_fields(shape, layer.weight_shape, geometry, dtype, parameter_dtype or dtype, mask)


def raw_fields(input_shape, weight_shape, geometry, dtype, parameter_dtype, mask):
    stride, padding, dilation, transposed, channels_last = geometry
    bits = -1 if mask is None else mask[0] + 2 * mask[1] + 4 * mask[2]
    flags = (transposed, channels_last, _DTYPES.index(dtype), _DTYPES.index(parameter_dtype), bits)
    return [int(n) for n in (*input_shape, *weight_shape, *stride, *padding, *dilation, *flags)]


@functools.cache
def _library():
    return ctypes.CDLL(built("libemulator.so"))


def _ask(name, *arguments):
    function = getattr(_library(), f"emulator_{name}")
    function.restype = ctypes.c_char_p
    text = function(*arguments).decode()
    if text.startswith("!"):
        raise RuntimeError(text[1:])
    return json.loads(text)


def _ask_about(gpu, name, fields, *arguments):
    with _LOCK:
        facts(gpu)
        return _ask(name, (ctypes.c_int64 * len(fields))(*fields), *arguments)


def facts(gpu):
    return _ask("configure", *dataclasses.astuple(gpu))


def plans(fields, gpu=H100, alignment=16):
    return _ask_about(gpu, "plans", fields, alignment)


def run(fields, addresses, gpu=H100):
    """Returns the symbols of the kernels that ran."""
    symbols, texts = _ask_about(gpu, "run", fields, (ctypes.c_void_p * len(addresses))(*addresses))
    for text in texts:
        warnings.warn(text, stacklevel=2)
    return symbols


def count(fields, blocks, gpu=H100):
    """Memory accesses of each launch of the chosen plan, from a sample of its blocks."""
    return _ask_about(gpu, "count", fields, blocks)


def kernel_names(symbols):
    """Such as "march<0, 1, float>"; the same for the host's symbols and the GPU's."""
    text = subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True)
    text = text.replace("dwconv3d::cuda::", "")
    return [re.sub(r"^void |\(.*", "", line) for line in text.splitlines()]


def compiled_kernels():
    """Every kernel in the library: what takes a struct of parameters by value and is a template."""
    listing = subprocess.check_output(["nm", "-D", built("libemulator.so")], text=True)
    text = subprocess.check_output(["c++filt"], input=listing, text=True)
    return set(re.findall(r"void (\w+<.*>)\(\w+Params,", text.replace("dwconv3d::cuda::", "")))
