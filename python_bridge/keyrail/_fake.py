"""Fake mode: operators give shapes, strides, dtypes and devices, and compute nothing."""

from __future__ import annotations

from _thread import get_ident

from keyrail._core import Tensor
from keyrail._mode_stack import FAKE_KEYS, RECORDING_KEYS, Scope, any_active
from keyrail._ops import ops


class FakeMode:
    """What `fake_mode` returns. It can be entered again, and by several threads."""

    __slots__ = ("__weakref__", "_instance", "_scopes")

    def __init__(self) -> None:
        # A trace's own tensors may be fake, and are as much out of reach as real ones.
        self._instance = ops.fake.new_mode(any_active(RECORDING_KEYS))
        self._scopes: dict[int, list[Scope]] = {}

    def from_tensor(self, tensor: Tensor) -> Tensor:
        """Returns the fake twin that operators see in place of `tensor` in this mode.

        It is the same twin each time, and tensors that share storage have twins that do.
        """
        twin: Tensor = ops.fake.twin(self._instance, tensor)
        return twin

    def __enter__(self) -> FakeMode:
        scope = Scope()
        scope.suspend(RECORDING_KEYS + FAKE_KEYS)
        scope.push(FAKE_KEYS, self._instance)
        self._scopes.setdefault(get_ident(), []).append(scope)
        return self

    def __exit__(self, *exception: object) -> None:
        scopes = self._scopes.get(get_ident())
        if not scopes:
            raise RuntimeError("fake_mode: this thread has not entered the mode")
        scopes[-1].close()
        scopes.pop()


def fake_mode() -> FakeMode:
    """Returns a context manager in which every tensor is treated as one with no data.

    Results have eager's shape, strides, offset, dtype and device, and bad arguments raise eager's
    errors. The device need not exist. No real tensor is changed.

        with kr.fake_mode():
            y = kr.ones((8, 8), device="cuda") @ kr.ones((8, 2), device="cuda")
    """
    return FakeMode()
