"""One open safetensors file. Elements go straight into their tensors, and nothing is mapped."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keyrail import _core
from keyrail._core import DType, Tensor
from keyrail._modes.mode_stack import Block
from keyrail._nn.quantized import Quantized
from keyrail._runtime.files import require_regular
from keyrail._runtime.ops import ops
from keyrail._weights.header import DTYPES, read_header
from keyrail._weights.quantized_parts import NOTE_KEY, read_recipes
from keyrail.typing import DeviceLike

# How much of a tensor for another device passes through the host at a time.
_CHUNK_BYTES = 4 << 20


class Shard:
    """Its methods are those of `SafetensorsFile`, and take only one of `names`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(self.path, "rb", buffering=0, opener=open_regular)  # noqa: SIM115
        try:
            self._opened = self._state()
            with self._naming():
                read = functools.partial(os.pread, self._file.fileno())
                self._entries, self.metadata = read_header(read, self._opened[0])
                self._recipes = read_recipes(self.metadata.pop(NOTE_KEY, "{}"), self._entries)
        except BaseException:
            self.close()
            raise
        owners = {part: name for name, x in self._recipes.items() for part in x.parts.values()}
        self.names = dict.fromkeys(owners.get(name, name) for name in self._entries)

    def close(self) -> None:
        self._file.close()

    def holds(self, name: str) -> bool:
        """Counts the parts of a quantized weight too."""
        return name in self.names or name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        if (recipe := self._recipes.get(name)) is None:
            return self._entries[name].shape
        shape = self._entries[recipe.parts["codes"]].shape
        return (*shape[:-1], *(size * 8 // recipe.bits for size in shape[-1:]))

    def dtype(self, name: str) -> DType:
        recipe = self._recipes.get(name)
        return self._stored_dtype(name) if recipe is None else recipe.dtype

    def read(self, name: str, rows: slice | None, device: DeviceLike | None) -> Any:
        if (recipe := self._recipes.get(name)) is None:
            return self._read_stored(name, rows, device)
        if rows is not None and len(self.shape(name)) < 2:
            raise ValueError(f"{self.path}: tensor {name!r}: a quantized vector has no rows")
        parts = {field: self._read_stored(x, rows, device) for field, x in recipe.parts.items()}
        try:
            return Quantized(bits=recipe.bits, dtype=recipe.dtype, **parts)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.path}: tensor {name!r}: {error}") from None

    def _stored_dtype(self, name: str) -> DType:
        code = self._entries[name].code
        if code not in DTYPES:
            raise TypeError(f"{self.path}: tensor {name!r}: Keyrail has no dtype for {code}")
        return DTYPES[code]

    def _read_stored(self, name: str, rows: slice | None, device: DeviceLike | None) -> Tensor:
        dtype, (_, shape, start, end) = self._stored_dtype(name), self._entries[name]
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

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _naming(self, name: str | None = None) -> Iterator[None]:
        where = self.path if name is None else f"{self.path}: tensor {name!r}"
        try:
            yield
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{where}: {error}") from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None


def open_regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK)  # Opening a pipe would wait for its writer.
    try:
        require_regular(os.fstat(descriptor), path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _choose_rows(rows: slice, shape: tuple[int, ...]) -> range:
    if not isinstance(rows, slice):
        raise TypeError(f"rows must be a slice, not {type(rows).__name__}")
    if not shape:
        raise ValueError("a scalar has no rows")
    chosen = range(shape[0])[rows]
    if chosen.step != 1:
        raise ValueError(f"the step of rows must be 1, not {chosen.step}")
    return chosen
