"""What the user may choose about the graphs that are made from a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

import keyrail as kr
from keyrail.torch._device.sharing import DEVICE_TYPE, DEVICES


def choose_device(named: Any) -> kr.Device:
    """Raises at once if it cannot run here."""
    if DEVICES and isinstance(named, str) and named.partition(":")[0] == DEVICE_TYPE:
        named = torch.device(named)
    if isinstance(named, torch.device):
        is_ours = named.type == DEVICE_TYPE
        named = DEVICES[torch.empty(0, device=named).device.index] if is_ours else str(named)
    return kr.empty(0, device=named).device


class Tracer:
    """Makes optimized graphs with symbolic sizes. Bad options raise now, not at the first call."""

    def __init__(self, decompose: bool = False, keep: Iterable[kr.Operator] = ()):
        if isinstance(keep, str) or not isinstance(keep, Iterable):
            raise TypeError(f"the option 'keep' takes a list of operators of kr.ops, not {keep!r}")
        self._decompose, self._keep = bool(decompose), tuple(keep)
        if strange := [op for op in self._keep if not isinstance(op, kr.Operator)]:
            raise TypeError(f"the option 'keep' takes operators of kr.ops, not {strange[0]!r}")
        if self._keep and not decompose:
            raise ValueError("the option 'keep' needs the option 'decompose'")

    def __call__(self, function: Callable[..., Any], **settings: Any) -> Callable[..., kr.Graph]:
        """As `make_graph`. Nothing else may write to the tensors that the function captures."""
        trace = kr.make_graph(
            function, "symbolic", decompose=self._decompose, keep=self._keep, **settings
        )
        return lambda *args, **kwargs: trace(*args, **kwargs).optimize(
            freeze=True, recognize=not self._decompose
        )
