"""`torch.keyrail`: what PyTorch expects of a device's module, in the manner of `torch.cuda`."""

from __future__ import annotations

import struct
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch
from torch import accelerator

import keyrail as kr
from keyrail.torch._device.sharing import DEVICE_TYPE, DEVICES

_Device: TypeAlias = "torch.device | str | int | None"
_STATE = struct.Struct("=QQ")  # As adapter/generators.cc has it.
_initialized = True  # Without this, `checkpoint` would not keep the generator's state.

Stream, Event = torch.Stream, torch.Event
current_device = accelerator.current_device_index
set_device = accelerator.set_device_index
current_stream = accelerator.current_stream
set_stream = accelerator.set_stream
synchronize = accelerator.synchronize
empty_cache = accelerator.empty_cache
memory_stats = accelerator.memory_stats
memory_allocated = accelerator.memory_allocated
max_memory_allocated = accelerator.max_memory_allocated
memory_reserved = accelerator.memory_reserved
max_memory_reserved = accelerator.max_memory_reserved
reset_peak_memory_stats = accelerator.reset_peak_memory_stats


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, PyTorch 2.11 takes the device to be unused, and `synchronize` does not wait."""


def _is_in_bad_fork() -> bool:
    return False  # Seeding touches no driver.


def device_count() -> int:
    return len(DEVICES)


def get_device_name(device: _Device = None) -> str:
    """Keyrail's own name for it, such as "mtia:0"."""
    return str(DEVICES[_index(device)])


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device(device: _Device) -> AbstractContextManager[None]:
    return accelerator.device_index(_index(device))


def stream(stream: torch.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream


def manual_seed(seed: int) -> None:
    kr.ops.torch_adapter.set_random_state(current_device(), int(seed) % 2**64, 0)


def manual_seed_all(seed: int) -> None:
    for index in range(len(DEVICES)):
        kr.ops.torch_adapter.set_random_state(index, int(seed) % 2**64, 0)


def initial_seed() -> int:
    return kr.ops.torch_adapter.random_state(current_device())[0]


def get_rng_state(device: _Device = None) -> torch.Tensor:
    state = _STATE.pack(*kr.ops.torch_adapter.random_state(_index(device)))
    return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    if new_state.dtype != torch.uint8 or new_state.shape != (_STATE.size,):
        raise ValueError("set_rng_state: expected a state from get_rng_state")
    state = _STATE.unpack(bytes(new_state.tolist()))
    kr.ops.torch_adapter.set_random_state(_index(device), *state)


def _index(device: _Device) -> int:
    if device is None or isinstance(device, int):
        index = device
    elif torch.device(device).type == DEVICE_TYPE:
        index = torch.device(device).index
    else:
        raise ValueError(f"expected a device from keyrail.torch.device, not {device}")
    if index is not None and index >= len(DEVICES):
        raise ValueError(f"there is no device keyrail:{index}")
    return current_device() if index is None or index < 0 else index
