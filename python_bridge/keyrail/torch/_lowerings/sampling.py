"""`grid_sample` and its gradients.

PyTorch's decomposition for images reads the first pixel for each point outside, and multiplies it
by 0. So one NaN or infinity there would fill all the padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype, positions, widen
from keyrail.torch._table import Call, lowers

_BILINEAR, _NEAREST, _BICUBIC = 0, 1, 2
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2
_CUBIC_SHARPNESS = -0.75


class _Tap(NamedTuple):
    """A neighbour, along one axis, of each point of the grid."""

    place: Tensor
    weight: Any
    slope: Any  # The derivative of the weight by the grid's coordinate.


def _padded(place: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Where the padding takes a coordinate in pixels, and the derivative of that."""
    width, slope = size - 1 if align_corners else size, ops.ones_like(place)
    if padding == _REFLECTION:
        edge = 0.0 if align_corners else -0.5
        phase = ops.remainder(place - edge, 2 * kr.sym_max(width, 1))
        place = edge + ops.minimum(phase, 2 * width - phase)
        slope = ops.where(phase < width, slope, -slope)
    if padding != _ZEROS:
        slope = ops.where((place > 0) & (place < size - 1), slope, 0.0)
        place = ops.where(place > 0, ops.minimum(place, size - 1), 0.0)  # NaN too goes to 0.
    return place, slope


def _cubic(d: Tensor, is_near: bool) -> tuple[Tensor, Tensor]:
    """Keys's weight at a distance that is up to 1 or else from 1 to 2, and its derivative."""
    a = _CUBIC_SHARPNESS
    if is_near:
        return ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a


def _taps(unit: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    """For a coordinate that runs from -1 to 1."""
    width = size - 1 if align_corners else size
    place = ((unit + 1) * width - (0 if align_corners else 1)) / 2
    if mode == _BICUBIC:  # Here it is the neighbours that are padded, and not the point.
        low, taps = ops.floor(place), []
        for offset, sign in (-1, 1), (0, 1), (1, -1), (2, -1):
            weight, slope = _cubic((place - low - offset) * sign, offset in (0, 1))
            at, _ = _padded(low + offset, size, padding, align_corners)
            taps.append(_Tap(at, weight, slope * sign * width / 2))
        return taps
    place, slope = _padded(place, size, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(ops.round(place), 1, 0)]
    low, slope = ops.floor(place), slope * width / 2
    return [_Tap(low, low + 1 - place, -slope), _Tap(low + 1, place - low, slope)]


def _table(x: Tensor) -> Tensor:
    """A row of channels for each pixel."""
    batch, channels, *sizes = x.shape
    return ops.copy(ops.moveaxis(widen(x), [1], [-1])).reshape(batch * math.prod(sizes), channels)


def _corners(
    x: Tensor, grid: Tensor, *settings: Any
) -> Iterator[tuple[Tensor, Tensor, tuple[_Tap, ...]]]:
    """Each neighbour's row in the table, whether it has one, and its tap along each axis."""
    sizes = x.shape[2:]
    units = [widen(grid[..., axis, None]) for axis in reversed(range(len(sizes)))]
    for taps in product(*(_taps(*each, *settings) for each in zip(units, sizes, strict=True))):
        inside: Any = True
        pixels = positions(x.shape[0], x.device, grid.ndim - 1)
        for tap, size in zip(taps, sizes, strict=True):
            inside = inside & (tap.place >= 0) & (tap.place < size)
            pixels = pixels * size + ops.where(inside, tap.place, 0.0).to(kr.int64)
        yield pixels.squeeze(-1), inside, taps


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    check_same_dtype("grid_sample", x, grid)
    table = _table(x)
    y: Any = 0
    for pixels, inside, taps in _corners(x, grid, *settings):
        weight = math.prod(tap.weight for tap in taps)
        if x.ndim == 4:  # Only in images does a coordinate that is not finite give NaN.
            y = y + ops.where(inside, table[pixels], 0.0) * weight
        else:
            y = y + ops.where(inside, table[pixels] * weight, 0.0)
    return ops.moveaxis(y, [-1], [1])


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    call: Call, gradient: Tensor, x: Tensor, grid: Tensor, *options: Any
) -> tuple[Tensor | None, Tensor]:
    *settings, wanted = options
    table, gradient = _table(x), ops.moveaxis(widen(gradient), [1], [-1])
    of_table, of_grid = ops.zeros_like(table), [0] * grid.shape[-1]
    for pixels, inside, taps in _corners(x, grid, *settings):
        weights = [tap.weight for tap in taps]
        share = ops.where(inside, gradient * math.prod(weights), 0.0)
        of_table = of_table + ops.scatter_add(share, pixels, 0, table.shape[0])
        pull = ops.sum(gradient * table[pixels], [-1], keepdims=True)
        for axis, tap in enumerate(taps):
            slope = math.prod(weights[:axis] + weights[axis + 1 :]) * tap.slope
            of_grid[axis] += ops.where(inside, pull * slope, 0.0)
    of_input = ops.moveaxis(of_table.reshape(x.shape[0], *x.shape[2:], x.shape[1]), [-1], [1])
    return of_input if wanted[0] else None, ops.concat(of_grid[::-1], -1)
