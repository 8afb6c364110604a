"""Turning the recording of gradients off and on, and autocast."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable
from typing import Any, TypeVar, overload

from keyrail import _core
from keyrail._core import DType
from keyrail._modes.mode_stack import Block, Changes
from keyrail._runtime.ops import ops
from keyrail._tracing.questions import GRAD_MODE, listeners, tell

_Function = TypeVar("_Function", bound=Callable[..., Any])

# For each thread that is tracing: whether its function has called `note_steering`.
steered: dict[int, bool] = {}


def note_steering() -> None:
    """Says that gradients do not simply follow this thread's calls, which is all a graph holds."""
    if steered and get_ident() in steered:
        steered[get_ident()] = True


def is_grad_enabled() -> bool:
    """Whether this thread records calls for a backward pass."""
    enabled: bool = ops.autograd.is_enabled()
    if listeners:
        tell(None, GRAD_MODE, enabled)
    return enabled


def recording_as(enabled: bool) -> Block:
    """Like `no_grad` or `enable_grad`, but a trace of it stays differentiable."""
    return Block((ops.autograd.set_enabled, enabled))


class GradMode(Block):
    """What `no_grad` and `enable_grad` return."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def _keyrail_changes(self) -> tuple[None, Changes]:
        note_steering()
        return None, ((ops.autograd.set_enabled, self._enabled),)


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


class Autocast(Block):
    """What `autocast` returns."""

    def __init__(self, dtype: DType | None) -> None:
        self._instance = ops.autocast.new_mode(dtype)
        super().__init__(("autocast", self._instance))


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
