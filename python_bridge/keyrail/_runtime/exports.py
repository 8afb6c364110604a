"""The functions and methods that operators ask for, in the `python` field of their definitions.

tools/build/python_stubs.py tells editors and type checkers about them.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from keyrail import _core

MODULES = {"keyrail": "kr", "keyrail.fft": "fft", "keyrail.linalg": "linalg", "keyrail.nn": "nn"}


def _read_places() -> dict[str, dict[str, str]]:
    places: dict[str, dict[str, str]] = {x: {} for x in (*MODULES.values(), "Tensor", "torch")}
    for op in _core.list_ops():
        if op.plugin == "ops" and (words := op.attribute("python")):
            for word in words.split():
                if "=" not in word:
                    place, _, alias = word.partition(".")
                    places[place][alias or op.name] = op.name
    places["Tensor"] |= {"sub_": "subtract_", "mul_": "multiply_", "div_": "divide_"}  # PyTorch's.
    return places


# For each place, such as "nn" or "Tensor", the operator behind each of the names there.
PLACES = _read_places()
_HOMES = {op: module for module in reversed(MODULES) for op in PLACES[MODULES[module]].values()}
# By operator. A call of one runs no Python code.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    op: _core.make_function(op, module) for op, module in _HOMES.items()
}


def add_operators(module: ModuleType) -> None:
    """Adds the functions to a public module, and to its `__all__`.

    That also gets the public functions that the module defines. One that defines none only
    gathers names, and exports each that is not private.
    """
    members = vars(module)
    functions = {name: FUNCTIONS[op] for name, op in PLACES[MODULES[module.__name__]].items()}
    public = {name: x for name, x in members.items() if name[0] != "_" or name[:7] == "__array"}
    own = [n for n, x in public.items() if type(x) is FunctionType and x.__globals__ is members]
    others = [*own, *members.get("__all__", ())] if own else public
    # With `typing` among them, `import *` would hide the standard library's.
    members.update(functions, __all__=sorted({*others, *functions} - {"typing"}))
