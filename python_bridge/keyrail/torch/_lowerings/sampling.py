"""The gradients of `grid_sample`. PyTorch has a decomposition of only its forward pass."""

from __future__ import annotations

from itertools import product

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import positions, widen
from keyrail.torch._table import Call, lowers

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2


def _pixel(unit: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The coordinate in pixels of one from -1 to 1, and its derivative."""
    width = size - 1 if align_corners else size
    place, slope = (unit * width + size - 1) / 2, ops.ones_like(unit) * width / 2
    if padding == _REFLECTION:
        edge = 0.0 if align_corners else -0.5
        phase = ops.remainder(place - edge, 2 * kr.sym_max(width, 1))
        place = edge + ops.minimum(phase, 2 * width - phase)
        slope = ops.where(phase < width, slope, -slope)
    if padding != _ZEROS:
        slope = ops.where((place > 0) & (place < size - 1), slope, 0.0)
        place = ops.clip(place, 0, size - 1)
    return place, slope


@lowers("grid_sampler_2d_backward")
def grid_sample_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor]:
    if mode not in (_BILINEAR, _NEAREST):
        call.refuse("in the mode 'bicubic'")
    batch, channels, height, width = x.shape
    # With channels last, each pixel is a row of one table.
    table = ops.permute_dims(widen(x), [0, 2, 3, 1]).reshape(batch * height * width, channels)
    gradient = ops.permute_dims(widen(gradient), [0, 2, 3, 1])
    across, by_x = _pixel(widen(grid[..., :1]), width, padding, align_corners)
    down, by_y = _pixel(widen(grid[..., 1:]), height, padding, align_corners)

    def corners(place: Tensor) -> list[tuple[Tensor, Tensor, int]]:
        """Each neighbour along an axis, with its weight and the slope of that."""
        if mode == _NEAREST:
            return [(ops.round(place), ops.ones_like(place), 0)]
        low = ops.floor(place)
        return [(low, low + 1 - place, -1), (low + 1, place - low, 1)]

    of_table, of_x, of_y = ops.zeros_like(table), ops.zeros_like(across), ops.zeros_like(down)
    for (column, x_weight, x_sign), (row, y_weight, y_sign) in product(
        *map(corners, (across, down))
    ):
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        column, row = (ops.where(inside, at, 0.0).to(kr.int64) for at in (column, row))
        pixels = ((positions(batch, x.device, 3) * height + row) * width + column).squeeze(-1)
        share = ops.where(inside, gradient, 0.0)
        of_table = of_table + ops.scatter_add(
            share * x_weight * y_weight, pixels, 0, table.shape[0]
        )
        pull = ops.sum(share * table[pixels], [-1], keepdims=True)
        of_x, of_y = of_x + pull * y_weight * x_sign, of_y + pull * x_weight * y_sign
    of_input = ops.permute_dims(of_table.reshape(batch, height, width, channels), [0, 3, 1, 2])
    return of_input if wanted[0] else None, ops.concat([of_x * by_x, of_y * by_y], -1)
