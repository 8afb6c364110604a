"""Writes safetensors files, through the safetensors package."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from keyrail import _core
from keyrail._core import Tensor
from keyrail._nn.quantized import Quantized
from keyrail._runtime.files import replacing
from keyrail._weights.header import DTYPES, METADATA_KEY, package
from keyrail._weights.quantized_parts import NOTE_KEY, take_apart


def save_safetensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor | Quantized],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes tensors to a safetensors file. If it fails, what was at `path` stays whole."""
    safetensors, path, metadata = package(), os.fsdecode(path), dict(metadata or {})
    _check(tensors, metadata)
    stored, notes = take_apart(tensors)
    buffers: list[Any] = []  # The package is given only their addresses.
    specs = {name: _describe(name, tensor, buffers) for name, tensor in stored.items()}
    try:
        with replacing(path) as temporary:
            # With no tensors and an empty dict, the package writes a header that is not JSON.
            safetensors.serialize_file(specs, temporary, metadata | notes or None)
    except safetensors.SafetensorError as error:
        code = str(error).partition("(os error ")[2].partition(")")[0]
        if code.isdecimal():
            raise OSError(int(code), os.strerror(int(code)), path) from None
        raise ValueError(f"save_safetensors: {path}: {error}") from None


def _check(tensors: Mapping[str, Tensor | Quantized], metadata: dict[str, str]) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save_safetensors: expected a dict, not {type(tensors).__name__}")
    if NOTE_KEY in metadata:
        raise ValueError(f"save_safetensors: Keyrail reserves the metadata key {NOTE_KEY!r}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"save_safetensors: metadata holds strings, not {key!r}: {value!r:.80}")
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"save_safetensors: a tensor's name is a string, not {name!r}")
        if name == METADATA_KEY:
            raise ValueError(f"save_safetensors: the format reserves the name {name!r}")
        if not isinstance(tensor, (Tensor, Quantized)):
            raise TypeError(
                f"save_safetensors: {name!r} is a {type(tensor).__name__}, not a tensor"
            )
        if tensor.dtype not in DTYPES.values():
            raise TypeError(
                f"save_safetensors: tensor {name!r} is {tensor.dtype.name}, which the format lacks"
            )


def _describe(name: str, tensor: Tensor, buffers: list[Any]) -> Any:
    import ctypes

    spec = getattr(package(), "TensorSpec", None)  # Before 0.8 the package takes only bytes.
    may_share = spec is not None and tensor.size > 0 and not tensor.readonly
    try:
        data: Any = _core.row_major_bytes(tensor, may_share)
    except RuntimeError as error:
        error.args = (f"save_safetensors: tensor {name!r}: {error}",)
        raise
    fields = {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}
    if spec is None:
        return {**fields, "data": data}
    if may_share:
        data = ctypes.c_char.from_buffer(data)  # The export keeps the memory in place.
    buffers.append(data)
    address = ctypes.addressof(data) if may_share else ctypes.cast(data, ctypes.c_void_p).value
    return spec(**fields, data_ptr=address, data_len=tensor.nbytes)
