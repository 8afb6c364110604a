"""What a function can get at without its arguments: tensors, and other code.

A real trace passes the very tensors, so no call can show whether one came as an argument.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from keyrail._core import Tensor
from keyrail._tensors import subclasses


def reachable(tensors: Sequence[Tensor], roots: list[object]) -> Iterator[Tensor]:
    """Yields the tensors that `roots` lead to, by closures, attributes, items and modules.

    Of a module, it follows only the names that occur in the code that it has met.
    """
    wanted = {id(tensor): tensor for tensor in tensors}
    seen = set()
    modules: list[ModuleType] = []
    names: set[str] = set()
    while roots and wanted:
        obj = roots.pop()
        if id(obj) in seen or isinstance(obj, FrameType):
            continue
        seen.add(id(obj))
        if id(obj) in wanted:
            yield wanted.pop(id(obj))
        elif isinstance(obj, ModuleType):
            if is_the_programs(vars(obj).get("__name__")):
                modules.append(obj)
                roots += [vars(obj)[name] for name in names & vars(obj).keys()]
        elif type(obj) is FunctionType:
            scope, own = obj.__globals__, names_in(obj.__code__)
            roots += [scope[name] for name in own if name in scope]
            roots += [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
            if is_the_programs(scope.get("__name__")):
                own -= names
                names |= own
                for module in modules:
                    roots += [vars(module)[name] for name in own & vars(module).keys()]
                if own:
                    roots += _imported(own, scope.get("__package__"))
        elif isinstance(obj, Tensor):
            roots += subclasses.state_of(obj).values()
        else:
            roots += gc.get_referents(obj)


def code_behind(roots: list[object]) -> Iterator[CodeType]:
    """Yields the program's own code that calling `roots` may run, as far as names lead to it."""
    seen: set[int] = set()
    holders: list[Mapping[str, Any]] = []
    names = {"__call__"}
    while roots:
        obj = roots.pop()
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        if type(obj) is FunctionType:
            roots += gc.get_referents(*obj.__closure__ or ())
            if is_the_programs(obj.__globals__.get("__name__")):
                yield obj.__code__
                own = names_in(obj.__code__)
                roots += [obj.__globals__[name] for name in own & obj.__globals__.keys()]
                own -= names
                names |= own
                roots += [holder[name] for holder in holders for name in own if name in holder]
        elif type(obj) in (MethodType, staticmethod, classmethod, partial):
            roots += gc.get_referents(obj)
        elif not issubclass(type(obj), (type, ModuleType)):
            roots.append(type(obj))
        elif is_the_programs(vars(obj).get("__module__") or vars(obj).get("__name__", "sys")):
            holders.append(vars(obj))
            roots += [vars(obj)[name] for name in names & vars(obj).keys()]
            roots += obj.__bases__ if isinstance(obj, type) else ()


@lru_cache(maxsize=1024)
def is_the_programs(module: object) -> bool:
    """False for the modules that hold none of the program's tensors or settings."""
    package = str(module).partition(".")[0]
    libraries = ("keyrail", "numpy", "torch")
    return package == "__main__" or not (package in sys.stdlib_module_names or package in libraries)


def _imported(names: frozenset[str], package: object) -> list[ModuleType]:
    """The modules that an `import` inside a function may mean."""
    if package:
        names = names | {f"{package}.{name}" for name in names}
    return [sys.modules[name] for name in names if name in sys.modules]


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """With its strings, which `getattr` and `globals()` take for names."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names |= names_in(constant)
        elif type(constant) is str:
            names.add(constant)
    return frozenset(names)
