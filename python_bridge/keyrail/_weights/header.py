"""The header of a safetensors file, which says where each tensor lies.

The safetensors package judges it. The package's own readers are not used for the elements: they
need NumPy or PyTorch, and either keep the file mapped or hold all of it twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from keyrail import _core
from keyrail._core import DType

_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}
# By the format's name for each.
DTYPES: dict[str, DType] = {code: getattr(_core, name) for code, name in _NAMES.items()}
METADATA_KEY = "__metadata__"

_LENGTH_BYTES = 8
_LONGEST = 100_000_000  # The format's limit.
_SOUND = b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    start: int  # In the file.
    end: int


class Header(NamedTuple):
    entries: dict[str, Entry]  # In the order of their bytes.
    metadata: dict[str, str]


def package() -> ModuleType:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError(
            "safetensors files need the safetensors package: pip install 'keyrail[safetensors]'",
            name="safetensors",
        ) from error
    module: ModuleType = safetensors
    return module


def read_header(read: Callable[[int, int], bytes], file_bytes: int) -> Header:
    """`read(count, position)` gives bytes of the file. Raises ValueError if it is not sound."""
    import json

    length = int.from_bytes(read(_LENGTH_BYTES, 0), "little")
    data_start = _LENGTH_BYTES + length
    if length > _LONGEST:
        raise ValueError("it is not a safetensors file, or its first bytes are corrupted")
    if data_start > file_bytes:
        raise ValueError(f"the file is truncated: it ends in its header, after {file_bytes} bytes")
    text = read(length, _LENGTH_BYTES)
    # Of a sound header with no elements after it, the package says only that they are missing.
    if (complaint := _complaint(text)) not in (None, _complaint(_SOUND)):
        raise ValueError(f"the file is inconsistent: {_find_culprit(text) or complaint}")

    fields = json.loads(text, object_pairs_hook=_without_repeats)
    metadata = fields.pop(METADATA_KEY, None) or {}
    entries, end = {}, data_start
    for name, field in _in_order(fields):
        start, end = (data_start + offset for offset in field["data_offsets"])
        if end > file_bytes:
            raise ValueError(
                f"the file is truncated: it has {file_bytes} bytes, but tensor {name!r} ends at "
                f"byte {end}"
            )
        entries[name] = Entry(field["dtype"], tuple(field["shape"]), start, end)
    if end < file_bytes:
        last = f"its last tensor, {next(reversed(entries))!r}" if entries else "its header"
        raise ValueError(f"the file is inconsistent: {file_bytes - end} bytes follow {last}")
    return Header(entries, metadata)


def _complaint(text: bytes) -> str | None:
    safetensors = package()
    try:
        safetensors.deserialize(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    except safetensors.SafetensorError as error:
        return str(error)
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the file is inconsistent: its header has {key!r} twice")
        fields[key] = value
    return fields


def _in_order(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    for name, field in fields.items():
        if not isinstance(field, dict) or not isinstance(field.get("dtype"), str):
            raise ValueError(f"the file is inconsistent: tensor {name!r} has no dtype")
    return sorted(fields.items(), key=lambda item: item[1]["data_offsets"])


def _find_culprit(text: bytes) -> str | None:
    """What is wrong with which tensor, since the package seldom says."""
    import json

    try:
        fields = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return None
    fields.pop(METADATA_KEY, None)
    for name, field in fields.items():
        if fault := _fault_of(field):
            return f"tensor {name!r} {fault}"
    position = 0
    for name, field in _in_order(fields):
        start, end = field["data_offsets"]
        if start != position:
            return f"tensor {name!r} starts at offset {start}, where {position} was expected"
        position = end
    return None


def _fault_of(field: Any) -> str | None:
    import json

    match field:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(n) is int and 0 <= n < 1 << 64 for n in (*shape, start, end)
        ):
            if code not in DTYPES:
                empty = {"x": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}
                is_known = _complaint(json.dumps(empty).encode()) is None
                return None if is_known else f"has the unknown dtype {code!r:.40}"
            # No real shape is longer, and the product of a very long one takes quadratic time.
            if len(shape) > 64 or end - start != math.prod(shape) * DTYPES[code].itemsize:
                return f"is {code} of shape {tuple(shape)!r:.200}, but has {end - start} bytes"
            return None
    return f"has no valid dtype, shape and offsets: {field!r:.200}"
