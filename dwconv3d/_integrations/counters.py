"""Gives our classes and operators the entries that PyTorch's have in FLOP counters' tables.

Counters that patch `torch.nn.functional` instead, as DeepSpeed and calflops do, need nothing here.
"""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from .._causal import CausalDepthwiseConv3d
from .._modules import DepthwiseConv3d, DepthwiseConvTranspose3d
from .._operators import ops
from .import_hooks import when_imported

Table = dict[Any, Any]


def _in_ncdhw(
    hook: Callable[..., Any], layer: Any, inputs: Sequence[Tensor], output: Tensor
) -> Any:
    if isinstance(layer, CausalDepthwiseConv3d):
        output = output[0]
    if layer.data_format == "NDHWC":
        inputs, output = (inputs[0].movedim(-1, -4), *inputs[1:]), output.movedim(-1, -4)
    return hook(layer, inputs, output)


def _add_classes(table: Table) -> None:
    for ours, pytorch in (
        (DepthwiseConv3d, nn.Conv3d),
        (CausalDepthwiseConv3d, nn.Conv3d),
        (DepthwiseConvTranspose3d, nn.ConvTranspose3d),
    ):
        if pytorch in table:
            hook = table[pytorch]
            table[ours] = update_wrapper(partial(_in_ncdhw, hook), hook)


def _add_operator(table: Table) -> None:
    """Our operators and PyTorch's start with the same seven arguments."""
    count = table[torch.ops.aten.convolution]
    for operator in ops.CONVS:
        table[operator.overloadpacket] = lambda inputs, outputs: count((*inputs[:7], 0, 0), outputs)


def _traced_macs(inputs: Sequence[Any], outputs: Sequence[Any]) -> Counter[str]:
    x, weight, y = (value.type().sizes() for value in (inputs[0], inputs[1], outputs[0]))
    coarse = x if inputs[8].toIValue() else y
    channels = coarse[-1 if inputs[9].toIValue() == "NDHWC" else -4]
    return Counter(conv=math.prod(coarse) // channels * math.prod(weight))


def _add_traced_macs(table: Table) -> None:
    table["dwconv3d::layer"] = _traced_macs


def _add_traced_outputs(table: Table) -> None:
    table["dwconv3d::layer"] = table["aten::_convolution"]


_TABLES = (
    ("thop.profile", "register_hooks", _add_classes),
    ("ptflops.pytorch_ops", "MODULES_MAPPING", _add_classes),
    ("torch_pruning.utils.op_counter", "MODULES_MAPPING", _add_classes),
    ("ptflops.aten_ops", "ATEN_OPS_MAPPING", _add_operator),
    ("fvcore.nn.flop_count", "_DEFAULT_SUPPORTED_OPS", _add_traced_macs),
    ("fvcore.nn.activation_count", "_DEFAULT_SUPPORTED_OPS", _add_traced_outputs),
    ("mmengine.analysis.complexity_analysis", "_DEFAULT_SUPPORTED_FLOP_OPS", _add_traced_macs),
    ("mmengine.analysis.complexity_analysis", "_DEFAULT_SUPPORTED_ACT_OPS", _add_traced_outputs),
)


def _extend(module: str, name: str, add: Callable[[Table], None]) -> None:
    # It runs inside somebody else's import, which must go on whatever they have changed.
    try:
        add(getattr(sys.modules[module], name))
    except (AttributeError, KeyError) as error:
        warnings.warn(
            f"dwconv3d: {module} will not count converted layers ({error!r}); "
            "call dwconv3d.revert(model) before you count",
            stacklevel=1,
        )


def register() -> None:
    for row in _TABLES:
        when_imported(row[0], partial(_extend, *row))
