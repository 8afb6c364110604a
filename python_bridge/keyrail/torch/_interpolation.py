"""Keeps `interpolate` whole, as a custom operator. PyTorch would turn it into indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from keyrail import Tensor, ops
from keyrail.torch._integer_results import resize_bytes
from keyrail.torch._layouts import aten
from keyrail.torch._stand_ins import replace_calls
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import CPU, from_torch, to_torch


def _lower(call: Call | None, x: Any, *settings: Any) -> Any:
    return (ops.interpolate_gradient if settings[-1] else ops.interpolate)(x, *settings[:-1])


def _like_result(x: torch.Tensor, size: Sequence[int], *_: Any) -> torch.Tensor:
    shape, layout = [*x.shape[:2], *size], suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _run(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    """PyTorch runs this only on constants."""
    return _like_result(x, *settings).copy_(to_torch(_lower(None, from_torch(x, CPU), *settings)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, _, *settings, back = inputs
    ctx.settings = x.shape[2:], *settings, not back


_SCHEMA = "(Tensor x, SymInt[] size, str mode, bool corners, float[]? factors, bool back) -> Tensor"
_whole = torch.library.custom_op("keyrail::interpolate", _run, mutates_args=(), schema=_SCHEMA)
_whole.register_fake(_like_result)
_whole.register_autograd(
    lambda ctx, gradient: (_whole(gradient, *ctx.settings), *[None] * 5), setup_context=_remember
)
lowers("keyrail::interpolate")(_lower)


# PyTorch's own operators, with the mode of each. A graph has them if they antialias, and eager mode
# always does.
_UPSAMPLINGS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear",
    "_upsample_bicubic2d_aa": "cubic",
    "_upsample_lanczos2d_aa": "lanczos",
}


def _settings(name: str, old: Sequence[int], new: Sequence[int], options: Any) -> tuple[Any, ...]:
    """Those of `ops.interpolate`, from ([align_corners,] a factor or None for each axis)."""
    mode = _UPSAMPLINGS[name]
    corners, *given = (False, *options) if mode.startswith("nearest") else options
    given = [factor if factor and factor > 0 else None for factor in given]
    factors = None
    if any(given):
        factors = [f or int(m) / int(n) for f, n, m in zip_longest(given, old[-len(new) :], new)]
    return mode, corners, factors, name.endswith("_aa")


def _upsample(name: str, call: Call, x: Tensor, size: list[int], *options: Any) -> Any:
    return ops.interpolate(x, size, *_settings(name, x.shape, size, options))


def _upsample_backward(name: str, call: Call, gradient: Tensor, *args: Any) -> Any:
    size, shape, *options = args
    return ops.interpolate_gradient(gradient, shape[2:], *_settings(name, shape, size, options))


def _upsample_bytes(name: str, x: torch.Tensor, size: list[int], *options: Any) -> Any:
    if x.dtype != torch.uint8:
        return NotImplemented
    return resize_bytes(x, size, *_settings(name, x.shape, size, options))


for _name in _UPSAMPLINGS:
    lowers(_name)(partial(_upsample, _name))
    lowers(f"{_name}_backward")(partial(_upsample_backward, _name))

BYTE_RESIZINGS: dict[Any, Callable[..., Any]] = {
    getattr(aten, name).default: partial(_upsample_bytes, name)
    for name in _UPSAMPLINGS
    if name.endswith("_aa") and hasattr(aten, name)
}


def kept_whole(op: Any) -> Any:
    """What to trace for an eager call. PyTorch decomposes these before any table is consulted."""
    name = op.name().removeprefix("aten::")
    if name not in _UPSAMPLINGS or name.endswith("_aa"):
        return op

    def resize(x: torch.Tensor, size: list[int], *options: Any) -> Any:
        return _replace(op(x, size, *options), x, *_settings(name, x.shape, size, options)[:3])

    return resize


def _replace(y: torch.Tensor, x: torch.Tensor, mode: str, corners: bool, factors: Any) -> Any:
    """Stands in for `y`, PyTorch's own result, which has checked the arguments."""
    mode = mode.removeprefix("bi").removeprefix("tri")
    if x.dtype == torch.uint8 and x.ndim == 4 and mode in ("linear", "cubic"):
        return resize_bytes(x, y.shape[2:], mode, corners, factors, False)
    # Only PyTorch's own operators have rules for `torch.func`, dual numbers and subclasses.
    is_transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    suits = mode.startswith("nearest") or (mode != "area" and x.is_floating_point())
    if is_transformed or is_traceable_wrapper_subclass(x) or not suits:
        return y
    return _whole(x.to(y.dtype), y.shape[2:], mode, corners, factors, False)


def upsample(theirs: Callable[..., Any], mode: str, x: torch.Tensor, *settings: Any) -> Any:
    """Decomposes `upsample_*.vec`, whose settings are (size, [align_corners,] factors)."""
    return _replace(theirs(x, *settings), x, mode, len(settings) == 3 and settings[1], settings[-1])


def replace_interpolations(module: torch.fx.GraphModule) -> None:
    """For Dynamo's graph. PyTorch decomposes `interpolate` before any table is consulted."""
    replace_calls(module, [functional.interpolate], _interpolate)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    settings = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    y = functional.interpolate(input, *settings)
    factors = None if recompute_scale_factor else scale_factor
    if factors is not None and not isinstance(factors, Sequence):
        factors = [factors] * (input.ndim - 2)
    return y if antialias else _replace(y, input, mode, bool(align_corners), factors)
