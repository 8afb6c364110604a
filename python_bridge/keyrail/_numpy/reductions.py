"""NumPy's reductions, with their `where=` and `initial=`."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

import keyrail as kr
from keyrail import Tensor
from keyrail._functions.dtypes import widened
from keyrail._numpy.common import Unsupported, count_along, implements, mask_for, store

# How each reduction takes in `initial`, and the value that leaves it as it is.
_STEPS: dict[str, tuple[Any, bool | None]] = {
    "sum": (kr.add, False),
    "prod": (kr.multiply, True),
    "max": (kr.maximum, None),
    "min": (kr.minimum, None),
    "all": (kr.logical_and, True),
    "any": (kr.logical_or, False),
}


def _least_telling(name: str, dtype: kr.DType) -> float:
    """What any element beats in a `max` or a `min`."""
    if dtype.kind in "iu":
        return kr.iinfo(dtype).min if name == "max" else kr.iinfo(dtype).max
    return name == "min" if dtype is kr.bool else -inf if name == "max" else inf


def reduce(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    step, neutral = _STEPS[name]
    options = {"dtype": dtype} if name in ("sum", "prod") else {}
    x = kr.asarray(a, None if options else dtype)
    if where is not True:
        if neutral is None and initial is None:
            raise ValueError(f"{name}: where= needs initial=, for lines that it leaves empty")
        filler = _least_telling(name, x.dtype) if neutral is None else neutral
        x = kr.where(mask_for(x, where), x, filler)
    if initial is None:
        result: Tensor = getattr(kr, name)(x, axis, keepdims=keepdims, out=out, **options)
        return result
    if neutral is None and x.size == 0:
        result = kr.full_like(
            x.sum(axis, keepdims=keepdims), _least_telling(name, x.dtype), x.dtype
        )
    else:
        result = getattr(kr, name)(x, axis, keepdims=keepdims, **options)
    result = step(result, kr.asarray(initial, result.dtype, device=result.device))
    return result if out is None else store(result, out)


for _name in _STEPS:
    implements(_name, takes_out=True)(partial(reduce, _name))
implements("amax", takes_out=True)(partial(reduce, "max"))
implements("amin", takes_out=True)(partial(reduce, "min"))


def _inexact(a: Any, dtype: Any) -> Tensor:
    x = kr.asarray(a, dtype)
    if x.dtype.kind not in "fc" and dtype is not None:
        raise Unsupported
    return x if x.dtype.kind in "fc" else x.astype(kr.float64)


def _masked_mean(x: Tensor, mask: Tensor, axis: Any, keepdims: bool, ddof: float = 0) -> Tensor:
    total = kr.where(mask, x, False).sum(axis, dtype=widened(x.dtype), keepdims=keepdims)
    return (total / kr.maximum(mask.sum(axis, keepdims=keepdims) - ddof, 0)).to(x.dtype)


@implements("mean", takes_out=True)
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    where: Any = True,
) -> Tensor:
    if where is True:
        return kr.mean(a, axis, dtype=dtype, keepdims=keepdims, out=out)
    x = _inexact(a, dtype)
    result = _masked_mean(x, mask_for(x, where), axis, keepdims)
    return result if out is None else store(result, out)


def _spread(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Tensor | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: float = 0,
) -> Tensor:
    if ddof and correction:
        raise Unsupported
    ddof = ddof or correction
    # With no degrees of freedom left, Keyrail's operator gives NaN where NumPy divides by zero.
    if where is True and mean is None and (not ddof or count_along(kr.asarray(a), axis) > ddof):
        result: Tensor = getattr(kr, name)(
            a, axis, ddof=ddof, dtype=dtype, keepdims=keepdims, out=out
        )
        return result
    x = _inexact(a, dtype)
    mask = mask_for(x, where)
    apart = kr.where(mask, x - (_masked_mean(x, mask, axis, True) if mean is None else mean), False)
    result = _masked_mean((apart * apart.conj()).real, mask, axis, keepdims, ddof)
    result = kr.sqrt(result) if name == "std" else result
    return result if out is None else store(result, out)


for _name in ("var", "std"):
    implements(_name, takes_out=True)(partial(_spread, _name))
for _name in ("argmax", "argmin", "cumsum", "cumprod", "cumulative_sum", "cumulative_prod"):
    implements(_name, takes_out=True)(getattr(kr, _name))
implements("count_nonzero")(kr.count_nonzero)
