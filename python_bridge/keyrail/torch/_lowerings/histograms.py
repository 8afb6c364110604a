"""Counting how many elements fall into each bin."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, positions, widen
from keyrail.torch._table import Call, lowers


@lowers("bincount")
def bincount(call: Call, x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    if x.ndim != 1 or (x.dtype.kind not in "iu" and (x.size == 0) is not True):
        raise ValueError(f"bincount needs a vector of integers, not {x.dtype}{list(x.shape)}")
    if weights is not None and weights.shape != x.shape:
        raise ValueError(f"bincount has weights of shape {weights.shape} for {x.shape}")
    if minlength < 0:
        raise ValueError(f"bincount needs a minlength of at least 0, not {minlength}")
    x = x.to(kr.int64)
    ops.check_all(x >= 0, "bincount takes no negative numbers, such as {}", x)
    ops.check_all(x < 2**62, "bincount cannot make as many bins as {} needs", x)
    size = ops.item(ops.concat([x + 1, filled([1], minlength, kr.int64, x.device)]).max())
    if weights is not None and call.dtype.kind == "f":
        return ops.scatter_add(weights.to(call.dtype), x, 0, size)
    return ops.diff(ops.searchsorted(ops.sort(x), positions(size + 1, x.device)))


@lowers("histc")
def histc(call: Call, x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    """Equal bounds mean those of the data. If those are equal too, all goes to the middle bin."""
    x = widen(x).reshape(-1)
    if low == high and not (type(x.size) is int and x.size == 0):
        low, high = x.min(), x.max()
        ops.check_all(ops.isfinite(low) & ops.isfinite(high), "the range of histc is not finite")
    inside = (x >= low) & (x <= high)
    places = ops.minimum((x - low) * bins / (high - low), bins - 1)
    places = ops.where(inside & (low != high), places.to(kr.int64), bins // 2)
    return ops.scatter_add(inside.to(x.dtype), places, 0, bins)


def _even_edges(x: Tensor, bins: int, bounds: list[float] | None) -> Tensor:
    if bounds is None and x.size > 0:
        low, high = widen(x.min()), widen(x.max())
        ops.check_all(ops.isfinite(low) & ops.isfinite(high), "a histogram's range is not finite")
    else:
        low, high = (widen(filled((), end, x.dtype, x.device)) for end in bounds or (0, 1))
    margin = (low == high).to(low.dtype) / 2
    low, high = low - margin, high + margin
    # Counting from the nearer end keeps both ends exact.
    step, counts = (high - low) / bins, positions(bins + 1, x.device).to(low.dtype)
    edges = ops.where(counts < (bins + 1) // 2, low + step * counts, high - step * (bins - counts))
    return edges.to(x.dtype)


def _coordinates(points: Tensor) -> list[Tensor]:
    return [points[..., axis].reshape(-1) for axis in range(points.shape[-1])]


@lowers("_histogramdd_bin_edges")
def even_edges(call: Call, points: Tensor, bins: list[int], **options: Any) -> list[Tensor]:
    bounds = options["range"]
    return [
        _even_edges(x, bins[axis], bounds and bounds[2 * axis : 2 * axis + 2])
        for axis, x in enumerate(_coordinates(points))
    ]


@lowers("_histogramdd_from_bin_tensors")
def count_between(
    call: Call, points: Tensor, edges: list[Tensor], *, weight: Any, density: bool, **_: Any
) -> Tensor:
    """A bin includes its lower edge, and the last one its upper edge too."""
    shape = [each.size - 1 for each in edges]
    places: Any = 0
    inside: Any = True
    for x, bounds in zip(_coordinates(points), edges, strict=True):
        places = places * (bounds.size - 1) + ops.searchsorted(bounds[1:-1], x, "right")
        inside = inside & (x >= bounds[0]) & (x <= bounds[-1])
    shares = widen(inside.to(points.dtype))
    if weight is not None:
        shares = ops.where(inside, weight.reshape(-1), shares)
    counts = ops.scatter_add(shares, places, 0, math.prod(shape)).reshape(shape)
    if density:
        counts = counts / counts.sum()
        for later, bounds in enumerate(reversed(edges)):
            counts = counts / ops.diff(bounds).reshape(-1, *[1] * later)
    return counts


@lowers("_histogramdd_from_bin_cts")
def count_evenly(call: Call, points: Tensor, bins: list[int], **options: Any) -> Tensor:
    return count_between(call, points, even_edges(call, points, bins, **options), **options)


@lowers("histogram.bin_ct", "histogram.bins_tensor")
def histogram(call: Call, x: Tensor, bins: Any, **options: Any) -> tuple[Tensor, Tensor]:
    edges = bins if isinstance(bins, Tensor) else _even_edges(x, bins, options["range"])
    return count_between(call, x.unsqueeze(-1), [edges], **options), edges
