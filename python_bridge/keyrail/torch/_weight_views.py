"""Keeps Keyrail's views of a model's weights on the CPU from one call to the next.

Importing hundreds of weights anew takes a large share of a short call. A kept view reads the weight
itself, so it cannot be stale. It does not own that memory, or a model could never be freed. So it
is used only while the caller holds a weight with the same address and layout.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch._C._dynamo.guards import TensorGuards

import keyrail as kr
from keyrail import _core
from keyrail.torch._tensors import address_of, share, span_of

_LONGEST_WAIT = 1024  # In calls.
_address = getattr(torch.Tensor, "const_data_ptr", address_of)  # Older releases lack it.


class Views:
    """One for each weight, as `share` would give it."""

    def __init__(self, weights: Sequence[torch.Tensor]):
        self._addresses = list(map(_address, weights))
        self._layouts = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._memories = [
            (ctypes.c_char * (span_of(x) * x.itemsize)).from_address(address)
            for x, address in zip(weights, self._addresses, strict=True)
        ]
        self.tensors: list[kr.Tensor] = [
            share(torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride()))
            for x, memory in zip(weights, self._memories, strict=True)
        ]

    def show(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._layouts.check(*weights) and list(map(_address, weights)) == self._addresses

    def own(self, weights: Sequence[torch.Tensor]) -> None:
        """From now on each view keeps its weight's storage alive."""
        for x, memory in zip(weights, self._memories, strict=True):
            memory.owner = x.untyped_storage()


class WeightViews:
    """For one graph. Each call, on any thread, takes the views and gives them back."""

    def __init__(self) -> None:
        self._idle: list[Views] = []
        self._misses, self._wait = 0, 2

    def take(self, weights: Sequence[torch.Tensor]) -> Views | None:
        """None if the caller has to import the weights itself."""
        try:
            if (views := self._idle.pop()).show(weights):
                return views
        except IndexError:
            pass
        # Views cost more to make than imports, so weights that keep changing get them ever less.
        self._misses += 1
        if self._misses < self._wait or not all(map(_is_viewable, weights)):
            return None
        self._misses, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)
        return Views(weights)

    def give_back(self, views: Views, weights: Sequence[torch.Tensor]) -> None:
        """A kernel, a mode or a traceback may have kept one, and could read it at any time."""
        if _core.are_unshared(views.tensors):
            self._idle.append(views)
        else:
            views.own(weights)


def _is_viewable(x: torch.Tensor) -> bool:
    """Whether its elements are in memory as they are, which `resize_` of a storage can end."""
    end = (x.storage_offset() + span_of(x)) * x.itemsize
    return x.numel() > 0 and end <= x.untyped_storage().nbytes() and not (x.is_conj() or x.is_neg())
