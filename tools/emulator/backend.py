"""Sends the two operators, called on CPU tensors, to the CUDA kernels on the emulated GPU."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dwconv3d._operators import ops
from tools.emulator import library


def _dense(tensor: Tensor | None, channels_last: bool = False) -> Tensor | None:
    """As the binding does: the tensor itself, at whatever address, or else one copy."""
    if tensor is None:
        return None
    return tensor.contiguous(
        memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format
    )


def _meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _poisoned(like: Tensor | None) -> Tensor | None:
    """An element that no kernel writes stays a NaN."""
    if like is None:
        return None
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).fill_(torch.nan)


class _Emulated(TorchDispatchMode):
    def __init__(self, gpu: library.Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.kernels: set[str] = set()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.namespace != "dwconv3d" or args[0].device.type != "cpu":
            return function(*args, **(kwargs or {}))
        # The operator's meta kernel checks the arguments and shapes the results.
        shapes = function(*map(_meta, args))
        if function in ops.CONVS:
            return self._forward(_poisoned(shapes), *args)
        return self._backward(list(map(_poisoned, shapes)), *args)

    def _run(self, fields: Sequence[int], *tensors: Tensor | None) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        self.kernels.update(library.run(fields, addresses, self.gpu))

    def _forward(
        self, y: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        geometry, state = options[:6], options[6] if len(options) > 6 else None
        if x.shape[0] > 0:
            fields = library.raw_fields(
                x.shape, weight.shape, geometry, x.dtype, weight.dtype, None, state is not None
            )
            self._run(
                fields,
                _dense(x, geometry[4]),
                _dense(weight),
                _dense(bias),
                y,
                _dense(state, geometry[4]),
            )
        return y

    def _backward(self, gradients: Sequence[Any], *arguments: Any) -> tuple[Any, ...]:
        (dx, dw, db), (dy, x, weight, multiplier, input_size, *rest) = gradients, arguments
        geometry, mask = rest[:-3], rest[-3:]
        if dy.shape[0] == 0 or not any(mask):
            return dx, *(None if gradient is None else gradient.zero_() for gradient in (dw, db))
        shape = (dy.shape[0], dy.shape[1] // multiplier, *input_size)
        fields = library.raw_fields(shape, weight.shape, geometry, dy.dtype, weight.dtype, mask)
        dense_dw = _dense(dw)
        x = _dense(x, geometry[4]) if mask[1] else None
        weight = _dense(weight) if mask[0] else None
        self._run(fields, _dense(dy, geometry[4]), x, weight, dx, dense_dw, db)
        if dense_dw is not dw:
            dw.copy_(dense_dw)
        return dx, dw, db


@contextlib.contextmanager
def emulated(gpu: library.Gpu = library.H100) -> Iterator[set[str]]:
    """Yields the set of kernel symbols that have run inside it."""
    with _Emulated(gpu) as mode:
        yield mode.kernels
