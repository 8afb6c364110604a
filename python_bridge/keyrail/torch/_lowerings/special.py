"""Special functions. What takes several steps is computed in float64, and rounded once."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import convert, widen
from keyrail.torch._lowerings.pointwise import tensor_operands
from keyrail.torch._table import Call, lowers

# From here up 1 - erf(x) loses over 3 digits, and a fraction of this depth is good to 1e-13.
_TAIL = 2.5
_FRACTIONS = 30
_LARGEST_FACTORIAL = 170  # That a float64 holds.


def _tail(x: Tensor) -> Tensor:
    """erfc(x) * exp(x * x), by Laplace's continued fraction."""
    rest = x = ops.maximum(x, _TAIL)
    for k in range(_FRACTIONS, 0, -1):
        rest = x + k / 2 / rest
    return 1 / math.sqrt(math.pi) / rest


@lowers("erfc")
def erfc(call: Call, x: Tensor) -> Tensor:
    x = x.to(kr.float64)
    return ops.where(x > _TAIL, _tail(x) * ops.exp(-x * x), 1 - ops.erf(x))


@lowers("special_erfcx", "prims::erfcx")
def erfcx(call: Call, x: Tensor) -> Tensor:
    x = x.to(kr.float64)
    return ops.where(x > _TAIL, _tail(x), (1 - ops.erf(x)) * ops.exp(x * x))


@lowers("special_ndtri")
def ndtri(call: Call, p: Tensor) -> Tensor:
    """In the tails 2p - 1 has lost p's digits, so Halley's steps solve log(erfc(t)) = log(2p)."""
    p = p.to(kr.float64)
    outside = 2 * ops.minimum(p, 1 - p)
    depth = -ops.log(outside)
    root = ops.sqrt(depth - ops.log(math.pi * depth) / 2)
    root = ops.maximum(root, _TAIL)
    for _ in range(2):
        scaled = _tail(root)
        slope = 2 / math.sqrt(math.pi) / scaled
        newton = (ops.log(scaled) - root * root + depth) / slope
        root = root + newton / (1 + newton * (slope / 2 - root))
    is_far = (outside > 0) & (outside < math.erfc(_TAIL + 0.01))
    return math.sqrt(2) * ops.where(is_far, ops.copysign(root, p - 0.5), ops.erfinv(2 * p - 1))


def _nan_at_infinity(x: Tensor, result: Tensor) -> Tensor:
    """Eager gives NaN there for many functions that have a limit."""
    return ops.where(ops.isinf(x), math.nan, result)


def _bessel(names: str, kind: str, *, has_limit: bool) -> None:
    @lowers(*names.split())
    def lower(call: Call, x: Tensor) -> Tensor:
        result = ops.bessel(x.to(call.dtype), kind)
        return result if has_limit else _nan_at_infinity(x, result)


for _n in "01":
    _bessel(f"special_bessel_j{_n}", f"j{_n}", has_limit=False)
    _bessel(f"special_bessel_y{_n}", f"y{_n}", has_limit=False)
    _bessel(f"special_i{_n}e", f"i{_n}e", has_limit=True)
    _bessel(f"special_modified_bessel_k{_n}", f"k{_n}", has_limit=True)
    _bessel(f"special_scaled_modified_bessel_k{_n}", f"k{_n}e", has_limit=True)
_bessel("i0 special_modified_bessel_i0", "i0", has_limit=False)
_bessel("special_i1 special_modified_bessel_i1", "i1", has_limit=False)


@lowers("special_spherical_bessel_j0")
def spherical_bessel_j0(call: Call, x: Tensor) -> Tensor:
    x = widen(x.to(call.dtype))
    return ops.where(x == 0, 1.0, ops.where(ops.isinf(x), 0.0, ops.sin(x) / x))


@lowers("special_airy_ai")
def airy_ai(call: Call, x: Tensor) -> Tensor:
    return _nan_at_infinity(x, ops.airy_ai(x.to(call.dtype)))


@lowers("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar")
def zeta(call: Call, s: Any, q: Any) -> Tensor:
    s, q = tensor_operands(call, s, q)
    is_endless = ((q == math.inf) & (s > 1)) | ((s == math.inf) & (q > 1))
    return ops.where(is_endless, math.nan, ops.zeta(s, q))


@lowers("polygamma")
def polygamma(call: Call, n: int, x: Tensor) -> Tensor:
    if n == 0:
        return ops.digamma(x.to(call.dtype))
    x = x.to(kr.float64)
    factorial = float(math.factorial(n)) if n <= _LARGEST_FACTORIAL else math.inf
    result = ops.zeta(float(n + 1), x) * (factorial if n % 2 else -factorial)
    return ops.where(x == (-math.inf if n == 1 else math.inf), math.nan, result)


def _incomplete_gamma(name: str, *, upper: bool) -> None:
    @lowers(name)
    def lower(call: Call, a: Tensor, x: Tensor) -> Tensor:
        a, x = tensor_operands(call, a, x)
        # Where one operand settles the result, eager does not mind if the other is NaN.
        x = ops.where(ops.isnan(x) & (a == math.inf), 1.0, x)
        a = ops.where(ops.isnan(a) & ((x == 0) | (x == math.inf)), 1.0, a)
        return ops.gammainc(a, x, upper)


_incomplete_gamma("igamma", upper=False)
_incomplete_gamma("igammac", upper=True)


def _polynomial(name: str, family: str, *, is_shifted: bool = False) -> None:
    @lowers(*(f"special_{name}{overload}" for overload in ("", ".x_scalar", ".n_scalar")))
    def lower(call: Call, x: Any, n: Any) -> Tensor:
        x, n = tensor_operands(call, x, n)
        x, n = x.to(kr.float64), convert(n, kr.int64)  # So a degree of NaN is a negative one.
        result = ops.orthogonal_polynomial(2 * x - 1 if is_shifted else x, n, family)
        return ops.where(n > 2, _nan_at_infinity(x, result), result)


for _kind in "tuvw":
    _polynomial(f"chebyshev_polynomial_{_kind}", f"chebyshev_{_kind}")
    _polynomial(f"shifted_chebyshev_polynomial_{_kind}", f"chebyshev_{_kind}", is_shifted=True)
_polynomial("hermite_polynomial_h", "hermite_h")
_polynomial("hermite_polynomial_he", "hermite_he")
_polynomial("laguerre_polynomial_l", "laguerre")
_polynomial("legendre_polynomial_p", "legendre")


@lowers("gcd")
def gcd(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return ops.gcd(*tensor_operands(call, x, y))


@lowers("lcm")
def lcm(call: Call, x: Tensor, y: Tensor) -> Tensor:
    x, y = tensor_operands(call, x, y)
    if x.dtype in (kr.int8, kr.int16):  # Eager takes their magnitude before they wrap.
        x, y = x.to(kr.int32), y.to(kr.int32)
    return abs(x // ops.gcd(x, y) * y)
