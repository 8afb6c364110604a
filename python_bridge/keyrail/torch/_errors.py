"""Errors that are both what Keyrail raises and what eager PyTorch does, so any `except` works.

Eager raises a RuntimeError for nearly everything, and for a bad index sometimes an IndexError.
"""

from __future__ import annotations

import torch

import keyrail as kr


class EagerIndexError(IndexError, RuntimeError):
    pass


class EagerValueError(ValueError, RuntimeError):
    pass


class EagerTypeError(TypeError, RuntimeError):
    pass


class EagerOverflowError(OverflowError, RuntimeError):
    pass


class EagerZeroDivisionError(ZeroDivisionError, RuntimeError):
    pass


class EagerMemoryError(torch.OutOfMemoryError, MemoryError):  # type: ignore[misc]
    pass


class EagerLinAlgError(kr.linalg.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[misc]
    pass


_EAGER_CLASSES: dict[type[Exception], type[Exception]] = {
    MemoryError: EagerMemoryError,
    IndexError: EagerIndexError,
    ValueError: EagerValueError,
    TypeError: EagerTypeError,
    OverflowError: EagerOverflowError,
    ZeroDivisionError: EagerZeroDivisionError,
    kr.linalg.LinAlgError: EagerLinAlgError,
}


def raise_as_eager(error: Exception) -> None:
    """Raises it again in a class that eager's handlers catch too. Returns if there is none."""
    if (eager_class := _EAGER_CLASSES.get(type(error))) is not None:
        converted = eager_class(*error.args)
        converted.__dict__.update(error.__dict__)  # Its notes.
        raise converted.with_traceback(error.__traceback__) from error.__cause__
