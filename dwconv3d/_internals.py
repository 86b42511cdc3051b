"""Every private torch name that the package uses, so that a new torch release is checked here."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

Callback = TypeVar("Callback", bound=Callable[..., Any])

check = torch._check
any_autocast_enabled = torch._C._is_any_autocast_enabled

# Subclasses of torch's own that handle operators, and pass ours through like any other.
TRANSPARENT_SUBCLASSES = {
    "torch._C.TensorBase",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torchvision.tv_tensors._tv_tensor.TVTensor",
}

# The dispatcher

_Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
_included_keys = torch._C._dispatch_tls_local_include_set
_INFERENCE_KEYS = _KeySet(_Key.BackendSelect)
_PLAIN_KEYS = (_INFERENCE_KEYS.add(_Key.ADInplaceOrView).raw_repr(), _INFERENCE_KEYS.raw_repr())
_AUTOCAST_KEYS = _KeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)
_AUTOGRAD_KEYS = _KeySet(_Key.AutogradFunctionality).add(_Key.AutogradOther)

below_autocast = partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST_KEYS)
below_autograd = partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST_KEYS | _AUTOGRAD_KEYS)


def nothing_intercepts() -> bool:
    """Whether no tracer, transform or dispatch mode is active on this thread."""
    return _included_keys().raw_repr() in _PLAIN_KEYS


def raw_call(operator: Any) -> Callable[..., Any]:
    """An operator overload without its Python `__call__`."""
    return operator._op


without_torch_function = torch._C.DisableTorchFunction


def current_kernel(operator: Any, key: str) -> Callable[..., Any]:
    """What `operator` runs for this dispatch key now, whatever is registered later."""
    return partial(torch.library.get_kernel(operator, key).call_boxed, _KeySet(getattr(_Key, key)))


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def stock_memory_format(input: Tensor, weight: Tensor, *rest: Any) -> torch.memory_format:
    """Of the results of `aten::convolution` on these arguments. It raises stock's own errors."""
    backend = torch._C._select_conv_backend(input, weight, *rest)
    return torch._C._conv_determine_backend_memory_format(input, weight, backend)


def watching(observe: Callable[[Any, Sequence[Any]], None]) -> AbstractContextManager[Any]:
    """Inside it, `observe(operator, arguments)` follows each operator that this thread runs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            observe(func, args)
            return result

    return Watcher()


# Autograd and torch.func

forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad = forward_ad._set_fwd_grad_enabled
in_transform = torch._C._are_functorch_transforms_active
# A tensor that outlived its torch.func transform stands for the tensor inside it.
unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def raw_apply(function: type) -> Callable[..., Any]:
    """`function.apply` without any Python around it."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def single_level_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Applies `function` to the current level of torch.func alone, as a built-in kernel would."""
    members = {name: vars(function)[name] for name in ("forward", "backward", "jvp")}
    base = torch.autograd.function._SingleLevelFunction
    apply = raw_apply(type(function.__name__, (base,), members))

    def apply_to_level(*arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return apply(*arguments)

    return apply_to_level


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its tangent. A traced graph enters level 0 without telling `forward_ad`."""
    return torch._unpack_dual(tensor, 0)[0]


def engine_wants(ctx: Any, index: int) -> bool:
    """Whether the running backward pass uses the gradient of this node's tensor input `index`."""
    will_run = torch._C._will_engine_execute_node
    try:
        # A node that somebody calls by hand is no part of the running pass.
        return will_run(ctx.next_functions[index][0]) or not will_run(ctx)
    except RuntimeError:  # How it answers for a leaf that `torch.autograd.grad` was asked about.
        return True


# Compilers and exporters

COMPILER_MODULE = "torch._dynamo"


def constant_under_compile(function: Callback) -> Callback:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def left_uncompiled(function: Callback) -> Callback:
    """For code below the operators, which `torch.compile` meets when it runs their caller eagerly.

    Unlike `torch.compiler.disable`, this imports nothing and adds nothing to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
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
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    shapes = [tensor.shape for tensor in tensors]
    torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
    return shapes


# DTensor


def register_placements(
    operator: Any, choices: Callable[..., list[list[Any]]], accept: Callable[..., bool]
) -> None:
    """`register_sharding`, with a say over the whole mesh and a sound cache key.

    `choices(*arguments)` lists, for one mesh dimension, the placements of the results and then of
    the tensor arguments. `accept(mesh, placements, *arguments)` judges a combination of them by the
    first argument's placements. `register_sharding` would leave lists of ints out of its key.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def strategy(call: Any) -> OpStrategy:
        mesh, arguments = call.get_mesh_from_args(), call.args_schema
        options: list[Any] = expand_to_full_mesh_op_strategy(
            mesh, call, choices(*arguments), input_index=len(operator._schema.returns)
        ).strategies
        return OpStrategy(
            [o for o in options if accept(mesh, o.input_specs[0].placements, *arguments)]
        )

    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.register_op_strategy(operator, strategy, RuntimeSchemaInfo(1, needs_pytree=True))
