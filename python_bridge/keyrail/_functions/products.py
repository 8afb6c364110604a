"""Sums of products. Each comes down to matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import eq, index
from typing import SupportsIndex, cast

from keyrail._core import AxisError, Tensor, asarray, assume
from keyrail._functions.dtypes import isdtype
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike, Axes


def axes_from_start(name: str, axes: Axes, ndim: int) -> list[int]:
    """Checks one axis or several, and counts each from the start."""
    given = [index(axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    for axis in given:
        if not -ndim <= axis < ndim:
            raise AxisError(
                f"{name}: axis {axis} is out of bounds for a tensor of dimension {ndim}"
            )
    counted = [axis % ndim for axis in given]
    if len(set(counted)) < len(counted):
        raise ValueError(f"{name}: an axis is repeated in {given}")
    return counted


def conjugate(x: Tensor) -> Tensor:
    """With no copy of a real tensor."""
    return cast(Tensor, ops.conj(x)) if isdtype(x.dtype, "complex floating") else x


def move_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.transpose([*(axis for axis in range(x.ndim) if axis not in axes), *axes])


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: SupportsIndex | Sequence[Axes] = 2) -> Tensor:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    a, b = asarray(x1), asarray(x2)
    if not isinstance(axes, Sequence):
        count = index(axes)
        if count < 0:
            raise ValueError(f"tensordot: cannot sum over {count} axes")
        axes = [range(-count, 0), range(count)]
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a count or a pair, not {axes}")
    of_a = axes_from_start("tensordot", axes[0], a.ndim)
    of_b = axes_from_start("tensordot", axes[1], b.ndim)
    summed = [a.shape[axis] for axis in of_a]
    others = [b.shape[axis] for axis in of_b]
    if len(summed) != len(others) or not all(map(assume, map(eq, summed, others))):
        raise ValueError(
            f"tensordot: axes {of_a} of shape {a.shape} do not match axes {of_b} of shape {b.shape}"
        )
    a, b = move_last(a, of_a), move_last(b, of_b)
    rows, columns = a.shape[: a.ndim - len(of_a)], b.shape[: b.ndim - len(of_b)]
    product = a.reshape(prod(rows), prod(summed)) @ b.reshape(prod(columns), prod(summed)).T
    return product.reshape(rows + columns)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(x1) * x2` along an axis. The other axes broadcast."""
    a, b = (move_last(x, axes_from_start("vecdot", axis, x.ndim)) for x in map(asarray, (x1, x2)))
    if not assume(a.shape[-1] == b.shape[-1]):
        raise ValueError(f"vecdot: the sizes {a.shape[-1]} and {b.shape[-1]} of axis {axis} differ")
    return (conjugate(a)[..., None, :] @ b[..., None]).squeeze((-2, -1))


def einsum(subscripts: str, /, *operands: ArrayLike) -> Tensor:
    """Sums products as NumPy's `einsum` does: `einsum("...ij,jk->...ik", a, b)`.

    Operands are multiplied from left to right, so put small intermediate results first.
    """
    tensors = [asarray(operand) for operand in operands]
    if _has_matrix_product(subscripts):
        return cast(Tensor, ops.einsum(subscripts, tensors))
    # The rest may be a view, as in NumPy, and is nothing for autocast to narrow.
    return cast(Tensor, ops.ops.decompose(ops.einsum, [subscripts, tensors])[0])


@lru_cache(256)
def _has_matrix_product(subscripts: str) -> bool:
    inputs, _, output = subscripts.partition("->")
    letters = [c for term in inputs.split(",") for c in set(term) - set(output) if c.isalpha()]
    return len(set(letters)) < len(letters)
