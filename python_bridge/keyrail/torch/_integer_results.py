"""Interpolation to integers, where PyTorch's decompositions round otherwise than its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

_CUBIC_SHARPNESS = -0.75
_MOST_WEIGHT_BITS = 22


def linspace(others: Callable[..., Any], start: Any, end: Any, steps: int, **options: Any) -> Any:
    """Eager truncates the ends first, and counts from the nearer one in float64."""
    dtype = options.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex or steps < 2:
        return others(start, end, steps, **options)
    start, end = (
        x.to(dtype).double()
        if isinstance(x, torch.Tensor)
        else torch.full((), math.trunc(x), dtype=torch.float64)
        for x in (start, end)
    )
    step, places = (end - start) / (steps - 1), torch.arange(steps)
    is_early = places < steps // 2
    counts = torch.where(is_early, places, places - (steps - 1))
    # Its multiply-add rounds once. Each half of the step times a count is exact.
    high = step.float().double()
    return (torch.where(is_early, start, end) + high * counts + (step - high) * counts).to(dtype)


def resize_bytes(
    x: torch.Tensor,
    sizes: Sequence[int],
    mode: str,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> torch.Tensor:
    """A linear or cubic resize of images. Eager rounds after each axis."""
    taps = 2 if mode == "linear" else 4
    layout = torch._prims_common.suggest_memory_format(x)
    for axis in 1, 0:
        size, count = x.shape[2 + axis], sizes[axis]
        if size != count:
            places = _sources(size, count, align_corners, factors[axis] if factors else None)
            x = _resized_rows(x.movedim(2 + axis, -1), places, taps).movedim(-1, 2 + axis)
    return x.clone(memory_format=layout)


def _sources(size: int, count: int, align_corners: bool, factor: float | None) -> torch.Tensor:
    """Where each pixel of the result lies in the input."""
    pixels = torch.arange(count).double()
    if align_corners:
        return pixels * ((size - 1) / torch.sym_max(count - 1, 1))
    return (pixels + 0.5) * (1 / factor if factor else size / count) - 0.5


def _resized_rows(x: torch.Tensor, places: torch.Tensor, taps: int) -> torch.Tensor:
    places = (places.clamp(min=0) if taps == 2 else places).unsqueeze(1)
    nearest = places.floor().clamp(max=x.shape[-1] - 1)
    offsets = torch.arange(taps) + 1 - taps // 2
    weights = _filter((offsets - (places - nearest).clamp(0, 1)).abs(), taps)
    columns = (nearest.long() + offsets).clamp(0, x.shape[-1] - 1)
    # Taps beyond an edge add their weights to that of the edge, before it is rounded.
    same = columns.unsqueeze(2) == columns.unsqueeze(1)
    so_far = (weights.unsqueeze(1) * same.tril()).sum(2)
    weights = torch.where(same.triu(1).any(2), 0.0, so_far)
    # The weights are in fixed point, with as many bits as let the largest fit in an int16.
    scales = 2.0 ** torch.arange(1, _MOST_WEIGHT_BITS + 1).double()
    bits = (so_far.max() * scales + 0.5 < 2**15).sum().int()
    fixed = (weights * (1 << bits) + 0.5 * weights.sign()).int()
    totals = (x[..., columns].int() * fixed).sum(-1, dtype=torch.int32) + (1 << (bits - 1))
    return (totals >> bits).clamp(0, 255).to(torch.uint8)


def _filter(distance: torch.Tensor, taps: int) -> torch.Tensor:
    if taps == 2:
        return 1 - distance
    a, d = _CUBIC_SHARPNESS, distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return torch.where(d < 1, near, far)
