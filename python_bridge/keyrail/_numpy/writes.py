"""NumPy's functions that write to their first argument."""

from __future__ import annotations

from typing import Any

import keyrail as kr
from keyrail import Tensor
from keyrail._numpy.common import Unsupported, bounded, implements, mask_for, store, tensors


def _cycled(values: Any, count: int, x: Tensor) -> Tensor:
    """`count` of the values, over and over, to be written to `x`."""
    flat = kr.asarray(values, x.dtype, device=x.device).reshape(-1)
    if flat.size == 0:
        raise Unsupported
    return flat.take(kr.arange(count, device=x.device) % flat.size)


@implements("copyto")
def _copyto(dst: Tensor, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    is_number = type(src) in (bool, int, float, complex)
    store(src if is_number else tensors(dst, src)[1], dst, where, casting)


@implements("put")
def _put(a: Tensor, ind: Any, v: Any, mode: str = "raise") -> None:
    places = bounded(kr.asarray(ind, device=a.device).reshape(-1), a.size, mode)
    if places.dtype is kr.bool:
        raise Unsupported
    flat = a.ravel()
    flat[places] = _cycled(v, places.size, a)
    if not a.is_contiguous():
        a.copy_(flat.reshape(a.shape))


@implements("putmask")
def _putmask(a: Tensor, mask: Any, values: Any) -> None:
    chosen = kr.asarray(mask, kr.bool, device=a.device).reshape(a.shape)
    store(_cycled(values, a.size, a).reshape(a.shape), a, mask_for(a, chosen))


@implements("put_along_axis")
def _put_along_axis(arr: Tensor, indices: Any, values: Any, axis: int | None) -> None:
    places = kr.asarray(indices, device=arr.device)
    if axis is None or places.ndim != arr.ndim or places.dtype.kind not in "iu":
        raise Unsupported
    index = [
        kr.arange(size, device=arr.device).reshape(size, *[1] * (arr.ndim - 1 - i))
        for i, size in enumerate(arr.shape)
    ]
    index[axis] = places
    arr[*index] = values


@implements("fill_diagonal")
def _fill_diagonal(a: Tensor, val: Any) -> None:
    if a.ndim != 2:
        raise Unsupported
    diagonal = a.diagonal()
    diagonal.copy_(_cycled(val, diagonal.size, a))


@implements("nan_to_num")
def _nan_to_num(x: Tensor, copy: bool = True, **replacements: Any) -> Tensor:
    result = kr.nan_to_num(x, **replacements).to(x.dtype)
    return result if copy else x.copy_(result)
