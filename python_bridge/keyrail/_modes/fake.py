"""Fake mode: operators give shapes, strides, dtypes and devices, and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from keyrail._core import Setting, SymBool, Tensor
from keyrail._modes.mode_stack import FAKE_KEYS, RECORDING_KEYS, Changes, any_active
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses, trees
from keyrail._tensors.unwrapping import open_argument
from keyrail._tracing.questions import note_fake_mode

_Example = TypeVar("_Example", Tensor, int)
_SUSPENDED = [(key, None) for key in RECORDING_KEYS + FAKE_KEYS]


class FakeMode(Setting):
    """What `fake_mode` returns. It can be entered again, and by several threads."""

    __slots__ = ("__weakref__", "_instance")

    def __init__(self) -> None:
        # A trace's own tensors may be fake, and are as much out of reach as real ones.
        self._instance = ops.fake.new_mode(any_active(RECORDING_KEYS))
        note_fake_mode(self._instance)

    def from_tensor(self, tensor: Tensor) -> Tensor:
        """Returns the fake twin that operators see in place of `tensor` in this mode.

        It is the same twin each time, and tensors that share storage have twins that do.
        """
        return subclasses.twin_of(self._instance, tensor)

    def symbolic(
        self, example: _Example, name: str, axes: int | Sequence[int] | None = None
    ) -> _Example:
        """Returns a fake like `example` whose sizes are SymInts, or a SymInt for an int.

        Each size from 2 up along `axes`, or along every axis, is a variable of its own, such as
        `name.shape[0]`. The example's value decides the branches, each of which leaves a guard.
        """
        if isinstance(example, Tensor):
            leaves, spec = trees.flatten(example, open_argument)
            for i, path in enumerate(trees.paths(spec, name)):
                if isinstance(leaves[i], Tensor):
                    plain = ops.fake.symbolic(self._instance, leaves[i], path, axes)
                    leaves[i] = subclasses.dress(leaves[i], plain, self._instance)
            if spec is None:
                fake: Tensor = leaves[0]
                return fake
            with self:
                fake = trees.unflatten(spec, leaves)
            subclasses.copy_flags(fake, example)
            return fake
        if axes is not None:
            raise TypeError(f"symbolic: {name} is not a tensor, so it has no axes")
        symbol: int = ops.fake.symbol(self._instance, example, name)
        return symbol

    @property
    def guards(self) -> list[str]:
        """What has been assumed of the mode's symbols so far, as Python expressions."""
        conditions: list[SymBool] = ops.fake.guards(self._instance)
        return [repr(condition) for condition in conditions]

    def _keyrail_changes(self) -> tuple[FakeMode, Changes]:
        return self, (*_SUSPENDED, *[(key, self._instance) for key in FAKE_KEYS])


def fake_mode() -> FakeMode:
    """Returns a context manager in which every tensor is treated as one with no data.

    Results have eager's shape, strides, offset, dtype and device, and bad arguments raise eager's
    errors. The device need not exist. No real tensor is changed.

        with kr.fake_mode():
            y = kr.ones((8, 8), device="cuda") @ kr.ones((8, 2), device="cuda")
    """
    return FakeMode()
