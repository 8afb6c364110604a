"""Assumptions on symbolic numbers, and those of their methods that need not be quick."""

from __future__ import annotations

from operator import eq, index
from typing import Any

from keyrail import _core
from keyrail._core import SymBool, SymFloat, SymInt

_TYPES = (SymInt, SymBool, SymFloat)


def assume(condition: object, message: str | None = None) -> None:
    """States a fact about sizes, so that later branches on them can be decided.

    Where the answer is known, as in eager code, a false condition raises ValueError. If it depends
    on the data of a fake tensor it is taken on trust, and a graph checks it when it runs.

        rows = x[mask]
        kr.assume(rows.shape[0] > 0)
    """
    if not _core.assume(condition):
        what = repr(condition) if type(condition) in _TYPES else "the condition"
        raise ValueError(f"assume: {message or f'{what} does not hold'}")


def as_size(value: Any) -> int:
    """`operator.index`, except that a SymInt stays one."""
    return value if type(value) is SymInt else index(value)


def holds_now(condition: Any) -> bool:
    """Guards if it holds. Otherwise it records nothing, so what follows must suit either case."""
    return bool(condition.hint and condition) if type(condition) is SymBool else bool(condition)


def common_size(a: int, b: int) -> int | None:
    """The size to which two broadcast. One that depends on data is taken to equal the other."""
    if holds_now(a == b) or holds_now(b == 1):
        return a
    return b if holds_now(a == 1) or _core.assume(a == b) else None


def same_shape(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """False, too, if only data could tell."""
    tests: Any = map(eq, a, b)
    return len(a) == len(b) and all(getattr(t, "hint", t) is not None and t for t in tests)


def _plain(value: Any) -> Any:
    return value.specialize() if type(value) in _TYPES else value


class _Methods:
    """What `add_methods` gives each of the types."""

    def __str__(self: Any) -> str:
        return repr(self) if self.hint is None else str(self.specialize())

    def __format__(self: Any, spec: str) -> str:
        return format(self.specialize(), spec) if spec else str(self)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        if type(self) is SymInt and (ndigits is None or ndigits >= 0):
            return self
        return round(self.specialize(), ndigits)

    def __trunc__(self: Any) -> Any:
        return self if type(self) is SymInt else int(self)

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.specialize(), name)

    def __copy__(self: Any) -> Any:
        return self

    def __deepcopy__(self: Any, memo: object) -> Any:
        return self

    def __reduce__(self: Any) -> tuple[type, tuple[Any]]:
        return self.__class__, (self.specialize(),)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        return numpy.asarray(self.specialize(), dtype)

    def __array_ufunc__(self: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        # As a plain number it stays weak, which it would not as an array.
        return getattr(ufunc, method)(*map(_plain, inputs), **options)


def add_methods() -> None:
    for kind in _TYPES:
        for name, method in vars(_Methods).items():
            if callable(method):
                setattr(kind, name, method)
