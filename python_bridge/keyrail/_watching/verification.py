"""`kr.verify`. The verify plugin does the checking, and this tells the user where it went wrong."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from functools import partial
from typing import Self

from keyrail import _core
from keyrail._core import Device
from keyrail._runtime.ops import ops
from keyrail._runtime.plugins import plugins
from keyrail.typing import DeviceLike

# These only pass the program's calls on.
_GO_BETWEENS = ("keyrail", "torch", "numpy")


class VerificationError(RuntimeError):
    """A device's kernel or compiled part disagrees with the CPU.

    `name` is the operator's or the part's, and `source` the program's file and line. `path` is a
    graph file that holds the call, and `command` repeats it. The last three may be None.
    """

    name: str
    source: tuple[str, int] | None
    path: str | None
    command: str | None


class Verification:
    """What `verify` returns. Its counts are those of the block that it last entered."""

    def __init__(self, device: Device, folder: str) -> None:
        self.device = device
        self._folder = folder
        self._handle: _core.Object | None = None
        self._is_on = False
        self._first_fault: list[VerificationError] = []  # Empty until there is one.

    def __enter__(self) -> Self:
        if self._is_on:
            raise RuntimeError("verify: this block has been entered already")
        self._first_fault = []
        on_fault = _core.hold(partial(_raise_fault, self.device, get_ident(), self._first_fault))
        self._handle = ops.verify.start(self.device, self._folder, on_fault)
        self._is_on = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._is_on = False
        ops.verify.stop(self._handle)
        faults, self._first_fault = self._first_fault, []  # A traceback keeps tensors alive.
        if kind is not None:
            return
        # A block that ends quietly has to mean that the device agreed.
        if faults:
            faults[0].add_note("Raised again, since it did not reach the end of the verify block.")
            raise faults[0]
        if not any(self._counts()):
            import warnings

            message = f"verify: {self.device} ran nothing to check; is it the program's device?"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _counts(self) -> tuple[int, int, list[tuple[str, int]]]:
        return (0, 0, []) if self._handle is None else ops.verify.counts(self._handle)

    @property
    def kernels(self) -> int:
        """How many calls of the device's kernels have been checked."""
        return self._counts()[0]

    @property
    def parts(self) -> int:
        """How many runs of its compiled parts have been checked."""
        return self._counts()[1]

    @property
    def unchecked(self) -> dict[str, int]:
        """The calls for which the CPU has no answer to compare with, by name."""
        return dict(self._counts()[2])

    def __repr__(self) -> str:
        counts = f"{self.kernels} kernel calls and {self.parts} compiled parts checked"
        left = f"; unchecked: {self.unchecked}" if self.unchecked else ""
        return f"<Verification of {self.device}: {counts}{left}>"


def verify(
    device: DeviceLike | None = None, *, folder: str | os.PathLike[str] | None = None
) -> Verification:
    """Checks each kernel and compiled part that the device runs against the CPU, on all threads.

        with kr.verify("mtia"):
            model(x)

    The first that disagrees raises `VerificationError`. Its operands are saved in a new folder
    inside `folder`, which by default is the system's folder for temporary files. If something in
    the block catches the error, the end of the block raises it again.
    """
    place = "" if folder is None else os.path.abspath(os.fsdecode(folder))
    return Verification(_core.resolve_device(device), place)


def _raise_fault(
    device: Device,
    owner: int,
    first_fault: list[VerificationError],
    text: str,
    name: str,
    is_part: bool,
    path: list[int],
) -> None:
    import linecache

    error = VerificationError()
    error.name = name
    error.path = os.fsdecode(bytes(path)) or None
    error.command = error.path and _command(error.path, device, is_part)
    # A thread that PyTorch has started runs none of the program's lines.
    places = _places_of(get_ident()) or _places_of(owner)
    error.source = places[-1] if places else None
    lines = [text]
    for label, (file, line) in zip(("source:", "inside:"), reversed(places), strict=False):
        code = linecache.getline(file, line).strip()
        lines.append(f"  {label} {file}:{line}{': ' if code else ''}{code}")
    if error.command:
        lines.append(f"  repeat: {error.command}")
    error.args = ("\n".join(lines),)
    if not first_fault:
        first_fault.append(error)
    raise error


def _places_of(thread: int) -> list[tuple[str, int]]:
    """The thread's innermost line in the program, after that in a library such as a model's."""
    import sysconfig

    standard = sysconfig.get_path("stdlib") + os.sep
    in_library: list[tuple[str, int]] = []
    frame = sys._current_frames().get(thread)
    while frame is not None:
        file = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_installed = "-packages" + os.sep in file
        is_generated = file.startswith("<") and package != "__main__"
        is_standard = file.startswith(standard) and not is_installed
        if package not in _GO_BETWEENS and not is_generated and not is_standard:
            if not is_installed:
                return [*in_library, (file, frame.f_lineno)]
            in_library = in_library or [(file, frame.f_lineno)]
        frame = frame.f_back
    return in_library


def _command(path: str, device: Device, is_part: bool) -> str:
    import shlex

    words = [sys.executable, "-m", "keyrail", "verify", path, str(device)]
    if not is_part:
        words.append("--no-compile")
    built_in = os.path.realpath(os.path.join(os.path.dirname(__file__), "..", "lib")) + os.sep
    for plugin in plugins():
        folder = os.path.realpath(os.path.dirname(plugin.path)) + os.sep
        if plugin.error is None and not folder.startswith(built_in):
            words += ["--plugin", plugin.path]
    return shlex.join(words)
