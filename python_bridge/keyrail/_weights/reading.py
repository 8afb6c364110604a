"""Reads safetensors files. Elements go straight into their tensors, and nothing is mapped."""

from __future__ import annotations

import errno
import functools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from keyrail import _core
from keyrail._core import DType, Tensor
from keyrail._modes.mode_stack import Block
from keyrail._runtime.ops import ops
from keyrail._weights.header import DTYPES, Entry, read_header
from keyrail.typing import DeviceLike

# How much of a tensor for another device passes through the host at a time.
_CHUNK_BYTES = 4 << 20


def load_safetensors(
    path: str | os.PathLike[str], device: DeviceLike | None = None
) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. They do not depend on the file afterwards."""
    with SafetensorsFile(path) as file:
        return {name: file.read(name, device=device) for name in file}


class SafetensorsFile:
    """An open safetensors file, from which to read one tensor, or some of its rows, at a time.

    Iterating over it gives the tensors' names. Several threads may read from it at once.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fsdecode(path)
        self._file = open(self._path, "rb", buffering=0, opener=_open_regular)  # noqa: SIM115
        try:
            self._opened = self._state()
            with self._naming():
                read = functools.partial(os.pread, self._file.fileno())
                self._entries, self._metadata = read_header(read, self._opened[0])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Closes the file. Tensors that were read from it stay valid."""
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    @property
    def metadata(self) -> dict[str, str]:
        """The strings that were saved with the tensors."""
        return dict(self._metadata)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor, without reading it."""
        return self._entry(name).shape

    def dtype(self, name: str) -> DType:
        """The dtype of a tensor, without reading it."""
        code = self._entry(name).code
        if code not in DTYPES:
            raise TypeError(f"{self._path}: tensor {name!r}: Keyrail has no dtype for {code}")
        return DTYPES[code]

    def read(
        self, name: str, rows: slice | None = None, *, device: DeviceLike | None = None
    ) -> Tensor:
        """A new tensor with the elements of `name`, or with a slice of its first axis."""
        dtype, (_, shape, start, end) = self.dtype(name), self._entry(name)
        device = _core.resolve_device(device)
        with self._naming(name), Block(*((key, None) for key in _core.list_keys())):
            if rows is not None:
                chosen = _choose_rows(rows, shape)
                start += chosen.start * ((end - start) // max(shape[0], 1))
                shape = (len(chosen), *shape[1:])
            tensor: Tensor = ops.empty(shape, dtype=dtype, device=device)
            if tensor.size > 0:
                self._fill(tensor.reshape(-1).view(_core.uint8), start, dtype is _core.bool)
            if self._state() != self._opened:
                raise ValueError("the file was changed after it was opened")
        return tensor

    def _fill(self, target: Tensor, start: int, is_bool: bool) -> None:
        for done in range(0, target.size, _CHUNK_BYTES):
            part = target[done : done + _CHUNK_BYTES]
            host = part if part.is_cpu else ops.empty(part.shape, dtype=part.dtype, device="cpu")
            with memoryview(host) as memory:
                self._read_into(memory, start + done)
            if is_bool:  # Kernels count on a true byte being 1.
                ops.minimum_(host, 1)
            if host is not part:
                part[...] = host

    def _read_into(self, memory: memoryview, start: int) -> None:
        done = 0
        while done < len(memory):
            count = os.preadv(self._file.fileno(), [memory[done:]], start + done)
            if count == 0:
                raise ValueError("the file was truncated after it was opened")
            done += count

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise KeyError(f"{self._path} has no tensor {name!r}")
        return self._entries[name]

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _naming(self, name: str | None = None) -> Iterator[None]:
        where = self._path if name is None else f"{self._path}: tensor {name!r}"
        try:
            yield
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{where}: {error}") from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None


def _open_regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK)  # Opening a pipe would wait for its writer.
    try:
        require_regular(os.fstat(descriptor), path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file")


def _choose_rows(rows: slice, shape: tuple[int, ...]) -> range:
    if not isinstance(rows, slice):
        raise TypeError(f"rows must be a slice, not {type(rows).__name__}")
    if not shape:
        raise ValueError("a scalar has no rows")
    chosen = range(shape[0])[rows]
    if chosen.step != 1:
        raise ValueError(f"the step of rows must be 1, not {chosen.step}")
    return chosen
