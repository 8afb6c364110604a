"""Nested tuples, named tuples, lists and dicts, as flat lists of leaves."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

# None for a leaf. For a container: its type, its keys if it is a dict, and its items' specs.
# Specs are hashable, and equal when the structures are.
Spec: TypeAlias = "tuple[Any, tuple[Any, ...] | None, tuple[Spec, ...]] | None"


def flatten(obj: object) -> tuple[list[Any], Spec]:
    """Returns the leaves of `obj` in order, and what `unflatten` needs to rebuild it."""
    leaves: list[Any] = []
    return leaves, _collect(obj, leaves)


def unflatten(spec: Spec, leaves: Iterable[Any]) -> Any:
    """Builds the containers that `spec` describes around `leaves`."""
    return _build(spec, iter(leaves))


def paths(spec: Spec, root: str) -> Iterator[str]:
    """Yields the Python expression for each leaf, such as `root[0]['key']`."""
    if spec is None:
        yield root
        return
    _, keys, items = spec
    for key, item in zip(keys or range(len(items)), items, strict=True):
        yield from paths(item, f"{root}[{key!r}]")


def _collect(obj: Any, leaves: list[Any]) -> Spec:
    kind = type(obj)
    if kind is tuple or kind is list or (isinstance(obj, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([_collect(item, leaves) for item in obj])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(obj), tuple([_collect(item, leaves) for item in obj.values()])
    leaves.append(obj)
    return None


def _build(spec: Spec, leaves: Iterator[Any]) -> Any:
    if spec is None:
        return next(leaves)
    kind, keys, specs = spec
    items = [_build(item, leaves) for item in specs]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind._make(items)
