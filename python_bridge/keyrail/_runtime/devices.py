"""Devices, their memory, and the CPU's threads. A device of None is the default device."""

from keyrail import _core
from keyrail._core import Device
from keyrail._modes.mode_stack import Block
from keyrail._runtime.ops import ops
from keyrail._tracing.questions import listeners, note_default_device
from keyrail.typing import DeviceLike


def devices() -> list[Device]:
    """The devices that can run here. This starts every driver."""
    return _core.list_devices()


def get_default_device() -> Device:
    """Where factories put their results."""
    if listeners:
        note_default_device()
    return _core.resolve_device(None)


def set_default_device(device: DeviceLike | None) -> None:
    """Sets where factories put their results, on every thread. None goes back to the CPU."""
    _core.set_default_device(device)


def synchronize(device: DeviceLike | None = None) -> None:
    """Waits until the device has done the work on all its streams."""
    _core.synchronize(device)


def memory_stats(device: DeviceLike | None = None) -> dict[str, int]:
    """The allocator's counts for a device.

    `allocated_bytes` is what live tensors hold, and `peak_bytes` the most that it has been.
    `reserved_bytes` includes cached blocks. Of all `allocations`, the cache could not serve
    `device_allocations`.
    """
    return _core.memory_stats(device)


def transfer_stats(device: DeviceLike | None = None, reset: bool = False) -> dict[str, int]:
    """How many bytes have been copied `to_device` from the CPU, `to_host`, and `between_devices`.

    With `reset`, the counts start again from 0 after this call.
    """
    return _core.transfer_stats(device, reset)


def device_stats(device: DeviceLike | None = None) -> dict[str, int | float | str]:
    """What the device's plugin reports, such as a simulator's estimated time. It may be empty."""
    return dict(_core.device_stats(device))


def reset_peak_memory(device: DeviceLike | None = None) -> None:
    """Sets `peak_bytes` back to what is allocated now."""
    _core.reset_peak_memory(device)


def empty_cache(device: DeviceLike | None = None) -> None:
    """Gives the cached blocks that no tensor uses back to the device."""
    _core.empty_cache(device)


def fallback_counts(device: DeviceLike | None = None, reset: bool = False) -> dict[str, int]:
    """How often each operator has gone through the CPU because the device had no kernel for it."""
    return {str(op): count for op, count in _core.fallback_counts(device, reset)}


def no_fallback() -> Block:
    """Makes a round trip through the CPU a DeviceError, on this thread."""
    return Block((_core.allow_fallback, False))


def get_num_threads() -> int:
    """How many threads a CPU kernel may use."""
    count: int = ops.cpu.get_num_threads()
    return count


def set_num_threads(count: int) -> None:
    """Sets how many threads a CPU kernel may use. KEYRAIL_NUM_THREADS gives the first value."""
    ops.cpu.set_num_threads(count)
