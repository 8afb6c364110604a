"""Nested tuples, named tuples, lists, dicts and dataclasses, as flat lists of leaves."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

from keyrail._core import GuardError, SymBool, SymFloat, SymInt, Tensor
from keyrail._modes.mode_stack import any_active
from keyrail._tracing.dict_order import Order, WatchedDict
from keyrail._tracing.plain_values import are_alike, has_state, state_of

_NUMBER_TYPES: dict[type, type] = {SymInt: int, SymBool: bool, SymFloat: float}
_USUAL_LEAVES = frozenset([Tensor, int, float, bool, str, type(None), SymInt])

# None for a leaf. For a container: its type, its keys if it is a dict, and its items' specs.
# Specs are hashable, and equal when the structures are.
Spec: TypeAlias = "tuple[Any, tuple[Any, ...] | None, tuple[Spec, ...]] | None"
# The way from a spec to one inside it, as indices of items.
Place: TypeAlias = tuple[int, ...]


class Container:
    """Stands in a spec for the type of any other container, whose keys are the ends of paths."""

    def build(self, parts: dict[str, Any]) -> Any:
        raise NotImplementedError

    def outline(self, parts: dict[str, str]) -> str:
        raise NotImplementedError


class _Nothing(Container):
    def build(self, parts: dict[str, Any]) -> None:
        return None


_NOTHING = _Nothing()


class _Fields(tuple[str, ...]):
    """The keys of a dataclass's instance: the names of its attributes."""

    __slots__ = ()


class _ExactKeys(tuple[Any, ...]):
    """A dict's keys, where 1 differs from 1.0 and True, and 0.0 from -0.0."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ExactKeys) and _identity(self) == _identity(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_identity(self))


class _WithState:
    """A key of one of the program's classes, whose attributes count too."""

    def __init__(self, key: object):
        self.key = key

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is _WithState and self.key == other.key and are_alike(self.key, other.key)
        )

    def __hash__(self) -> int:
        return hash(self.key)


_Opener: TypeAlias = "Callable[[Any], tuple[Container, dict[str, Any]] | None]"
_Builder: TypeAlias = "Callable[[Any, dict[str, Any]], Any]"


def flatten(obj: object, opener: _Opener | None = None) -> tuple[list[Any], Spec]:
    """Returns the leaves of `obj` in order, and what `unflatten` needs to rebuild it.

    `opener` may find a container in what would be a leaf, as `open_none` does.
    """
    leaves: list[Any] = []
    return leaves, _collect(obj, leaves, opener, ())


def open_none(obj: object) -> tuple[Container, dict[str, Any]] | None:
    """Makes None an empty container, for a caller that wants only the leaves to compute with."""
    return (_NOTHING, {}) if obj is None else None


def unflatten(spec: Spec, leaves: Iterable[Any], builder: _Builder | None = None) -> Any:
    """Builds the containers that `spec` describes around `leaves`.

    `builder(container, parts)` takes the place of `Container.build`.
    """
    return _build(spec, iter(leaves), builder)


def paths(spec: Spec, root: str) -> Iterator[str]:
    """Yields the Python expression for each leaf, such as `root[0]['key']`."""
    if spec is None:
        yield root
        return
    kind, keys, items = spec
    for key, item in zip(keys or range(len(items)), items, strict=True):
        if isinstance(kind, Container):
            yield from paths(item, f"{root}{key}")
        else:
            yield from paths(item, f"{root}.{key}" if type(keys) is _Fields else f"{root}[{key!r}]")


def outline(spec: Spec) -> str:
    """The structure as Python would write it, with `_` for each leaf."""
    if spec is None:
        return "_"
    kind, keys, specs = spec
    items = list(map(outline, specs))
    if isinstance(kind, Container):
        return kind.outline(dict(zip(keys or (), items, strict=True)))
    if kind is tuple or kind is list:
        return (
            f"[{', '.join(items)}]"
            if kind is list
            else f"({', '.join(items)}{',' * (len(items) == 1)})"
        )
    if keys is None or type(keys) is _Fields:
        names = kind._fields if keys is None else keys
        return f"{kind.__name__}({', '.join(map('{}={}'.format, names, items))})"
    text = "{" + ", ".join(map("{!r}: {}".format, keys, items)) + "}"
    return text if kind == dict else f"{kind.__name__}({text})"  # noqa: E721


