"""Scoped changes to the calling thread's stacks of modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from keyrail import _core

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")
_GENERATOR_FLAG = 0x20  # inspect.CO_GENERATOR, whose module is slow to import.

# What a `_core.Setting` does when it is entered.
Changes: TypeAlias = "tuple[tuple[str | Callable[[Any], Any], Any], ...]"

FAKE_KEYS = ("fake_twins", "fake")
# The modes that hold state about the tensors that pass through them.
RECORDING_KEYS = ("decompose", "functional", "proxy")


def any_active(keys: Iterable[str]) -> bool:
    return any(_core.mode_top(key) is not None for key in keys)


class Block(_core.Setting):
    """A context manager and a decorator. It can be entered again, and by several threads."""

    def __init__(self, *changes: tuple[str | Callable[[Any], Any], Any], gives: Any = None) -> None:
        self._plan = gives, changes

    if TYPE_CHECKING:

        def __enter__(self) -> Any: ...

    def _keyrail_changes(self) -> tuple[Any, Changes]:
        return self._plan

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


def restoring_modes(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """Returns `f`, made to leave the thread's modes as it found them if it raises.

    A `Scope` needs this around it, since Ctrl-C can land between any two of its steps.
    """

    def restoring(*args: Any, **kwargs: Any) -> _Result:
        context = _core.capture_context()
        try:
            return f(*args, **kwargs)
        except BaseException:
            _core.restore_context(context)
            raise

    return restoring


class Scope:
    """Pushes and suspends modes, and undoes it all, in reverse, when it closes."""

    __slots__ = ("_undo",)

    def __init__(self) -> None:
        self._undo: list[tuple[bool, str, _core.Object]] = []

    def push(self, keys: Iterable[str], instance: _core.Object) -> None:
        for key in keys:
            _core.mode_push(key, instance)
            self._undo.append((True, key, instance))

    def suspend(self, keys: Iterable[str]) -> list[_core.Object]:
        """Takes every instance off these keys, and returns them."""
        suspended = []
        for key in keys:
            while (instance := _core.mode_top(key)) is not None:
                _core.mode_pop(key, instance)
                self._undo.append((False, key, instance))
                suspended.append(instance)
        return suspended

    def close(self) -> None:
        while self._undo:
            pushed, key, instance = self._undo[-1]
            (_core.mode_pop if pushed else _core.mode_push)(key, instance)
            self._undo.pop()

    def __enter__(self) -> Scope:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
