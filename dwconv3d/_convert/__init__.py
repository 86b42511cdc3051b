"""Switches a model's depthwise layers to our classes and back, by changing only their class."""

import functools
import inspect
import warnings
from collections.abc import Iterator
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from .._modules import DepthwiseConv3d, DepthwiseConvTranspose3d
from .._operators.arguments import ArgumentError, has_pairs, transposed_padding
from .fx import graphs_in, pytorch_nodes, replace_nodes

Model = TypeVar("Model", bound=nn.Module)
Layer = nn.Conv3d | nn.ConvTranspose3d

OURS = (DepthwiseConv3d, DepthwiseConvTranspose3d)
_OURS_FOR: dict[type, type] = {
    nn.Conv3d: DepthwiseConv3d,
    nn.ConvTranspose3d: DepthwiseConvTranspose3d,
}
_PYTORCH_FOR = {ours: pytorch for pytorch, ours in _OURS_FOR.items()}
_COMPUTING_METHODS = ("forward", "_conv_forward", "_output_padding")


def _pytorch_class(kind: type) -> type:
    return nn.Conv3d if issubclass(kind, nn.Conv3d) else nn.ConvTranspose3d


def _blank(original: type) -> Any:
    return object.__new__(_converted_class(original))


@functools.cache
def _converted_class(original: type) -> type:
    """Our class for one of PyTorch's. A user's subclass keeps its methods, above ours."""
    if original in _OURS_FOR:
        return _OURS_FOR[original]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a made class by name.
        if type(self) is not made:
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return _blank, (original,), *object.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {"__module__": __name__, "__reduce_ex__": reduce, "_dwconv3d_original": original}
    made = type(
        f"Depthwise{original.__name__}", (original, _OURS_FOR[_pytorch_class(original)]), members
    )
    return made


def _original_class(kind: type) -> type | None:
    return _PYTORCH_FOR.get(kind) or vars(kind).get("_dwconv3d_original")


def _set_class(layer: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(layer):
        # Its properties live in a class made for it, which its deep copies share.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    before, layer.__class__ = type(layer), kind
    # A wrapper, such as Accelerate's, keeps the forward that it wraps as a bound method.
    for name, value in list(vars(layer).items()):
        if isinstance(value, MethodType) and value.__self__ is layer:
            for method in _COMPUTING_METHODS:
                if value.__func__ is getattr(before, method, None):
                    vars(layer)[name] = MethodType(getattr(kind, method), layer)


def _plain_weight(layer: Layer) -> Tensor | None:
    """Reading a parametrized weight could change it, as spectral norm does."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return None if weight is None or is_lazy(weight) or weight.dim() != 5 else weight


def _weights_channels(layer: Layer) -> int | None:
    if (weight := _plain_weight(layer)) is None:
        return None
    return weight.shape[0] if layer.transposed else weight.shape[1] * layer.groups


def input_channels(layer: Layer) -> int:
    """A lazy layer that got its weight from a state dict never learns its `in_channels`."""
    return layer.in_channels or _weights_channels(layer) or 0


def _may_be_depthwise(layer: Layer) -> bool:
    """By its attributes or by its weight, which need not agree."""
    channels = input_channels(layer)
    return layer.groups > 1 and (
        channels == 0 or layer.groups in (channels, _weights_channels(layer))
    )


def _ends_in_parent(method: Any) -> bool:
    """Whether a `forward` calls `super().forward`, as mmcv's does."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and {"super", "forward"} <= set(code.co_names)


def own_methods(layer: Layer) -> Iterator[tuple[str, Any]]:
    """Those by which it may compute otherwise than the class that it derives from, with names."""
    kinds = type(layer).__mro__
    subclasses = [
        kind for kind in kinds[: kinds.index(_pytorch_class(type(layer)))] if kind not in OURS
    ]
    for name in _COMPUTING_METHODS:
        yield from (
            (name, vars(owner)[name]) for owner in (layer, *subclasses) if name in vars(owner)
        )


def _own_method(layer: Layer) -> str | None:
    """One that would keep the layer from reaching our kernels."""
    for name, method in own_methods(layer):
        if name in vars(layer) or name != "forward" or not _ends_in_parent(method):
            return name
    return None


def _stale_attribute(layer: Layer) -> str | None:
    """One that no longer describes the layer, as after surgery, which PyTorch reads otherwise."""
    if (weight := _plain_weight(layer)) is not None:
        if _weights_channels(layer) != input_channels(layer):
            return "in_channels"
        if layer.transposed and tuple(layer.kernel_size) != weight.shape[2:]:
            return "kernel_size"
    if layer.padding_mode != "zeros" and not layer.transposed:
        sides = getattr(layer, "_reversed_padding_repeated_twice", ())
        if len(sides) != 6 or min(sides) < 0:
            return "padding"
    return None


def skip_reason(layer: Layer) -> str | None:
    """Why `convert` leaves a layer of PyTorch's as it is."""
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy, and has not run yet"
    if layer.groups != (channels := input_channels(layer)) and not _may_be_depthwise(layer):
        return f"it is not depthwise: {channels} input channels, groups={layer.groups}"
    if layer.groups == 1:
        return "it has one input channel, which makes it a dense convolution"
    if (name := _own_method(layer)) is not None:
        return f"it has a {name} of its own"
    if getattr(layer, "data_format", "NCDHW") != "NCDHW":
        return "it has a data_format attribute of its own"
    if layer.groups != channels:
        return "its in_channels does not describe what it computes"
    if (name := _stale_attribute(layer)) is not None:
        return f"its {name} does not describe what it computes"
    return None


def _require_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"dwconv3d: {name} must be a torch.nn.Module, got {type(value).__name__}")


