"""Sums of products. Each comes down to matrix products."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from operator import eq, index
from typing import SupportsIndex, cast

from keyrail._core import AxisError, Tensor, asarray, assume
from keyrail._functions.dtypes import isdtype, result_type
from keyrail._runtime.ops import operator, ops
from keyrail._tensors.symbolic_numbers import common_size, holds_now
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


@operator
def matmul(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x1 @ x2`: the matrix product, with leading axes as a batch."""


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


class _Term:
    """An operand of einsum, with one label for each axis."""

    def __init__(self, tensor: Tensor, labels: Iterable[str]):
        self.tensor, self.labels = tensor, list(labels)

    def take_diagonals(self) -> None:
        for label, count in Counter(self.labels).items():
            for _ in range(count - 1):
                first, second, *_rest = (i for i, name in enumerate(self.labels) if name == label)
                if self.tensor.shape[first] != self.tensor.shape[second]:
                    raise ValueError(
                        f"einsum: the axes '{label}' of shape {self.tensor.shape} differ"
                    )
                self.tensor = self.tensor.diagonal(0, first, second)
                del self.labels[second], self.labels[first]
                self.labels.append(label)

    def keep(self, needed: Iterable[str]) -> None:
        """Sums over all other axes."""
        needed = set(needed)
        if axes := [axis for axis, label in enumerate(self.labels) if label not in needed]:
            self.tensor = self.tensor.sum(axes, dtype=self.tensor.dtype)
            self.labels = [label for label in self.labels if label in needed]

    def arranged(self, labels: Iterable[str]) -> Tensor:
        return self.tensor.transpose([self.labels.index(label) for label in labels])


def _contract(a: _Term, b: _Term, needed: set[str], sizes: dict[str, int]) -> _Term:
    a.keep(needed.union(b.labels))
    b.keep(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, *groups: list[str]) -> Tensor:
        tensor = term.arranged(label for group in groups for label in group)
        return tensor.reshape([prod(sizes[label] for label in group) for group in groups])

    left, right = matrices(a, batch, rows, summed), matrices(b, batch, summed, columns)
    labels = batch + rows + columns
    product = left @ right if summed else left * right
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def _labels(term: str, dots: int) -> list[str]:
    """An ellipsis stands for `dots` axes, numbered from the end so that they broadcast."""
    before, ellipsis, after = term.partition("...")
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise ValueError(f"einsum: '{term}' must be letters, with at most one '...'")
    return [*before, *(f"...{i}" for i in range(dots if ellipsis else 0, 0, -1)), *after]


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    written = inputs.split(",")
    if len(written) != len(tensors):
        raise ValueError(
            f"einsum: '{subscripts}' needs {len(written)} operands, not {len(tensors)}"
        )
    terms, most_dots = [], 0
    for term, tensor in zip(written, tensors, strict=True):
        dots = tensor.ndim - len(term.replace("...", ""))
        terms.append(_Term(tensor, _labels(term, dots)))
        if len(terms[-1].labels) != tensor.ndim:
            raise ValueError(f"einsum: '{term}' does not match shape {tensor.shape}")
        most_dots = max(most_dots, dots)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = _labels(output, most_dots)
    known = {label for term in terms for label in term.labels}
    if len(set(result) & known) < len(result) or (most_dots and "..." not in output):
        raise ValueError(f"einsum: the result '{output}' does not follow from '{inputs}'")
    return terms, result


def einsum(subscripts: str, /, *operands: ArrayLike) -> Tensor:
    """Sums products as NumPy's `einsum` does: `einsum("...ij,jk->...ik", a, b)`.

    Operands are multiplied from left to right, so put small intermediate results first.
    """
    terms, result = _parse(subscripts, [asarray(operand) for operand in operands])
    dtype = result_type(*(term.tensor for term in terms))
    sizes: dict[str, int] = {}
    for term in terms:
        term.take_diagonals()
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            if (common := common_size(sizes.get(label, 1), size)) is None:
                raise ValueError(f"einsum: the axis '{label}' has sizes {sizes[label]} and {size}")
            sizes[label] = common
    for term in terms:
        term.tensor = term.tensor.to(dtype)
        shape = tuple(sizes[label] for label in term.labels)
        if not all(map(holds_now, map(eq, shape, term.tensor.shape))):
            term.tensor = ops.broadcast_to(term.tensor, shape)
    total = terms.pop(0)
    while terms:
        term = terms.pop(0)
        total = _contract(total, term, set(result).union(*(t.labels for t in terms)), sizes)
    total.keep(result)
    return total.arranged(result)
