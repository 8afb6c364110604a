"""Finding out whether a traced function depends on the order of a dict's keys.

If it only looks keys up, its graph takes them in any order. If it iterates, the order is guarded.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

_REVEALING = ("__iter__", "__reversed__", "keys", "values", "items", "popitem")


class Order:
    """One dict among the arguments. In a spec it takes the place of `dict`, and builds it."""

    def __init__(self, place: tuple[int, ...], keys: tuple[Any, ...]):
        self.place = place
        self.keys = keys
        self.matters = False

    def __call__(self, pairs: Iterable[tuple[Any, Any]]) -> WatchedDict:
        made = dict.__new__(WatchedDict)
        dict.update(made, pairs)
        made.order = self
        return made

    def __eq__(self, other: object) -> bool:
        return other is dict or isinstance(other, Order)

    def __hash__(self) -> int:
        return hash(dict)


class _LikeDict(type):
    """Lets libraries that look up `type(x)` in a table of containers find `dict`."""

    def __eq__(cls, other: object) -> bool:
        return other is dict or other is cls

    def __hash__(cls) -> int:
        return hash(dict)


def _is_being_sorted(caller: FrameType, method: str) -> bool:
    """Whether the caller is at `sorted(d)`, `sorted(d.keys())` or `sorted(d.items())`."""
    if "sorted" not in caller.f_code.co_names or "sorted" in caller.f_globals:
        return False
    import dis

    steps = [x for x in dis.get_instructions(caller.f_code) if x.opname != "PRECALL"]
    at = max(i for i, step in enumerate(steps) if step.offset <= caller.f_lasti)
    first = at - (2 if method == "__iter__" else 3)
    match [(step.opname, step.argval) for step in steps[first : at + 2]]:
        case [("LOAD_GLOBAL", "sorted"), (load, str()), *rest] if load.startswith("LOAD_"):
            if method == "__iter__":
                return rest[0] == ("CALL", 1)
            return rest[0][1] in ("keys", "items") and rest[1:] == [("CALL", 0), ("CALL", 1)]
    return False


def _reveals_order(name: str) -> Callable[..., Any]:
    def method(self: WatchedDict) -> Any:
        if not self.order.matters:
            self.order.matters = not _is_being_sorted(sys._getframe(1), name)
        return getattr(dict, name)(self)

    return method


class WatchedDict(dict[Any, Any], metaclass=_LikeDict):
    """What the function gets. Since it has its own `__iter__`, `{**x}` and `dict(x)` show too."""

    __slots__ = ("order",)

    order: Order

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return dict(*args, **kwargs)

    __iter__, __reversed__ = _reveals_order("__iter__"), _reveals_order("__reversed__")
    keys, values, items = map(_reveals_order, ("keys", "values", "items"))
    popitem, __repr__ = _reveals_order("popitem"), _reveals_order("__repr__")

    def copy(self) -> WatchedDict:
        return self.order(dict.items(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


@lru_cache(maxsize=1024)
def needs_plain_dicts(code: CodeType) -> bool:
    """Whether it has `... is dict` or the like of `dict.values`, which get past a `WatchedDict`."""
    if any(needs_plain_dicts(x) for x in code.co_consts if type(x) is CodeType):
        return True
    if "dict" not in code.co_names:
        return False
    import dis

    return any(
        first.argval == "dict" and (second.opname == "IS_OP" or second.argval in _REVEALING)
        for first, second in pairwise(dis.get_instructions(code))
    )


def only_looks_up_keywords(f: object) -> bool:
    """Whether its code shows that the order of its `**kwargs`, which Python makes, is free."""
    import dis
    import inspect

    if type(f) is not FunctionType or not f.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return False
    code = f.__code__
    name = inspect.getargs(code).varkw
    if name in code.co_cellvars or {"locals", "vars"} & {*code.co_names}:
        return False
    steps = list(dis.get_instructions(code))

    def uses() -> Iterator[list[dis.Instruction]]:
        for i, step in enumerate(steps):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if "FAST" in step.opname and name in names:
                yield steps[i + 1 : i + 3] if names.index(name) == len(names) - 1 else []

    def is_lookup(following: list[dis.Instruction]) -> bool:
        match [(step.opname, step.argrepr) for step in following]:
            case [("CONTAINS_OP", _), *_] | [("LOAD_CONST", _), ("BINARY_SUBSCR", _) | (_, "[]")]:
                return True
            case [("LOAD_METHOD" | "LOAD_ATTR", _), *_]:
                return following[0].argval in ("get", "pop")
        return False

    return all(map(is_lookup, uses()))
