"""Every private torch name that the package uses, and what happens when a release drops it.

A missing name costs a shortcut, or makes one integration raise when it is used. It never stops the
import or eager training.
"""

import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

Callback = TypeVar("Callback", bound=Callable[..., Any])


def _optional(name: str) -> Any:
    """What "module:attribute" names, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _refuse(name: str, feature: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"dwconv3d: {feature} needs {name.replace(':', '.')}, which torch {torch.__version__} "
        "lacks. Update dwconv3d, or use an older torch."
    )


def _needed(name: str, feature: str) -> Any:
    return _optional(name) or _refuse(name, feature)


def _needed_later(name: str, feature: str) -> Any:
    """The function, or one that raises in its place."""
    return _optional(name) or partial(_refuse, name, feature)


def _plain_check(condition: bool, describe: Callable[[], str]) -> None:
    if not condition:
        raise RuntimeError(describe())


check = _optional("torch:_check") or _plain_check
any_autocast_enabled = _optional("torch._C:_is_any_autocast_enabled") or (lambda: True)
has_bfloat16_products = _optional("torch.cpu:_is_avx512_bf16_supported") or (lambda: False)
when_cuda_starts = _optional("torch.cuda:_lazy_call") or (lambda callback: None)

# Subclasses of torch's own that handle operators, and pass ours through like any other.
TRANSPARENT_SUBCLASSES = {
    *(f"{base.__module__}.{base.__qualname__}" for base in Tensor.__mro__),
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torchvision.tv_tensors._tv_tensor.TVTensor",
}

# The dispatcher

_Key, _KeySet = torch.DispatchKey, torch.DispatchKeySet
_INFERENCE_KEYS = _KeySet(_Key.BackendSelect)
_PLAIN_KEYS = (_INFERENCE_KEYS.add(_Key.ADInplaceOrView).raw_repr(), _INFERENCE_KEYS.raw_repr())
_AUTOCAST_KEYS = _KeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)
_AUTOGRAD_KEYS = _KeySet(_Key.AutogradFunctionality).add(_Key.AutogradOther)


@contextmanager
def _slowly_excluding(keys: Any) -> Iterator[None]:
    guard = torch.ExcludeDispatchKeyGuard(keys)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del guard


_excluding = _optional("torch._C:_ExcludeDispatchKeyGuard") or _slowly_excluding
below_autocast = partial(_excluding, _AUTOCAST_KEYS)
below_autograd = partial(_excluding, _AUTOCAST_KEYS | _AUTOGRAD_KEYS)

# A tensor that outlived its torch.func transform stands for the tensor inside it.
unwrap_if_dead = _optional("torch._C._functorch:unwrap_if_dead")
_included_keys = unwrap_if_dead and _optional("torch._C:_dispatch_tls_local_include_set")


def nothing_intercepts() -> bool:
    """Whether no tracer, transform or dispatch mode is known to be active on this thread.

    If so, a call may go round the dispatcher, with `unwrap_if_dead` on its tensors.
    """
    return _included_keys is not None and _included_keys().raw_repr() in _PLAIN_KEYS


def lasting_library(namespace: str, kind: str) -> torch.library.Library:
    """torch would remove its operators at exit, before any handler that was registered earlier."""
    library = torch.library.Library(namespace, kind)
    for reference in weakref.getweakrefs(library):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.atexit = False
    return library


def add_tags(operators: Sequence[Any], *tags: torch.Tag) -> None:
    """The stable ABI of torch 2.11 defines operators without any. Only Python reads these."""
    for operator in operators:
        operator.tags.extend(tags)


def raw_call(operator: Any) -> Callable[..., Any]:
    """An operator overload without its Python `__call__`."""
    return getattr(operator, "_op", operator)


# Routing, and watching a model

_ROUTING = "reaching PyTorch's convolutions"
_ROUTING_NAMES = (
    "torch._C:DisableTorchFunction",
    "torch._C:_dispatch_keyset_full_after",
    "torch._C:_select_conv_backend",
    "torch._C:_conv_determine_backend_memory_format",
    "torch._C:_current_autograd_node",
    "torch._C._autograd:_get_sequence_nr",
    "torch.ops:aten._convolution",
)
(
    without_torch_function,
    _keys_below,
    pytorch_backend,
    pytorch_memory_format,
    _current_node,
    next_node_number,
    pytorch_forward,
) = (_needed_later(name, _ROUTING) for name in _ROUTING_NAMES)


tree_leaves = _needed_later("torch.utils._pytree:tree_leaves", "compare")


def require_routing() -> None:
    for name in _ROUTING_NAMES:
        _needed(name, _ROUTING)


def is_for_cpu_or_cuda(keys: Any) -> bool:
    """Of the keys that a kernel at BackendSelect gets."""
    return (keys & _keys_below(_Key.BackendSelect)).highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)


def pass_on(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    return operator.redispatch(keys & _keys_below(_Key.BackendSelect), *arguments)


def running_node() -> tuple[int | None, str]:
    """The number and name of the autograd node whose backward pass this thread is in."""
    node = _current_node()
    return (None, "") if node is None else (node._sequence_nr(), node.name())


def watching(observe: Callable[[Any, Sequence[Any], Any], None]) -> AbstractContextManager[Any]:
    """Inside it, `observe(operator, arguments, result)` follows each of this thread's operators."""
    mode = _needed("torch.utils._python_dispatch:TorchDispatchMode", "watching a model's calls")

    class Watcher(mode):  # type: ignore[misc, valid-type]
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            observe(func, args, result)
            return result

    return Watcher()


# Autograd and torch.func