def convert(model: Model) -> Model:
    """Switches every depthwise `nn.Conv3d` and `nn.ConvTranspose3d` in `model` to ours, in place.

    Only a layer's class changes, so its parameters, hooks, attributes and parametrizations stay.
    It warns of depthwise layers that it leaves, and `explain` says why of each.
    """
    _require_module("model", model)
    chosen, left = [], []
    for name, layer in model.named_modules():
        if not isinstance(layer, Layer) or isinstance(layer, OURS):
            continue
        if (reason := skip_reason(layer)) is None:
            chosen.append(layer)
        elif _may_be_depthwise(layer):
            left.append(f"{name or 'the layer'}, because {reason}")
    if left:
        warnings.warn(
            f"dwconv3d.convert left {len(left)} of {len(left) + len(chosen)} depthwise layers as "
            f"they were, such as {left[0]}. dwconv3d.enable() reaches them without converting.",
            stacklevel=2,
        )
    for layer in chosen:
        _set_class(layer, _converted_class(parametrize.type_before_parametrizations(layer)))
    return model


def _pytorch_padding(layer: DepthwiseConv3d | DepthwiseConvTranspose3d) -> Any:
    """The layer's padding as PyTorch's class takes it, or None if that cannot express it."""
    padding = layer.padding
    if not isinstance(padding, str):
        return None if has_pairs(padding) else padding
    if padding == "same" and any(step != 1 for step in layer.stride):
        return None
    if not layer.transposed:
        return padding
    crop = transposed_padding(None, 0, layer.kernel_size, layer.stride, layer.dilation)
    return crop[0::2] if crop[0::2] == crop[1::2] else None


def revert(model: Model) -> Model:
    """Gives each of our layers in `model` PyTorch's class, in place, and FX graphs its calls.

    Raises, before it changes anything, if PyTorch cannot express one of them.
    """
    _require_module("model", model)
    changes = []
    for name, layer in model.named_modules():
        if not isinstance(layer, OURS):
            continue
        kind = _original_class(parametrize.type_before_parametrizations(layer))
        padding = _pytorch_padding(layer)
        if kind is None:
            obstacle = f"its class {type(layer).__name__}, which derives from ours"
        elif layer.data_format != "NCDHW":
            obstacle = f"data_format={layer.data_format!r}"
        elif padding is None:
            obstacle = f"padding={layer.padding!r} with stride={layer.stride}"
        else:
            changes.append((layer, kind, padding))
            continue
        raise ArgumentError(
            f"dwconv3d: cannot revert {name or 'the layer'}: PyTorch has no form for {obstacle}"
        )
    for graph, nodes in [(graph, pytorch_nodes(name, graph)) for name, graph in graphs_in(model)]:
        replace_nodes(graph, nodes)
    for layer, kind, padding in changes:
        _set_class(layer, kind)
        layer.padding = padding
    return model
