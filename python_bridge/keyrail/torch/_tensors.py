"""Passing tensors between PyTorch and a device of Keyrail's, by DLPack."""

from __future__ import annotations

from typing import Any

import torch

import keyrail as kr

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
DTYPES = {getattr(torch, name): getattr(kr, name) for name in _NAMES.split()}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
CPU = kr.Device("cpu")


def dtype_of(tensor: torch.Tensor) -> kr.DType:
    return DTYPES[tensor.dtype]


def can_share(tensor: torch.Tensor) -> bool:
    """Whether the memory holds the elements as they are, where Keyrail can use them."""
    return not (tensor.is_conj() or tensor.is_neg() or tensor.const_data_ptr() % tensor.itemsize)


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that always have the same elements."""
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.const_data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs


def from_torch(
    tensor: torch.Tensor, device: kr.Device, *, writable: bool = False, same_layout: bool = False
) -> kr.Tensor:
    """Shares the memory on the CPU. A copy to another device is row-major, unless `same_layout`."""
    if tensor.is_conj() or tensor.is_neg():
        # DLPack has no place for these bits, and would give the wrong signs.
        tensor = tensor.resolve_conj().resolve_neg()
    # The capsule keeps its tensor alive, which must not be the one that a cache watches.
    host = kr.from_dlpack(torch._C._to_dlpack_versioned(tensor.detach(), read_only=not writable))
    if device == CPU:
        return host
    if same_layout:
        memory = host.as_strided((span_of(tensor),), (1,), 0).to(device)
        return memory.as_strided(host.shape, host.stride(), 0)
    return host.to(device)


def snapshot(tensor: torch.Tensor, device: kr.Device) -> kr.Tensor:
    """A row-major copy, on the CPU too."""
    return kr.ops.transfer(from_torch(tensor, CPU), device)


def new_token(device: kr.Device) -> kr.Tensor:
    """What PyTorch passes from one effect to the next, only to keep them in order."""
    return kr.zeros(0, dtype=kr.float32, device=device)


def to_torch(tensor: kr.Tensor) -> torch.Tensor:
    """Shares the memory on the CPU, and from elsewhere keeps the order of the axes in memory."""
    if not tensor.is_cpu:
        strides = tensor.stride()
        order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
        tensor = kr.permute_dims(kr.permute_dims(tensor, order).to(CPU), inverse(order))
    return torch._C._from_dlpack(tensor.__dlpack__(max_version=(1, 0)))


def span_of(tensor: torch.Tensor) -> int:
    """How many elements of memory lie from the first to the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
