"""`pad`, whose arguments are NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from keyrail._core import Tensor, asarray
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike

_T = TypeVar("_T")
_PerSide: TypeAlias = _T | Sequence[_T] | Sequence[Sequence[_T]]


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
    widths, values = _per_side("pad_width", pad_width, x.ndim), None
    if mode == "constant" and x.ndim and (type(constant_values) is not int or constant_values):
        given = _per_side("constant_values", constant_values, x.ndim)
        values = [value.type_as(x) if isinstance(value, Tensor) else value for value in given]
    y: Tensor = ops.pad(x, widths, mode, values)
    return y


def _per_side(name: str, given: Any, ndim: int) -> list[Any]:
    """Broadcasts to one pair for each axis, and joins the pairs."""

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
    return [side for row in stretched(rows, ndim) for side in stretched(items(row), 2)]
