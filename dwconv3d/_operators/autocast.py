"""Autocast: activations take the region's dtype, and float32 parameters stay as they are.

The kernels round float32 parameters on load, so y is what a cast would give, while the parameters'
gradients come straight from the float32 sums.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import internals, ops


def dtype_for(input: Tensor) -> torch.dtype | None:
    """The dtype of the autocast region around a call on `input`, if there is one."""
    if internals.any_autocast_enabled():
        device = "cuda" if input.is_cuda else "cpu"
        if torch.is_autocast_enabled(device) and not input.is_meta:
            return torch.get_autocast_dtype(device)
    return None


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype is not dtype and _is_eligible(tensor) else tensor


def needs_copy(weight: Tensor, dtype: torch.dtype, parameter_dtype: torch.dtype, dx: bool) -> bool:
    """PyTorch's cast is a copy, so its dx is that of the forward pass's weight, whatever an
    optimiser has done to the parameter since."""
    return dx and weight.dtype is parameter_dtype and parameter_dtype is not dtype


def cast_operands(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    # The operator wants one dtype for both parameters, and widening either is exact.
    wide = weight.dtype is torch.float32 or (bias is not None and bias.dtype is torch.float32)
    parameter_dtype = torch.float32 if wide else dtype
    bias = None if bias is None else cast(bias, parameter_dtype)
    input = cast(input, dtype)
    has_dx = input.requires_grad or (state is not None and state.requires_grad)
    if needs_copy(weight, dtype, parameter_dtype, has_dx and torch.is_grad_enabled()):
        weight = weight.clone()
    return input, cast(weight, parameter_dtype), bias


@internals.left_uncompiled
def _kernel(
    device: str, input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    with internals.below_autocast():
        dtype = torch.get_autocast_dtype(device)
        state = options[6] if ops.is_padded(options) else None
        operands = cast_operands(input, weight, bias, dtype, state)
        if state is not None:
            options = (*options[:6], cast(state, dtype))
        return ops.any_conv(*operands, *options)


# For graphs that hold the operator itself.
for _operator in ops.CONVS:
    ops.library.impl(_operator, partial(_kernel, "cpu"), "AutocastCPU")
    ops.library.impl(_operator, partial(_kernel, "cuda"), "AutocastCUDA")
