"""Functions that make tensors."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from keyrail._core import Tensor, asarray
from keyrail._ops import operator
from keyrail.typing import ArrayLike, DeviceLike, DTypeLike, Shape


def array(
    obj: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    copy: bool | None = True,
) -> Tensor:
    """`asarray`, but it copies by default."""
    return asarray(obj, dtype, device=device, copy=copy)


@operator
def empty(
    shape: Shape, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor whose elements are not set, float64 by default."""


@operator
def zeros(
    shape: Shape, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of zeros, float64 by default."""


@operator
def ones(
    shape: Shape, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of ones, float64 by default."""


@operator
def full(
    shape: Shape,
    fill_value: complex,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """A tensor in which every element is `fill_value`."""


@operator
def empty_like(
    x: ArrayLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`empty` with the shape of `x`, and by default its dtype and device."""


@operator
def zeros_like(
    x: ArrayLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`zeros` with the shape of `x`, and by default its dtype and device."""


@operator
def ones_like(
    x: ArrayLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`ones` with the shape of `x`, and by default its dtype and device."""


@operator
def full_like(
    x: ArrayLike,
    fill_value: complex,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """`full` with the shape of `x`, and by default its dtype and device."""


@operator
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Evenly spaced values from `start` up to, but not including, `stop`; or from 0 to `start`."""
