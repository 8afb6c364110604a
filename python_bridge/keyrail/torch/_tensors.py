"""Passing tensors between PyTorch and a device of Keyrail's, by DLPack."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import keyrail as kr
from keyrail._functions import dtypes
from keyrail.torch._device.sharing import DEVICE_TYPE, DEVICES, view_of
from keyrail.torch._resizing import adopt

DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.DTYPES}
CPU = kr.Device("cpu")


def dtype_of(tensor: torch.Tensor) -> kr.DType:
    return DTYPES[tensor.dtype]


def address_of(tensor: torch.Tensor) -> int:
    """As `data_ptr`, which would copy memory that is copy-on-write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize


def home_of(tensor: torch.Tensor) -> kr.Device | None:
    """The device of Keyrail's that it lives on, if it does."""
    place = tensor.device
    return DEVICES[place.index] if place.type == DEVICE_TYPE else None


def is_aligned(tensor: torch.Tensor) -> bool:
    return address_of(tensor) % tensor.itemsize == 0


def can_share(tensor: torch.Tensor) -> bool:
    """Whether the memory holds the elements as they are, where any kernel can use them."""
    return is_aligned(tensor) and not (tensor.is_conj() or tensor.is_neg())


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two tensors on one storage that always have the same elements."""
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, signs


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for tensors on any storages."""
    return address_of(tensor), *layout_of(tensor)[1:]


def _find_read_only_export() -> Callable[[torch.Tensor], Any]:
    """A legacy capsule is read-only to Keyrail too, but PyTorch ends copy-on-write to make one."""
    export = partial(torch._C._to_dlpack_versioned, read_only=True)
    try:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            export(torch.empty(0, device="cpu"))
    except TypeError:
        return torch._C._to_dlpack
    return export


_for_reading = _find_read_only_export()


def _import(tensor: torch.Tensor, writable: bool = False) -> kr.Tensor:
    if tensor.is_conj() or tensor.is_neg():
        # DLPack has no place for these bits, and would give the wrong signs.
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        return view_of(tensor)
    return kr.from_dlpack(
        torch._C._to_dlpack_versioned(tensor) if writable else _for_reading(tensor)
    )


def share(tensor: torch.Tensor) -> kr.Tensor:
    """For reading on the CPU. A misaligned tensor gives its bytes, along one more axis."""
    if is_aligned(tensor) or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
        return _import(tensor)
    return _import(tensor.detach().unsqueeze(-1).view(torch.uint8))


def share_all(tensors: Sequence[torch.Tensor]) -> list[kr.Tensor] | None:
    """For reading many on the CPU at little cost. None unless `can_share` holds for each."""
    if any(map(torch.Tensor.is_conj, tensors)) or any(map(torch.Tensor.is_neg, tensors)):
        return None
    try:
        return [kr.from_dlpack(capsule, copy=False) for capsule in map(_for_reading, tensors)]
    except BufferError:  # One is misaligned.
        return None


def from_torch(
    tensor: torch.Tensor, device: kr.Device, *, writable: bool = False, same_layout: bool = False
) -> kr.Tensor:
    """Shares the memory if it is on that device. A copy is row-major, unless `same_layout`."""
    host = _import(tensor, writable)
    if device == host.device:
        return host
    if same_layout:
        memory = host.as_strided((span_of(host),), (1,), 0).to(device)
        return memory.as_strided(host.shape, host.stride(), 0)
    return host.to(device)


def snapshot(tensor: torch.Tensor, device: kr.Device) -> kr.Tensor:
    """A row-major copy, on the CPU too."""
    return kr.ops.transfer(_import(tensor), device)


def new_token(device: kr.Device) -> kr.Tensor:
    """What PyTorch passes from one effect to the next, only to keep them in order."""
    return kr.zeros(0, dtype=kr.float32, device=device)


def to_torch(tensor: kr.Tensor) -> torch.Tensor:
    """Shares the memory on the CPU, and from elsewhere keeps the order of the axes in memory."""
    if not tensor.is_cpu:
        strides = tensor.stride()
        order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
        tensor = kr.permute_dims(kr.permute_dims(tensor, order).to(CPU), inverse(order))
    return adopt(tensor)


def span_of(tensor: torch.Tensor | kr.Tensor) -> int:
    """How many elements of memory lie from the first to the last."""
    if any((size == 0) is True for size in tensor.shape):
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def overlapping_pairs(
    tensors: Sequence[torch.Tensor], among: Container[int]
) -> Iterator[tuple[int, int]]:
    """The positions of each two that may share a byte, if one of those is in `among`."""
    starts = [address_of(x) for x in tensors]
    open_spans: list[tuple[int, int]] = []
    for i in sorted(range(len(tensors)), key=starts.__getitem__):
        x, start = tensors[i], starts[i]
        if nbytes := x.nbytes if x.is_contiguous() else span_of(x) * x.itemsize:
            open_spans = [span for span in open_spans if span[1] > start]
            for j, _ in open_spans:
                if (i in among or j in among) and not _interleave(tensors[j], x):
                    yield j, i
            open_spans.append((i, start + nbytes))


def _interleave(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether each keeps to its own part of some period of memory, as two columns do."""

    def steps(x: torch.Tensor) -> list[tuple[int, int]]:
        pairs = zip(x.shape, x.stride(), strict=True)
        return [(size - 1, stride * x.itemsize) for size, stride in pairs if size > 1 and stride]

    def width(x: torch.Tensor, period: int) -> int:
        return x.itemsize + sum(count * step for count, step in steps(x) if step % period)

    distance = address_of(b) - address_of(a)
    return any(
        width(a, period) <= distance % period <= period - width(b, period)
        for _, period in steps(a) + steps(b)
    )


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
