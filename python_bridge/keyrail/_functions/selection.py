"""Functions that choose elements by a condition, or find their indices."""

from __future__ import annotations

from typing import Any, overload

from keyrail._core import Tensor
from keyrail._runtime.ops import function_of, ops
from keyrail.typing import ArrayLike

_choose = function_of("where")


@overload
def where(condition: ArrayLike) -> tuple[Tensor, ...]: ...
@overload
def where(
    condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None = None
) -> Tensor: ...
def where(condition: Any, x1: Any = None, x2: Any = None, *, out: Any = None) -> Any:
    """`x1` where `condition` is true, and `x2` elsewhere. With neither, `nonzero(condition)`."""
    if out is not None:
        return _choose(condition, x1, x2, out=out)
    if x1 is None and x2 is None:
        return tuple(ops.nonzero(condition))
    return _choose(condition, x1, x2)


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the nonzero elements, in row-major order."""
    return tuple(ops.nonzero(x))
