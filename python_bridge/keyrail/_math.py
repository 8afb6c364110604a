"""Elementwise functions and products. Operands broadcast and promote as in NumPy 2."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from keyrail._core import Tensor
from keyrail._ops import operator
from keyrail.typing import ArrayLike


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
def matmul(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 @ x2`: the matrix product, with leading axes as a batch."""
