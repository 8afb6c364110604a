"""Functions that pick elements by their indices, or find indices."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from keyrail._core import Tensor
from keyrail._runtime.ops import operator, ops
from keyrail.typing import ArrayLike


@operator
def take(x: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Tensor:
    """The elements at `indices` along the axis, or in row-major order."""


@operator
def take_along_axis(x: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    """From each line of `x` along the axis, what the same line of `indices` picks."""


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the nonzero elements, in row-major order."""
    return tuple(ops.nonzero(x))
