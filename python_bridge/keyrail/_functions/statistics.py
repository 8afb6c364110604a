"""Reductions and running totals."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from keyrail._core import Tensor
from keyrail._runtime.ops import operator, ops
from keyrail.typing import ArrayLike, Axes, DTypeLike


@operator
def sum(
    x: ArrayLike,
    axis: Axes | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The sum along the axes, or of all the elements."""


@operator
def mean(
    x: ArrayLike,
    axis: Axes | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The mean along the axes, or of all the elements."""


@operator
def max(
    x: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """The largest element along the axes, or of all. NaN propagates."""


@operator
def min(
    x: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """The smallest element along the axes, or of all. NaN propagates."""


@operator
def all(
    x: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Whether every element along the axes, or of all, is nonzero."""


@operator
def any(
    x: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Whether some element along the axes, or of all, is nonzero."""


@operator
def argmax(
    x: ArrayLike, axis: int | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """The index of the first largest element along the axis, or in row-major order."""


@operator
def argmin(
    x: ArrayLike, axis: int | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """The index of the first smallest element along the axis, or in row-major order."""


@operator
def prod(
    x: ArrayLike,
    axis: Axes | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The product along the axes, or of all the elements."""


@operator
def count_nonzero(
    x: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """How many elements along the axes, or of all, are not zero."""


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


@operator
def cumulative_sum(
    x: ArrayLike,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The running sum along the axis, which a vector need not name. It may start with a 0."""


@operator
def cumulative_prod(
    x: ArrayLike,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The running product along the axis, which a vector need not name. It may start with a 1."""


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


@operator
def diff(
    x: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Tensor:
    """Each element less the one before it along the axis, `n` times over; `!=` for bools.

    `prepend` and `append` are joined to `x` first.
    """
