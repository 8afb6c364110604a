"""Conditions that Dynamo checks before each call of what it is now compiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import guards
from torch._dynamo.source import GlobalStateSource

from keyrail.torch._device.sharing import DEVICE_TYPE


def compile_again_unless(
    holds: Callable[[list[Any]], bool], sources: Sequence[Any], reason: str
) -> None:
    """`holds` gets the values of Dynamo's `sources`."""
    name = f"as_compiled_{id(holds)}"

    def as_compiled(builder: Any, _: Any) -> None:
        code = f"{name}([{', '.join(builder.arg_ref(s.name) for s in sources)}])"
        names = guards._get_closure_vars() | {name: holds}
        builder.add_python_lambda_leaf_guard_to_root([code], [reason], names)

    guards.install_guard(GlobalStateSource().make_guard(as_compiled))


def guard_current_device(graph: torch.fx.Graph) -> None:
    """PyTorch traces `device="keyrail"` as the device that is current, and does not guard that."""
    named = (node.kwargs.get("device") for node in graph.nodes)
    if any(getattr(device, "type", None) == DEVICE_TYPE for device in named):
        current = torch.accelerator.current_device_index
        index = current()
        compile_again_unless(lambda _: current() == index, (), "another device is current")
