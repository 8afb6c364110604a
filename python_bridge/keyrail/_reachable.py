"""Which of its arguments a function can also get at in another way.

A real trace passes the very tensors, so no call can show whether one came as an argument.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType

from keyrail import _subclasses
from keyrail._core import Tensor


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
            scope, own = obj.__globals__, _names_in(obj.__code__)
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
            roots += _subclasses.state_of(obj).values()
        else:
            roots += gc.get_referents(obj)


def is_the_programs(module: object) -> bool:
    """False for the modules that hold none of the program's tensors or settings."""
    package = str(module).partition(".")[0]
    libraries = ("keyrail", "numpy", "torch")
    return package == "__main__" or not (package in sys.stdlib_module_names or package in libraries)


def _imported(names: set[str], package: object) -> list[ModuleType]:
    """The modules that an `import` inside a function may mean."""
    if package:
        names = names | {f"{package}.{name}" for name in names}
    return [sys.modules[name] for name in names if name in sys.modules]


def _names_in(code: CodeType) -> set[str]:
    """With its strings, which `getattr` and `globals()` take for names."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names |= _names_in(constant)
        elif type(constant) is str:
            names.add(constant)
    return names
