"""Facts about dtypes, and how they promote."""

from __future__ import annotations

from functools import cache, reduce
from typing import NamedTuple, TypeAlias

from keyrail import _core
from keyrail._core import DType, Tensor
from keyrail.typing import DTypeLike, SupportsArray

DTypeKind: TypeAlias = DType | str | tuple[DType | str, ...]

FLOAT8_DTYPES = (_core.float8_e4m3fn, _core.float8_e5m2)
# NumPy has these only through the package ml_dtypes.
ML_DTYPES = (_core.bfloat16, *FLOAT8_DTYPES)
# Promotion picks the first of these that holds both operands.
DTYPES = (
    *(_core.bool, _core.int8, _core.int16, _core.int32, _core.int64),
    *(_core.uint8, _core.uint16, _core.uint32, _core.uint64),
    *(_core.float16, _core.bfloat16, _core.float32, _core.float64),
    *(_core.complex64, _core.complex128),
    *FLOAT8_DTYPES,
)
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
_KIND_ORDER = "buifc"
_REAL_PARTS = {_core.complex64: _core.float32, _core.complex128: _core.float64}
_FRACTION_BITS = {
    _core.float16: 10,
    _core.bfloat16: 7,
    _core.float32: 23,
    _core.float64: 52,
    _core.float8_e4m3fn: 3,
    _core.float8_e5m2: 2,
}


class FloatInfo(NamedTuple):
    """The limits of a floating-point dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(caller: str, value: object) -> DType:
    """The dtype that `value` names, or that of its elements."""
    named = value if isinstance(value, type) else getattr(value, "dtype", value)
    if isinstance(named, DType):
        return named
    for dtype in DTYPES:
        if dtype.__eq__(named) is True:
            return dtype
    raise TypeError(f"{caller}: {named!r} is not a dtype that Keyrail has")


def finfo(type: DTypeLike | Tensor, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of each part of a complex one."""
    dtype = _dtype_of("finfo", type)
    dtype = _REAL_PARTS.get(dtype, dtype)
    if dtype.kind != "f":
        raise ValueError(f"finfo: {dtype} is not a floating-point dtype")
    bits = 8 * dtype.itemsize
    eps = 2.0 ** -_FRACTION_BITS[dtype]
    top_exponent = (1 << (bits - _FRACTION_BITS[dtype] - 2)) - 1
    largest = (2 - eps) * 2.0**top_exponent
    if dtype is _core.float8_e4m3fn:  # Its last exponent holds numbers too, and then its NaN.
        largest = (2 - 2 * eps) * 2.0 ** (top_exponent + 1)
    smallest = 2.0 ** (1 - top_exponent)
    return FloatInfo(bits, eps, largest, -largest, smallest, smallest * eps, dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of("iinfo", type)
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo: {dtype} is not an integer dtype")
    bits = 8 * dtype.itemsize
    lowest = -(1 << (bits - 1)) if dtype.kind == "i" else 0
    return IntegerInfo(bits, lowest + (1 << bits) - 1, lowest, dtype)


def isdtype(dtype: DTypeLike, kind: DTypeKind) -> bool:
    """Whether `dtype` is of a kind, is a given dtype, or is any in a tuple of these.

    The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    own = _dtype_of("isdtype", dtype)
    found = False
    for each in kind if isinstance(kind, tuple) else (kind,):
        if not isinstance(each, str):
            found |= own is _dtype_of("isdtype", each)
        elif each in _KINDS:
            found |= own.kind in _KINDS[each]
        else:
            raise ValueError(f"isdtype: {each!r} is none of the kinds {', '.join(_KINDS)}")
    return found


def _holds(wide: DType, narrow: DType) -> bool:
    if wide is narrow or narrow.kind == "b":
        return True
    if _KIND_ORDER.index(narrow.kind) > _KIND_ORDER.index(wide.kind):
        return False
    if wide.kind == "c" and narrow.kind != "c":
        return _holds(_REAL_PARTS[wide], narrow)
    return wide.itemsize > narrow.itemsize or (wide is _core.float64 and narrow.kind in "iu")


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /, casting: str = "safe") -> bool:
    """Whether one dtype promotes to another, or converts under another of NumPy's rules.

    `casting` is "no", "equiv", "safe", "same_kind" or "unsafe".
    """
    source, target = _dtype_of("can_cast", from_), _dtype_of("can_cast", to)
    match casting:
        case "no" | "equiv":
            return source is target
        case "safe":
            return _holds(target, source)
        case "same_kind":
            return _KIND_ORDER.index(source.kind) <= _KIND_ORDER.index(target.kind)
        case "unsafe":
            return True
    raise ValueError(f"can_cast: there is no casting rule {casting!r}")


@cache
def _promote(a: DType, b: DType) -> DType:
    return next(dtype for dtype in (a, b, *DTYPES) if _holds(dtype, a) and _holds(dtype, b))


def _promote_with_number(dtype: DType, number: complex) -> DType:
    if isinstance(number, complex):
        return _promote(dtype, _core.complex64 if dtype.kind in "fc" else _core.complex128)
    if isinstance(number, float):
        return dtype if dtype.kind in "fc" else _core.float64
    return _core.int64 if dtype.kind == "b" and not isinstance(number, bool) else dtype


def result_type(*arrays_and_dtypes: Tensor | SupportsArray | DTypeLike | complex) -> DType:
    """The dtype that the operands promote to. Python numbers are weak."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: needs at least one tensor, dtype or number")
    dtypes, numbers = [], []
    for operand in arrays_and_dtypes:
        if isinstance(operand, (int, float, complex)) and not hasattr(operand, "dtype"):
            numbers.append(operand)
        else:
            dtypes.append(_dtype_of("result_type", operand))
    # Floats go first: float16 holds both int8 and uint8, but not the int16 that they promote to.
    dtypes.sort(key=lambda dtype: dtype.kind not in "fc")
    return reduce(_promote_with_number, numbers, reduce(_promote, dtypes, _core.bool))


def widened(dtype: DType) -> DType:
    """What a dtype computes in: float32 for the half types, and otherwise itself."""
    return _core.float32 if dtype in (_core.float16, _core.bfloat16) else dtype
