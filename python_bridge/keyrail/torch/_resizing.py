"""Lets a result grow like any other tensor, though its memory is Keyrail's.

PyTorch refuses to resize a storage that came by DLPack. All that such a storage lacks is a flag and
an allocator: with those, PyTorch allocates anew, copies, and calls the old deleter. Its C++ has a
setter for each but its Python has none, so they are written here directly. That happens only if
samples show the fields to be where we expect them. Otherwise the result is copied.
"""

from __future__ import annotations

import ctypes

import torch

import keyrail as kr


class _StorageImpl(ctypes.Structure):
    """The start of `c10::StorageImpl`."""

    _fields_ = (
        ("header", ctypes.c_void_p * 2),
        ("data", ctypes.c_void_p),
        ("owner", ctypes.c_void_p * 3),
        ("nbytes", ctypes.c_int64),
        ("is_symbolic", ctypes.c_bool),
        ("resizable", ctypes.c_bool),
        ("other_flags", ctypes.c_bool * 5),
        ("pointers", ctypes.c_void_p * 2),  # The allocator, after a null hook in later releases.
    )


def _find_allocator() -> tuple[int, int] | None:
    """Its place among the pointers and its address, or None if storages are laid out otherwise."""
    own = torch.UntypedStorage(24, device="cpu")
    part = own[8:]  # It has the allocator, but cannot be resized.
    foreign = torch.frombuffer(bytearray(8), dtype=torch.uint8).untyped_storage()
    samples = own, part, foreign
    fields = [_StorageImpl.from_address(storage._cdata) for storage in samples]
    place = 0 if fields[0].pointers[0] else 1
    allocator: int | None = fields[0].pointers[place]
    expected = [
        (storage.data_ptr(), storage.nbytes(), storage is own, its_allocator)
        for storage, its_allocator in zip(samples, (allocator, allocator, None), strict=True)
    ]
    seen = [(x.data, x.nbytes, x.resizable, x.pointers[place]) for x in fields]
    return (place, allocator) if allocator and seen == expected else None


with torch._subclasses.fake_tensor.unset_fake_temporarily():  # The import may come under one.
    _ALLOCATOR = _find_allocator()


def adopt(result: kr.Tensor) -> torch.Tensor:
    """An ordinary tensor of PyTorch's, from one on the CPU that nothing else will use."""
    tensor = torch._C._from_dlpack(result.__dlpack__(max_version=(1, 0)))
    if _ALLOCATOR is None:
        return tensor.clone()
    fields = _StorageImpl.from_address(torch._C._storage_address(tensor))
    place, allocator = _ALLOCATOR
    fields.pointers[place], fields.resizable = allocator, True
    return tensor
