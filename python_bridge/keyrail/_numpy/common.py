"""What the adapters from NumPy's arguments to Keyrail's functions share."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, TypeVar

import keyrail as kr
from keyrail import Tensor
from keyrail._functions.products import axes_from_start

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unsupported(TypeError):
    """Keyrail has no operator for this call, so NumPy has to compute it."""


class Adapter(NamedTuple):
    """Takes NumPy's required arguments by position, and those not at their defaults by name."""

    function: Callable[..., Any]
    takes_out: bool = False  # Otherwise its result is copied there.


# By NumPy's name, such as "sum" or "linalg.norm".
ADAPTERS: dict[str, Adapter] = {}


def implements(*names: str, takes_out: bool = False) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        ADAPTERS.update(dict.fromkeys(names, Adapter(function, takes_out)))
        return function

    return register


def tensors(*operands: Any) -> list[Tensor]:
    """A list or a number joins the device of the first tensor."""
    device = next((x.device for x in operands if isinstance(x, Tensor)), None)
    return [
        x if isinstance(x, Tensor) else kr.asarray(x, device=None if _is_array(x) else device)
        for x in operands
    ]


def _is_array(x: Any) -> bool:
    return getattr(x, "ndim", 0) > 0


def count_along(a: Tensor, axis: Any = None) -> int:
    axes = range(a.ndim) if axis is None else axes_from_start("size", axis, a.ndim)
    return prod(a.shape[i] for i in axes)


def mask_for(x: Tensor, where: Any) -> Tensor:
    """NumPy's `where=`, on the device of `x` and in its shape."""
    mask = kr.asarray(where, device=x.device)
    if mask.dtype is not kr.bool:
        raise Unsupported
    return kr.broadcast_to(mask, x.shape)


def cast(x: Any, dtype: Any, casting: str = "same_kind") -> Any:
    """`x` in that dtype, if there is one and NumPy's rule allows it. A number stays a number."""
    if dtype is None:
        return x
    is_number = type(x) in (bool, int, float, complex)
    if not kr.can_cast(kr.result_type(dtype, x) if is_number else x, dtype, casting):
        raise TypeError(
            f"cannot cast {kr.result_type(x)} to {kr.result_type(dtype)} as {casting!r}"
        )
    return x if is_number else x.to(dtype=dtype)


def store(result: Any, out: Tensor, where: Any = True, casting: str = "same_kind") -> Tensor:
    """Writes to `out` as a ufunc does."""
    result = cast(result, out.dtype, casting)
    if where is not True:
        result = kr.where(
            mask_for(out, where), kr.asarray(result, out.dtype, device=out.device), out
        )
    return out.copy_(result)


def laid_out(x: Tensor, order: str | None) -> Tensor:
    """For a new tensor, whose order in memory changes no value."""
    if order not in (None, "C", "F", "A", "K"):
        raise Unsupported
    return x.T.contiguous().T if order == "F" else x


def bounded(indices: Tensor, size: int, mode: str) -> Tensor:
    """The indices, by the `mode` of `take` and `put`."""
    if mode not in ("raise", "wrap", "clip"):
        raise Unsupported
    if mode == "raise":
        return indices
    return indices % size if mode == "wrap" else indices.clip(0, size - 1)
