"""Reductions over segments of an axis, whose lengths are data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, positions, widen
from keyrail.torch._lowerings.indexing import scatter_reduce
from keyrail.torch._table import Call, lowers

# For each reduction, what an empty segment gives, and its name in `scatter_reduce`.
_REDUCTIONS = {
    "sum": (0, "sum"),
    "mean": (0, "sum"),
    "prod": (1, "prod"),
    "max": (-math.inf, "amax"),
    "min": (math.inf, "amin"),
}


@dataclass(frozen=True)
class _Segments:
    """The data is seen as a matrix whose rows are all the positions up to and along the axis.

    Results have a row for each slot: a line's segments, and then one for what belongs to none.
    """

    call: Call
    offsets: Tensor
    slots: Tensor  # That of each row of the data.
    columns: tuple[int, ...]

    @staticmethod
    def of(call: Call, x: Tensor, axis: int, lengths: Any, offsets: Any) -> _Segments:
        axis %= x.ndim
        if offsets is None:
            offsets = ops.cumulative_sum(lengths, -1, include_initial=True)
        if offsets.shape[:-1] != x.shape[:axis] or offsets.dtype.kind != "i":
            raise ValueError(f"segment_reduce needs a row of integers for each of {x.shape[:axis]}")
        size, lines = x.shape[axis], math.prod(x.shape[:axis])
        is_inside = (offsets >= 0) & (offsets <= size)
        ops.check_all(is_inside, "a segment ends at {}, which is outside the data", offsets)
        ops.check_all(ops.diff(offsets) >= 0, "a segment has a negative length")
        starts = offsets.reshape(lines, offsets.shape[-1]) + positions(lines, x.device, 1) * size
        slots = ops.searchsorted(starts.reshape(-1), positions(lines * size, x.device), "right")
        slots = ops.where(slots == 0, offsets.size, slots) - 1
        return _Segments(call, offsets, slots, x.shape[axis + 1 :])

    def rows(self, x: Tensor) -> Tensor:
        return widen(x).reshape(self.slots.size, math.prod(self.columns))

    def reduced(self, rows: Tensor, reduce: str, initial: Any = None) -> Tensor:
        empty, name = _REDUCTIONS[reduce]
        shape = self.offsets.size, rows.shape[1]
        start = filled(shape, empty if initial is None else initial, rows.dtype, rows.device)
        if name == "sum":
            return start + ops.scatter_add(rows, self.slots, 0, shape[0])
        slots = ops.broadcast_to(self.slots.unsqueeze(1), rows.shape)
        return scatter_reduce(self.call, start, 0, slots, rows, name)

    def count(self, marks: Tensor) -> Tensor:
        """For each element, how many of its segment are marked."""
        return self.reduced(marks.to(kr.float32), "sum")[self.slots]

    def without_spares(self, results: Tensor) -> Tensor:
        results = results.reshape((*self.offsets.shape, *self.columns))
        return ops.slice(results, [..., slice(-1), *[slice(None)] * len(self.columns)])

    def spread(self, results: Tensor) -> Tensor:
        """For each element its segment's result, or 0."""
        widths = [0, 0] * (self.offsets.ndim - 1) + [0, 1] + [0, 0] * len(self.columns)
        padded = ops.pad(widen(results), widths)
        return padded.reshape(self.offsets.size, math.prod(self.columns))[self.slots]

    def lengths(self, dtype: kr.DType) -> Tensor:
        """Shaped to divide the results."""
        lengths = ops.diff(self.offsets).to(dtype)
        return lengths.reshape((*lengths.shape, *[1] * len(self.columns)))


def _canonical(reduce: str) -> str:
    name = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if name not in _REDUCTIONS:
        raise ValueError(f"segment_reduce has the reductions {list(_REDUCTIONS)}, not {reduce!r}")
    return name


@lowers("segment_reduce")
def segment_reduce(
    call: Call, x: Tensor, reduce: str, *, lengths: Any, offsets: Any, axis: int, **options: Any
) -> Tensor:
    segments, initial = _Segments.of(call, x, axis, lengths, offsets), options["initial"]
    if offsets is None and not options["unsafe"]:
        total = segments.offsets[..., -1]
        ops.check_all(total == x.shape[axis], "the segments cover only {} of the data", total)
    y = segments.without_spares(segments.reduced(segments.rows(x), _canonical(reduce), initial))
    if reduce != "mean":
        return y
    counts = segments.lengths(y.dtype)
    return y / (counts if initial is None else ops.maximum(counts, 1))


@lowers("_segment_reduce_backward")
def segment_reduce_backward(
    call: Call, gradient: Tensor, y: Tensor, x: Tensor, reduce: str, *, initial: Any, **where: Any
) -> Tensor:
    segments, reduce = _Segments.of(call, x, **where), _canonical(reduce)
    rows = segments.rows(x)
    if reduce == "mean":
        gradient = widen(gradient) / segments.lengths(rows.dtype)
    shares = segments.spread(gradient)
    if reduce in ("max", "min"):
        wins = (rows == segments.spread(y)) | (rows != rows)
        # Eager splits a gradient among ties only if it is positive.
        shares = ops.where(wins, ops.where(shares > 0, shares / segments.count(wins), shares), 0.0)
    elif reduce == "prod":
        others = segments.spread(y) / rows
        for cannot_divide in rows == 0, rows != rows:
            rest = segments.reduced(ops.where(cannot_divide, 1.0, rows), reduce, initial)
            rest = rest[segments.slots] * ops.where(segments.count(cannot_divide) > 1, rows, 1.0)
            others = ops.where(cannot_divide, rest, others)
        shares = ops.where(segments.spread(ops.ones_like(y)) == 1, shares * others, 0.0)
    return shares.reshape(x.shape)
