"""`enable`, `disable` and `is_enabled`: whether PyTorch's convolutions run on our kernels."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .router import router

Function = TypeVar("Function", bound=Callable[..., Any])


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # The collector may close a generator's block at any time.
        self.calls = 0  # of `enable`, that stand
        self.blocks = 0
        self.disables = 0
        self.forced: bool | None = None
        self.is_on = False

    def change(self, calls: int = 0, blocks: int = 0) -> None:
        with self.lock:
            routing = router()  # If that raises, nothing has changed.
            self.calls += calls
            self.blocks += blocks
            self.is_on = self.calls + self.blocks > 0
            routing.set(self.is_on if self.forced is None else self.forced)


_state = _State()


@contextlib.contextmanager
def _block() -> Iterator[None]:
    _state.change(blocks=1)
    try:
        yield
    finally:
        _state.change(blocks=-1)


def _inside_a_block(function: Callable[..., Any]) -> Callable[..., Any]:
    """The body of a generator or a coroutine runs after its call has returned."""

    def generator(*arguments: Any, **keywords: Any) -> Any:
        with _block():
            return (yield from function(*arguments, **keywords))

    async def coroutine(*arguments: Any, **keywords: Any) -> Any:
        with _block():
            return await function(*arguments, **keywords)

    if inspect.isclass(function) or inspect.isasyncgenfunction(function) or not callable(function):
        raise TypeError(f"dwconv3d: enable() cannot decorate {function!r}; use a `with` block")
    if inspect.isgeneratorfunction(function):
        return functools.wraps(function)(generator)
    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(coroutine)
    return _block()(function)


class Enabled:
    """One call of `enable`. It stands until `disable`, unless it becomes a block or a decorator."""

    def __init__(self) -> None:
        with _state.lock:
            _state.change(calls=1)
            self._disables: int | None = _state.disables

    def _become(self, blocks: int) -> None:
        with _state.lock:
            stands, self._disables = self._disables == _state.disables, None
            _state.change(calls=-stands, blocks=blocks)

    def __enter__(self) -> None:
        self._become(blocks=1)

    def __exit__(self, *_: object) -> None:
        _state.change(blocks=-1)

    def __call__(self, function: Function) -> Function:
        self._become(blocks=0)
        return _inside_a_block(function)  # type: ignore[return-value]


def enable() -> Enabled:
    """Runs every depthwise 3D convolution of this process on our kernels, whoever calls it.

    No model changes. It takes effect at once, on all threads, and stands until `disable`. As a
    `with` block or a decorator it lasts for that block or each call instead. A backward pass
    follows its forward pass. Other convolutions go to PyTorch unchanged, as do the kinds of
    depthwise one on which PyTorch can be faster.
    """
    return Enabled()


def disable() -> None:
    """Undoes every bare `enable()`. Open blocks, converted layers and our functions stay on."""
    with _state.lock:
        _state.disables += 1
        if _state.calls > 0:
            _state.change(calls=-_state.calls)


def is_enabled() -> bool:
    """Whether a bare `enable()` stands, or a block of it is open on any thread."""
    return _state.is_on


def force(on: bool | None) -> None:
    """Overrules the user's choice without changing it, until it is called with None."""
    with _state.lock:
        _state.forced = on
        if on or router.cache_info().currsize:  # Or nothing was ever routed.
            _state.change()


@contextlib.contextmanager
def forced(on: bool) -> Iterator[None]:
    before = _state.forced
    try:
        force(on)
        yield
    finally:
        force(before)


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    with _state.lock:
        hold = router().hold
    hold(int(holds := _state.forced is not False))
    try:
        yield
    finally:
        hold(-holds)
