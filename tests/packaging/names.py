"""Prints the names that docs/stability.md promises, each with its parameters."""

import inspect
import re
from pathlib import Path

import keyrail as kr

MODULES = [kr, kr.autograd, kr.fft, kr.library, kr.linalg, kr.nn, kr.random, kr.typing]
DOCS = Path(__file__).parents[2] / "docs"


def parameters_of(thing):
    """Their names, with `*` before those that take no position and `_` for those with no name."""
    try:
        parameters = list(inspect.signature(thing).parameters.values())
    except (TypeError, ValueError):
        return []
    marks = {"KEYWORD_ONLY": "*{}", "POSITIONAL_OR_KEYWORD": "{}"}
    return [marks.get(p.kind.name, "_").format(p.name) for p in parameters if p.name != "self"]


def described(path, thing):
    yield path, parameters_of(thing) if inspect.isroutine(thing) else []
    if isinstance(thing, type) and not issubclass(thing, Exception):
        for member in vars(thing):
            if not member.startswith("_"):
                yield from described(f"{path}.{member}", getattr(thing, member))


def python_names():
    for module in MODULES:
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def operator_names():
    pages = [page.read_text() for page in DOCS.glob("*.md")]

    def is_named(service):
        space, _, name = service.name.partition("::")
        mention = re.compile(rf"({space}::|ops\.{space}\.|`){name}\b")
        about = re.compile(rf"{space}::|ops\.{space}\.")
        return any(about.search(page) and mention.search(page) for page in pages)

    for op in kr.ops:
        if is_named(op) if "service" in op.tags else op.kernels:
            yield op.name, list(op.parameters)


def public_names():
    return dict(sorted([*python_names(), *operator_names()]))


if __name__ == "__main__":
    for name, parameters in public_names().items():
        print(name, *parameters)
