"""`kr.profile`. The profile plugin records the events, and writes the table and the timeline."""

from __future__ import annotations

import os
from typing import NamedTuple, Self

from keyrail import _core
from keyrail._core import Device
from keyrail._runtime.files import replacing
from keyrail._runtime.ops import ops


class Profile:
    """What `profile` returns. Reading it waits until the devices have done the recorded work."""

    class Row(NamedTuple):
        """The totals for one kind of work and one name, on one device."""

        kind: str  # "kernel", "part", "copy", "fallback" or "wait"
        name: str
        device: Device
        calls: int
        seconds: float
        nbytes: int

    def __init__(self) -> None:
        self._handle: _core.Object | None = None

    def __enter__(self) -> Self:
        if self._handle is not None:
            raise RuntimeError("profile: a profile records one block; call kr.profile() again")
        self._handle = ops.profile.start()
        return self

    def __exit__(self, *exception: object) -> None:
        ops.profile.stop(self._handle)

    def _recording(self) -> _core.Object:
        if self._handle is None:
            raise RuntimeError("profile: nothing was recorded; write `with kr.profile() as p:`")
        return self._handle

    @property
    def rows(self) -> list[Profile.Row]:
        """The rows of the table, the longest first."""
        return [self.Row(*row) for row in ops.profile.rows(self._recording())]

    def __str__(self) -> str:
        table: str = ops.profile.table(self._recording())
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline that Perfetto opens. If it fails, what was at `path` stays whole."""
        path, trace = os.fsdecode(path), ops.profile.trace(self._recording())
        with replacing(path) as temporary, open(temporary, "w", encoding="utf-8") as file:
            file.write(trace)


def profile() -> Profile:
    """Records each kernel, compiled part, copy, fallback and wait, on all devices and threads.

        with kr.profile() as p:
            model(x)
        print(p)
        p.save("trace.json")

    It does not change what runs, and adds no wait.
    """
    return Profile()
