"""Telling arrays and plain values from other objects, and comparing them as a guard does."""

from __future__ import annotations

import sys

from keyrail._core import Device, DType, Tensor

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
    if isinstance(traced, (float, complex, slice)) or is_numpy(traced, "generic"):
        return repr(traced) == repr(given)  # It tells 0.0 from -0.0, and lets NaN equal NaN.
    return traced == given


def show(value: object) -> str:
    if is_value(value):
        return repr(value)
    if hasattr(type(value), "__dlpack__") and not is_array(value):
        return "an array of another library; convert it with kr.from_dlpack"
    return "a tensor" if is_array(value) else f"the {type(value).__name__} at {id(value):#x}"