def kinds(spec: Spec) -> list[Any]:
    """The types of its containers."""
    specs = [spec] if spec else []
    for each in specs:
        specs += filter(None, each[2])
    return [each[0] for each in specs]


def containers(spec: Spec, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yields the place and the type of each."""
    if spec is not None:
        yield place, spec[0]
        for i, item in enumerate(spec[2]):
            if item is not None:
                yield from containers(item, (*place, i))


def replace_dicts(spec: Spec, replace: Callable[[Place, Any, Any], Any], place: Place = ()) -> Spec:
    """Puts `replace(place, type, keys)` for the type of each dict that has several keys."""
    if spec is None:
        return None
    kind, keys, specs = spec
    if len(specs) > 1 and (kind is dict or type(kind) is Order):
        kind = replace(place, kind, keys)
    return (
        kind,
        keys,
        tuple([x and replace_dicts(x, replace, (*place, i)) for i, x in enumerate(specs)]),
    )


def arrange(
    wanted: Spec,
    given: Spec,
    leaves: Iterator[Any],
    orders: dict[Place, list[int]],
    place: Place = (),
) -> list[Any] | None:
    """Returns the leaves of `given` in the order of `wanted`, if only the orders of dicts differ.

    For each dict that differs, `orders` gets where its items are in `wanted`.
    """
    if wanted is None or given is None:
        return [next(leaves)] if wanted is given else None
    if wanted[0] != given[0] or len(wanted[2]) != len(given[2]):
        return None
    order = list(range(len(wanted[2])))
    if wanted[1] != given[1]:
        if not (wanted[0] is dict and wanted[1] and given[1]):
            return None
        indices = {_identity(key): i for i, key in enumerate(wanted[1])}
        orders[place] = [indices.get(_identity(key), -1) for key in given[1]]
        if sorted(orders[place]) != order:
            return None
        order = orders[place]
    parts = {}
    for i, item in zip(order, given[2], strict=True):
        if (part := arrange(wanted[2][i], item, leaves, orders, (*place, i))) is None:
            return None
        parts[i] = part
    return [leaf for i in range(len(parts)) for leaf in parts[i]]


def fields_of(kind: Any) -> Iterable[str] | None:
    """The names of a dataclass's fields, or of those of `kr.Quantized`. None for other classes."""
    return getattr(kind, "__dataclass_fields__", getattr(kind, "_keyrail_fields", None))


def is_dataclass(kind: Any) -> bool:
    """Whether it is one whose instances can be built again from their attributes alone."""
    return (
        fields_of(kind) is not None
        and kind.__new__ is object.__new__
        and not hasattr(kind, "__del__")
    )


def attributes_of(obj: Any) -> dict[str, Any]:
    """Its fields, and then whatever else `__post_init__` or others have stored in it."""
    kind, state = type(obj), state_of(obj)
    fields = {name: state.pop(name) for name in fields_of(kind) or () if name in state}
    return fields | {
        name: state[name]
        for name in sorted(state)
        if name != "__orig_class__" and not _is_cache(obj, name, state[name])
    }


def _is_cache(obj: object, name: str, stored: object) -> bool:
    """Whether a rebuilt object computes it again. That has to give the same value."""
    if not isinstance(cache := getattr(type(obj), name, None), cached_property):
        return False
    if any_active(("fake", "proxy")) or are_alike(stored, cache.func(obj), _same_elements):
        return True
    raise GuardError(
        f"{type(obj).__name__}.{name} holds another value than its cached_property computes, "
        "which a copy of the dataclass would lose; delete the attribute, or make it a field"
    )


def _same_elements(*arrays: Any) -> bool:
    if any(getattr(x, "is_fake", False) for x in arrays):
        return True
    a, b = (x.detach() if isinstance(x, Tensor) else x for x in arrays)
    return bool((a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes()))


def with_attributes(kind: type, attributes: Iterable[tuple[str, Any]]) -> Any:
    """Runs neither `__init__` nor `__post_init__`, whose work is among the attributes."""
    obj: object = object.__new__(kind)
    for name, value in attributes:
        object.__setattr__(obj, name, value)
    return obj


def specialize(value: Any) -> Any:
    """The plain number for a symbol, whose owner then guards on it."""
    number = _NUMBER_TYPES.get(type(value))
    return value if number is None else number(value)


def odd_keys(spec: Spec) -> list[Any]:
    """The keys of those of its dicts that have others than strings."""
    specs = [spec] if spec else []
    for each in specs:
        specs += filter(None, each[2])
    return [key for _, keys, _ in specs if type(keys) is _ExactKeys for key in keys]


def has_tensor_key(spec: Spec) -> bool:
    """Whether a tensor is, or is in, a key of any of its dicts."""
    return any(map(_holds_tensor, odd_keys(spec)))


def _holds_tensor(key: object) -> bool:
    if isinstance(key, (tuple, frozenset)):
        return any(map(_holds_tensor, key))
    return isinstance(key, Tensor)


def _identity(key: Any) -> Any:
    """Something that is equal only for keys that a function could not tell apart."""
    if isinstance(key, tuple):
        return type(key), *map(_identity, key)
    if isinstance(key, frozenset):
        return type(key), frozenset(map(_identity, key))
    if isinstance(key, Tensor):
        return Tensor, id(key)
    if has_state(key):
        return _WithState(key)
    if isinstance(key, (float, complex)) or type(key).__module__ == "numpy":
        return type(key), repr(key)
    return type(key), key


def _plain_key(key: Any) -> Any:
    kind: Any = type(key)
    if kind is tuple or kind is frozenset:
        return kind(map(_plain_key, key))
    if isinstance(key, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_plain_key, key))
    return specialize(key)


