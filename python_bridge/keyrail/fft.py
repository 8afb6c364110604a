"""Discrete Fourier transforms, in n log n time at every length.

`n`, and `s` for several axes, cut the input or pad it with zeros. `norm` says which direction is
divided by the number of points: "backward" or "forward", or "ortho" for both by its square root.
None is "backward".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from keyrail._core import Tensor, asarray, float64
from keyrail._functions.dtypes import isdtype
from keyrail._functions.manipulation import split
from keyrail._functions.products import axes_from_start, conjugate
from keyrail._operators import arange, concat, fft, ifft, irfft, rfft
from keyrail._tensors.symbolic_numbers import as_size
from keyrail.typing import ArrayLike, Axes, DeviceLike, DTypeLike

# Importing keyrail adds the operators whose definitions say "fft", and writes `__all__`.

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Numbers: TypeAlias = Sequence[int] | None

_OPPOSITE: dict[Norm, Norm] = {None: "forward", "backward": "forward", "forward": "backward"}


def hfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform, of `n` points, of a Hermitian signal whose first half is `x`."""
    return irfft(conjugate(asarray(x)), n, axis, _OPPOSITE.get(norm, norm))


def ihfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return conjugate(rfft(x, n, axis, _OPPOSITE.get(norm, norm)))


def _steps(name: str, x: Tensor, s: Numbers, axes: Numbers) -> list[tuple[int | None, int]]:
    """The number of points and the axis of each transform. In `s`, -1 means the whole axis."""
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = axes_from_start(name, axes, x.ndim)
    if not axes or (s is not None and len(s) != len(axes)):
        raise ValueError(f"{name}: cannot transform the axes {axes} of shape {x.shape} with s={s}")
    if s is None:
        return [(None, axis) for axis in axes]
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(s, axes, strict=True)]


def fftn(
    x: ArrayLike, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward"
) -> Tensor:
    """`fft` along several axes: by default all, or the last `len(s)`."""
    result = asarray(x)
    for n, axis in reversed(_steps("fftn", result, s, axes)):
        result = fft(result, n, axis, norm)
    return result


def ifftn(
    x: ArrayLike, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `fftn`."""
    result = asarray(x)
    for n, axis in _steps("ifftn", result, s, axes):
        result = ifft(result, n, axis, norm)
    return result


def rfftn(
    x: ArrayLike, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward"
) -> Tensor:
    """`rfft` along the last of the axes, then `fft` along the others."""
    result = asarray(x)
    *others, last = _steps("rfftn", result, s, axes)
    result = rfft(result, *last, norm)
    for n, axis in others:
        result = fft(result, n, axis, norm)
    return result


def irfftn(
    x: ArrayLike, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfftn`. `s` is the shape of the result along the axes."""
    result = asarray(x)
    *others, last = _steps("irfftn", result, s, axes)
    for n, axis in others:
        result = ifft(result, n, axis, norm)
    return irfft(result, *last, norm)


def _frequencies(name: str, turns: Tensor, n: int, d: float, dtype: DTypeLike | None) -> Tensor:
    if n < 1:
        raise ValueError(f"{name}: n must be at least 1, not {n}")
    result = (turns * (1 / (n * d))).to(float64 if dtype is None else dtype)
    if not isdtype(result.dtype, "real floating"):
        raise TypeError(f"{name}: the dtype must be a real float, not {result.dtype}")
    return result


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    turns = ifftshift(arange(-(as_size(n) // 2), (n + 1) // 2, device=device))
    return _frequencies("fftfreq", turns, n, d, dtype)


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", arange(as_size(n) // 2 + 1, device=device), n, d, dtype)


def _swap_halves(name: str, x: Tensor, axes: Axes | None, round_up: bool) -> Tensor:
    chosen = axes_from_start(name, range(x.ndim) if axes is None else axes, x.ndim)
    for axis in chosen:
        x = concat(split(x, [(x.shape[axis] + round_up) // 2], axis)[::-1], axis=axis)
    return x if chosen else x.copy()


def fftshift(x: ArrayLike, /, axes: Axes | None = None) -> Tensor:
    """Moves the term of frequency zero to the middle of the axes, by default of all."""
    return _swap_halves("fftshift", asarray(x), axes, round_up=True)


def ifftshift(x: ArrayLike, /, axes: Axes | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _swap_halves("ifftshift", asarray(x), axes, round_up=False)
