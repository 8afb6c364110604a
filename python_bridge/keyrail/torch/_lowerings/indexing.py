"""Reading and writing the elements that tensors of indices pick."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import FLOAT8_DTYPES
from keyrail.torch._layouts import aten
from keyrail.torch._lowerings.common import (
    check_fits,
    check_same_dtype,
    convert,
    filled,
    from_parts,
    operand,
    positions,
    vector,
    widen,
)
from keyrail.torch._lowerings.reductions import scan
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import inverse


def not_negative(indices: Tensor) -> Tensor:
    """Most of PyTorch's operators refuse an index that Keyrail's would count from the end."""
    message = "index {} is out of range, since this operator takes no negative ones"
    ops.check_all(indices >= 0, message, indices, error="index")
    return indices


def summed_at(values: Tensor, indices: Tensor, axis: int, size: int) -> Tensor:
    """`ops.scatter_add` for every dtype, with a vector of indices that are not negative."""
    if values.dtype.kind == "f":
        return ops.scatter_add(values, indices, axis, size)
    if values.dtype.kind == "c":
        return from_parts(*(summed_at(x, indices, axis, size) for x in (values.real, values.imag)))
    # Differences of running sums, which are exact in integers.
    order = ops.argsort(indices)
    totals = ops.cumulative_sum(ops.gather(values, order, axis), axis, include_initial=True)
    bounds = ops.searchsorted(ops.gather(indices, order, 0), positions(size + 1, values.device))
    return ops.diff(ops.gather(totals, bounds, axis), 1, axis).to(values.dtype)


def _flat_indices(indices: list[Tensor], sizes: tuple[int, ...]) -> Tensor:
    """Positions in the row-major order of those axes. Gathering from a range checks each index."""
    flat = None
    for index, size in zip(indices, sizes, strict=True):
        checked = ops.gather(positions(size, index.device), index, 0)
        flat = checked if flat is None else flat * size + checked
    assert flat is not None
    return flat


def _adjacent(x: Tensor, given: list[Tensor | None]) -> tuple[list[Tensor], int, list[int]]:
    """Integer indices, the first axis that they apply to, and the order of axes that they need."""
    indices: list[Tensor | None] = []
    for index in given:
        is_mask = index is not None and index.dtype in (kr.bool, kr.uint8)
        indices += ops.nonzero(index) if is_mask else [index]
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    arrays = [index for index in indices if index is not None]
    if axes[-1] - axes[0] + 1 == len(axes):
        return arrays, axes[0], list(range(x.ndim))
    return arrays, 0, axes + [axis for axis in range(x.ndim) if axis not in axes]


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else ops.permute_dims(x, order)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Tensor, given: list[Tensor | None]) -> Tensor:
    indices, axis, order = _adjacent(x, given)
    if len(indices) == 1:
        return ops.gather(x, indices[0], axis)
    return ops.index(_permuted(x, order), indices, axis)


@lowers("index_put", "_unsafe_index_put")
def index_put(
    call: Call, x: Tensor, given: list[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    if accumulate and x.dtype in FLOAT8_DTYPES:
        call.refuse(f"with accumulate=True on {x.dtype}")
    if call.node.target is aten.index_put.default and (values.size == 1) is not True:
        check_same_dtype("index_put", x, values)
    check_fits(values, x.dtype, x.device)  # One number for a mask may have another dtype.
    values = convert(values, x.dtype)
    *skipped, mask = given
    if (
        mask is not None
        and mask.dtype == kr.bool
        and all(item is None for item in skipped)
        and all(type(size) is int and size == 1 for size in values.shape)
    ):  # With no size that depends on data, a device need not be waited for.
        mask = mask.reshape((*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
        return ops.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    indices, axis, order = _adjacent(x, given)
    x = _permuted(x, order)
    if accumulate:
        result = x + _accumulated(x.shape, indices, values, axis)
    else:
        result = ops.index_put_.pure(x, indices, values, axis)
    return _permuted(result, inverse(order))


@lowers("_index_put_impl")
def index_put_in_eager(call: Call, *args: Any) -> Tensor:
    """Its last argument only lets a kernel skip the checks of the indices."""
    return index_put(call, *args[:-1])


def _accumulated(
    shape: tuple[int, ...], indices: list[Tensor], values: Tensor, axis: int
) -> Tensor:
    end = axis + len(indices)
    flat = _flat_indices(indices, shape[axis:end])
    picked = (*shape[:axis], *flat.shape, *shape[end:])
    values = values.reshape(values.shape[max(values.ndim - len(picked), 0) :])
    values = ops.broadcast_to(values, picked).reshape((*shape[:axis], flat.size, *shape[end:]))
    return summed_at(values, flat.reshape(-1), axis, math.prod(shape[axis:end])).reshape(shape)


@lowers("index_select")
def index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x = vector(x)
    return ops.gather(x, not_negative(vector(indices)), dim)


def _put_along(
    call: Call, x: Tensor, dim: int, indices: Tensor, values: Tensor, accumulate: bool = False
) -> Tensor:
    x = vector(x)
    return index_put(call, x, [*[None] * (dim % x.ndim), vector(indices)], values, accumulate)


@lowers("index_add")
def index_add(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Any
) -> Tensor:
    if alpha != 1:
        scaled = widen(source)
        source = (scaled * operand(alpha, scaled.dtype)).to(x.dtype)
    return _put_along(call, x, dim, not_negative(indices), source, accumulate=True)


@lowers("index_copy")
def index_copy(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return _put_along(call, x, dim, not_negative(indices), source)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(call: Call, x: Tensor, dim: int, indices: Tensor, value: Any) -> Tensor:
    check_fits(value, x.dtype, x.device)
    return _put_along(call, x, dim, indices, filled((), value, x.dtype, x.device))


def _coordinates(x: Tensor, dim: int, indices: Tensor) -> list[Tensor]:
    """For gather and scatter: `indices` along one axis, and its own positions along the others."""
    return [
        not_negative(indices)
        if axis == dim % x.ndim
        else positions(size, x.device, x.ndim - 1 - axis)
        for axis, size in enumerate(indices.shape)
    ]


def _is_empty(x: Tensor) -> bool:
    return type(x.size) is int and x.size == 0


@lowers("gather")
def gather(call: Call, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if _is_empty(indices):
        return filled(indices.shape, 0, x.dtype, x.device)
    return ops.index(vector(x), _coordinates(vector(x), dim, vector(indices)))


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    if _is_empty(indices):
        return x
    if reduce is not None:
        source = (
            source
            if isinstance(source, Tensor)
            else filled(indices.shape, source, x.dtype, x.device)
        )
        return scatter_reduce(call, x, dim, indices, source, "sum" if reduce == "add" else "prod")
    x, indices = vector(x), vector(indices)
    values = _cropped(source, indices) if isinstance(source, Tensor) else operand(source, x.dtype)
    return ops.index_put_.pure(x, _coordinates(x, dim, indices), values)


def _cropped(source: Tensor, indices: Tensor) -> Tensor:
    return ops.slice(vector(source), [slice(size) for size in indices.shape])


@lowers("scatter_add", "scatter_reduce.two")
def scatter_reduce(
    call: Call,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Tensor:
    if _is_empty(indices):
        return x
    x, indices = vector(x), vector(indices)
    places = _flat_indices(_coordinates(x, dim, indices), x.shape).reshape(-1)
    old, values = x.reshape(-1), _cropped(source, indices).reshape(-1)
    return _reduced_at(old, places, values, reduce, include_self).reshape(x.shape)


def _reduced_at(
    old: Tensor, places: Tensor, values: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """All three are vectors. Of the writes to one place, `index_put_` keeps the last."""
    if reduce in ("sum", "mean"):
        base = old if include_self else ops.index_put_.pure(old, [places], False)
        total = base + summed_at(values, places, 0, old.size)
        if reduce == "sum":
            return total
        dtype = kr.float32 if old.dtype.kind == "f" else kr.int64
        counts = summed_at(filled(places.shape, 1, dtype, old.device), places, 0, old.size)
        counts = ops.maximum(counts + int(include_self), 1)
        return total / counts if old.dtype.kind in "fc" else total // counts

    if reduce == "prod":
        order = ops.argsort(places)
        places, values = scan([places[order], values[order]], 0, _product_within_a_place)
    else:
        order = ops.argsort(values, descending=reduce == "amin")
        places, values = places[order], values[order]
    if include_self:
        combine = {"prod": ops.multiply, "amax": ops.maximum, "amin": ops.minimum}[reduce]
        values = combine(values, old[places])
    return ops.index_put_.pure(old, [places], values)


def _product_within_a_place(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
    return [later[0], ops.where(earlier[0] == later[0], earlier[1] * later[1], later[1])]


@lowers("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = kr.broadcast_arrays(x, mask)
    # Place 0 stands for the elements that stay, so a source that is too short is an IndexError.
    places = ops.cumulative_sum(mask.reshape(-1)).reshape(mask.shape) * mask
    source = ops.concat([filled([1], 0, x.dtype, x.device), source.reshape(-1)])
    return ops.where(mask, ops.gather(source, places, 0), x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(call: Call, gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    mask = ops.broadcast_to(mask, gradient.shape).reshape(-1)
    places = ops.cumulative_sum(mask) * mask
    return summed_at(gradient.reshape(-1), places, 0, math.prod(shape) + 1)[1:].reshape(shape)


@lowers("masked_select")
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    return ops.masked_select(*kr.broadcast_arrays(x, mask))


@lowers("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    return ops.stack(ops.nonzero(vector(x)), 1)[:, : x.ndim]


@lowers("repeat_interleave.Tensor")
def repeat_interleave(call: Call, counts: Tensor, *, output_size: int | None) -> Tensor:
    indices = ops.repeat_indices(counts)
    if output_size is None:
        return indices
    kr.assume(indices.size == output_size)
    return indices.reshape(output_size)


@lowers("nonzero_static")
def nonzero_static(call: Call, x: Tensor, *, size: int, fill_value: int) -> Tensor:
    counts = ops.cumulative_sum((x != 0).reshape(-1))
    places = ops.searchsorted(counts, positions(size, x.device) + 1).unsqueeze(-1)
    digits = [places // math.prod(x.shape[i + 1 :]) % n for i, n in enumerate(vector(x).shape)]
    return ops.where(places < x.size, ops.concat(digits, 1), fill_value)[:, : x.ndim]


@lowers("index_reduce")
def index_reduce(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    source = vector(source)
    indices = indices.reshape(indices.size, *[1] * (source.ndim - 1 - dim % source.ndim))
    indices = ops.broadcast_to(indices, source.shape)
    return scatter_reduce(call, x, dim, indices, source, reduce, **options)


@lowers("take")
def take(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return ops.gather(x.reshape(-1), indices, 0)


@lowers("put")
def put(call: Call, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat = index_put(call, x.reshape(-1), [indices.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(x.shape)
