"""Turning the recording of gradients off and on, and autocast."""

from __future__ import annotations

import functools
from _thread import get_ident
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast, overload

from keyrail import _core
from keyrail._core import DType
from keyrail._ops import ops

_Function = TypeVar("_Function", bound=Callable[..., Any])
_GENERATOR_FLAG = 0x20  # inspect.CO_GENERATOR, whose module is slow to import.

# For each thread that is tracing: whether its function has called `note_steering`.
steered: dict[int, bool] = {}


def note_steering() -> None:
    """Says that gradients do not simply follow this thread's calls, which is all a graph holds."""
    if steered and get_ident() in steered:
        steered[get_ident()] = True


def is_grad_enabled() -> bool:
    """Whether this thread records calls for a backward pass."""
    enabled: bool = ops.autograd.is_enabled()
    return enabled


class _Setting:
    """A context manager and a decorator. It can be entered again, and by several threads."""

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *exception: object) -> None:
        raise NotImplementedError

    def __call__(self, function: _Function) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The setting holds while the generator runs, and not while it waits."""
            generator = function(*args, **kwargs)
            resume, given = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        if not callable(function):
            raise TypeError(f"expected a function to decorate, got {type(function).__name__}")
        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        wrapper = generate if flags & _GENERATOR_FLAG else call
        return cast("_Function", functools.wraps(function)(wrapper))


class GradMode(_Setting):
    """What `no_grad` and `enable_grad` return."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._earlier: dict[int, list[bool]] = {}

    def __enter__(self) -> None:
        note_steering()
        self._earlier.setdefault(get_ident(), []).append(ops.autograd.set_enabled(self._enabled))

    def __exit__(self, *exception: object) -> None:
        earlier = self._earlier.get(get_ident())
        if earlier is None:
            raise RuntimeError("cannot leave a no_grad or enable_grad that this thread is not in")
        ops.autograd.set_enabled(earlier.pop())
        if not earlier:
            del self._earlier[get_ident()]


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(function: _Function, /) -> _Function: ...
def no_grad(function: Any = None, /) -> Any:
    """Returns a context manager or decorator in which this thread records nothing.

    Results require no gradient, and leaves can be written to.
    """
    return GradMode(False) if function is None else GradMode(False)(function)


@overload
def enable_grad() -> GradMode: ...
@overload
def enable_grad(function: _Function, /) -> _Function: ...
def enable_grad(function: Any = None, /) -> Any:
    """Returns a context manager or decorator that undoes a `no_grad` around it."""
    return GradMode(True) if function is None else GradMode(True)(function)


class Autocast(_Setting):
    """What `autocast` returns."""

    def __init__(self, dtype: DType | None) -> None:
        self._instance = ops.autocast.new_mode(dtype)

    def __enter__(self) -> None:
        _core.mode_push("autocast", self._instance)

    def __exit__(self, *exception: object) -> None:
        _core.mode_pop("autocast", self._instance)


def autocast(dtype: Any = _core.bfloat16, *, enabled: bool = True) -> Autocast:
    """Returns a context manager or decorator for mixed precision.

    In it, matrix products, convolutions and attention run in `dtype`, which is `float16` or
    `bfloat16`, and reductions, softmax and normalisations in `float32`. A call that has a `float64`
    operand, a `dtype=` or an `out=` is left alone. The innermost one decides.
    """
    if dtype is None:
        raise TypeError("autocast: the dtype must be float16 or bfloat16, not None")
    return Autocast(dtype if enabled else None)


def is_autocasting() -> bool:
    return _core.mode_top("autocast") is not None and ops.autocast.current_dtype() is not None
