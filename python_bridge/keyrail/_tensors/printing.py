"""Tensors as text, laid out as NumPy lays out arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from keyrail import _core
from keyrail._core import DType, Tensor
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses

_WIDTH = 80
_MOST_ELEMENTS = 1000  # A larger tensor shows only the edges of each axis.
_EDGE = 3
_IMPLIED_DTYPES = (_core.bool, _core.int64, _core.float64, _core.complex128)
_MOST_DECIMALS = 8
# The significant bits of each narrow float, and the exponent of its smallest normal number.
_FORMATS = {
    _core.float16: (11, -13),
    _core.bfloat16: (8, -125),
    _core.float32: (24, -125),
    _core.complex64: (24, -125),
}


def _shortest(value: float, dtype: DType) -> float:
    """The number with the fewest digits that rounds to `value` in the dtype, or in its parts."""
    if dtype not in _FORMATS or not value or not math.isfinite(value):
        return value
    bits, least_exponent = _FORMATS[dtype]
    fraction, exponent = math.frexp(abs(value))
    above = math.ldexp(0.5, max(exponent, least_exponent) - bits)  # Half the gap to a neighbour.
    below = above / 2 if fraction == 0.5 and exponent > least_exponent else above
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next(short for short in candidates if -below < abs(short) - abs(value) < above)


def _format_reals(values: list[float], dtype: DType, sign: str = "", unit: str = "") -> list[str]:
    """The values with their points aligned, and no more digits than they need."""
    values = [_shortest(value, dtype) for value in values]
    sizes = [abs(value) for value in values if value and math.isfinite(value)] or [1.0]
    scientific = max(sizes) >= 1e8 or min(sizes) < 1e-4 or max(sizes) / min(sizes) > 1e3

    def decimals(value: float) -> int:
        digits = f"{value:.{_MOST_DECIMALS}{'e' if scientific else 'f'}}".partition("e")[0]
        return len(digits.partition(".")[2].rstrip("0"))

    most = max(map(decimals, values))
    if scientific:
        return [f"{value:{sign}#.{most}e}{unit}" for value in values]
    return [
        f"{value:{sign}#.{decimals(value)}f}{unit}"
        + " " * (most - decimals(value) if math.isfinite(value) else 0)
        for value in values
    ]


def _aligned(words: list[str]) -> list[str]:
    width = max(map(len, words))
    return [word.rjust(width) for word in words]


def _format_elements(values: list[Any], dtype: DType) -> list[str]:
    if dtype.kind == "c":
        real = _aligned(_format_reals([value.real for value in values], dtype))
        imag = _aligned(_format_reals([value.imag for value in values], dtype, "+", "j"))
        return [a + b for a, b in zip(real, imag, strict=True)]
    return _aligned(_format_reals(values, dtype) if dtype.kind == "f" else list(map(str, values)))


def _lay_out(
    words: Iterator[str], shape: tuple[int, ...], cut: list[bool], indent: int, comma: str
) -> str:
    if not shape:
        return next(words)
    items = [_lay_out(words, shape[1:], cut[1:], indent + 1, comma) for _ in range(shape[0])]
    if cut[0]:
        items.insert(_EDGE, "...")
    new_line = comma + "\n" * max(len(shape) - 1, 1) + " " * (indent + 1)
    if len(shape) == 1:
        step = max((_WIDTH - indent - 2) // (max(map(len, items)) + len(comma) + 1), 1)
        items = [f"{comma} ".join(items[i : i + step]) for i in range(0, len(items), step)]
    return f"[{new_line.join(items)}]"


def _cut_axes(x: Tensor) -> list[bool]:
    return [x.size > _MOST_ELEMENTS and size > 2 * _EDGE for size in x.shape]


def _elements(x: Tensor, indent: int, comma: str) -> str | None:
    """The elements as text, or None if a mode does not have them."""
    if x.size == 0:
        return "[]"
    cut = _cut_axes(x)
    for axis in reversed(range(x.ndim)):
        if cut[axis]:
            whole = (slice(None),) * axis
            x = ops.concat([x[*whole, :_EDGE], x[*whole, -_EDGE:]], axis)
    try:
        values = [x.tolist()]
    except _core.DataDependentError:
        return None
    for _ in range(x.ndim):
        values = [value for row in values for value in row]
    if not x.ndim and not comma:  # Like a Python number, with all its digits.
        [value] = values
        if x.dtype.kind == "c":
            return str(complex(_shortest(value.real, x.dtype), _shortest(value.imag, x.dtype)))
        return str(_shortest(value, x.dtype))
    return _lay_out(iter(_format_elements(values, x.dtype)), x.shape, cut, indent, comma)


def for_display(x: Tensor) -> Tensor:
    """Text has no gradient to lose, so it may show what `kr.grad` lets nobody read."""
    hidden = "autograd::grad" in ops and ops.autograd.is_differentiated(x)
    return ops.autograd.detach(x) if hidden else x


def _own_elements(x: Tensor, indent: int, comma: str) -> str | None:
    """Calls no subclass, whose dispatch may well be what is printing."""
    if x.is_fake or subclasses.is_wrapper(x):
        return None
    text: str | None = _core.call_plainly(lambda: _elements(for_display(x), indent, comma), ())
    return text


def describe(x: Tensor) -> str:
    """`repr(x)`: the elements, and whatever else they do not imply."""
    name = type(x).__name__
    elements = _own_elements(x, len(name) + 1, ",")
    hidden = elements is None or x.size == 0
    parts = [elements or "..."]
    if subclasses.is_wrapper(x):
        state = subclasses.state_of(x).items()
        parts = [f"{k}={v!r}" for k, v in state if isinstance(v, Tensor) and v is not x] or parts
    if (hidden or any(_cut_axes(x))) and not (elements and x.shape == (0,)):
        parts.append(f"shape={x.shape}")
    if hidden or x.dtype not in _IMPLIED_DTYPES:
        parts.append(f"dtype={x.dtype}")
    if not x.is_cpu:
        parts.append(f"device='{x.device}'")
    if x.is_fake:
        parts.append("fake=True")
    if x.requires_grad:
        parts.append("requires_grad=True" if x.is_leaf else f"grad_fn={x.grad_fn}")
    return f"{name}({', '.join(parts)})"


def show(x: Tensor) -> str:
    """`str(x)`: only the elements, if there are any to show."""
    return _own_elements(x, 0, "") or repr(x)
