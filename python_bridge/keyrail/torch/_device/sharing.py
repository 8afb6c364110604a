"""The devices that PyTorch has been told of, and tensors on them that both libraries see."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import keyrail as kr

DEVICE_TYPE = "keyrail"
DEVICES: list[kr.Device] = []  # By PyTorch's index.


def view_of(tensor: torch.Tensor) -> kr.Tensor:
    """For a plain tensor on the device, whose signs are resolved."""
    return kr.ops.torch_adapter.view(tensor._cdata)


def views_of(tensors: Sequence[torch.Tensor]) -> Sequence[kr.Tensor] | None:
    """In one call. None unless all are on the device, with their signs resolved."""
    return kr.ops.torch_adapter.views([tensor._cdata for tensor in tensors])


def wrap(x: kr.Tensor) -> torch.Tensor:
    """For a writable tensor with no negative stride, on one of `DEVICES`."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = torch.empty(0, device=torch.device(DEVICE_TYPE, DEVICES.index(x.device)))
    kr.ops.torch_adapter.assign(tensor._cdata, x)
    return tensor


def random_state(seed: int, device: kr.Device) -> kr.Tensor:
    """What `Interpreter` takes, from `torch_adapter::draw_seed`, with no copy to the device."""
    return kr.ops.arange(2, device=device) + seed
