"""Functions that view, convert, rearrange and join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keyrail._core import Tensor, asarray, assume
from keyrail._operators import broadcast_to, concat
from keyrail._runtime.ops import ops
from keyrail._tensors.symbolic_numbers import as_size, common_size, same_shape
from keyrail.typing import ArrayLike, Shape


def _listed(integers: Any) -> Any:
    """An array's elements as Python's own. Anything else stays as it is."""
    return integers.tolist() if hasattr(integers, "tolist") else integers


def split(x: ArrayLike, sections: ArrayLike, axis: int = 0) -> list[Tensor]:
    """Views of that many equal parts, or of the parts between those positions."""
    parts: list[Tensor] = ops.split(x, _listed(sections), axis)
    return parts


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
