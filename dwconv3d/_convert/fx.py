"""The part of `revert` for graphs: makes PyTorch's calls of those traced from our layers."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .._causal import causal_depthwise_conv3d
from .._functional import convolve
from .._layers.steps import padding_of
from .._operators.arguments import ArgumentError, parse_padding, triple
from .._operators.fallback import pad_order

Calls = dict[fx.Node, dict[str, Any]]  # `convolve` nodes, and their arguments by name


def _holds_operators(module: nn.Module) -> bool:
    if isinstance(module, fx.GraphModule):
        return any(str(node.target).startswith("dwconv3d.") for node in module.graph.nodes)
    return isinstance(module, torch.jit.ScriptModule) and "dwconv3d::" in str(
        getattr(module, "inlined_graph", "")
    )


def graphs_in(model: nn.Module) -> Iterator[tuple[str, fx.GraphModule]]:
    """It warns of graphs that hold our operators themselves."""
    if any(map(_holds_operators, model.modules())):
        warnings.warn(
            "dwconv3d.revert cannot take our operators out of an exported or TorchScript graph. "
            "Make the graph from the unconverted model, and run it under dwconv3d.enable().",
            stacklevel=3,
        )
    for name, module in model.named_modules():
        if isinstance(module, fx.GraphModule):
            yield name, module


def _pytorch_padding(call: dict[str, Any]) -> Any:
    """As PyTorch's function takes it, or None. All six sides, if `F.pad` is to add them."""
    sides = parse_padding(call["padding"])
    if sides is None:
        is_plain = not call["transposed"] and call["padding_mode"] == "zeros"
        return "same" if is_plain and triple("stride", call["stride"], 1) == (1, 1, 1) else None
    if call["padding_mode"] != "zeros":
        return sides
    return sides[0::2] if sides[0::2] == sides[1::2] else None


def pytorch_nodes(name: str, module: fx.GraphModule) -> Calls:
    """Raises if PyTorch cannot express one of the calls."""
    if module.graph.find_nodes(op="call_function", target=causal_depthwise_conv3d):
        raise ArgumentError(
            f"dwconv3d: cannot revert {name or 'the graph'}: PyTorch has no causal layer"
        )
    calls: Calls = {}
    for node in module.graph.find_nodes(op="call_function", target=convolve):
        bound = inspect.signature(convolve).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        calls[node] = call = dict(bound.arguments)
        names = "padding", "stride", "padding_mode", "mode_sides"
        call["padding"] = padding_of(*(call[key] for key in names))
        options = {k: v for k, v in call.items() if k not in ("input", "weight", "bias", "groups")}
        traced: list[fx.Node] = []
        fx.node.map_arg(tuple(options.values()), traced.append)
        if traced or call["output_size"] is not None:
            obstacle = "an output_size, or a geometry that is worked out as it runs"
        elif call["data_format"] != "NCDHW":
            obstacle = f"data_format={call['data_format']!r}"
        elif _pytorch_padding(call) is None:
            obstacle = f"padding={call['padding']!r} with stride={call['stride']}"
        else:
            continue
        place = f"{name}.{node.name}".lstrip(".")
        raise ArgumentError(f"dwconv3d: cannot revert {place}: PyTorch has no form for {obstacle}")
    return calls


def replace_nodes(module: fx.GraphModule, calls: Calls) -> None:
    graph = module.graph
    for node, call in calls.items():
        input, padding, groups = call["input"], _pytorch_padding(call), call["groups"]
        with graph.inserting_before(node):
            if groups is None:
                groups = graph.call_method("size", (input, -4))
            if call["padding_mode"] != "zeros":
                arguments = input, pad_order(padding), call["padding_mode"]
                input, padding = graph.call_function(F.pad, arguments), 0
        operands = input, call["weight"], call["bias"], call["stride"], padding
        node.kwargs = {}
        if call["transposed"]:
            node.target = torch.conv_transpose3d
            node.args = (*operands, call["output_padding"], groups, call["dilation"])
        else:
            node.target, node.args = torch.conv3d, (*operands, call["dilation"], groups)
    if calls:
        module.recompile()
