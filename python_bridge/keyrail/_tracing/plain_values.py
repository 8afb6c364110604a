"""Telling arrays and plain values from other objects, and comparing them as a guard does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from operator import is_
from typing import Any

from keyrail._core import Device, DType, Tensor
from keyrail._tracing.reachable import is_the_programs

_PLAIN_TYPES = (type(None), int, float, complex, str, bytes, DType, Device, type, range)


def is_numpy(value: object, kind: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, getattr(numpy, kind))


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_numpy(value, "ndarray")


def is_plain(value: object) -> bool:
    if isinstance(value, _PLAIN_TYPES) or is_numpy(value, "generic"):
        return True
    from enum import Enum

    return isinstance(value, Enum)


def is_value(value: object) -> bool:
    """Whether an equal object would do as well as this one."""
    return is_plain(value) or isinstance(value, (slice, frozenset))


def same_argument(traced: object, given: object) -> bool:
    if traced is given:
        return True
    if type(traced) is not type(given) or not is_value(traced):
        return False
    if has_state(traced):
        return are_alike(traced, given)
    if isinstance(traced, (float, complex, slice)) or is_numpy(traced, "generic"):
        return repr(traced) == repr(given)  # It tells 0.0 from -0.0, and lets NaN equal NaN.
    return traced == given


def has_state(value: object) -> bool:
    """Whether its class is the program's, so that an equal object may have other attributes."""
    from enum import Enum

    return is_the_programs(type(value).__module__) and not isinstance(value, (Enum, type))


def state_of(obj: object) -> dict[str, Any]:
    """Its `__dict__` and its slots."""
    state: Any = object.__getstate__(obj)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state or ())


def _parts(obj: Any) -> tuple[Any, ...]:
    """Its attributes, and the built-in value that its class extends."""
    base = next(cls for cls in type(obj).__mro__ if cls.__module__ == "builtins")
    if base in (list, dict, set, frozenset):
        return state_of(obj), base(obj)
    return state_of(obj), getattr(base, "__getnewargs__", type)(obj)


def are_alike(a: Any, b: Any, same_arrays: Callable[[Any, Any], bool] = is_) -> bool:
    """Whether they are equal all the way down, whatever the program's `__eq__` leaves out."""
    pairs, seen = [(a, b)], set()
    for a, b in pairs:
        if a is b or (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if type(a) is not type(b):
            return False
        if is_array(a):
            if not same_arrays(a, b):
                return False
        elif has_state(a):
            pairs.append((_parts(a), _parts(b)))
        elif isinstance(a, dict) and a.keys() == b.keys():
            pairs += [(a[key], b[key]) for key in a]
        elif isinstance(a, (list, tuple)) and len(a) == len(b):
            pairs += zip(a, b, strict=True)
        elif isinstance(a, (dict, list, tuple)) or not (
            same_argument(a, b) if is_value(a) else a == b
        ):
            return False
    return True


def show(value: object) -> str:
    if is_value(value):
        return repr(value)
    if hasattr(type(value), "__dlpack__") and not is_array(value):
        return "an array of another library; convert it with kr.from_dlpack"
    return "a tensor" if is_array(value) else f"the {type(value).__name__} at {id(value):#x}"
