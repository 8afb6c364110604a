"""Functions that view, convert, rearrange and join tensors."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keyrail._core import Tensor, asarray, assume
from keyrail._runtime.ops import operator, ops
from keyrail._tensors.symbolic_numbers import as_size, common_size, same_shape
from keyrail.typing import ArrayLike, Axes, DeviceLike, DTypeLike, Shape


@operator
def astype(
    x: ArrayLike, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike | None = None
) -> Tensor:
    """`x` converted to `dtype`. With `copy=False` it is `x` itself if nothing changes."""


@operator
def copy(x: ArrayLike) -> Tensor:
    """A row-major copy."""


@operator
def reshape(x: ArrayLike, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, as a view where possible. One size may be -1."""


@operator
def transpose(x: ArrayLike, axes: Axes | None = None) -> Tensor:
    """A view with the axes in that order, or reversed."""


@operator
def permute_dims(x: ArrayLike, axes: Axes) -> Tensor:
    """A view with the axes in that order."""


@operator
def matrix_transpose(x: ArrayLike) -> Tensor:
    """A view with the last two axes swapped."""


@operator
def swapaxes(x: ArrayLike, axis1: int, axis2: int) -> Tensor:
    """A view with two axes swapped."""


@operator
def squeeze(x: ArrayLike, axis: Axes | None = None) -> Tensor:
    """A view without those axes of size 1, or without any."""


@operator
def expand_dims(x: ArrayLike, axis: Axes) -> Tensor:
    """A view with new axes of size 1, at those places of the result."""


@operator
def broadcast_to(x: ArrayLike, shape: Shape) -> Tensor:
    """A read-only view that repeats `x` to fill the shape."""


@operator
def flip(x: ArrayLike, axis: Axes | None = None) -> Tensor:
    """A view that runs backwards along those axes, or along all."""


@operator
def diagonal(x: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A writable view of a diagonal, which becomes the last axis."""


def _listed(integers: Any) -> Any:
    """An array's elements as Python's own. Anything else stays as it is."""
    return integers.tolist() if hasattr(integers, "tolist") else integers


def split(x: ArrayLike, sections: ArrayLike, axis: int = 0) -> list[Tensor]:
    """Views of that many equal parts, or of the parts between those positions."""
    parts: list[Tensor] = ops.split(x, _listed(sections), axis)
    return parts


@operator
def concat(
    arrays: Sequence[ArrayLike], axis: int | None = 0, *, out: Tensor | None = None
) -> Tensor:
    """The arrays joined along an axis, or flattened and joined if it is None."""


@operator
def stack(arrays: Sequence[ArrayLike], axis: int = 0) -> Tensor:
    """The arrays joined along a new axis."""


@operator
def tril(x: ArrayLike, k: int = 0) -> Tensor:
    """A copy with zeros above the `k`th diagonal of the last two axes."""


@operator
def triu(x: ArrayLike, k: int = 0) -> Tensor:
    """A copy with zeros below the `k`th diagonal of the last two axes."""


@operator
def moveaxis(x: ArrayLike, source: Axes, destination: Axes) -> Tensor:
    """A view with those axes moved to those places. The others keep their order."""


@operator
def repeat(x: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Tensor:
    """Each slice along the axis, or each element, `repeats` times: one count, or one for each."""


@operator
def tile(x: ArrayLike, repetitions: Shape) -> Tensor:
    """The whole of `x`, so many times along each axis."""


@operator
def roll(x: ArrayLike, shift: Shape, axis: Axes | None = None) -> Tensor:
    """A copy rotated along those axes, or in row-major order."""


def broadcast_shapes(*shapes: Shape) -> tuple[int, ...]:
    """The shape to which all of these broadcast."""
    result: list[int] = []
    for shape in map(_listed, shapes):
        sizes = [as_size(size) for size in (shape if isinstance(shape, Sequence) else [shape])]
        if not all(assume(size >= 0) for size in sizes):
            raise ValueError(f"broadcast_shapes: shape {shape} has a negative size")
        result[:0] = [1] * (len(sizes) - len(result))
        for axis, size in enumerate(sizes, -len(sizes)):
            if (common := common_size(result[axis], size)) is None:
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"broadcast_shapes: cannot broadcast shapes {listed}")
            result[axis] = common
    return tuple(result)


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """The arrays in their common shape. Those that had another become read-only views."""
    tensors = [asarray(array) for array in arrays]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if same_shape(x.shape, shape) else broadcast_to(x, shape) for x in tensors)


def concatenate(
    arrays: Sequence[ArrayLike], axis: int | None = 0, out: Tensor | None = None
) -> Tensor:
    """NumPy's spelling of `concat`."""
    return concat(arrays, axis=axis, out=out)


def unstack(x: ArrayLike, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along the axis."""
    return tuple(ops.unstack(x, axis))
