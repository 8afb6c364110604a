"""Elementwise functions, reductions and products. Operands broadcast and promote as in NumPy 2."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from keyrail._core import Tensor
from keyrail._ops import operator
from keyrail.typing import ArrayLike, Axes, DTypeLike


@operator
def add(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 + x2`."""


@operator
def subtract(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 - x2`."""


@operator
def multiply(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 * x2`."""


@operator
def divide(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 / x2`. Integers give float64."""


@operator
def pow(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 ** x2`."""


@operator
def maximum(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The larger of each pair of elements. NaN propagates."""


@operator
def minimum(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The smaller of each pair of elements. NaN propagates."""


@operator
def bitwise_and(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 & x2`."""


@operator
def bitwise_or(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 | x2`."""


@operator
def bitwise_xor(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 ^ x2`."""


@operator
def equal(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 == x2`."""


@operator
def not_equal(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 != x2`."""


@operator
def less(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 < x2`."""


@operator
def less_equal(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 <= x2`."""


@operator
def greater(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 > x2`."""


@operator
def greater_equal(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 >= x2`."""


@operator
def negative(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`-x`."""


@operator
def abs(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of each element."""


@operator
def bitwise_invert(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`~x`."""


@operator
def exp(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """e to the power of each element."""


@operator
def log(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm of each element."""


@operator
def sqrt(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The square root of each element."""


@operator
def tanh(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent of each element."""


@operator
def isnan(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is NaN."""


@operator
def where(
    condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None
) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere."""


@operator
def allclose(a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere."""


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
    x: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, out: Tensor | None = None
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
def matmul(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 @ x2`: the matrix product, with leading axes as a batch."""
