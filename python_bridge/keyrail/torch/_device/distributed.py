"""Tells `torch.distributed` that gloo serves the device. adapter/collectives.cc makes it so."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from keyrail.torch._device.sharing import DEVICE_TYPE


def register() -> None:
    if not dist.is_available() or not dist.is_gloo_available():
        return
    dist.Backend.default_device_backend_map[DEVICE_TYPE] = "gloo"
    _pair_with_cpu(dist.BackendConfig)
    cpu, gloo = torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
    for group in dist.distributed_c10d._world.pg_map:  # Those that were made before the device.
        if cpu in group._device_types and (backend := group._get_backend(cpu)).name() == "gloo":
            group._register_backend(torch.device(DEVICE_TYPE), gloo, backend)


def _pair_with_cpu(config_class: Any) -> None:
    """Has each new group of gloo's serve both the CPU and the device.

    PyTorch has no table for that: if no backend is named, it would serve the accelerator alone.
    """
    initialize = config_class.__init__

    @wraps(initialize)
    def initialize_both(config: Any, *args: Any, **options: Any) -> None:
        initialize(config, *args, **options)
        served = config.device_backend_map
        if set(served.values()) == {"gloo"}:
            # The first names the keys by which the processes find each other.
            config.device_backend_map = dict.fromkeys(["cpu", *served, DEVICE_TYPE], "gloo")

    config_class.__init__ = initialize_both
