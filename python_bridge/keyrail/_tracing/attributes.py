"""Guards on the attributes that a traced function reads from the objects among its arguments.

For the length of a trace, the class of each such object has a `__getattribute__` that takes notes.
So an attribute that the function does not read stays free.
"""

from __future__ import annotations

import os
import sys
from _thread import RLock, get_ident
from array import array
from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial
from types import (
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from keyrail._core import GuardError, Object, Tensor, asarray, shares_storage
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses
from keyrail._tracing.plain_values import (
    has_state,
    is_numpy,
    is_value,
    same_argument,
    show,
    state_of,
)
from keyrail._tracing.reachable import code_behind, is_the_programs, names_in

ABSENT = object()

_SEQUENCES = (list, tuple, deque)
_KEYS: Any = type({}.keys())
_MAPPINGS = (dict, MappingProxyType)
_CONTAINERS = (*_SEQUENCES, *_MAPPINGS, set, bytearray)
# The rest of the standard library, such as a logger, holds no settings of the program's.
_STANDARD_HOLDERS = ("argparse", "collections", "types")

# By the id of an object, the traces that watch it.
_watchers: dict[int, tuple[Reads, ...]] = {}
# For a class with a hook: the traces that need it, and the class's own `__getattribute__`.
_hooks: dict[type, tuple[set[Reads], Any]] = {}
_lock = RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Input(NamedTuple):
    """Stands for whichever tensor a call passes in this place."""

    place: int


class _Contents(bytes):
    """Stands for what an array holds."""

    @classmethod
    def of(cls, memory: Any) -> _Contents:
        from hashlib import sha256

        return cls(sha256(repr(getattr(memory, "shape", ())).encode() + memory.tobytes()).digest())


class AttributeGuard(NamedTuple):
    """`value` has copies of the containers in it. With no name, the owner is the container."""

    label: str
    owner: Any
    name: str | None
    value: Any

    def __str__(self) -> str:
        if self.value is ABSENT:
            return f"{self.label} does not exist"
        if type(self.value) is _Contents:
            return f"{self.label} holds the same elements"
        return f"{self.label} {'==' if _is_copy(self.value) else 'is'} {_show(self.value)}"

    def check(self, inputs: Sequence[Any]) -> None:
        _, owner, name, value = self
        if type(owner) is Input:
            owner = inputs[owner.place]
        if _watchers and name is not None:
            _tell(owner, name)
        found = owner if name is None else _stored(owner, name)
        if type(value) is _Contents:
            if _Contents.of(found) != value:
                raise GuardError(f"the graph assumes that {self}, but they have changed")
        elif found is not value and not _matches(value, found):
            raise GuardError(f"the graph assumes that {self}, but it is {_show(found)}")


class Reads:
    """What one trace's function has read. `close` undoes the hooks."""

    def __init__(self, probes: bool) -> None:
        self.probes = probes  # Its code may test for an attribute that a tensor lacks.
        self.guards: list[AttributeGuard] = []
        self.thread = get_ident()
        # By id: the object, its label, what a guard calls it, and its attributes at first.
        self._objects: dict[int, tuple[Any, str, Any, dict[str, Any]]] = {}
        self._noted: set[tuple[int, str]] = set()
        # Those of which the function may have found any attribute missing, with their labels.
        self._listed: list[tuple[Any, str]] = []
        self._examples: dict[type, Any] = {}  # One watched instance of each class.
        self._cached: list[tuple[Any, str, str]] = []  # Each `cached_property` that it filled.
        self._arrays: list[AttributeGuard] = []  # Those of other libraries that it got hold of.

    def add_argument(self, obj: object, label: str) -> None:
        """For an object that each call has to pass again."""
        copy = self._copy(obj, label, set())
        if copy is not obj:
            self.guards.append(AttributeGuard(label, obj, None, copy))

    def add_key(self, key: object) -> None:
        self._copy(key, "(a key of a dict)", set())

    def add_class(self, cls: type) -> None:
        """For a dataclass, whose instances have the class's attributes that are not fields."""
        self._watch(cls, cls.__name__, cls)

    def add_input(self, stand_in: Tensor, label: str, place: int) -> None:
        self._watch(stand_in, label, Input(place))

    def note(self, obj: object, name: str) -> None:
        if (id(obj), name) in self._noted:
            return
        self._noted.add((id(obj), name))
        _, label, owner, initial = self._objects[id(obj)]
        if name in ("__dict__", "__getstate__"):  # A copy or a pickle asks for the second.
            for each in initial:
                self.note(obj, each)
            if owner is obj and not isinstance(obj, (type, ModuleType, Tensor)):
                self._listed.append((obj, label))
            return
        value = initial[name] if name in initial else _class_value(type(obj), name)
        is_private = name.startswith("_") and type(obj).__module__.startswith("keyrail")
        if is_private or (name not in initial and hasattr(type(value), "__get__")):
            # What a method or a property reads shows in turn. Only a method can be shadowed.
            if type(value) is FunctionType and owner is obj and not is_private:
                method = MethodType(value, obj)
                if _matches(method, _stored(obj, name)):
                    self.guards.append(AttributeGuard(f"{label}.{name}", obj, name, method))
            elif type(value) is cached_property and owner is obj:
                self._cached.append((obj, label, name))
            return
        if _stored(obj, name) is value:  # Or else the function has assigned it.
            label = f"{label}.{name}"
            self.guards.append(AttributeGuard(label, owner, name, self._copy(value, label, set())))

    def finish(self, f: object) -> None:
        """Call it once the function has returned, since that may have added attributes itself."""
        if self._examples:
            self._guard_classes(f)
        for obj, label, name in self._cached:
            if is_value(value := vars(obj).get(name, ABSENT)):
                self.guards.append(AttributeGuard(f"{label}.{name}", obj, name, value))
        for obj, label in self._listed:
            names = getattr(obj, "__dict__", {}).keys()
            self.guards.append(AttributeGuard(f"vars({label}).keys()", names, None, set(names)))

    def guard_arrays(self, graph: Object) -> None:
        """A replay reads an array that an operator was given. Of any other it has a snapshot."""
        if self._arrays:
            captured = [x for x, _ in ops.proxy.sources(graph) if x is not None]
            self.guards += [x for x in self._arrays if not _is_captured(x.owner, captured)]

    def _guard_classes(self, f: object) -> None:
        """No hook hears of `type(obj).name` or `cls.name`, so a name in the code has to do."""
        unheard = [
            (cls, name, value)
            for cls, obj in self._examples.items()
            for name, value in _settings_of(cls).items()
            if (id(obj), name) not in self._noted and is_value(value)
        ]
        if unheard:
            names = set().union(*map(names_in, code_behind([f, *self._examples])))
            self.guards += [
                AttributeGuard(f"{cls.__name__}.{name}", cls, name, value)
                for cls, name, value in unheard
                if name in names
            ]

    def refuse_replaced_tensors(self, received: Sequence[Any]) -> None:
        for label, owner, name, value in self.guards:
            holder = received[owner.place] if type(owner) is Input else owner
            if name and isinstance(value, Tensor) and _stored(holder, name) is not value:
                raise RuntimeError(
                    f"make_graph: the function used {label} and then replaced it, which a graph "
                    "cannot repeat; update such state in place"
                )

    def close(self) -> None:
        if not self._objects:
            return
        with _lock:
            for key in self._objects:
                if others := tuple(reads for reads in _watchers.get(key, ()) if reads is not self):
                    _watchers[key] = others
                else:
                    _watchers.pop(key, None)
            for cls, (users, own) in list(_hooks.items()):
                users.discard(self)
                if users:
                    continue
                if own is not None:
                    type.__setattr__(cls, "__getattribute__", own)
                elif "__getattribute__" in vars(cls):
                    type.__delattr__(cls, "__getattribute__")
                del _hooks[cls]
            self._objects = {}

    def _copy(self, value: Any, label: str, around: set[int]) -> Any:
        """Copies its containers, and watches the other objects in it."""
        if value is ABSENT or id(value) in around:
            return value
        if is_value(value) and not (isinstance(value, (type, frozenset)) or has_state(value)):
            return value
        if is_numpy(value, "ndarray") or type(value) is array:
            self._arrays.append(AttributeGuard(label, value, None, _Contents.of(value)))
            return value
        self._watch(value, label, value)
        inside = around | {id(value)}
        if type(value) is MethodType:
            self._copy(value.__self__, f"{label}.__self__", inside)
        elif type(value) is partial:
            for part in ("func", "args", "keywords"):
                self._copy(getattr(value, part), f"{label}.{part}", inside)
        elif isinstance(value, (dict, set, frozenset)):
            for key in value:
                if type(key) is not str:
                    self._copy(key, f"(a key of {label})", inside)
        if isinstance(value, _MAPPINGS):
            return {k: self._copy(x, f"{label}[{k!r}]", inside) for k, x in value.items()}
        if isinstance(value, _SEQUENCES):
            items = [self._copy(x, f"{label}[{i}]", inside) for i, x in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, (set, bytearray)):
            return frozenset(value) if isinstance(value, set) else bytes(value)
        return value

    def _watch(self, obj: Any, label: str, owner: Any) -> None:
        if id(obj) in self._objects:
            return
        cls = type(obj)
        if isinstance(obj, (type, ModuleType)):
            is_library = isinstance(obj, ModuleType) and not is_the_programs(obj.__name__)
            initial = {} if is_library else _settings_of(obj)
        elif isinstance(obj, Tensor):
            initial = subclasses.state_of(obj)
            if cls is Tensor and not initial and not self.probes:
                return
        elif cls is FunctionType:
            if not (initial := _settings_of(obj)):
                return
        elif _is_standard(cls.__module__) or cls in _CONTAINERS:
            return
        else:
            initial = dict(vars(obj)) if cls is SimpleNamespace else state_of(obj)
            self._examples.setdefault(cls, obj)
        with _lock:
            self._objects[id(obj)] = obj, label, owner, initial
            _watchers[id(obj)] = (*_watchers.get(id(obj), ()), self)
            is_hooked = not isinstance(obj, (type, ModuleType)) and self._hook(cls)
        if not is_hooked:
            self.note(obj, "__dict__")

    def _hook(self, cls: Any) -> bool:
        """False for a class that is written in C, such as `SimpleNamespace`."""
        immutable = 1 << 8
        if cls.__flags__ & immutable:
            return False
        if cls in _hooks:
            _hooks[cls][0].add(self)
            return True
        inherited = cls.__getattribute__

        def __getattribute__(obj: object, name: str) -> Any:
            if id(obj) in _watchers:
                _tell(obj, name)
            return inherited(obj, name)

        _hooks[cls] = {self}, vars(cls).get("__getattribute__")
        type.__setattr__(cls, "__getattribute__", __getattribute__)
        return True


def _tell(obj: object, name: str) -> None:
    for reads in _watchers.get(id(obj), ()):
        if reads.thread == get_ident():
            reads.note(obj, name)


def _is_standard(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in (*_STANDARD_HOLDERS, "__main__")


def _is_captured(memory: Any, captured: Sequence[Tensor]) -> bool:
    try:
        tensor = asarray(memory, device="cpu", copy=False)
    except (TypeError, ValueError, BufferError):
        return False
    return any(shares_storage(tensor, x) for x in captured)


def _settings_of(holder: Any) -> dict[str, Any]:
    """The public attributes of a class or a module that are plain values or tensors."""
    return {
        name: value
        for base in reversed(holder.__mro__ if isinstance(holder, type) else [holder])
        for name, value in vars(base).items()
        if not name.startswith("_")
        and name not in getattr(holder, "__dataclass_fields__", ())
        and (is_value(value) or isinstance(value, (Tensor, tuple)))
        and not isinstance(value, type)
    }


def _class_value(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in vars(base):
            value = vars(base)[name]
            return ABSENT if type(value) is MemberDescriptorType else value
    return ABSENT


def _stored(obj: Any, name: str) -> Any:
    """The attribute, without asking a `__getattr__` or a hook."""
    if issubclass(type(obj), type):
        return getattr(obj, name, ABSENT)
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return ABSENT


def _matches(copy: Any, found: Any) -> bool:
    kind = type(copy)
    if copy is found:
        return True
    if kind is list or kind is tuple:
        return (
            isinstance(found, tuple if kind is tuple else (list, deque))
            and len(copy) == len(found)
            and all(map(_matches, copy, found))
        )
    if kind is MethodType:
        return type(found) is kind and copy == found
    if kind is dict:
        return isinstance(found, _MAPPINGS) and _matches(list(copy.items()), list(found.items()))
    return (
        copy == found if isinstance(found, (set, bytearray, _KEYS)) else same_argument(copy, found)
    )


def _is_copy(value: object) -> bool:
    return is_value(value) or isinstance(value, _CONTAINERS)


def _show(value: Any, depth: int = 0) -> str:
    if value is ABSENT:
        return "missing"
    if type(value) is MethodType:
        return f"the method {getattr(value, '__qualname__', '')}"
    if isinstance(value, Tensor):
        return f"the tensor at {id(value):#x}"
    if isinstance(value, (_KEYS, MappingProxyType)):
        value = set(value) if isinstance(value, _KEYS) else dict(value)
    if not isinstance(value, (dict, set, *_SEQUENCES)):
        return show(value)
    most = 8 if depth < 3 else 0
    items = [_show(x, depth + 1) for x in list(value)[:most]]
    if isinstance(value, dict):
        items = [f"{k}: {_show(x, depth + 1)}" for k, x in zip(items, value.values(), strict=False)]
    ends = "()" if isinstance(value, tuple) else "{}" if isinstance(value, (dict, set)) else "[]"
    return f"{ends[0]}{', '.join(items + ['...'] * (len(value) > most))}{ends[1]}"
