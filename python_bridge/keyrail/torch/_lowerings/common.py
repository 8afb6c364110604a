"""What lowerings of several families need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import FLOAT8_DTYPES, widened
from keyrail.torch._float8 import narrowed

SYMBOLS = (kr.SymInt, kr.SymFloat, kr.SymBool)


def convert(x: Tensor, dtype: kr.DType) -> Tensor:
    """As PyTorch casts, which drops an imaginary part."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x != 0 if dtype.kind == "b" else x.real
    if x.dtype != dtype and dtype in FLOAT8_DTYPES:
        return narrowed(x, dtype)
    if x.dtype in FLOAT8_DTYPES and dtype.kind in "iu":
        x = x.to(kr.float32)
    return _truncated(x, dtype) if x.dtype.kind == "f" and dtype.kind in "iu" else x.to(dtype)


def _truncated(x: Tensor, dtype: kr.DType) -> Tensor:
    """Keyrail's cast saturates. Eager's, on x86, goes by int32 or int64 and then wraps around."""
    if dtype == kr.uint64:
        upper_half = ops.where(x < 2.0**64, x.to(dtype), 0)
        return ops.where(x >= 2.0**63, upper_half, _truncated(x, kr.int64).to(dtype))
    is_wide = dtype in (kr.int64, kr.uint32) or (dtype, x.dtype) == (kr.uint8, kr.float64)
    whole = kr.int64 if is_wide else kr.int32
    least = kr.iinfo(whole).min  # It also stands for NaN, and for what is too large.
    return ops.where(x < -float(least), x.to(whole), least).to(dtype)


def may_be_one(size: Any) -> bool:
    """Whether that is still open, as it is for an exported axis or a size that depends on data."""
    return type(size == 1) is kr.SymBool


def widen(x: Tensor) -> Tensor:
    """Half types compute in float32, and are rounded once at the end."""
    return x.to(widened(x.dtype))


def operand(x: Any, dtype: kr.DType) -> Any:
    """A tensor or a number in that dtype. An integer that does not fit wraps around."""
    if isinstance(x, Tensor):
        return convert(x, dtype)
    if x is None or type(x) is kr.SymBool:
        return x
    if dtype.kind == "b":
        return x != 0
    if dtype.kind in "iu":
        info, whole = kr.iinfo(dtype), x if type(x) is kr.SymInt else math.trunc(x)
        if type(whole) is kr.SymInt and info.bits == 64:
            return whole
        return (whole - info.min) % 2**info.bits + info.min
    return x if isinstance(x, complex) or type(x) in SYMBOLS else float(x)


def check_fits(value: Any, dtype: kr.DType, device: kr.Device) -> None:
    """Refuses a value to fill with, if that is known only at run time and the dtype overflows."""
    if type(value) is kr.SymInt and dtype != kr.int64:
        value = filled((), value, kr.int64, device)
    if not isinstance(value, Tensor) or dtype.kind in "bc" or value.dtype.kind == "c":
        return
    if value.dtype in FLOAT8_DTYPES:
        value = value.to(kr.float32)
    if kr.can_cast(value.dtype, dtype) or (
        value.dtype.kind != "f" and dtype.kind == "f" and dtype != kr.float16
    ):
        return
    if dtype in FLOAT8_DTYPES:
        return
    if dtype.kind == "f":
        value = widen(value)
        fits = ~(abs(value) > kr.finfo(dtype).max) | ops.isinf(value)
    else:
        info = kr.iinfo(dtype)
        wraps = dtype.kind == "u" and value.dtype.kind == "i"  # PyTorch lets -255 be a uint8.
        fits = (value >= (-info.max if wraps else info.min)) & (value <= info.max)
    ops.check_all(fits, f"{{}} is out of bounds for {dtype}", value, error="overflow")


def check_probabilities(p: Tensor, name: str) -> None:
    ops.check_all((p >= 0) & (p <= 1), f"{name} must be between 0 and 1, not {{}}", p)


def check_same_dtype(name: str, *tensors: Any) -> None:
    dtypes = {str(x.dtype) for x in tensors if isinstance(x, Tensor)}
    if len(dtypes) > 1:
        raise TypeError(f"{name} needs tensors of one dtype, not {' and '.join(sorted(dtypes))}")


def filled(shape: Sequence[int], value: Any, dtype: kr.DType, device: kr.Device) -> Tensor:
    if isinstance(value, Tensor):
        return ops.broadcast_to(convert(value, dtype), shape)
    if dtype in FLOAT8_DTYPES:
        return filled(shape, filled((), value, kr.float32, device), dtype, device)
    return ops.full(shape, operand(value, dtype), dtype, device=device)


def positions(count: int, device: kr.Device, trailing: int = 0) -> Tensor:
    """0 to `count - 1`, with so many axes of size 1 after them."""
    numbers = ops.arange(count, device=device)
    return numbers.reshape(count, *[1] * trailing) if trailing else numbers


def vector(x: Tensor) -> Tensor:
    """PyTorch lets a 0-d tensor have the axis 0."""
    return x.unsqueeze(0) if x.ndim == 0 else x


def along(x: Tensor, axis: int, item: Any) -> list[Any]:
    """The index that applies an integer or a slice to one axis."""
    return [*[slice(None)] * (axis % x.ndim), item]


def per_axis(setting: int | Sequence[int], rank: int) -> list[int]:
    """One number stands for every axis."""
    settings = list(setting) if isinstance(setting, Sequence) else [setting]
    return settings * rank if len(settings) == 1 else settings


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: Any = 0) -> Tensor:
    """Adds (before, after) to each of the last axes. A negative width takes elements away."""
    sides, kept = [side for pair in widths for side in pair], []
    for size, (before, after) in zip(x.shape[x.ndim - len(widths) :], widths, strict=True):
        start = kr.sym_min(kr.sym_max(-before, 0), size)
        kept.append(slice(start, kr.sym_max(size + kr.sym_min(after, 0), start)))
    if not all(type(side) is int and side >= 0 for side in sides):
        x = ops.slice(x, [..., *kept])
    if all(type(side) is int and side <= 0 for side in sides):
        return x
    added = [0, 0] * (x.ndim - len(widths)) + [kr.sym_max(side, 0) for side in sides]
    if x.dtype in FLOAT8_DTYPES:
        value = filled((), value, x.dtype, x.device)
    return ops.pad(x, added, values=[operand(value, x.dtype)])


def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    """Complex numbers, without the arithmetic that would turn an infinite part into NaN."""
    pairs = ops.stack(list(kr.broadcast_arrays(real, imaginary)), -1)
    return as_complex(pairs)


def as_complex(pairs: Tensor) -> Tensor:
    dtype = kr.complex128 if pairs.dtype == kr.float64 else kr.complex64
    return ops.squeeze(ops.view_dtype(ops.copy(pairs), dtype), [-1])
