"""Keeps parameters and buffers on their devices between calls, for as long as they are current."""

from __future__ import annotations

import weakref

import torch

import keyrail as kr
from keyrail.torch._alignment import align_if_mapped
from keyrail.torch._tensors import CPU, can_share, from_torch, place_of, span_of

_SAMPLED_RUNS = 64
_BYTES_IN_A_RUN = 64


class _Watch:
    """Counts the times that PyTorch has asked to write to a storage, by whichever tensor.

    `p.data.add_(1)` leaves `p._version` alone. But a storage that is marked as copy-on-write loses
    the mark when anything asks for a writable pointer, and with no other owner it is not copied.
    """

    def __init__(self, storage: torch.UntypedStorage):
        self.storage = storage  # Held, so that no other can take its address.
        self.writes = 0

    def mark(self, tensor: torch.Tensor) -> bool:
        if not torch._C._is_cow_tensor(tensor):
            self.writes += 1
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:  # The memory is not PyTorch's own, as a mapped file's is not.
                return False
        return True

    def unmark(self) -> None:
        self.storage.data_ptr()


class _Sample:
    """Some bytes from all over a tensor, for memory that can change without PyTorch's knowing."""

    def __init__(self, tensor: torch.Tensor):
        nbytes = span_of(tensor) * tensor.itemsize
        if nbytes <= _SAMPLED_RUNS * _BYTES_IN_A_RUN:
            shape, strides = (1, nbytes), (nbytes, 1)
        else:
            step = (nbytes - _BYTES_IN_A_RUN) // (_SAMPLED_RUNS - 1)
            shape, strides = (_SAMPLED_RUNS, _BYTES_IN_A_RUN), (step, 1)
        self._view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
            tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, shape, strides
        )
        self._seen = self._view.clone()

    def is_unchanged(self) -> bool:
        return torch.equal(self._view, self._seen)


class _Shared:
    """On the CPU, where Keyrail reads PyTorch's memory and so sees every write."""

    def __init__(self, tensor: torch.Tensor, value: kr.Tensor):
        self.value = value
        self._place = place_of(tensor)

    def is_current(self, tensor: torch.Tensor) -> bool:
        return place_of(tensor) == self._place


class _Copied(_Shared):
    """On another device."""

    def __init__(self, tensor: torch.Tensor, value: kr.Tensor):
        super().__init__(tensor, value)
        storage = tensor.untyped_storage()
        self._watch = _watches.setdefault(storage._cdata, _Watch(storage))
        self._marked = self._watch.mark(tensor)
        self._writes = self._watch.writes
        self._version = None if tensor.is_inference() else tensor._version
        # A storage stops being resizable once NumPy has a view of it.
        self._sample = None if self._marked and storage.resizable() else _Sample(tensor)

    def is_current(self, tensor: torch.Tensor) -> bool:
        if self._marked and not (
            torch._C._is_cow_tensor(tensor) and self._watch.writes == self._writes
        ):
            return False
        return (
            place_of(tensor) == self._place
            and (self._version is None or tensor._version == self._version)
            and (self._sample is None or self._sample.is_unchanged())
        )


class Weights:
    """The weights on one device, which all compiled models share. Each goes with its tensor."""

    def __init__(self, device: kr.Device):
        self._device = device
        self._kind = _Shared if device == CPU else _Copied
        self._entries: dict[int, tuple[_Shared, weakref.ref[torch.Tensor]]] = {}

    def load(self, tensor: torch.Tensor) -> kr.Tensor:
        entry = self._entries.get(id(tensor))
        if entry is not None and entry[0].is_current(tensor):
            return entry[0].value
        del entry
        self.forget(tensor)  # First, so that the device never holds both.
        if self._device == CPU:
            align_if_mapped(tensor)  # Or it would be copied at every call.
        value = from_torch(tensor, self._device)
        self.keep(tensor, value)
        return value

    def load_if_known(self, tensor: torch.Tensor) -> kr.Tensor:
        """For a tensor that may be a weight, or may be used only once."""
        return (
            self.load(tensor) if id(tensor) in self._entries else from_torch(tensor, self._device)
        )

    def take(self, tensor: torch.Tensor) -> kr.Tensor:
        """For a call that writes to it, and may fail. It calls `keep` once the two agree again."""
        value = self.load(tensor)
        self.forget(tensor)
        return value

    def keep(self, tensor: torch.Tensor, value: kr.Tensor) -> None:
        """Records that `value` holds what the tensor holds now."""
        if self._device != CPU or can_share(tensor):
            key, entries = id(tensor), self._entries
            reference = weakref.ref(tensor, lambda _: entries.pop(key, None))
            entries[key] = self._kind(tensor, value), reference

    def forget(self, tensor: torch.Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def clear(self) -> None:
        self._entries.clear()


_watches: weakref.WeakValueDictionary[int, _Watch] = weakref.WeakValueDictionary()
_by_device: dict[kr.Device, Weights] = {}


def weights_on(device: kr.Device) -> Weights:
    return _by_device.setdefault(device, Weights(device))


def refresh_weights() -> None:
    """Frees the copies of all weights on all devices. Each is sent again when it is next used.

    A write that PyTorch cannot see calls for it, such as one through a NumPy array. So does
    resizing a weight's storage, which PyTorch cannot do while Keyrail watches it: call this first.
    """
    for watch in list(_watches.values()):
        watch.unmark()
    for weights in list(_by_device.values()):
        weights.clear()
