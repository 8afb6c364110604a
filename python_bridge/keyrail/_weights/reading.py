"""Reads a safetensors file, or the several into which a large model is split."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Self

from keyrail._core import DType
from keyrail._weights.shard import Shard, open_regular
from keyrail.typing import DeviceLike


def load_safetensors(
    path: str | os.PathLike[str], device: DeviceLike | None = None
) -> dict[str, Any]:
    """The tensors of a safetensors file, by name. They do not depend on the file afterwards.

    `path` may also be the `.json` index of a model that is split into several files. What was saved
    as a `Quantized` comes back as one.
    """
    with SafetensorsFile(path) as file:
        return {name: file.read(name, device=device) for name in file}


class SafetensorsFile:
    """An open safetensors file, from which to read one tensor, or some of its rows, at a time.

    `path` may also be the `.json` index of a model that is split into several files. Iterating
    gives the tensors' names. Several threads may read at once.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fsdecode(path)
        self._shards: dict[str, Shard] = {}  # By path.
        self._names: dict[str, Shard] = {}
        is_index = self._path.endswith(".json")
        places = _read_index(self._path) if is_index else {}
        try:
            for place in sorted({*places.values()}) if is_index else [self._path]:
                self._add(Shard(place))
            for name, place in places.items():
                if not self._shards[place].holds(name):
                    raise ValueError(f"{self._path}: tensor {name!r} is missing from {place}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Closes the file. Tensors that were read from it stay valid."""
        for shard in self._shards.values():
            shard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    @property
    def metadata(self) -> dict[str, str]:
        """The strings that were saved with the tensors."""
        return {key: x for shard in self._shards.values() for key, x in shard.metadata.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor, without reading it."""
        return self._shard_of(name).shape(name)

    def dtype(self, name: str) -> DType:
        """The dtype of a tensor, without reading it."""
        return self._shard_of(name).dtype(name)

    def read(
        self, name: str, rows: slice | None = None, *, device: DeviceLike | None = None
    ) -> Any:
        """A new tensor with the elements of `name`, or with a slice of its first axis.

        What was saved as a `Quantized` comes back as one.
        """
        return self._shard_of(name).read(name, rows, device)

    def _add(self, shard: Shard) -> None:
        self._shards[shard.path] = shard
        for name in shard.names:
            if (first := self._names.setdefault(name, shard)) is not shard:
                raise ValueError(
                    f"{self._path}: tensor {name!r} is in both {first.path} and {shard.path}"
                )

    def _shard_of(self, name: str) -> Shard:
        if name not in self._names:
            raise KeyError(f"{self._path} has no tensor {name!r}")
        return self._names[name]


def _read_index(path: str) -> dict[str, str]:
    """The path of the file that holds each tensor."""
    import json

    with open(path, "rb", opener=open_regular) as file:
        try:
            places = json.load(file)["weight_map"].items()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError(f"{path}: it is not a JSON index with a weight_map") from None
    for name, place in places:
        if not isinstance(place, str) or place in ("", ".", "..") or {"/", "\0"} & {*place}:
            raise ValueError(
                f"{path}: tensor {name!r} is in {place!r:.200}, not in a file beside the index"
            )
    # Links stay as they are: in Hugging Face's cache, only they have the files' names.
    return {name: os.path.join(os.path.dirname(path), place) for name, place in places}
