"""NumPy's ufuncs, and their methods."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

import keyrail as kr
from keyrail import Tensor
from keyrail._functions.products import axes_from_start
from keyrail._numpy import reductions
from keyrail._numpy.common import Unsupported, cast, laid_out, store, tensors

_Function: TypeAlias = Callable[..., Any]


def _inexact(given: Any) -> Tensor:
    [x] = tensors(given)
    return x.to(kr.result_type(x, kr.float16)) if x.dtype.kind in "biu" else x


def _reciprocal(given: Any) -> Tensor:
    [x] = tensors(given)
    return kr.reciprocal(x).to(kr.int8 if x.dtype is kr.bool else x.dtype)


def _fabs(given: Any) -> Tensor:
    if (x := _inexact(given)).dtype.kind == "c":
        raise Unsupported
    return abs(x)


def _divmod(x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
    return kr.floor_divide(x1, x2), kr.remainder(x1, x2)


# Those that differ from Keyrail's function of their name, or that have none. These take no `out=`.
_ADAPTED: dict[str, _Function] = {
    "divmod": _divmod,
    "fabs": _fabs,
    "reciprocal": _reciprocal,
    "rint": lambda x: kr.round(_inexact(x)),
    "vecdot": lambda x1, x2, axis=-1: kr.vecdot(*tensors(x1, x2), axis=axis),
}
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_ASSOCIATIVE = {
    *_REDUCTIONS,
    *("bitwise_and", "bitwise_or", "bitwise_xor", "hypot", "logaddexp", "logical_xor"),
}


@cache
def _functions() -> dict[Any, _Function]:
    named = {name: getattr(kr, name) for name in kr.__all__} | _ADAPTED
    return {
        ufunc: named[name]
        for name, ufunc in vars(np).items()
        if isinstance(ufunc, np.ufunc) and name in named
    }


def function_for(ufunc: Any) -> _Function | None:
    return _functions().get(ufunc)


def _call(
    ufunc: Any,
    function: _Function,
    *inputs: Any,
    out: tuple[Tensor | None, ...] = (),
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    **options: Any,
) -> Any:
    if casting not in ("safe", "same_kind", "unsafe"):
        raise Unsupported
    # The `dtype=` of a ufunc that gives bools says nothing of the operands.
    if dtype is not None and not all(types.endswith(("?", "O")) for types in ufunc.types):
        inputs = tuple(
            cast(x, dtype, casting) if _is_number(x) else cast(tensor, dtype, casting)
            for x, tensor in zip(inputs, tensors(*inputs), strict=True)
        )
    if where is not True:
        # The elements that are left out may not raise an error, nor put a NaN into a gradient.
        device = next(x.device for x in (*inputs, *out, where) if isinstance(x, Tensor))
        where = kr.asarray(where, device=device)
        inputs = tuple(x if _is_number(x) else kr.where(where, x, True) for x in inputs)
    elif out and dtype is None and casting == "same_kind" and ufunc.__name__ not in _ADAPTED:
        [target] = out
        assert target is not None  # NumPy drops an `out` that holds only None.
        if ufunc.signature or kr.broadcast_shapes(*map(np.shape, inputs)) == target.shape:
            return function(*inputs, out=target, **options)
    made = function(*inputs, **options)
    results = list(made) if ufunc.nout > 1 else [made]
    if dtype is not None and results[0].dtype != dtype:
        raise Unsupported
    for i, (result, target) in enumerate(zip(results, out or (None, None), strict=False)):
        results[i] = (
            laid_out(result, order) if target is None else store(result, target, where, casting)
        )
    return tuple(results) if ufunc.nout > 1 else results[0]


def _is_number(x: object) -> bool:
    return type(x) in (bool, int, float, complex)


def _outer(ufunc: Any, function: _Function, a: Any, b: Any, **options: Any) -> Any:
    a, b = tensors(a, b)
    return _call(ufunc, function, a.reshape(a.shape + (1,) * b.ndim), b, **options)


def _folded(ufunc: Any, function: _Function, x: Any, dtype: Any) -> Tensor:
    """`x` in the dtype that the function keeps, so that it can be applied in any grouping."""
    if ufunc.__name__ not in _ASSOCIATIVE:
        raise Unsupported
    x = kr.asarray(x, dtype)
    none = x[None][:0]
    converted: Tensor = x.astype(function(none, none).dtype)
    return converted


def _scan(function: _Function, x: Tensor, groups: Tensor | None = None) -> Tensor:
    """Running totals down the first axis, in log n steps. Each group starts afresh."""
    step = 1
    while step < len(x):
        joined = function(x[:-step], x[step:])
        if groups is not None:
            joined = kr.where(groups[:-step] == groups[step:], joined, x[step:])
        x = kr.concat([x[:step], joined])
        step *= 2
    return x


def _reduce(
    ufunc: Any,
    function: _Function,
    x: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: tuple[Tensor | None] = (None,),
    keepdims: bool = False,
    **options: Any,
) -> Tensor:
    if options.get("initial") is vars(np)["_NoValue"]:
        del options["initial"]
    if options.get("where") is True:
        del options["where"]
    if name := _REDUCTIONS.get(ufunc.__name__):
        return reductions.reduce(name, x, axis, dtype, out[0], keepdims, **options)
    x = _folded(ufunc, function, x, dtype)
    axes = axes_from_start("reduce", range(x.ndim) if axis is None else axis, x.ndim)
    count = prod(x.shape[i] for i in axes)
    if options or count == 0:
        raise Unsupported
    kept = [1 if i in axes else size for i, size in enumerate(x.shape)]
    x = kr.moveaxis(x, axes, range(len(axes)))
    x = x.reshape(count, *x.shape[len(axes) :])
    while (half := len(x) // 2) > 0:
        x = kr.concat([function(x[:half], x[half : 2 * half]), x[2 * half :]])
    result: Tensor = x.reshape(kept) if keepdims else x[0, ...]
    return result if out[0] is None else store(result, out[0])


def _accumulate(
    ufunc: Any,
    function: _Function,
    x: Any,
    axis: int = 0,
    dtype: Any = None,
    out: tuple[Tensor | None] = (None,),
) -> Tensor:
    if running := {"add": kr.cumulative_sum, "multiply": kr.cumulative_prod}.get(ufunc.__name__):
        return running(x, axis, dtype=dtype, out=out[0])
    result = _scan(function, _folded(ufunc, function, x, dtype).swapaxes(0, axis)).swapaxes(0, axis)
    return result if out[0] is None else store(result, out[0])


def _at(ufunc: Any, function: _Function, x: Tensor, index: Any, values: Any = None) -> None:
    """Combines the values that meet at each element, and then applies them at once."""
    combine = np.add if ufunc is np.subtract else ufunc
    if combine.__name__ not in _ASSOCIATIVE:
        raise Unsupported
    old = x[index].copy()
    places = kr.zeros_like(old, kr.int64)
    for axis, size in enumerate(x.shape):
        line = kr.arange(size, device=x.device).reshape(size, *[1] * (x.ndim - 1 - axis))
        places = places * size + kr.broadcast_to(line, x.shape)[index]
    values = values if _is_number(values) else kr.asarray(values, device=x.device)
    dtype = kr.result_type(x, values)
    if not kr.can_cast(dtype, x.dtype, "same_kind"):
        raise Unsupported
    values = kr.broadcast_to(kr.asarray(values, dtype, device=x.device), old.shape)
    order = kr.argsort(places, None)
    groups = places.take(order)
    totals = _scan(_functions()[combine], values.take(order), groups)
    x[index] = function(old, totals.take(kr.searchsorted(groups, places, "right") - 1))


METHODS: dict[str, _Function] = {
    "__call__": _call,
    "accumulate": _accumulate,
    "at": _at,
    "outer": _outer,
    "reduce": _reduce,
}
