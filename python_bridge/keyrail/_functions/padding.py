"""`pad`, with NumPy's arguments and its commonest modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from keyrail._core import SymInt, Tensor, asarray, assume, sym_max
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike

_T = TypeVar("_T")
_PerSide: TypeAlias = _T | Sequence[_T] | Sequence[Sequence[_T]]
_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    x: ArrayLike,
    pad_width: _PerSide[int],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: _PerSide[complex] = 0,
) -> Tensor:
    """A copy with elements added before and after each axis.

    `pad_width` and `constant_values` are one number, one (before, after) pair, or a pair for each
    axis. "reflect" mirrors about the edge element, and "symmetric" repeats that element too.
    """
    x = asarray(x)
    if mode not in _MODES:
        raise ValueError(f"pad: the mode must be one of {_MODES}, not {mode!r}")
    widths = _pairs("pad_width", pad_width, x.ndim)
    if not all(hasattr(width, "__index__") for pair in widths for width in pair):
        raise TypeError(f"pad: the widths must be integers, not {pad_width!r}")
    if not all(assume(width >= 0) for pair in widths for width in pair):
        raise ValueError(f"pad: the widths cannot be negative, as in {pad_width!r}")
    if not any(map(_may_extend, widths)):
        return x.copy()
    if mode == "constant":
        return _pad_with(x, widths, _pairs("constant_values", constant_values, x.ndim))
    for axis, (before, after) in enumerate(widths):
        if _may_extend([before, after]):
            if not assume(x.shape[axis] > 0):
                if not (before or after):
                    continue
                raise ValueError(f"pad: {mode!r} cannot extend the empty axis {axis} of {x.shape}")
            x = x.take(_sources(x, axis, before, after, mode), axis)
    return x


def _may_extend(pair: list[int]) -> bool:
    return any(type(width) is SymInt or width for width in pair)


def _pairs(name: str, given: Any, ndim: int) -> list[list[Any]]:
    """Broadcasts to one pair for each axis."""

    def items(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype.kind == "f":  # It may get a gradient.
            return list(value) if value.ndim else [value]
        value = value.tolist() if hasattr(value, "tolist") else value
        return value if isinstance(value, Sequence) else [value]

    def stretched(values: Any, count: int) -> list[Any]:
        if len(values) not in (1, count):
            raise ValueError(f"pad: {name}={given!r} is not a pair for each of {ndim} axes")
        return list(values) * (count // len(values)) if values else []

    rows = items(given)
    if not any(isinstance(row, Sequence) or getattr(row, "ndim", 0) for row in rows):
        rows = [rows] if rows else []
    return [stretched(items(row), 2) for row in stretched(rows, ndim)]


def _pad_with(x: Tensor, widths: list[list[int]], values: list[list[complex]]) -> Tensor:
    inside = [
        slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)
    ]
    shape = [part.stop + after for part, (_, after) in zip(inside, widths, strict=True)]
    is_tensor = isinstance(values[0][0], Tensor)
    result: Tensor = ops.full(shape, 0 if is_tensor else values[0][0], x.dtype, x.device)
    # Later axes own the corners, as in NumPy.
    if is_tensor or any(value is not values[0][0] for pair in values for value in pair):
        for axis, (part, (first, last)) in enumerate(zip(inside, values, strict=True)):
            whole = (slice(None),) * axis
            result[*whole, : part.start] = first
            result[*whole, part.stop :] = last
    result[*inside] = x
    return result


def _sources(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """For each position of the padded axis, the one that it copies."""
    size = x.shape[axis]
    places: Tensor = ops.arange(-before, size + after, device=x.device)
    if mode == "edge":
        sources: Tensor = ops.clip(places, 0, size - 1)
    elif mode == "wrap":
        sources = ops.remainder(places, size)
    else:
        # The elements, then their mirror image, over and over.
        repeats_edge = mode == "symmetric"
        period = sym_max(2 * (size - 1 + repeats_edge), 1)
        phase = ops.remainder(places, period)
        sources = ops.minimum(phase, period - repeats_edge - phase)
    return sources
