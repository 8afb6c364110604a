"""Sorting, searching in what is sorted, and sets."""

from __future__ import annotations

from typing import NamedTuple

from keyrail._core import Tensor
from keyrail._runtime.ops import function_of, ops
from keyrail.typing import ArrayLike

_sort, _argsort = function_of("sort"), function_of("argsort")


def sort(
    x: ArrayLike,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The elements in order along the axis, or all of them, with NaNs last in either direction."""
    if axis is None:
        x, axis = ops.reshape(x, -1), 0
    result: Tensor = _sort(x, axis, descending=descending, stable=stable, out=out)
    return result


def argsort(
    x: ArrayLike,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The indices that sort `x` along the axis, or flattened. If `stable`, equals keep order."""
    if axis is None:
        x, axis = ops.reshape(x, -1), 0
    result: Tensor = _argsort(x, axis, descending=descending, stable=stable, out=out)
    return result


class TopKResult(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(x: ArrayLike, k: int, axis: int = -1, *, largest: bool = True) -> TopKResult:
    """The `k` largest or smallest elements along the axis, from the extreme on, and their indices.

    A NaN is larger than any number. Of equal elements, the earlier comes first.
    """
    return TopKResult(*ops.topk(x, k, axis, largest=largest))


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct values, and how often each occurs."""
    return UniqueCountsResult(*ops.unique_counts(x))


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct values, and the indices into them that rebuild `x`."""
    return UniqueInverseResult(*ops.unique_inverse(x))


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """The distinct values, where each first occurs, the indices that rebuild `x`, and counts."""
    return UniqueAllResult(*ops.unique_all(x))
