"""Lets NumPy itself compute what Keyrail cannot, on the memory of CPU tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keyrail import Tensor, is_grad_enabled, ops
from keyrail._functions.dtypes import FLOAT8_DTYPES
from keyrail._tensors import subclasses


class NumPyCall:
    """A call with arrays in place of its tensors. Making one raises if a tensor cannot be read."""

    def __init__(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any]
    ) -> None:
        self._name = name
        self._written = [x for x in written if isinstance(x, Tensor)]
        # A result that is to go to an array is bound for the host, wherever its operands are.
        self._copies = any(isinstance(x, np.ndarray) for x in written)
        self._tensors: list[tuple[Tensor, Any]] = []
        self._is_recorded = False
        self._args = self._converted(tuple(args))
        self._kwargs = {key: self._converted(value) for key, value in kwargs.items()}
        if any(map(subclasses.is_wrapper, self._written)):
            raise TypeError(f"{name}: NumPy cannot write to a wrapper, which has no memory")
        if self._is_recorded and any(map(_can_vary, written)):
            self._refuse()

    def _converted(self, value: Any) -> Any:
        if isinstance(value, (list, tuple, deque)):
            count = len(self._tensors)
            items = [self._converted(item) for item in value]
            if len(self._tensors) == count:
                return value
            return tuple(items) if isinstance(value, tuple) else items
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu and (not self._copies or any(value is x for x in self._written)):
            raise TypeError(
                f"{self._name}: Keyrail has no operator for this call, and NumPy cannot read a "
                f"tensor on {value.device}; use x.numpy() to copy it"
            )
        if value.dtype in FLOAT8_DTYPES and not self._copies:
            raise TypeError(
                f"{self._name}: NumPy would compute in {value.dtype}, where even a sum overflows; "
                "convert it first, as in x.astype(float32)"
            )
        is_recorded = getattr(value, "requires_grad", False) and is_grad_enabled()
        self._is_recorded |= is_recorded
        array = (ops.autograd.detach(value) if is_recorded else value).numpy()
        self._tensors.append((value, array))
        return array

    def _refuse(self) -> None:
        advice = (
            "make the array a tensor" if self._copies else "compute it with Keyrail's functions"
        )
        raise TypeError(
            f"{self._name}: NumPy would compute this call itself, and lose the gradient of a "
            f"tensor that requires one; {advice}, or pass x.detach()"
        )

    def run(self, function: Callable[..., Any]) -> Any:
        for x in self._written:
            x[None][:0].fill_(False)  # Is checked and counted as any write is.
        if not self._tensors:  # They are in a container that only NumPy can open.
            function = getattr(function, "_implementation", function)
        result = function(*self._args, **self._kwargs)
        if self._is_recorded and _can_vary(result):
            self._refuse()
        if type(result) is tuple:
            return tuple(map(self._restored, result))
        return self._restored(result)

    def _restored(self, result: Any) -> Any:
        """`out=` is returned as it was given."""
        for tensor, array in self._tensors:
            if result is array and any(tensor is x for x in self._written):
                return tensor
        return result


def _can_vary(value: Any) -> bool:
    """Whether it could depend smoothly on an argument, as indices, masks and text cannot."""
    if isinstance(value, (list, tuple)):
        return any(map(_can_vary, value))
    if isinstance(value, (np.ndarray, np.generic, Tensor)):
        return value.dtype.kind not in "biuSU"
    return not isinstance(value, (type(None), int, str, bytes, type, np.dtype))
