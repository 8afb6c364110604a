"""Functions that make tensors."""

from __future__ import annotations

import sys
from operator import index
from typing import Any, Literal, cast

from keyrail._core import SymBool, SymFloat, SymInt, Tensor, asarray, assume, sym_max
from keyrail._functions.dtypes import isdtype, widened
from keyrail._operators import arange
from keyrail._runtime.ops import ops
from keyrail._tensors.symbolic_numbers import as_size
from keyrail.typing import ArrayLike, DeviceLike, DTypeLike, Shape


def array(
    obj: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    copy: bool | None = True,
) -> Tensor:
    """`asarray`, but it copies by default."""
    return asarray(obj, dtype, device=device, copy=copy)


def full(
    shape: Shape,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A tensor filled with `fill_value`. An array or NumPy scalar broadcasts, and has a dtype."""
    if type(fill_value) in (float, int, bool, complex, SymInt, SymFloat, SymBool):
        result: Tensor = ops.full(shape, fill_value, dtype, device)
    else:
        result = ops.broadcast_to(asarray(fill_value, dtype, device=device), shape).copy()
    return result


def eye(
    n_rows: int,
    n_cols: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix, square by default, with ones on its `k`th diagonal and zeros elsewhere."""
    if type(k) is not SymInt:
        k = min(max(index(k), -sys.maxsize), sys.maxsize)  # Any farther diagonal is as empty.
    result: Tensor = ops.eye(n_rows, n_cols, k, dtype, device)
    return result


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which is the last if `endpoint` is set.

    Ends that are arrays broadcast, and the values run along a new first axis.
    """
    ends: list[Any] = [start, stop]
    if not any(map(_is_array_end, ends)):
        result: Tensor = ops.linspace(start, stop, num, endpoint, dtype, device)
        return result
    if not assume(as_size(num) >= 0):
        raise ValueError(f"linspace: the number of values cannot be {num}")
    device = device or next((end.device for end in ends if isinstance(end, Tensor)), None)
    ends = [asarray(end, device=device) if _is_array_end(end) else end for end in ends]
    first, last = (ops.multiply(end, 1.0) if isinstance(end, Tensor) else end for end in ends)
    span = last - first
    places = arange(num, dtype=widened(span.real.dtype), device=span.device).reshape(
        num, *[1] * span.ndim
    )
    steps = sym_max(num - 1 if endpoint else num, 1)
    result = ops.where(places == steps, last, places * (span / steps) + first)
    whole = dtype is not None and isdtype(dtype, "integral")
    return cast(Tensor, ops.floor(result) if whole else result).to(dtype=dtype or span.dtype)


def _is_array_end(end: object) -> bool:
    """Whether the operator, which takes numbers, would refuse it or lose a gradient."""
    return (
        isinstance(end, (list, tuple))
        or getattr(end, "ndim", 0) > 0
        or (isinstance(end, Tensor) and end.dtype.kind == "f")
    )


def meshgrid(*arrays: ArrayLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Each vector, copied across the grid that they span. "xy" swaps the grid's first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    vectors = [asarray(array) for array in arrays]
    shape = [vectors[axis].size for axis in axes]
    lines = (
        x.reshape([x.size if other == axis else 1 for other in range(len(axes))])
        for x, axis in zip(vectors, axes, strict=True)
    )
    return tuple(ops.broadcast_to(line, shape).copy() for line in lines)
