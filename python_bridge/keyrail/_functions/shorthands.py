"""NumPy's everyday functions that the array API standard lacks, written with those that it has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from keyrail._core import Tensor, asarray
from keyrail._functions.creation import eye
from keyrail._functions.dtypes import finfo, isdtype, result_type, widened
from keyrail._functions.products import tensordot
from keyrail._functions.selection import where
from keyrail._functions.sorting import unique_all
from keyrail._operators import concat, isfinite, isnan, stack, unique_values, zeros
from keyrail.typing import ArrayLike, DeviceLike, DTypeLike

_NUMBERS = (bool, int, float, complex)


def _tensor(x: ArrayLike) -> Tensor:
    """Unlike `asarray`, it leaves a tensor on its device."""
    return x if isinstance(x, Tensor) else asarray(x)


def _pair(a: ArrayLike, b: ArrayLike) -> tuple[Tensor, Tensor]:
    """Both as tensors. A list or a number joins the device of the tensor beside it."""
    device = next((x.device for x in (a, b) if isinstance(x, Tensor)), None)
    first, second = (
        asarray(x, device=device) if type(x) in (list, tuple, *_NUMBERS) else _tensor(x)
        for x in (a, b)
    )
    return first, second


def identity(n: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """A square matrix with ones on its diagonal."""
    return eye(n, dtype=dtype, device=device)


def ravel(x: ArrayLike, /) -> Tensor:
    """The elements along one axis, as a view where possible."""
    return _tensor(x).ravel()


def atleast_1d(x: ArrayLike, /) -> Tensor:
    """`x`, or a view of a 0-d one as a vector."""
    x = _tensor(x)
    return x if x.ndim else x[None]


def atleast_2d(x: ArrayLike, /) -> Tensor:
    """`x`, or a view of it as a matrix of one row."""
    x = atleast_1d(x)
    return x if x.ndim > 1 else x[None]


def vstack(arrays: Sequence[ArrayLike], /) -> Tensor:
    """The arrays joined along their first axis. A vector counts as a row."""
    return concat([atleast_2d(x) for x in arrays])


def hstack(arrays: Sequence[ArrayLike], /) -> Tensor:
    """The arrays joined along their second axis, or vectors end to end."""
    parts = [atleast_1d(x) for x in arrays]
    return concat(parts, axis=1 if parts and parts[0].ndim > 1 else 0)


def diag(x: ArrayLike, /, k: int = 0) -> Tensor:
    """A view of a matrix's `k`th diagonal, or a matrix that has a vector there."""
    x = _tensor(x)
    if x.ndim == 2:
        return x.diagonal(k)
    if x.ndim != 1:
        raise ValueError(f"diag: needs a vector or a matrix, not shape {x.shape}")
    matrix = zeros((x.size + abs(k),) * 2, x.dtype, device=x.device)
    matrix.diagonal(k).copy_(x)
    return matrix


def trace(
    x: ArrayLike,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The sum along a diagonal of the first two axes. `linalg.trace` takes the last two."""
    return _tensor(x).diagonal(offset, axis1, axis2).sum(-1, dtype=dtype)


def dot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Sums products over the last axis of `x1` and the last but one of `x2`, or its only one."""
    a, b = _pair(x1, x2)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, ([-1], [-2]))


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix of each element of `x1` times each of `x2`."""
    a, b = _pair(x1, x2)
    return a.ravel()[:, None] * b.ravel()


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    x, y = _pair(a, b)
    if type(b) in _NUMBERS:
        dtype = result_type(x, cast(complex, b), 1.0)
    else:
        dtype = result_type(cast(complex, a) if type(a) in _NUMBERS else x, y, 1.0)
    x, y = (each.to(dtype).to(widened(dtype)) for each in (x, y))  # A half type loses `atol`.
    close = ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y)) | (x == y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def array_equal(a: ArrayLike, b: ArrayLike, /, equal_nan: bool = False) -> bool:
    """Whether the two have the same shape and equal elements."""
    x, y = _pair(a, b)
    if x.shape != y.shape:
        return False
    return bool(((x == y) | (isnan(x) & isnan(y)) if equal_nan else x == y).all())


def nan_to_num(
    x: ArrayLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """A copy with NaNs and infinities replaced, the latter by default with the dtype's limits."""
    x = _tensor(x)
    if isdtype(x.dtype, "complex floating"):
        result = x.copy()
        for part in (result.real, result.imag):
            part.copy_(nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf))
        return result
    if not isdtype(x.dtype, "real floating"):
        return x.copy()
    limits, infinity = finfo(x.dtype), float("inf")
    result = where(isnan(x), nan, x)
    result = where(x == infinity, limits.max if posinf is None else posinf, result)
    return where(x == -infinity, limits.min if neginf is None else neginf, result)


def argwhere(x: ArrayLike, /) -> Tensor:
    """A row of indices for each nonzero element."""
    x = _tensor(x)
    return stack(atleast_1d(x).nonzero(), axis=1)[:, : x.ndim]


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    """`unique_values`, followed by the chosen parts of `unique_all`. Each NaN is distinct."""
    wanted = (return_index, return_inverse, return_counts)
    if not any(wanted):
        return unique_values(x)
    values, *parts = unique_all(x)
    return values, *(part for part, chosen in zip(parts, wanted, strict=True) if chosen)
