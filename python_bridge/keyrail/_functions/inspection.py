"""How code that is written for the array API standard finds Keyrail, and asks what it has."""

from __future__ import annotations

import sys
from types import ModuleType

from keyrail import _core
from keyrail._core import Device, DType, Tensor
from keyrail._functions.dtypes import DTYPES, ML_DTYPES, DTypeKind, isdtype
from keyrail._runtime.devices import get_default_device
from keyrail.typing import DeviceLike

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
__array_api_version__ = _VERSIONS[-1]


class NamespaceInfo:
    """The standard's inspection API. Every device has every dtype, if need be through the CPU."""

    def capabilities(self) -> dict[str, bool | int]:
        """Which of the standard's optional features are there."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Where factories put their results."""
        return get_default_device()

    def devices(self) -> tuple[Device, ...]:
        """The devices that can run here."""
        return tuple(_core.list_devices())

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType]:
        """The dtype that each kind of number gets when none is asked for."""
        _core.resolve_device(device)
        return {
            "real floating": _core.float64,
            "complex floating": _core.complex128,
            "integral": _core.int64,
            "indexing": _core.int64,
        }

    def dtypes(
        self, *, device: DeviceLike | None = None, kind: DTypeKind | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes of a kind, by name. It has no float of under 32 bits."""
        _core.resolve_device(device)
        standard = (dtype for dtype in DTYPES if dtype not in (_core.float16, *ML_DTYPES))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """An object that lists Keyrail's capabilities, devices and dtypes."""
    return NamespaceInfo()


def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The `keyrail` module, which is an array API namespace."""
    if api_version is not None and api_version not in _VERSIONS:
        known = ", ".join(_VERSIONS)
        raise ValueError(f"__array_namespace__: the version {api_version!r} is none of {known}")
    return sys.modules["keyrail"]


def to_device(self: Tensor, device: DeviceLike, /, *, stream: None = None) -> Tensor:
    """The tensor on that device; itself if it is there already."""
    if stream is not None:
        raise ValueError(f"to_device: takes no stream, such as {stream!r}; use `with stream:`")
    return self.to(Device(device))
