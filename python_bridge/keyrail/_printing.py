"""Tensors as text, laid out as NumPy lays out arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from keyrail import _core
from keyrail._core import DType, Tensor
from keyrail._ops import ops

_WIDTH = 80
_MOST_ELEMENTS = 1000  # A larger tensor shows only the edges of each axis.
_EDGE = 3
_IMPLIED_DTYPES = (_core.bool, _core.int64, _core.float64, _core.complex128)
# The significant digits that are worth showing, by the size of a real number.
_DIGITS = {2: 4, 4: 7, 8: 16}
_MOST_DECIMALS = 8


def _real_formatter(values: list[float], itemsize: int, sign: str = "") -> Callable[[float], str]:
    """Formats all the values with the same number of decimals: the fewest that lose nothing."""
    finite = [value for value in values if math.isfinite(value)]
    sizes = [abs(value) for value in finite if value] or [1.0]
    scientific = max(sizes) >= 1e8 or min(sizes) < 1e-4 or max(sizes) / min(sizes) > 1e3
    style = "e" if scientific else "f"

    def needed(value: float) -> int:
        rounded = float(f"{value:.{_DIGITS[itemsize]}g}")
        digits = f"{rounded:.{_MOST_DECIMALS}{style}}".partition("e")[0]
        return len(digits.partition(".")[2].rstrip("0"))

    decimals = max(map(needed, finite), default=0)
    return lambda value: f"{value:{sign}#.{decimals}{style}}"


def _format_elements(values: list[Any], dtype: DType) -> list[str]:
    if dtype.kind == "f":
        return list(map(_real_formatter(values, dtype.itemsize), values))
    if dtype.kind == "c":
        real = _real_formatter([value.real for value in values], dtype.itemsize // 2)
        imag = _real_formatter([value.imag for value in values], dtype.itemsize // 2, "+")
        return [f"{real(value.real)}{imag(value.imag)}j" for value in values]
    return list(map(str, values))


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
    words = _format_elements(values, x.dtype)
    width = max(map(len, words))
    return _lay_out((word.rjust(width) for word in words), x.shape, cut, indent, comma)


def describe(x: Tensor) -> str:
    """`repr(x)`: the elements, and whatever else they do not imply."""
    elements = None if x.is_fake else _elements(x, len("Tensor("), ",")
    hidden = elements is None or x.size == 0
    parts = [elements or "..."]
    if (hidden or any(_cut_axes(x))) and not (elements and x.shape == (0,)):
        parts.append(f"shape={x.shape}")
    if hidden or x.dtype not in _IMPLIED_DTYPES:
        parts.append(f"dtype={x.dtype}")
    if not x.is_cpu:
        parts.append(f"device='{x.device}'")
    if x.is_fake:
        parts.append("fake=True")
    return f"Tensor({', '.join(parts)})"


def show(x: Tensor) -> str:
    """`str(x)`: only the elements, if there are any to show."""
    return (None if x.is_fake else _elements(x, 0, "")) or describe(x)
