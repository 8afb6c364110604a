"""Takes PyTorch's one slot for another library's device, when a program first asks for a device."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import torch

import keyrail as kr
from keyrail.torch._device import building, distributed, module, operators, optimizers, recipes
from keyrail.torch._device.sharing import DEVICE_TYPE, DEVICES, view_of, wrap
from keyrail.torch._errors import raise_as_eager
from keyrail.torch._options import choose_device
from keyrail.torch._table import UnsupportedError, on_change
from keyrail.torch._tensors import CPU, DTYPES, from_torch, is_aligned
from keyrail.typing import DeviceLike

_lock = threading.Lock()


def device(name: DeviceLike | None = None) -> torch.device:
    """The `torch.device` for one of Keyrail's, such as "mtia:1", or for Keyrail's default device.

    The first call takes PyTorch's PrivateUse1 slot. If it is the first for this installation of
    PyTorch, it also compiles a small adapter, which takes some seconds.
    """
    wanted = choose_device(name)
    with _lock:
        if wanted not in DEVICES:
            _take_slot()
            is_first = not DEVICES
            # All at once, so that an index in a saved file does not depend on the order of asking.
            for each in [x for x in kr.devices() if x not in DEVICES]:
                kr.ops.torch_adapter.add_device(each)
                kr.ops.torch_adapter.set_random_state(len(DEVICES), torch.initial_seed(), 0)
                DEVICES.append(each)
            if is_first:
                kr.ops.torch_adapter.set_first_device(DEVICES.index(wanted))
    return torch.device(DEVICE_TYPE, DEVICES.index(wanted))


def to_keyrail(tensor: torch.Tensor) -> kr.Tensor:
    """Keyrail's tensor on the same memory, for one on a Keyrail device or on PyTorch's CPU.

    PyTorch's autograd sees nothing that is done with it.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"to_keyrail: expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise UnsupportedError(f"to_keyrail: Keyrail has no {tensor.layout} {tensor.dtype}")
    if tensor.device.type not in (DEVICE_TYPE, "cpu"):
        raise ValueError(f"to_keyrail: the tensor is on PyTorch's device {tensor.device}")
    if tensor.is_conj() or tensor.is_neg() or not is_aligned(tensor):
        raise ValueError("to_keyrail: the memory does not hold the elements as they are; clone it")
    return from_torch(tensor, CPU, writable=True) if tensor.is_cpu else view_of(tensor)


def to_torch(x: kr.Tensor) -> torch.Tensor:
    """PyTorch's tensor on the same memory. It is on `keyrail.torch.device(x.device)`.

    Keyrail's autograd does not record what is done with it.
    """
    if not isinstance(x, kr.Tensor):
        raise TypeError(f"to_torch: expected a keyrail.Tensor, not {type(x).__name__}")
    kr.ops.share_data(x)
    if x.readonly or any(stride < 0 for stride in x.stride()):
        raise ValueError("to_torch: PyTorch has no read-only or reversed tensors; pass x.copy()")
    device(x.device)
    return wrap(x)


def _before_loading(storage: torch.UntypedStorage, location: str) -> None:
    """A saved tensor asks for its device. PyTorch's own reader comes next, and moves it there."""
    kind, _, index = location.partition(":")
    if kind == DEVICE_TYPE and not DEVICES:
        names = kr.devices()
        device(names[int(index)] if index.isdecimal() and int(index) < len(names) else None)


torch.serialization.register_package(9, lambda storage: None, _before_loading)


@cache
def _take_slot() -> torch.library.Library:
    """The result holds the operators that the adapter calls."""
    if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise kr.DeviceError(f"PyTorch has one slot for a device like this, and {owner!r} has it")
    kr.load_plugin(building.adapter_path())
    kr.ops.torch_adapter.take_slot()
    optimizers.register()
    on_change.append(operators.Kernels().follow_table)

    library = torch.library.Library("keyrail_adapter", "DEF")
    library.define(recipes.SCHEMA)
    library.define("raise_pending() -> ()")
    for name, function in ("trace", _trace), ("raise_pending", _raise_pending):
        library.impl(name, torch.compiler.disable(function), "CompositeImplicitAutograd")

    _print_from_cpu(torch._tensor_str._Formatter)
    _cache_fakes_by_index(torch._subclasses.FakeTensorMode)
    torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
    torch._register_device_module(DEVICE_TYPE, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    distributed.register()
    return library


def _print_from_cpu(formatter: Any) -> None:
    """PyTorch chooses a format by computing in float64, which would count as fallbacks."""
    initialize = formatter.__init__
    formatter.__init__ = lambda self, shown: initialize(
        self, shown.cpu() if shown.device.type == DEVICE_TYPE else shown
    )


def _cache_fakes_by_index(mode: Any) -> None:
    """Or a fake made on `device="keyrail"` would stay on the device that was first current."""
    key_of = mode._cache_key

    def cache_key(self: Any, state: Any, op: Any, args: Any, kwargs: Any) -> Any:
        named = kwargs.get("device")
        if isinstance(named, torch.device) and named.type == DEVICE_TYPE and named.index is None:
            kwargs = {**kwargs, "device": torch.device(DEVICE_TYPE, module.current_device())}
        return key_of(self, state, op, args, kwargs)

    mode._cache_key = cache_key


def _trace(*args: Any) -> None:
    try:
        recipes.trace(*args)
    except Exception as error:
        raise_as_eager(error)
        raise


def _raise_pending() -> None:
    try:
        kr.ops.torch_adapter.rethrow()
    except Exception as error:
        if error.args and isinstance(error.args[0], str):  # The messenger is not to blame.
            error.args = (error.args[0].removeprefix("torch_adapter::rethrow: "), *error.args[1:])
        raise_as_eager(error)
        raise
