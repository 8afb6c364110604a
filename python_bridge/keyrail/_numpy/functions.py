"""The functions at the top of NumPy, other than reductions and those that write."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np

import keyrail as kr
from keyrail import Tensor
from keyrail._functions.dtypes import ML_DTYPES
from keyrail._modes.mode_stack import FAKE_KEYS, RECORDING_KEYS, any_active
from keyrail._numpy.common import (
    Unsupported,
    bounded,
    cast,
    count_along,
    implements,
    laid_out,
    tensors,
)

# Keyrail's functions of these names take the same arguments.
for _name in (
    *("argwhere", "array_equal", "astype", "diag", "diagonal", "diff", "dot", "expand_dims"),
    *("flip", "imag", "isclose", "matrix_transpose", "moveaxis", "nonzero", "outer"),
    *("real", "repeat", "roll", "round", "searchsorted", "split", "squeeze", "swapaxes"),
    *("take_along_axis", "tile", "trace", "transpose", "tril", "triu", "unique_all"),
    *("unique_counts", "unique_inverse", "unique_values", "unstack"),
):
    implements(_name)(getattr(kr, _name))
implements("around", "round_")(kr.round)


# ---- Questions that need no data

implements("shape")(lambda a: a.shape)
implements("ndim")(lambda a: a.ndim)
implements("iscomplexobj")(lambda x: x.dtype.kind == "c")
implements("isrealobj")(lambda x: x.dtype.kind != "c")
implements("size")(count_along)


def _of_dtypes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*(x.dtype.name if isinstance(x, Tensor) else x for x in args), **kwargs)


implements("result_type")(partial(_of_dtypes, np.result_type))
implements("can_cast")(partial(_of_dtypes, np.can_cast))


# ---- Making tensors

# These reach a tensor through `like=`, and make their result on its device.
MADE_LIKE = ("arange", "array", "asarray", "empty", "eye", "full", "identity", "ones", "zeros")


def _made(function: Callable[..., Tensor], *args: Any, order: Any = None, **options: Any) -> Tensor:
    return laid_out(function(*args, **options), order)


def _eye(n: int, M: int | None = None, **options: Any) -> Tensor:
    return kr.eye(n, M, **options)


for _name in MADE_LIKE:
    implements(_name)(partial(_made, _eye if _name == "eye" else getattr(kr, _name)))


def _made_as(
    function: Callable[..., Tensor],
    a: Tensor,
    *fill: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    device: Any = None,
) -> Tensor:
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return laid_out(function(shape, *fill, dtype, device=device or a.device), order)


for _name in ("full", "ones", "zeros"):
    implements(f"{_name}_like")(partial(_made_as, getattr(kr, _name)))


@implements("empty_like")
def _empty_like(prototype: Tensor, dtype: Any = None, **options: Any) -> Tensor:
    return _made_as(kr.empty, prototype, dtype=dtype, **options)


@implements("copy")
def _copy(a: Tensor, order: str = "K", subok: bool = False) -> Tensor:
    return laid_out(a.copy(), order)


@implements("linspace")
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    axis: int = 0,
    **options: Any,
) -> Any:
    device = options.pop("device", None) or tensors(start, stop)[0].device
    values = kr.moveaxis(kr.linspace(start, stop, num, endpoint, device=device, **options), 0, axis)
    if not retstep:
        return values
    steps = num - 1 if endpoint else num
    return values, kr.subtract(stop, start) / steps if steps > 0 else kr.nan


@implements("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    vectors = tensors(*xi)
    if not sparse:
        return kr.meshgrid(*vectors, indexing=indexing)
    units = [kr.zeros(1, device=x.device) for x in vectors]
    return tuple(
        kr.meshgrid(*units[:i], x, *units[i + 1 :], indexing=indexing)[i]
        for i, x in enumerate(vectors)
    )


# ---- Shapes


@implements("reshape")
def _reshape(
    a: Tensor, shape: Any = None, order: Any = "C", newshape: Any = None, copy: bool | None = None
) -> Tensor:
    shape = newshape if shape is None else shape
    if order == "F":
        is_several = isinstance(shape, (list, tuple)) or getattr(shape, "ndim", 0) > 0
        return a.T.reshape(shape[::-1] if is_several else shape, copy=copy).T
    if order not in (None, "C"):
        raise Unsupported
    return a.reshape(shape, copy=copy)


@implements("ravel")
def _ravel(a: Tensor, order: str = "C") -> Tensor:
    return _reshape(a, a.size, order).contiguous()


@implements("broadcast_to")
def _broadcast_to(array: Tensor, shape: Any, subok: bool = False) -> Tensor:
    return kr.broadcast_to(array, shape)


@implements("broadcast_arrays")
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tensor, ...]:
    return kr.broadcast_arrays(*tensors(*args))


def _can_be_an_array(x: Any) -> bool:
    """Whether NumPy can share it, and nothing is lost if it does."""
    if isinstance(x, (list, tuple)):
        return all(map(_can_be_an_array, x))
    if not isinstance(x, Tensor):
        return True
    is_plain = type(x) is Tensor and x.is_cpu and not x.is_fake
    return is_plain and x.dtype not in ML_DTYPES and not x.requires_grad


def _at_least(function: Callable[[Tensor], Tensor], *arrays: Any) -> Any:
    # Libraries call these in place of `np.asarray`, and hand the result to C code that takes only
    # arrays, as SciPy's optimizers do with a gradient.
    if not any_active((*FAKE_KEYS, *RECORDING_KEYS)) and _can_be_an_array(arrays):
        raise Unsupported
    results = tuple(map(function, tensors(*arrays)))
    return results[0] if len(results) == 1 else results


implements("atleast_1d")(partial(_at_least, kr.atleast_1d))
implements("atleast_2d")(partial(_at_least, kr.atleast_2d))


def _joined(
    function: Callable[..., Tensor],
    arrays: Iterable[Any],
    dtype: Any = None,
    casting: str = "same_kind",
    **options: Any,
) -> Tensor:
    return function([cast(x, dtype, casting) for x in tensors(*arrays)], **options)


for _name in ("concatenate", "hstack", "stack", "vstack"):
    implements(_name)(partial(_joined, getattr(kr, _name)))


@implements("pad")
def _pad(array: Tensor, pad_width: Any, mode: Any = "constant", **options: Any) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or isinstance(
        pad_width, dict
    ):
        raise Unsupported
    return kr.pad(array, pad_width, mode, **options)


# ---- Choosing, sorting and comparing


@implements("where")
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return kr.nonzero(condition)
    device = next(each.device for each in (condition, x, y) if isinstance(each, Tensor))
    is_array = isinstance(condition, (Tensor, np.ndarray))
    return kr.where(kr.asarray(condition, kr.bool, device=None if is_array else device), x, y)


@implements("clip", takes_out=True)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, **options: Any) -> Tensor:
    return kr.clip(a, options.pop("min", a_min), options.pop("max", a_max), **options)


@implements("take")
def _take(a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Tensor:
    a, indices = tensors(a, indices)
    return kr.take(a, bounded(indices, count_along(a, axis), mode), axis)


def _sorted(
    function: Callable[..., Tensor], a: Tensor, kind: Any = None, stable: Any = None, **options: Any
) -> Tensor:
    """A stable sort will do for every kind."""
    return function(a, **options)


implements("sort")(partial(_sorted, kr.sort))
implements("argsort")(partial(_sorted, kr.argsort))


@implements("isin")
def _isin(
    element: Any, test: Any, assume_unique: bool = False, invert: bool = False, kind: Any = None
) -> Tensor:
    return kr.isin(element, test, invert=invert)


@implements("unique")
def _unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    wanted = (return_index, return_inverse, return_counts)
    values, *parts = kr.unique_all(ar) if any(wanted) else (kr.unique_values(ar),)
    if equal_nan and ar.dtype.kind in "fc":
        # Keyrail counts each NaN as distinct, and puts them last.
        is_nan = kr.isnan(values)
        kept = is_nan.cumsum() <= 1
        values = values[kept]
        if parts:
            first, inverse, counts = parts
            counts = kr.where(is_nan, is_nan.sum(), counts)
            parts = [first[kept], kr.minimum(inverse, kept.sum() - 1), counts[kept]]
    if not parts:
        return values
    if np.__version__.startswith("1."):
        parts[1] = parts[1].reshape(-1)
    return values, *(part for part, chosen in zip(parts, wanted, strict=True) if chosen)


@implements("allclose")
def _allclose(a: Any, b: Any, **options: Any) -> bool:
    return bool(kr.isclose(a, b, **options).all())


@implements("einsum")
def _einsum(
    *operands: Any,
    optimize: Any = False,
    dtype: Any = None,
    casting: str = "safe",
    order: str = "K",
) -> Tensor:
    if isinstance(operands[0], str):
        subscripts, *arrays = operands
    else:  # Each operand is followed by a list of its axes, and they by that of the result.
        arrays = list(operands[:-1:2])
        subscripts = ",".join(map(_letters, operands[1::2]))
        subscripts += f"->{_letters(operands[-1])}" if len(operands) % 2 else ""
    result = kr.einsum(subscripts, *(cast(x, dtype, casting) for x in tensors(*arrays)))
    return laid_out(result, order)


def _letters(axes: Iterable[Any]) -> str:
    return "".join("..." if axis is ... else ascii_letters.swapcase()[axis] for axis in axes)
