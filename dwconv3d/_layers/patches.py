"""Tells when a tool has patched the code of PyTorch's layers, which ours must then run too."""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._operators import internals
from .._routing import switch

# The method and function of a plain and of a transposed layer, once they have been seen unpatched.
originals: list[tuple[Any, Any] | None] = [None, None]


def _is_own_method(method: Any) -> bool:
    """A wrapper can copy a function's name and module, but not its globals."""
    return getattr(method, "__globals__", None) is vars(nn.modules.conv)


@internals.constant_under_compile
def is_patched(method: Any, function: Any, transposed: bool) -> bool:
    if _is_own_method(method) and isinstance(function, BuiltinFunctionType):
        originals[transposed] = method, function
        return False
    return True


is_patched(nn.Conv3d._conv_forward, F.conv3d, False)
is_patched(nn.ConvTranspose3d.forward, F.conv_transpose3d, True)


def through(patched: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Runs PyTorch's code with its patches, and our kernels beneath that."""
    if is_dynamo_compiling():
        return patched(*arguments)
    with switch.on_this_thread():
        return patched(*arguments)
