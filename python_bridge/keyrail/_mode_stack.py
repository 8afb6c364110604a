"""Scoped changes to the calling thread's stacks of modes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from keyrail import _core

_Result = TypeVar("_Result")

FAKE_KEYS = ("fake_twins", "fake")
# The modes that hold state about the tensors that pass through them.
RECORDING_KEYS = ("decompose", "functional", "proxy")


def any_active(keys: Iterable[str]) -> bool:
    return any(_core.mode_top(key) is not None for key in keys)


def restoring_modes(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """Returns `f`, made to leave the thread's modes as it found them if it raises.

    A `with` block is not enough: Ctrl-C can land between any two steps of entering or leaving it.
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
