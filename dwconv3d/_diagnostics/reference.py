"""What results are judged against: PyTorch in float64, and the error bounds."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators import fallback
from .._routing import switch

# On the relative L2 error.
BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}

Results = dict[str, Tensor]  # Some of y, dx, dw and db.


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    previous = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = previous


class Reference:
    """For x, weight, bias and dy, and the operators' geometry; of three channels, or all.

    A state counts only for y, as the backward operator takes none.
    """

    def __init__(
        self,
        operands: Sequence[Any],
        geometry: Sequence[Any],
        whole: bool,
        state: Tensor | None = None,
    ) -> None:
        self._count = operands[0].shape[1]
        last = self._count - 1
        self._channels = slice(None) if whole else sorted({0, last // 2, last})
        x, weight, bias, dy = (
            None if tensor is None else self._pick(tensor, axis)
            for tensor, axis in zip(operands, (1, 0, 0, 1), strict=True)
        )
        assert x is not None and weight is not None and dy is not None
        options: tuple[Any, ...] = *geometry[:4], *geometry[5:]
        with switch.forced(False), without_cudnn(), torch.enable_grad():
            leaves = x.requires_grad_(), weight.requires_grad_()
            y = fallback.conv(*leaves, bias, x.shape[1], *options)
            dx, dw = torch.autograd.grad(y, leaves, dy)
            if state is not None:
                options += (self._pick(state, 1),)
                y = fallback.conv(x, weight, bias, x.shape[1], *options)
        self.expected = {"y": y.detach(), "dx": dx, "dw": dw, "db": dy.sum((0, 2, 3, 4))}

    def _pick(self, tensor: Tensor, axis: int) -> Tensor:
        by_channel = tensor.detach().unflatten(axis, (self._count, -1))
        picked = by_channel[:, self._channels] if axis else by_channel[self._channels]
        return picked.flatten(axis, axis + 1).double().contiguous()

    def error(self, results: Results) -> tuple[float, str]:
        """The largest relative L2 error, and the result that has it."""
        errors = []
        for name, actual in results.items():
            expected = self.expected[name]
            picked = self._pick(actual, 1 if name in ("y", "dx") else 0)
            error = float((picked - expected).norm() / expected.norm().clamp_min(1e-300))
            finite = math.isfinite(error) and all(map(math.isfinite, actual.detach().aminmax()))
            errors.append((error if finite else math.inf, name))
        return max(errors)