_TRANSFORMS = "torch.func or forward-mode differentiation"
forward_grad_enabled = _needed_later("torch._C:_is_fwd_grad_enabled", _TRANSFORMS)
set_forward_grad = _needed_later("torch.autograd.forward_ad:_set_fwd_grad_enabled", _TRANSFORMS)
_single_level = _needed_later(
    "torch._functorch.utils:enable_single_level_autograd_function", _TRANSFORMS
)
_transforms_active = _optional("torch._C:_are_functorch_transforms_active")
_will_run = _optional("torch._C:_will_engine_execute_node")
_saving_hooks = _optional("torch._C._autograd:_top_saved_tensors_default_hooks")
_knows_dual_level = _optional("torch.autograd.forward_ad:_current_level") is not None


def in_transform(arguments: Sequence[Any]) -> bool:
    if _transforms_active is not None:
        return _transforms_active()
    unwrap = partial(torch.func.debug_unwrap, recurse=False)
    return any(isinstance(value, Tensor) and unwrap(value) is not value for value in arguments)


def raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without any Python around it."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def single_level_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Applies `function` to the current level of torch.func alone, as a built-in kernel would."""
    members = {name: vars(function)[name] for name in ("forward", "backward", "jvp")}
    single: Any = type(function.__name__, torch.autograd.Function.__bases__, members)

    def apply_to_level(*arguments: Any) -> Any:
        with _single_level():
            return single.apply(*arguments)

    return apply_to_level


def in_dual_level() -> bool:
    return not _knows_dual_level or torch.autograd.forward_ad._current_level >= 0


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its tangent. A traced graph enters level 0 without telling `forward_ad`."""
    return torch.autograd.forward_ad.unpack_dual(tensor, level=0).primal


def may_be_checkpointed() -> bool:
    """Whether saved tensors go to a checkpoint, be it torch's or another library's."""
    if _saving_hooks is None:
        return True
    hooks = _saving_hooks(False)
    return hooks is not None and "checkpoint" in str(getattr(hooks[0], "__module__", ""))


def may_hook_saved_tensors() -> bool:
    return _saving_hooks is None or _saving_hooks(False) is not None


def is_static(size: int) -> bool:
    """Also under Dynamo, where a symbolic size passes for an int. The import is heavy."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def engine_wants(ctx: Any, index: int) -> bool:
    """Whether the running backward pass may use the gradient of this node's input `index`."""
    try:
        # A node that somebody calls by hand is no part of the running pass.
        return _will_run is None or _will_run(ctx.next_functions[index][0]) or not _will_run(ctx)
    except RuntimeError:  # How it answers for a leaf that `torch.autograd.grad` was asked about.
        return True


# Compilers and exporters

COMPILER_MODULE = "torch._dynamo"
_set_strategy = _optional("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_strategy = _optional("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_skip = _optional("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
_tracing_state = _optional("torch._C:_get_tracing_state")
_set_tracing_state = _optional("torch._C:_set_tracing_state")


def constant_under_compile(function: Callback) -> Callback:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def left_uncompiled(function: Callback) -> Callback:
    """For code below the operators, which `torch.compile` meets when it runs their caller eagerly.

    Unlike `torch.compiler.disable`, this imports nothing and adds nothing to a call.
    """
    if any(part is None for part in (_set_strategy, _strategy, _skip)):
        return torch.compiler.disable(function)
    _set_strategy(function.__code__, _strategy(_skip, _skip))
    return function


def script_as(twin: Callable[..., Any]) -> Callable[[Callback], Callback]:
    """Has `torch.jit.script` compile `twin` in place of the decorated function."""

    def decorate(function: Callback) -> Callback:
        function.__prepare_scriptable__ = lambda: twin  # type: ignore[attr-defined]
        return function

    return decorate


@constant_under_compile
def exporting_onnx() -> bool:
    ask = getattr(sys.modules.get("torch.onnx"), "is_in_onnx_export", None)
    return ask is not None and ask()


def untraced_shapes(*tensors: Tensor) -> list[torch.Size]:
    """The tensors' shapes as ints, even under the tracer, where a size reads as a tensor."""
    if not torch.jit.is_tracing():
        return [tensor.shape for tensor in tensors]
    if _tracing_state is None or _set_tracing_state is None:  # The tracer then warns.
        return [torch.Size([int(size) for size in tensor.shape]) for tensor in tensors]
    state = _tracing_state()
    _set_tracing_state(None)
    shapes = [tensor.shape for tensor in tensors]
    _set_tracing_state(state)
    return shapes


# DTensor


def register_placements(
    operator: Any,
    results: int,
    choices: Callable[..., list[list[Any]]],
    accept: Callable[..., bool],
) -> None:
    """`register_sharding`, with a say over the whole mesh and a sound cache key.

    `choices(*arguments)` lists, for one mesh dimension, the placements of the results and then of
    the tensor arguments. `accept(mesh, placements, *arguments)` judges a combination of them by the
    first argument's placements. `register_sharding` would leave lists of ints out of its key.
    """
    make_strategy, schema_info, expand, register = (
        _needed(name, "DTensor")
        for name in (
            "torch.distributed.tensor._op_schema:OpStrategy",
            "torch.distributed.tensor._op_schema:RuntimeSchemaInfo",
            "torch.distributed.tensor._ops.utils:expand_to_full_mesh_op_strategy",
            "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator"
            ".register_op_strategy",
        )
    )

    def strategy(call: Any) -> Any:
        mesh, arguments = call.get_mesh_from_args(), call.args_schema
        options = expand(mesh, call, choices(*arguments), input_index=results).strategies
        return make_strategy(
            [o for o in options if accept(mesh, o.input_specs[0].placements, *arguments)]
        )

    register(operator, strategy, schema_info(1, needs_pytree=True))
