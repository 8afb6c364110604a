"""Aliases for the kinds of argument that Keyrail's functions take."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from keyrail._core import Device, DType, Tensor

__all__ = [
    "ArrayLike",
    "Axes",
    "DTypeLike",
    "DeviceLike",
    "Shape",
    "SupportsArray",
    "SupportsDLPack",
]


class SupportsArray(Protocol):
    """A NumPy array or scalar, or something that turns into one."""

    def __array__(self) -> Any: ...


class SupportsDLPack(Protocol):
    """An array of any library that speaks DLPack."""

    def __dlpack__(self) -> Any: ...


class _NamedDType(Protocol):
    @property
    def name(self) -> Any: ...


ArrayLike: TypeAlias = (
    Tensor | SupportsArray | SupportsDLPack | complex | Sequence["ArrayLike"] | memoryview
)
DTypeLike: TypeAlias = DType | str | type | _NamedDType
DeviceLike: TypeAlias = Device | str
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
