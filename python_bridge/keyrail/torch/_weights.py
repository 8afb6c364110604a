"""Keeps parameters and buffers on their devices between calls, for as long as they are current.

Memory can change without PyTorch's knowing, as through a NumPy array or a mapped file. So a copy is
used again only if a hash of all of the original is still the same.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

import keyrail as kr
from keyrail.torch._tensors import from_torch, layout_of, share, span_of

# The copies of one storage may add up to so many times its size, since its views may overlap.
_MOST_COPIES = 4


class _Copy(NamedTuple):
    value: kr.Tensor
    fingerprint: tuple[int, int]
    nbytes: int


class Weights:
    """The weights on a device other than the CPU, which all compiled models share."""

    def __init__(self, device: kr.Device):
        self._device = device
        # By storage and then by layout. A weak reference to a tensor would break `swap_tensors`.
        self._copies: WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Copy]]
        self._copies = WeakKeyDictionary()

    def load(self, tensor: torch.Tensor) -> kr.Tensor:
        copies, fingerprint = self._copies_of(tensor), _fingerprint(tensor)
        copy = copies.get(layout := layout_of(tensor))
        if copy is not None and copy.fingerprint == fingerprint:
            return copy.value
        del copy
        copies.pop(layout, None)  # First, so that the device never holds both.
        value = from_torch(tensor, self._device)
        if _fingerprint(tensor) == fingerprint:  # Or another thread wrote to it on the way.
            self._keep(tensor, value, fingerprint)
        return value

    def load_if_known(self, tensor: torch.Tensor) -> kr.Tensor:
        """For a tensor that may be a weight, or may be used only once."""
        copies = self._copies.get(tensor.untyped_storage())
        if copies is not None and layout_of(tensor) in copies:
            return self.load(tensor)
        return from_torch(tensor, self._device)

    def take(self, tensor: torch.Tensor) -> kr.Tensor:
        """For a call that writes to it, and may fail. It calls `put_back` if it does not."""
        copy = self._copies_of(tensor).pop(layout_of(tensor), None)
        if copy is not None and copy.fingerprint == _fingerprint(tensor):
            return copy.value
        del copy
        return from_torch(tensor, self._device)

    def put_back(self, tensor: torch.Tensor, value: kr.Tensor) -> None:
        """Records that `value` holds what the tensor holds now."""
        self._keep(tensor, value, _fingerprint(tensor))

    def clear(self) -> None:
        self._copies.clear()

    def _copies_of(self, tensor: torch.Tensor) -> dict[Any, _Copy]:
        return self._copies.setdefault(tensor.untyped_storage(), {})

    def _keep(self, tensor: torch.Tensor, value: kr.Tensor, fingerprint: tuple[int, int]) -> None:
        copies = self._copies_of(tensor)
        copies[layout_of(tensor)] = _Copy(value, fingerprint, span_of(tensor) * tensor.itemsize)
        room = _MOST_COPIES * tensor.untyped_storage().nbytes()
        for layout, copy in reversed(list(copies.items())):
            room -= copy.nbytes
            if room < 0:
                copies.pop(layout, None)


def _fingerprint(tensor: torch.Tensor) -> tuple[int, int]:
    high, low = kr.ops.cpu.fingerprint(share(tensor))
    return high, low


_by_device: dict[kr.Device, Weights] = {}


def weights_on(device: kr.Device) -> Weights:
    return _by_device.setdefault(device, Weights(device))


def refresh_weights() -> None:
    """Frees the copies of all weights on all devices. Each is sent again when it is next used.

    Results never depend on it. It makes room on a device while a model is not in use.
    """
    for weights in list(_by_device.values()):
        weights.clear()