def _keys_of(obj: Iterable[Any]) -> tuple[Any, ...]:
    for key in obj:
        if type(key) is not str:
            return _ExactKeys(map(_plain_key, obj))
    return tuple(obj)


def _collect(obj: Any, leaves: list[Any], opener: _Opener | None, around: tuple[int, ...]) -> Spec:
    """`around` has the ids of the dataclasses that it is in. A way back to one is a leaf."""
    kind: Any = type(obj)
    keys, items = None, obj
    if kind is tuple or kind is list:
        pass
    elif kind is dict or kind is OrderedDict:
        keys, items = _keys_of(obj), obj.values()
    elif opener is not None and (opened := opener(obj)) is not None:
        kind, keys, items = opened[0], tuple(opened[1]), opened[1].values()
    elif kind in _USUAL_LEAVES:
        leaves.append(obj)
        return None
    elif kind is WatchedDict:
        kind, keys, items = obj.order, _keys_of(dict.keys(obj)), dict.values(obj)
        if keys != kind.keys:
            kind.matters, kind = True, dict
    elif is_dataclass(kind) and id(obj) not in around:
        attributes = attributes_of(obj)
        keys, items, around = _Fields(attributes), attributes.values(), (*around, id(obj))
    elif not (isinstance(obj, tuple) and hasattr(kind, "_make")) or getattr(obj, "__dict__", None):
        leaves.append(obj)
        return None
    return kind, keys, tuple([_collect(item, leaves, opener, around) for item in items])


def _build(spec: Spec, leaves: Iterator[Any], builder: _Builder | None) -> Any:
    if spec is None:
        return next(leaves)
    kind, keys, specs = spec
    items = [_build(item, leaves, builder) for item in specs]
    if isinstance(kind, Container):
        parts = dict(zip(keys or (), items, strict=True))
        return kind.build(parts) if builder is None else builder(kind, parts)
    if keys is not None:
        pairs = zip(keys, items, strict=True)
        return with_attributes(kind, pairs) if type(keys) is _Fields else kind(pairs)
    return kind(items) if kind is tuple or kind is list else kind._make(items)
