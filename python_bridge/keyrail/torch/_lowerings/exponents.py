"""Taking the exponent out of a float, and putting one in. Both are exact."""

from __future__ import annotations

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import widen
from keyrail.torch._lowerings.pointwise import tensor_operands
from keyrail.torch._table import Call, lowers

# The integer of the same width, the bits of the fraction, and the bias of the exponent.
_FORMATS = {kr.float32: (kr.int32, 23, 127), kr.float64: (kr.int64, 52, 1023)}


def _power_of_two(exponent: Tensor, dtype: kr.DType) -> Tensor:
    whole, fraction_bits, bias = _FORMATS[dtype]
    return ops.view_dtype((exponent.to(whole) + bias) << fraction_bits, dtype)


@lowers("frexp.Tensor")
def frexp(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    """A mantissa from 0.5 up to 1, and an exponent. Zeros, infinities and NaN stay as they are."""
    x = widen(x)
    whole, fraction_bits, bias = _FORMATS[x.dtype]
    is_subnormal = abs(x) < 2.0 ** (1 - bias)
    bits = ops.view_dtype(ops.where(is_subnormal, x * 2.0**fraction_bits, x), whole)
    exponent = ((bits >> fraction_bits) & (2 * bias + 1)) - (bias - 1)
    mantissa = ops.view_dtype(bits - (exponent << fraction_bits), x.dtype)
    exponent = ops.where(is_subnormal, exponent - fraction_bits, exponent)
    is_regular = ops.isfinite(x) & (x != 0)
    return ops.where(is_regular, mantissa, x), ops.where(is_regular, exponent, 0)


@lowers("ldexp.Tensor")
def ldexp(call: Call, x: Tensor, power: Tensor) -> Tensor:
    """With an integer, 2 to that power may be out of range where the result is not."""
    if x.dtype.kind != "f" or power.dtype.kind in "fc":
        x, power = tensor_operands(call, x, power)
        return x * ops.pow(2.0, power)
    mantissa, exponent = frexp(call, x)
    limit = 3 * _FORMATS[mantissa.dtype][2] // 2  # Beyond every float, but its half is not.
    power = ops.clip(power.to(kr.int64), -2 * limit, 2 * limit)
    total = ops.clip(exponent + power, -limit, limit)
    half = total >> 1
    scaled = mantissa * _power_of_two(half, mantissa.dtype)
    return scaled * _power_of_two(total - half, mantissa.dtype)
