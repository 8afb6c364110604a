"""Functions that probability distributions need, from series, in float64."""

from __future__ import annotations

import math

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._table import Call, lowers

# Stirling's series is good to 1e-16 with the Bernoulli numbers B2 to B14, from this argument up.
_LARGE = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# From here up 1 - erf(x) loses over 3 digits, and a fraction of this depth is good to 1e-13.
_TAIL = 2.5
_FRACTIONS = 30


def _series(z: Tensor, coefficients: list[float]) -> Tensor:
    """The sum of each coefficient over z**2, z**4 and so on."""
    total, step = ops.zeros_like(z), 1 / (z * z)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * step
    return total


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x, a positive argument in its place, and pi times its distance from the nearest integer."""
    x = x.to(kr.float64)
    return x, ops.where(x < 0, 1 - x, abs(x)), (x - ops.round(x)) * math.pi


@lowers("lgamma")
def lgamma(call: Call, x: Tensor) -> Tensor:
    x, z, angle = _reflected(x)
    skipped = ops.log(z) + sum(ops.log(z + k) for k in range(1, _LARGE))
    z = z + _LARGE
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    y = (z - 0.5) * ops.log(z) - z + math.log(2 * math.pi) / 2 + z * _series(z, terms) - skipped
    y = ops.where(x < 0, ops.log(math.pi / abs(ops.sin(angle))) - y, y)
    return ops.where(ops.isinf(x), math.inf, y)


@lowers("digamma")
def digamma(call: Call, x: Tensor) -> Tensor:
    x, z, angle = _reflected(x)
    skipped = sum(1 / (z + k) for k in range(_LARGE))
    z = z + _LARGE
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    y = ops.log(z) - 0.5 / z - _series(z, terms) - skipped
    y = ops.where(x < 0, ops.where(angle == 0, math.nan, y - math.pi / ops.tan(angle)), y)
    return ops.where(x == 0, -1 / x, y)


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
