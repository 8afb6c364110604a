"""The reductions and running totals that adapt their arguments for an operator."""

from __future__ import annotations

from keyrail._core import Tensor
from keyrail._operators import cumulative_prod, cumulative_sum
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike, Axes, DTypeLike


def _correction(name: str, correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"{name}: give correction={correction} or ddof={ddof}, not both")
    return correction or ddof


def var(
    x: ArrayLike,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0.0,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The variance along the axes, or of all the elements.

    It divides by their number less `correction`, which NumPy calls `ddof`, and is NaN unless that
    is positive. With a `dtype`, which has to be inexact, it computes in that.
    """
    result: Tensor = ops.var(
        x, axis, _correction("var", correction, ddof), keepdims, dtype, out=out
    )
    return result


def std(
    x: ArrayLike,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0.0,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The standard deviation: the square root of what `var` gives."""
    result: Tensor = ops.std(
        x, axis, _correction("std", correction, ddof), keepdims, dtype, out=out
    )
    return result


def cumsum(
    x: ArrayLike,
    /,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The running sum along the axis, or of all the elements in row-major order."""
    return cumulative_sum(ops.reshape(x, -1) if axis is None else x, axis, dtype=dtype, out=out)


def cumprod(
    x: ArrayLike,
    /,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The running product along the axis, or of all the elements in row-major order."""
    return cumulative_prod(ops.reshape(x, -1) if axis is None else x, axis, dtype=dtype, out=out)
