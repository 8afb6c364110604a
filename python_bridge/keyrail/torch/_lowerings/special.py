"""The complements of the error function, in float64."""

from __future__ import annotations

import math

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._table import Call, lowers

# From here up 1 - erf(x) loses over 3 digits, and a fraction of this depth is good to 1e-13.
_TAIL = 2.5
_FRACTIONS = 30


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
