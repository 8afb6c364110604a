"""Elementwise functions. Operands broadcast and promote as in NumPy 2."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any, overload

from keyrail._core import Tensor
from keyrail._runtime.ops import function_of, operator, ops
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


_choose = function_of("where")


@overload
def where(condition: ArrayLike) -> tuple[Tensor, ...]: ...
@overload
def where(
    condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None
) -> Tensor: ...
def where(condition: Any, x1: Any = None, x2: Any = None, *, out: Any = None) -> Any:
    """`x1` where `condition` is true, and `x2` elsewhere. With neither, `nonzero(condition)`."""
    if out is not None:
        return _choose(condition, x1, x2, out=out)
    if x1 is None and x2 is None:
        return tuple(ops.nonzero(condition))
    return _choose(condition, x1, x2)


@operator
def allclose(a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere."""


@operator
def floor_divide(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 // x2`. An integer divided by zero is 0, and with an infinity it is `x1 / x2`."""


@operator
def remainder(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`. An integer modulo zero is 0."""


@operator
def positive(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`+x`, which is a copy."""


@operator
def square(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x * x`."""


@operator
def reciprocal(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`1 / x`. Integers give float64."""


@operator
def bitwise_left_shift(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 << x2`. A count that is negative or too large shifts every bit out."""


@operator
def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 >> x2`. A count that is negative or too large shifts every bit out."""


@operator
def logical_and(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether both of each pair of elements are nonzero."""


@operator
def logical_or(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether either of each pair of elements is nonzero."""


@operator
def logical_xor(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether just one of each pair of elements is nonzero."""


@operator
def logical_not(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is zero."""


@operator
def hypot(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""


@operator
def expm1(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""


@operator
def log1p(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + x)`, accurate near 0."""


@operator
def log2(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of each element to base 2."""


@operator
def log10(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of each element to base 10."""


@operator
def logaddexp(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""


@operator
def sin(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The sine of each element, which is in radians."""


@operator
def cos(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The cosine of each element, which is in radians."""


@operator
def tan(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The tangent of each element, which is in radians."""


@operator
def asin(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The inverse sine of each element, from -pi/2 to pi/2."""


@operator
def acos(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The inverse cosine of each element, from 0 to pi."""


@operator
def atan(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The inverse tangent of each element, from -pi/2 to pi/2."""


@operator
def atan2(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The angle of each point `(x2, x1)`, from -pi to pi."""


@operator
def sinh(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic sine of each element."""


@operator
def cosh(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic cosine of each element."""


@operator
def asinh(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic sine of each element."""


@operator
def acosh(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic cosine of each element."""


@operator
def atanh(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent of each element."""


@operator
def floor(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded down, in the same dtype."""


@operator
def ceil(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded up, in the same dtype."""


@operator
def trunc(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded toward zero, in the same dtype."""


@operator
def round(x: ArrayLike, decimals: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded to so many decimals, with ties to even, in the same dtype."""


@operator
def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`minimum(maximum(x, min), max)`. A bound may be None. NaN propagates."""


@operator
def nextafter(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The float next to each element of `x1` in the direction of `x2`."""


@operator
def sign(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x / abs(x)`, or 0 where `x` is 0."""


@operator
def signbit(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether each element's sign bit is set, as it is in -0.0."""


@operator
def copysign(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The magnitudes of `x1` with the sign bits of `x2`."""


@operator
def isinf(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether each element, or either of its parts, is infinite."""


@operator
def isfinite(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is neither infinite nor NaN."""


@operator
def conj(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The complex conjugate of each element."""


@operator
def real(x: ArrayLike) -> Tensor:
    """A view of the real parts; `x` itself for a real dtype."""


@operator
def imag(x: ArrayLike) -> Tensor:
    """A view of the imaginary parts; read-only zeros for a real dtype."""


# NumPy's older names.
arcsin = asin
arccos = acos
arctan = atan
arctan2 = atan2
arcsinh = asinh
arccosh = acosh
arctanh = atanh
mod = remainder
conjugate = conj
absolute = abs
power = pow
true_divide = divide
invert = bitwise_invert
left_shift = bitwise_left_shift
right_shift = bitwise_right_shift
