"""Usage: python_stubs.py STUB...

Writes the stubs of the modules that get functions from the registry, which editors and type
checkers cannot find in the source. Each is the module's own declarations, followed by those of its
operators. tools/lint checks the source with that second part added.
"""

import ast
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keyrail as kr
from keyrail._runtime.exports import FUNCTIONS, MODULES, PLACES

ARGUMENT_TYPES = {
    "Tensor": "ArrayLike",
    "Tensor[]": "Sequence[ArrayLike]",
    "Operand": "ArrayLike",
    "Scalar": "complex",
    "SymInt": "int",
    "SymInt[]": "Shape",
    "int[]": "Shape",
    "float[]": "float | Sequence[float]",
    "DType": "DTypeLike",
    "Device": "DeviceLike",
}
RESULT_TYPES = {"Tensor[]": "list[Tensor]", "Scalar": "Any", "SymInt": "int"}
IMPORTS = """\
# mypy: disable-error-code="empty-body"
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from keyrail._core import Tensor
from keyrail._gradients.history import RemovableHandle
from keyrail.random import Generator
from keyrail.typing import ArrayLike, Axes, DeviceLike, DTypeLike, Shape
"""


class Source(str):
    """An annotation that a signature prints without quotes."""

    __repr__ = str.__str__


def types_of(op: kr.Operator) -> tuple[dict[str, str], str]:
    """Python's types for its arguments, by name, and for its result."""
    arguments, results = re.sub(r'\([a-z]!?\)|"[^"]*"', "", op.schema).split(" -> ")
    choices = dict(re.findall(r"(\w+)=(\S+)", op.attribute("python")))
    types = {"out": "Tensor | None"}
    for kind, optional, name in re.findall(r"(\w+(?:\[\])?)(\??) (\w+)", arguments):
        if name in choices:
            kind = f"Literal{choices[name].split('|')}"
        elif kind == "int[]" and name in ("axis", "axes"):
            kind = "Axes"
        types[name] = ARGUMENT_TYPES.get(kind, kind) + (" | None" if optional else "")
    kinds = [RESULT_TYPES.get(x, x) for x in re.findall(r"(\w+(?:\[\])?)(?: \w+)?", results)]
    return types, f"tuple[{', '.join(kinds)}]" if kinds[1:] else kinds[0] if kinds else "None"


def declare(name: str, op: str | None, function: Callable[..., Any], indent: str = "") -> str:
    """With the operator's types, or else the function's own. With an `indent` it is a method."""
    own = {} if op else function.__annotations__
    types, result = types_of(kr.ops[op]) if op else (own, own["return"])
    parameters = [
        p.replace(name="self", annotation=p.empty)
        if indent and place == 0
        else p.replace(annotation=Source(types[p.name]))
        for place, p in enumerate(inspect.signature(function).parameters.values())
    ]
    signature = inspect.Signature(parameters, return_annotation=Source(result))
    doc = str(inspect.getdoc(function)).replace("\\", "\\\\").replace('"', '\\"')
    lines = [f"def {name}{signature}:", *(f"    {line}" for line in f'"""{doc}"""'.splitlines())]
    return "".join(f"{indent}{line}\n" for line in lines)


def from_registry(module: str) -> Iterator[str]:
    if module in MODULES:
        for name, op in PLACES[MODULES[module]].items():
            yield f"from keyrail._operators import {op} as {name}"
        yield f"\n__all__ = {importlib.import_module(module).__all__}"
        return
    yield IMPORTS
    yield from (declare(op, op, function) for op, function in sorted(FUNCTIONS.items()))
    yield "class OperatorMethods:"
    by_hand = Path(kr.__file__).with_name("_core.pyi").read_text()
    for name, method in vars(kr.Tensor).items():
        behind = PLACES["Tensor"].get(name)
        is_in_python = inspect.isfunction(method) and not name.startswith("_")
        if behind or (is_in_python and f"    def {name}(" not in by_hand):
            yield declare(name, behind, method, "    ")
        elif name.startswith("__i") and f"__r{name[3:]}" in vars(kr.Tensor):  # Such as `+=`.
            for form, result in ("", "Tensor"), ("r", "Tensor"), ("i", "Self"):
                yield f"    def __{form}{name[3:]}(self, other: ArrayLike, /) -> {result}: ..."


def declarations_in(source: Path) -> str:
    """The source with no statements to run, and only a doc string in each function."""
    tree = ast.parse(source.read_text())
    tree.body[1:] = [node for node in tree.body[1:] if not isinstance(node, (ast.Expr, ast.For))]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = node.body[:1] if ast.get_docstring(node) else [ast.Expr(ast.Constant(...))]
    return ast.unparse(tree)


if __name__ == "__main__":
    for stub in map(Path, sys.argv[1:]):
        module = f"keyrail.{stub.stem}".removesuffix(".__init__")
        own = declarations_in(stub.with_suffix(".py"))
        stub.write_text("\n".join([own, "\n# From the registry.", *from_registry(module), ""]))
