"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import (
    along,
    convert,
    filled,
    from_parts,
    positions,
    vector,
    widen,
)
from keyrail.torch._lowerings.pointwise import promoted
from keyrail.torch._table import Call, lowers


def _axes(x: Tensor, dims: int | list[int] | None) -> list[int] | None:
    """To PyTorch an empty list means every axis."""
    return None if x.ndim == 0 else [dims] if isinstance(dims, int) else dims or None


def _accumulation(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(call: Call, x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        dtype = kr.int64 if call.dtype.kind in "biu" else call.dtype
        return function(convert(x, call.dtype), _axes(x, dims), dtype=dtype, keepdims=keepdim)

    return lower


def _extreme(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(call: Call, x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        return function(x, _axes(x, dims), keepdims=keepdim)

    return lower


def _truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(call: Call, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
        return x != 0 if dims == [] else function(x, _axes(x, dims), keepdims=keepdim)

    return lower


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, x, dim, keepdim: find(vector(x), dim, keepdims=keepdim)


def _extreme_and_position(pick: Callable[..., Tensor], find: Callable[..., Tensor]) -> Any:
    return lambda call, x, dim, keepdim: (
        pick(vector(x), [dim], keepdims=keepdim),
        find(vector(x), dim, keepdims=keepdim),
    )


def _running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, x, dim, **_: function(convert(vector(x), call.dtype), dim)


lowers("sum", "sum.dim_IntList")(_accumulation(ops.sum))
lowers("prod", "prod.dim_int")(_accumulation(ops.prod))
lowers("mean", "mean.dim")(_accumulation(ops.mean))
lowers("amax", "max")(_extreme(ops.max))
lowers("amin", "min")(_extreme(ops.min))
lowers("any", "any.dim", "any.dims")(_truth(ops.any))
lowers("all", "all.dim", "all.dims")(_truth(ops.all))
lowers("argmax")(_position(ops.argmax))
lowers("argmin")(_position(ops.argmin))
lowers("max.dim")(_extreme_and_position(ops.max, ops.argmax))
lowers("min.dim")(_extreme_and_position(ops.min, ops.argmin))
lowers("cumsum")(_running(ops.cumulative_sum))
lowers("cumprod")(_running(ops.cumulative_prod))


# Once its elements' magnitudes add up to more than the first number, the second is a float32
# reduction's unit. Then no square overflows, and none that matters underflows.
_LEAST_UNIT = 2.0**-126
_UNITS = (2.0**-76, 2.0**-68), (2.0**-8, 1.0), (2.0**60, 2.0**68), (2.0**120, 2.0**110)


class _Moments:
    """Eager accumulates these in float64. Scaling by a power of 2 gives float32 the same range."""

    def __init__(self, x: Tensor, dims: Any, *, correction: float | None, keepdim: bool):
        self.axes, self.keepdim = _axes(x, dims), keepdim
        self.correction = 1 if correction is None else correction
        self.parts = [widen(part) for part in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
        self.unit: Any = 1
        if x.dtype in (kr.bfloat16, kr.float32, kr.complex64):
            total = ops.sum(widen(abs(x)), self.axes, keepdims=True)
            unit = ops.full_like(total, _LEAST_UNIT)
            for bound, larger in _UNITS:
                unit = ops.where(total > bound, larger, unit)
            self.parts = [part * (1 / unit) for part in self.parts]
            self.unit = unit if keepdim else ops.squeeze(unit, self.axes)

    def var(self) -> Tensor:
        return self._scaled_variance() * self.unit * self.unit

    def std(self) -> Tensor:
        return ops.sqrt(self._scaled_variance()) * self.unit

    def mean(self) -> Tensor:
        means = [ops.mean(x, self.axes, keepdims=self.keepdim) * self.unit for x in self.parts]
        return from_parts(*means) if len(means) > 1 else means[0]

    def _scaled_variance(self) -> Tensor:
        first, *rest = (_variance(x, self.axes, self.correction, self.keepdim) for x in self.parts)
        return first + rest[0] if rest else first


def _variance(x: Tensor, axes: list[int] | None, correction: float, keepdim: bool) -> Tensor:
    """With no degrees of freedom PyTorch divides by 0. That is NaN only if nothing deviates."""
    if correction <= 1:
        return ops.var(x, axes, correction=correction, keepdims=keepdim)
    count = x.size if axes is None else math.prod(x.shape[axis] for axis in axes)
    freedom = ops.maximum(filled((), count, x.dtype, x.device) - correction, 0)
    return ops.var(x, axes, keepdims=keepdim) * (count / freedom)


def _moments(*wanted: Callable[[_Moments], Tensor]) -> Callable[..., Any]:
    def lower(call: Call, x: Tensor, dims: Any, **options: Any) -> Any:
        moments = _Moments(x, dims, **options)
        return [each(moments) for each in wanted] if len(wanted) > 1 else wanted[0](moments)

    return lower


lowers("var.correction")(_moments(_Moments.var))
lowers("std.correction")(_moments(_Moments.std))
lowers("var_mean.correction")(_moments(_Moments.var, _Moments.mean))
lowers("std_mean.correction")(_moments(_Moments.std, _Moments.mean))


@lowers("hash_tensor")
def hash_tensor(call: Call, x: Tensor, dims: Any, *, keepdim: bool, mode: int) -> Tensor:
    """The exclusive or of the elements' bits, once they are widened to 64."""
    if x.dtype.kind == "c":
        raise TypeError(f"hash_tensor takes no {x.dtype}")
    bits = ops.view_dtype(x.to(kr.float64), kr.int64) if x.dtype.kind == "f" else x.to(kr.int64)
    for axis in _axes(x, dims) or range(x.ndim):
        bits = ops.moveaxis(bits, [axis], [0])
        bits = bits if bits.shape[0] > 0 else filled([1, *bits.shape[1:]], 0, kr.int64, x.device)
        while (half := bits.shape[0] // 2) > 0:
            bits = ops.concat([bits[:half] ^ bits[half : 2 * half], bits[2 * half :]])
        bits = ops.moveaxis(bits, [0], [axis])
    return bits if keepdim else ops.squeeze(bits, _axes(x, dims))


@lowers("var.dim")
def var_unbiased(call: Call, x: Tensor, dims: Any, unbiased: bool, keepdim: bool) -> Tensor:
    return _Moments(x, dims, correction=int(unbiased), keepdim=keepdim).var()


def scan(parts: list[Tensor], axis: int, combine: Callable[..., list[Tensor]]) -> list[Tensor]:
    """Any associative scan, by doubling. `combine(earlier, later)` takes two lists like `parts`."""
    reach = 1
    while reach < parts[0].shape[axis]:
        earlier, later = (along(parts[0], axis, s) for s in (slice(-reach), slice(reach, None)))
        joined = combine(*([ops.slice(x, index) for x in parts] for index in (earlier, later)))
        parts = [ops.slice_scatter(x, new, later) for x, new in zip(parts, joined, strict=True)]
        reach *= 2
    return parts


def _running_extreme(wins: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        takes_over = wins(later[0], earlier[0]) | (later[0] != later[0])
        return [ops.where(takes_over, *pair) for pair in zip(later, earlier, strict=True)]

    def lower(call: Call, x: Tensor, dim: int) -> list[Tensor]:
        x = vector(x)
        places = positions(x.shape[dim], x.device, x.ndim - 1 - dim % x.ndim)
        return scan([x, ops.broadcast_to(places, x.shape)], dim, combine)

    return lower


lowers("cummax")(_running_extreme(ops.greater_equal))
lowers("cummin")(_running_extreme(ops.less_equal))


@lowers("logcumsumexp")
def logcumsumexp(call: Call, x: Tensor, dim: int) -> Tensor:
    return scan([widen(vector(x))], dim, lambda a, b: [ops.logaddexp(a[0], b[0])])[0]


def _order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """Stable, with NaN as the largest value. Keyrail puts it last in either direction."""
    if not descending or x.dtype.kind != "f":
        return ops.argsort(x, axis, descending=descending)
    return x.shape[axis] - 1 - ops.flip(ops.argsort(ops.flip(x, [axis]), axis), [axis])


def _ranked(x: Tensor, axis: int, descending: bool, ranks: slice) -> tuple[Tensor, Tensor]:
    x = vector(x)
    order = ops.slice(_order(x, axis, descending), along(x, axis, ranks))
    return ops.take_along_axis(x, order, axis), order


@lowers("sort", "sort.stable")
def sort(call: Call, x: Tensor, dim: int, descending: bool, **_: Any) -> tuple[Tensor, Tensor]:
    return _ranked(x, dim, descending, slice(None))


@lowers("topk")
def topk(call: Call, x: Tensor, k: int, dim: int, largest: bool, _: bool) -> tuple[Tensor, Tensor]:
    return ops.topk(vector(x), k, dim, largest=largest)


@lowers("kthvalue")
def kthvalue(call: Call, x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    return [y if keepdim else y.squeeze(dim) for y in _ranked(x, dim, False, slice(k - 1, k))]


@lowers("median.dim")
def median_along(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The lower of the middle two, or the first NaN."""
    x = vector(x)
    values, places = kthvalue(call, x, (x.shape[dim] + 1) // 2, dim, keepdim)
    largest = ops.max(x, [dim], keepdims=keepdim)
    has_nan = largest != largest
    first_nan = ops.argmax(x, dim, keepdims=keepdim)
    return [ops.where(has_nan, largest, values), ops.where(has_nan, first_nan, places)]


@lowers("nanmedian.dim")
def nanmedian_along(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    x = vector(x)
    count = ops.sum(x == x, [dim], keepdims=True)
    middle = (ops.where(count == 0, x.shape[dim], count) - 1) // 2
    places = ops.take_along_axis(ops.argsort(x, dim), middle, dim)
    return [y if keepdim else y.squeeze(dim) for y in (ops.take_along_axis(x, places, dim), places)]


def _of_all(along_axis: Callable[..., list[Tensor]]) -> Callable[..., Tensor]:
    def lower(call: Call, x: Tensor) -> Tensor:
        if type(x.size) is int and x.size == 0:
            return filled((), math.nan, kr.float32, x.device)
        return along_axis(call, x.reshape(-1), 0, False)[0]

    return lower


lowers("median")(_of_all(median_along))
lowers("nanmedian")(_of_all(nanmedian_along))


# Up to so many bounds or values in a row, comparing every pair is quicker than sorting.
_FEW_TO_SEARCH = 128


def search_rows(bounds: Tensor, x: Tensor, side: str, sorter: Tensor | None = None) -> Tensor:
    """`ops.searchsorted`, where each row of `x` may have bounds of its own."""
    if bounds.ndim == 1:
        return ops.searchsorted(bounds, x, side, sorter)
    count = bounds.shape[-1]
    if any(type(size) is int and size <= _FEW_TO_SEARCH for size in (count, x.shape[-1])):
        x, bounds = x.unsqueeze(-1), bounds.unsqueeze(-2)
        return ops.sum((bounds <= x if side == "right" else bounds < x) | (x != x), [-1])
    # In a stable sort of both together, the bounds that come before a value are counted.
    is_right = side == "right"
    order = ops.argsort(ops.concat([bounds, x] if is_right else [x, bounds], -1))
    passed = ops.cumulative_sum(order < count if is_right else order >= x.shape[-1], -1)
    ranks = ops.argsort(order)
    ranks = ranks[..., count:] if is_right else ranks[..., : x.shape[-1]]
    return ops.where(x != x, count, ops.take_along_axis(passed, ranks))


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    call: Call, bounds: Tensor, x: Any, *, right: bool, side: str | None, sorter: Any, **_: Any
) -> Tensor:
    side, (bounds, x) = side or ("right" if right else "left"), promoted(call, bounds, x)
    if sorter is not None:
        inside = (sorter >= 0) & (sorter < bounds.shape[-1])
        ops.check_all(inside, "sorter index {} is out of range", sorter, error="index")
    return search_rows(bounds, x, side, sorter)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def bucketize(call: Call, x: Any, bounds: Tensor, *, right: bool, **_: Any) -> Tensor:
    x, bounds = promoted(call, x, bounds)
    return ops.searchsorted(bounds, x, "right" if right else "left")
