"""Decompositions that give integers, where PyTorch has none, or none that rounds as eager does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from keyrail.torch._errors import EagerValueError

# What each result reads, with what weights, and the largest weight that eager came across.
_Taps = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_REACHES = {"linear": 1, "cubic": 2, "lanczos": 3}
_MOST_WEIGHT_BITS = 22
_EXACT_FLOATS = 2**23


def histc(x: torch.Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    """Only the CPU refuses integers, and Transformers counts them so on any other device."""
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        return NotImplemented
    # Many devices lack float64, and small integers find their bins in float32 just as well.
    are_bounds_small = (
        type(min) is type(max) is int and min < max and (abs(min) + abs(max)) * bins < _EXACT_FLOATS
    )
    fits_float = are_bounds_small and guard_or_false(x.numel() < _EXACT_FLOATS)
    return torch.histc(x.float() if fits_float else x.double(), bins, min, max).to(x.dtype)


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
    step, places = (end - start) / (steps - 1), torch.arange(steps, device=options.get("device"))
    is_early = places < steps // 2
    counts = torch.where(is_early, places, places - (steps - 1))
    # Its multiply-add rounds once. Each half of the step times a count is exact.
    high = step.float().double()
    return (torch.where(is_early, start, end) + high * counts + (step - high) * counts).to(dtype)


def random(x: torch.Tensor, *bounds: int | None, **_: Any) -> torch.Tensor:
    """`Tensor.random_`. With no upper bound, it goes as far as the dtype holds every integer."""
    if x.is_floating_point():
        limits = torch.finfo(x.dtype)
        least, most, unbounded = limits.min, limits.max, round(2 / limits.eps)
    else:
        least, most = (
            (0, 1)
            if x.dtype == torch.bool
            else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        unbounded = min(most, 2**63 - 2)
    low, high = (0, *(bounds or [None]))[-2:]
    assert low is not None
    last = unbounded if high is None else high - 1
    if not least <= low <= last <= most:
        raise EagerValueError(
            f"random_: the range from {low} to {last} is empty or exceeds {x.dtype}"
        )
    return torch.randint(low, last + 1, x.shape, device=x.device).to(x.dtype)


def resize_bytes(
    x: torch.Tensor,
    sizes: Sequence[int],
    mode: str,
    align_corners: bool,
    factors: Sequence[float] | None,
    antialias: bool,
) -> torch.Tensor:
    """A resize of images that blends pixels. Eager rounds after each axis."""
    layout = torch._prims_common.suggest_memory_format(x)
    for axis in 1, 0:
        size, count = x.shape[2 + axis], sizes[axis]
        if size == count:
            continue
        if align_corners:
            scale = (size - 1) * torch.sym_min(count - 1, 1) / torch.sym_max(count - 1, 1)
        else:
            scale = 1 / factors[axis] if factors else size / count
        pixels = torch.arange(count, device=x.device).double().unsqueeze(1)
        if antialias:
            taps = _antialiased_taps((pixels + 0.5) * scale, scale, size, mode)
        else:
            taps = _taps(
                pixels * scale if align_corners else (pixels + 0.5) * scale - 0.5, size, mode
            )
        x = _blended(x.movedim(2 + axis, -1), *taps).movedim(-1, 2 + axis)
    return x.clone(memory_format=layout)


def _taps(places: torch.Tensor, size: int, mode: str) -> _Taps:
    places = places.clamp(min=0) if mode == "linear" else places
    nearest = places.floor().clamp(max=size - 1)
    offsets = torch.arange(1 - _REACHES[mode], 1 + _REACHES[mode], device=places.device)
    weights = _filter((offsets - (places - nearest).clamp(0, 1)).abs(), mode, sharpness=-0.75)
    columns = (nearest.long() + offsets).clamp(0, size - 1)
    # Taps beyond an edge add their weights to that of the edge, before it is rounded.
    same = columns.unsqueeze(2) == columns.unsqueeze(1)
    so_far = (weights.unsqueeze(1) * same.tril()).sum(2)
    return columns, torch.where(same.triu(1).any(2), 0.0, so_far), so_far.max()


def _antialiased_taps(centres: torch.Tensor, scale: float, size: int, mode: str) -> _Taps:
    stretch = torch.sym_max(scale, 1.0)
    reach = _REACHES[mode] * stretch
    offsets = torch.arange(torch.sym_min(2 * math.ceil(reach) + 1, size), device=centres.device)
    columns = (centres - reach + 0.5).long().clamp(min=0) + offsets
    weights = _filter(((columns - centres + 0.5) * (1 / stretch)).abs(), mode, sharpness=-0.5)
    weights = torch.where(columns < (centres + reach + 0.5).long().clamp(max=size), weights, 0.0)
    weights = weights / weights.sum(1, keepdim=True)
    return columns.clamp(max=size - 1), weights, weights.max()


def _blended(
    x: torch.Tensor, columns: torch.Tensor, weights: torch.Tensor, largest: torch.Tensor
) -> torch.Tensor:
    """The weights are in fixed point, with as many bits as let the largest fit in an int16."""
    scales = 2.0 ** torch.arange(1, _MOST_WEIGHT_BITS + 1, device=x.device).double()
    bits = (largest * scales + 0.5 < 2**15).sum().int()
    fixed = (weights * (1 << bits) + 0.5 * weights.sign()).int()
    totals = (x[..., columns].int() * fixed).sum(-1, dtype=torch.int32) + (1 << (bits - 1))
    return (totals >> bits).clamp(0, 255).to(torch.uint8)


def _filter(distance: torch.Tensor, mode: str, sharpness: float) -> torch.Tensor:
    if mode == "linear":
        return 1 - distance
    if mode == "lanczos":
        return distance.sinc() * (distance / 3).sinc()
    a, d = sharpness, distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return torch.where(d < 1, near, far)
