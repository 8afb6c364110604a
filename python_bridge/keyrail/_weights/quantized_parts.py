"""How a safetensors file holds a quantized weight: as its tensors, and a note in the metadata.

Files that exist depend on the words here, which docs/weights-files.md lists.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from keyrail._core import DType, Tensor
from keyrail._nn.quantized import Quantized
from keyrail._weights.header import DTYPES, Entry

NOTE_KEY = "keyrail.quantized"


class Recipe(NamedTuple):
    bits: int
    dtype: DType
    parts: dict[str, str]  # The name in the file of each of its fields that is a tensor.


def _parts(name: str, has_offsets: bool) -> dict[str, str]:
    fields = ["codes", "scales", "offsets"] if has_offsets else ["codes", "scales"]
    return {field: f"{name}.{field}" for field in fields}


def take_apart(
    weights: Mapping[str, Tensor | Quantized],
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata to save."""
    import json

    tensors, notes = {}, {}
    for name, weight in weights.items():
        if not isinstance(weight, Quantized):
            tensors[name] = weight
            continue
        has_offsets = weight.offsets is not None
        notes[name] = {"bits": weight.bits, "dtype": weight.dtype.name, "offsets": has_offsets}
        for field, part in _parts(name, has_offsets).items():
            if part in weights:
                raise ValueError(
                    f"save_safetensors: the quantized weight {name!r} needs the name {part!r}, "
                    "which is taken"
                )
            tensors[part] = getattr(weight, field)
    return tensors, {NOTE_KEY: json.dumps(notes)} if notes else {}


def read_recipes(note: str, stored: Mapping[str, Entry]) -> dict[str, Recipe]:
    import json

    dtypes = {dtype.name: dtype for dtype in DTYPES.values()}
    try:
        notes = dict(json.loads(note))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"the file is inconsistent: its {NOTE_KEY} is not valid") from None
    recipes = {}
    for name, fields in notes.items():
        fault = f"the file is inconsistent: the quantized weight {name!r}"
        match fields:
            case {"bits": 4 | 8 as bits, "dtype": str(dtype), "offsets": bool(has_offsets)} if (
                dtype in dtypes and name not in stored
            ):
                recipes[name] = Recipe(int(bits), dtypes[dtype], _parts(name, has_offsets))
            case _:
                raise ValueError(f"{fault} is not valid: {fields!r:.200}")
        for part in recipes[name].parts.values():
            if part not in stored:
                raise ValueError(f"{fault} has no tensor {part!r}")
        # Reading only some rows would not show this.
        if len({stored[part].shape[:-1] for part in recipes[name].parts.values()}) > 1:
            raise ValueError(f"{fault} has parts whose numbers of rows differ")
    return recipes
