"""Convolutions, adaptive pooling and `interpolate`, with the names and arguments of PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Literal, TypeAlias, TypeVar

from keyrail._core import Tensor, asarray
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike

_F = TypeVar("_F", bound=Callable[..., Any])
_Ints: TypeAlias = int | Sequence[int]
_Sizes: TypeAlias = int | Sequence[int | None]
_NAME = ""  # See `_by_rank`.
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _by_rank(template: _F) -> list[_F]:
    """From `_conv`, the copies `conv1d`, `conv2d` and `conv3d`. Each has its name in `_NAME`."""
    copies: list[Any] = []
    for rank in 1, 2, 3:
        name = f"{template.__name__[1:]}{rank}d"
        copy = FunctionType(template.__code__, globals() | {"_NAME": name}, name)
        copy.__qualname__, copy.__defaults__ = name, template.__defaults__
        copy.__annotations__ = template.__annotations__
        copies.append(copy)
    return copies


def _per_axis(name: str, given: Any, rank: int) -> list[Any]:
    values = list(given) if isinstance(given, Sequence) else [given] * rank
    if len(values) != rank:
        raise ValueError(f"{name}: expected one number or {rank} of them, not {given}")
    return values


def _conv(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: _Ints = 1,
    padding: _Ints | Literal["same", "valid"] = 0,
    dilation: _Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates an input of shape `([batch,] channels, *sizes)` with filters.

    `weight` has shape `(outputs, channels // groups, *window)`. The padding "same" keeps the sizes,
    and "valid" is none.
    """
    if isinstance(padding, str):
        padding = _named_padding(_NAME, padding, asarray(weight).shape[2:], stride, dilation)
    y: Tensor = getattr(ops, _NAME)(input, weight, bias, stride, padding, dilation, groups)
    return y


def _named_padding(name: str, padding: str, window: Sequence[int], *settings: _Ints) -> _Ints:
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or integers, not {padding!r}")
    if padding == "valid":
        return 0
    stride, dilation = (list(s) if isinstance(s, Sequence) else [s] for s in settings)
    if any(step != 1 for step in stride):
        raise ValueError(f"{name}: the padding 'same' needs a stride of 1, not {settings[0]}")
    totals = [max(0, (taps - 1) * gap) for taps, gap in zip(window, dilation * 3, strict=False)]
    return [side for total in totals for side in (total // 2, total - total // 2)]


def _conv_transpose(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: _Ints = 1,
    padding: _Ints = 0,
    output_padding: _Ints = 0,
    groups: int = 1,
    dilation: _Ints = 1,
) -> Tensor:
    """The transpose of a convolution: each element adds a scaled copy of the filters to the result.

    `weight` has shape `(channels, outputs // groups, *window)`. `padding` is cut off both ends of
    the result, and `output_padding` lengthens it at the end.
    """
    weight = asarray(weight)
    if weight.ndim != (ndim := int(_NAME[-2]) + 2):
        raise ValueError(f"{_NAME}: the weight needs {ndim} dimensions, not shape {weight.shape}")
    settings = stride, padding, output_padding, groups, dilation
    y: Tensor = ops.conv_transpose(input, weight, bias, *settings)
    return y


def _pooled(name: str, op: Callable[..., Any], input: ArrayLike, output_size: _Sizes) -> Any:
    x, sizes = asarray(input), _per_axis(name, output_size, int(name[-2]))
    old = (1, 1, 1, *x.shape)  # The operator refuses too few axes.
    return op(x, [old[axis] if n is None else n for axis, n in enumerate(sizes, -len(sizes))])


def _adaptive_avg_pool(input: ArrayLike, output_size: _Sizes) -> Tensor:
    """The means of windows that divide the last axes into `output_size` parts; None keeps one."""
    y: Tensor = _pooled(_NAME, ops.adaptive_avg_pool, input, output_size)
    return y


def _adaptive_max_pool(input: ArrayLike, output_size: _Sizes, return_indices: bool = False) -> Any:
    """The largest elements of windows that divide the last axes into `output_size` parts.

    None keeps a size. `return_indices` also gives where each lies, counted over those axes.
    """
    values, indices = _pooled(_NAME, ops.adaptive_max_pool, input, output_size)
    return (values, indices) if return_indices else values


conv1d, conv2d, conv3d = _by_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _by_rank(_conv_transpose)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _by_rank(_adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _by_rank(_adaptive_max_pool)


def interpolate(
    input: ArrayLike,
    size: _Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the axes after `(batch, channels)` to `size`, or by `scale_factor`, rounded down.

    `mode` is "nearest", "nearest-exact", "area", or by the number of axes "linear", "bilinear",
    "bicubic" or "trilinear". `align_corners` keeps the first and last elements in their places.
    With `recompute_scale_factor`, the factor only chooses the size. `antialias` makes a mode that
    blends take in every element when it shrinks an axis; the mode "lanczos" needs it.
    """
    x = asarray(input)
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or _RANKS.get(mode, rank) != rank:
        raise ValueError(f"interpolate: the mode {mode!r} does not suit the shape {x.shape}")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: needs either size or scale_factor")
    factors = None if scale_factor is None else _per_axis("interpolate", scale_factor, rank)
    sizes = list(map(_scaled, x.shape[2:], factors)) if factors else size
    kind = mode.removeprefix("bi").removeprefix("tri") if mode in _RANKS else mode
    settings = kind, bool(align_corners), None if recompute_scale_factor else factors, antialias
    y: Tensor = ops.interpolate(x, _per_axis("interpolate", sizes, rank), *settings)
    return y


def _scaled(size: int, factor: float) -> int:
    """A simple fraction, such as 1.5, gives the same in integers, which keeps a size symbolic."""
    if not 0 < factor < math.inf:
        raise ValueError(f"interpolate: scale_factor must be positive and finite, not {factor}")
    above, below = float(factor).as_integer_ratio()
    return size * above // below if below <= 1024 else int(size * factor)
