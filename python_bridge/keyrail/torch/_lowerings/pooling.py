"""Pooling. Sliding windows over three axes, or over integers, are taken one axis at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, per_axis, positions, widen
from keyrail.torch._lowerings.indexing import not_negative
from keyrail.torch._table import Call, lowers, lowers_as_given


class _Windows(NamedTuple):
    """Along one axis, which counts from the end. The tensors have a row for each window."""

    axis: int
    taps: Tensor  # Where it reads. A tap that falls outside repeats the nearest that does not.
    inside: Tensor
    counts: Tensor  # What its sum is divided by.

    def aligned(self, x: Tensor) -> Tensor:
        """Makes it broadcast over the axes that follow."""
        return x.reshape((*x.shape, *[1] * (-1 - self.axis)))


def _sliding(
    x: Tensor, rank: int, settings: tuple[Any, ...], ceil_mode: bool, counts_padding: bool = True
) -> list[_Windows]:
    kernel, stride, padding, dilation = settings
    each = zip(
        *(per_axis(s, rank) for s in (kernel, stride or kernel, padding, dilation)), strict=True
    )
    found = []
    for axis, (length, step, side, gap) in enumerate(each, -rank):
        size, reach = x.shape[axis], (length - 1) * gap
        room = size + 2 * side - reach - 1
        if ceil_mode:
            room = kr.sym_min(room + step - 1, size + side - 1)
        starts = positions(room // step + 1, x.device) * step - side
        first = ops.where(starts < 0, starts % gap, starts)
        last = starts + ops.minimum(size - 1 - starts, reach) // gap * gap
        counts = ops.minimum(size + side - starts, length) if counts_padding else last - first + 1
        taps = starts.unsqueeze(-1) + positions(length, x.device) * gap
        first, last = first.unsqueeze(-1), last.unsqueeze(-1)
        inside = (taps >= first) & (taps <= last)
        found.append(_Windows(axis, ops.clip(taps, first, last), inside, counts))
    return found


def _average(x: Tensor, windows: list[_Windows], divisor: int | None) -> Tensor:
    x = widen(x)
    for w in windows:
        x = ops.sum(ops.where(w.aligned(w.inside), ops.gather(x, w.taps, w.axis), False), [w.axis])
    return _divided(x, windows, divisor)


def _divided(x: Tensor, windows: list[_Windows], divisor: int | None) -> Tensor:
    counts: Any = divisor or math.prod(w.aligned(w.counts) for w in windows)
    if x.dtype.kind != "f":
        return ops.sign(x) * (abs(x) // counts)
    return x / (divisor or counts.to(x.dtype))


def _largest(x: Tensor, windows: list[_Windows]) -> tuple[Tensor, Tensor]:
    """The last axis goes first, so that of equal elements the first in row-major order wins."""
    sizes = x.shape[-len(windows) :]
    places = ops.broadcast_to(positions(math.prod(sizes), x.device).reshape(sizes), x.shape)
    for w in reversed(windows):
        x, places = ops.gather(x, w.taps, w.axis), ops.gather(places, w.taps, w.axis)
        winners = ops.argmax(x, w.axis, keepdims=True)
        x, places = (
            ops.max(x, [w.axis]),
            ops.take_along_axis(places, winners, w.axis).squeeze(w.axis),
        )
    return x, places


lowers_as_given("_adaptive_avg_pool2d _adaptive_avg_pool3d", ops.adaptive_avg_pool)
lowers_as_given("adaptive_max_pool2d adaptive_max_pool3d", ops.adaptive_max_pool)


@lowers("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_backward(call: Call, gradient: Tensor, x: Tensor) -> Tensor:
    return ops.interpolate_gradient(gradient, x.shape[-_rank(call) :], "area")


def _rank(call: Call) -> int:
    return 3 if "3d" in str(call.node.target) else 2


@lowers("avg_pool2d", "avg_pool3d")
def average(call: Call, x: Tensor, kernel: Any, stride: Any, padding: Any, *options: Any) -> Tensor:
    if _rank(call) == 2 and x.dtype.kind == "f":
        return ops.avg_pool2d(x, kernel, stride or None, padding, *options)
    ceil_mode, counts_padding, divisor = options
    windows = _sliding(x, _rank(call), (kernel, stride, padding, 1), ceil_mode, counts_padding)
    return _average(x, windows, divisor)


@lowers("avg_pool2d_backward", "avg_pool3d_backward")
def average_backward(call: Call, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    *settings, ceil_mode, counts_padding, divisor = options
    if _rank(call) == 2:
        return ops.avg_pool2d_gradient(
            gradient, x.shape[-2:], options[0], options[1] or None, *options[2:]
        )
    windows = _sliding(x, _rank(call), (*settings, 1), ceil_mode, counts_padding)
    gradient = _divided(widen(gradient), windows, divisor)
    for w in windows:
        spread = ops.where(w.aligned(w.inside), gradient.unsqueeze(w.axis), 0.0)
        gradient = ops.scatter_add(spread, w.taps, w.axis, x.shape[w.axis])
    return gradient


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def largest(call: Call, x: Tensor, kernel: Any, stride: Any, *options: Any) -> tuple[Tensor, Any]:
    if _rank(call) == 2 and x.dtype.kind == "f":
        args = x, kernel, stride or None, *options
        return ops.max_pool2d(*args), ops.max_pool2d_indices(*args) if call.uses(1) else None
    padding, dilation, ceil_mode = options
    return _largest(x, _sliding(x, _rank(call), (kernel, stride, padding, dilation), ceil_mode))


def _fractional_starts(samples: Tensor, room: int, count: int) -> Tensor:
    """A row for each sample, rounded as in eager. The last window ends where the axis does."""
    step = filled((), room, samples.dtype, samples.device) / max(count - 1, 1)
    numbers = positions(count, samples.device)
    starts = ((numbers.to(samples.dtype) + samples) * step).to(kr.int64)
    starts = ops.where(numbers == count - 1, room, starts - (samples * step).to(kr.int64))
    ops.check_all(
        (starts >= 0) & (starts <= room), "a random sample puts a window outside the input"
    )
    return starts


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def fractional(call: Call, x: Tensor, kernel: Any, counts: Any, samples: Tensor) -> list[Tensor]:
    rank = _rank(call)
    kernel, counts = per_axis(kernel, rank), per_axis(counts, rank)
    planes, sizes = x.shape[:-rank], x.shape[-rank:]
    count = math.prod(planes)
    samples = samples[: math.prod(planes[:-1])].reshape(count, rank)
    samples = ops.flip(samples, [1]) if rank == 2 else samples  # Only there is the width first.
    corners, offsets = filled([count, 1], 0, kr.int64, x.device), positions(1, x.device)
    for axis, (size, length, windows) in enumerate(zip(sizes, kernel, counts, strict=True)):
        starts = _fractional_starts(samples[:, axis, None], size - length, windows)
        corners = corners.unsqueeze(2) * size + starts.unsqueeze(1)
        corners = corners.reshape(count, math.prod(counts[: axis + 1]))
        offsets = (offsets.unsqueeze(1) * size + positions(length, x.device)).reshape(-1)
    firsts = positions(count, x.device, 1) * math.prod(sizes) + corners
    taps = x.reshape(-1)[firsts.unsqueeze(2) + offsets]
    results = ops.max(taps, [2]), corners + offsets[ops.argmax(taps, 2)]
    return [y.reshape(*planes, *counts) for y in results]


@lowers("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@lowers("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
@lowers("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def largest_backward(call: Call, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return ops.max_pool_gradient(gradient, rest[-1], x.shape[-_rank(call) :])


@lowers("max_unpool2d", "max_unpool3d")
def unpool(call: Call, x: Tensor, indices: Tensor, sizes: list[int], *_: Any) -> Tensor:
    planes, area = x.shape[: -len(sizes)], math.prod(x.shape[-len(sizes) :])
    count = math.prod(planes)
    places = [positions(count, x.device, 1), not_negative(indices).reshape(count, area)]
    zeros = filled([count, math.prod(sizes)], 0, x.dtype, x.device)
    return ops.index_put_.pure(zeros, places, x.reshape(count, area)).reshape(*planes, *sizes)
