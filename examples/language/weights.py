"""Takes a network's weights from a file: checks them, converts them and moves them to a device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import keyrail as kr

from .files import reading

Matrix = kr.Tensor | kr.Quantized

FLOATS = {32: kr.float32, 16: kr.bfloat16}
GROUP_SIZE = 32

# A matrix is converted about this many weights at a time, so it never exists in two forms.
BLOCK = 1 << 18


class Weights:
    def __init__(self, file: kr.SafetensorsFile, device: kr.Device | str | None = None) -> None:
        self.file = file
        self.device = kr.get_default_device() if device is None else kr.Device(device)
        self.nbytes = 0  # Of all that it has handed out.

    @classmethod
    @contextmanager
    def open(cls, folder: Path, device: kr.Device | str | None = None) -> Iterator[Self]:
        path, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if index.exists() and not path.exists():
            path = index
        with reading(path), kr.SafetensorsFile(path) as file:
            yield cls(file, device)

    def refuse(self, name: str) -> None:
        """For the layer after the last, which the network would silently leave out."""
        if name in self.file:
            raise ValueError(f"it has {name}, so more layers than config.json says")

    def tensor(self, name: str, *shape: int) -> kr.Tensor:
        """In float32."""
        self._check_shape(name, shape)
        return self._hand_out(self._read(name, slice(None), kr.float32))

    def matrix(self, parts: Mapping[str, int], columns: int, bits: int) -> Matrix:
        """The named matrices, which have those numbers of rows, one below the other."""
        for name, rows in parts.items():
            self._check_shape(name, (rows, columns))
            if bits not in FLOATS and columns % GROUP_SIZE:
                raise ValueError(
                    f"{name} cannot have {bits} bits: its rows of {columns} weights "
                    f"do not divide into groups of {GROUP_SIZE}"
                )
        wholes: list[kr.Tensor] = []
        done, step = 0, max(1, BLOCK // columns)
        for name, rows in parts.items():
            for first in range(0, rows, step):
                blocks = self._convert(name, slice(first, first + step), bits)
                wholes = wholes or [
                    kr.empty((sum(parts.values()), block.shape[1]), block.dtype, device="cpu")
                    for block in blocks
                ]
                for whole, block in zip(wholes, blocks, strict=True):
                    whole[done : done + len(block)] = block
                done += len(blocks[0])
        if bits in FLOATS:
            return self._hand_out(wholes[0])
        codes, scales = map(self._hand_out, wholes)
        return kr.Quantized(codes, scales, bits)

    def _convert(self, name: str, rows: slice, bits: int) -> list[kr.Tensor]:
        block = self._read(name, rows, FLOATS.get(bits, kr.float32))
        if bits in FLOATS:
            return [block]
        try:
            quantized = kr.quantize(block, bits, GROUP_SIZE)
        except ValueError as error:
            raise ValueError(f"{name} cannot have {bits} bits: {error}") from error
        return [quantized.codes, quantized.scales]

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.file:
            raise KeyError(name)
        if self.file.shape(name) != shape:
            raise ValueError(f"{name} has shape {self.file.shape(name)} instead of {shape}")

    def _read(self, name: str, rows: slice, dtype: kr.DType) -> kr.Tensor:
        stored = self.file.read(name, rows, device="cpu")
        # Narrower floats come with scales, in tensors that these networks know nothing of.
        if stored.dtype not in (kr.bfloat16, kr.float16, kr.float32, kr.float64):
            raise ValueError(f"{name} has dtype {stored.dtype.name}, not a float of 16 to 64 bits")
        converted: kr.Tensor = stored.to(dtype)
        if not kr.isfinite(converted).all():
            raise ValueError(f"{name} has weights that are not finite in {dtype.name}")
        return converted

    def _hand_out(self, tensor: kr.Tensor) -> kr.Tensor:
        self.nbytes += tensor.nbytes
        return tensor.to(self.device)
