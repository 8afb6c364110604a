"""Rounding to a grid of integers and back, with which training prepares for quantization."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, widen
from keyrail.torch._table import Call, lowers


def _on_grid(levels: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The values of the nearest levels in range, and which were in range already. NaN is low."""
    if low > high:
        raise ValueError(f"quant_min {low} must not be above quant_max {high}")
    clamped = ops.where(levels >= low, ops.minimum(levels, high), low).to(kr.float32)
    return (clamped - zero) * scale, (levels >= low) & (levels <= high)


def _number(x: Tensor, dtype: kr.DType) -> Tensor:
    return x.reshape(()).to(dtype).to(kr.float32)


def _per_channel(factors: Tensor, x: Tensor, axis: int) -> Tensor:
    if not 0 <= axis < x.ndim or factors.shape != (x.shape[axis],):
        raise ValueError(
            f"a scale or zero point of shape {factors.shape} does not suit axis {axis} of {x.shape}"
        )
    return factors.to(kr.float32).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


@lowers("fake_quantize_per_tensor_affine_cachemask")
def by_numbers(call: Call, x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    if not low <= zero <= high:
        raise ValueError(f"the zero point {zero} must be between {low} and {high}")
    return _per_tensor(x, filled((), scale, kr.float32, x.device), zero, low, high)


def _per_tensor(x: Tensor, scale: Tensor, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _on_grid(ops.round(widen(x) * (1 / scale)) + zero, scale, zero, low, high)


@lowers("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def by_tensors(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    y, kept = _per_tensor(x, _number(scale, kr.float32), _number(zero, kr.int32), low, high)
    is_off = _number(enabled, kr.int32) == 0
    return ops.where(is_off, x, y), kept | is_off


@lowers("fake_quantize_per_channel_affine_cachemask")
def by_channel(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    if scale.dtype not in (kr.float32, kr.bfloat16):
        raise TypeError(f"the scale must be float32 or bfloat16, not {scale.dtype}")
    if zero.dtype not in (kr.int32, kr.float32, kr.float16):
        raise TypeError(f"the zero point must be int32, float32 or float16, not {zero.dtype}")
    if is_whole := zero.dtype == kr.int32:
        message = f"the zero point {{}} must be between {low} and {high}"
        ops.check_all((zero >= low) & (zero <= high), message, zero)
    scale, zero = _per_channel(scale, x, axis), _per_channel(zero, x, axis)
    levels = widen(x) * (1 / scale)
    levels = ops.round(levels) + zero if is_whole else ops.round(levels + zero)
    # Eager goes by way of int64, which on x86 makes what is too large for it the least.
    return _on_grid(ops.where(levels < 2.0**63, levels, -math.inf), scale, zero, low, high)


# In the learnable forms the scale and the zero point have gradients too.


def _learned_zero(zero: Tensor, low: int, high: int) -> Tensor:
    return ops.clip(ops.round(widen(zero)), low, high).to(kr.int32)


@lowers("_fake_quantize_learnable_per_tensor_affine")
def learnable(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _: float
) -> Any:
    zero = _number(_learned_zero(zero[0], low, high), kr.int32)
    return _per_tensor(x, _number(scale[0], kr.float32), zero, low, high)[0]


@lowers("_fake_quantize_learnable_per_channel_affine")
def learnable_by_channel(call: Call, x: Tensor, scale: Tensor, zero: Tensor, *args: Any) -> Tensor:
    axis, low, high, _ = args
    return by_channel(call, x, scale, _learned_zero(zero, low, high), axis, low, high)[0]


def _gradients(
    gradient: Tensor, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """That of `x`, and each element's share in those of the scale and the zero point."""
    gradient, x, inverse = widen(gradient), widen(x), 1 / scale
    levels = ops.round(zero + x * inverse)
    y, kept = _on_grid(levels, scale, zero, low, high)
    by_scale = ops.where(kept, (y - x) * inverse, ops.clip(levels, low, high) - zero)
    by_zero = ops.where(kept, 0.0, -gradient * scale)
    return gradient * kept, gradient * by_scale * factor, by_zero * factor


@lowers("_fake_quantize_learnable_per_tensor_affine_backward")
def learnable_backward(call: Call, gradient: Tensor, x: Tensor, *args: Any) -> list[Tensor]:
    scale, zero, low, high, factor = args
    zero = ops.trunc(ops.clip(widen(zero[0]) + 0.5, low, high))  # Not as in the forward pass.
    of_x, *shares = _gradients(gradient, x, widen(scale[0]), zero, low, high, factor)
    return [of_x, *(ops.sum(share).reshape(1) for share in shares)]


@lowers("_fake_quantize_learnable_per_channel_affine_backward")
def learnable_by_channel_backward(call: Call, gradient: Tensor, x: Tensor, *args: Any) -> Any:
    scale, zero, axis, low, high, factor = args
    scale, zero = (
        _per_channel(scale, x, axis),
        _per_channel(_learned_zero(zero, low, high), x, axis),
    )
    of_x, *shares = _gradients(gradient, x, scale, zero, low, high, factor)
    others = [each for each in range(x.ndim) if each != axis]
    return [of_x, *(ops.sum(share, others) for share in shares)]
