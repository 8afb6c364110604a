"""Writes to surface.txt the names, signatures, schemas and options that docs/stability.md promises.

It refuses to drop or change a line in a way that would break a program, unless given --force.
"""

import argparse
import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import keyrail as kr

LISTING = Path("tests/abi/surface.txt")
# Python adds most of these by itself, and a constructor is listed under its class's name.
_INCIDENTAL = re.compile(
    r"__(abstractmethods|annotations|class|class_getitem|dataclass_\w+|dict|doc|firstlineno|init|"
    r"match_args|module|new|orig_bases|parameters|replace|slots|static_attributes|weakref)__"
)
# Programs get these from functions, so their constructors are private.
_NEVER_CONSTRUCTED = {"Estimate", "FakeMode", "Graph", "Node", "Registration"}


def _is_public(name):
    is_special = name.startswith("__") and name.endswith("__")
    return not _INCIDENTAL.fullmatch(name) if is_special else not name.startswith("_")


class _Shown(str):
    __repr__ = str.__str__


def _signature(function):
    """With no annotations, and with "..." for a default that cannot be written down."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""

    def plain(p):
        if p.default is p.empty:
            return p.replace(annotation=p.empty)
        text = repr(p.default)
        return p.replace(annotation=p.empty, default=_Shown("..." if "<" in text else text))

    return str(inspect.Signature([plain(p) for p in parameters]))


def _describe(name, value):
    is_constructed = inspect.isclass(value) and value.__name__ not in _NEVER_CONSTRUCTED
    is_callable = is_constructed or inspect.isroutine(value)
    yield name + (_signature(value) if is_callable else "")
    for base in value.__mro__ if inspect.isclass(value) else ():
        if base.__module__.startswith("keyrail"):
            for member in filter(_is_public, [*vars(base), *inspect.get_annotations(base)]):
                yield from _describe(f"{name}.{member}", getattr(value, member, None))


def _read_package(folder):
    """For one that needs another library, such as PyTorch: what its source declares."""
    nodes = [node for path in folder.glob("*.py") for node in ast.parse(path.read_text()).body]
    exported = next(
        ast.literal_eval(node.value)
        for node in nodes
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    signatures = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            for argument in ast.walk(node.args):
                argument.annotation = None
            signatures[node.name] = f"({ast.unparse(node.args)})"
    return [name + signatures.get(name, "") for name in exported]


def _modules():
    for name in kr.__all__:
        yield from _describe(f"keyrail.{name}", getattr(kr, name))
    for _, stem, _ in pkgutil.iter_modules(kr.__path__):
        path = f"keyrail.{stem}"
        if stem.startswith("_") or stem == "cli":
            continue
        yield path
        if stem == "torch":
            yield from (f"{path}.{line}" for line in _read_package(Path(kr.__path__[0], stem)))
            continue
        module = importlib.import_module(path)
        for name in module.__all__:
            yield from _describe(f"{path}.{name}", getattr(module, name))


def _commands():
    def help_of(*words):
        command = [sys.executable, "-m", "keyrail", *words, "--help"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def flags(text):
        return re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)

    overview = help_of()
    yield from (f"$ keyrail {flag}" for flag in flags(overview))
    for command in re.findall(r"^ {4}([a-z-]+)", overview, re.MULTILINE):
        yield f"$ keyrail {command}"
        yield from (f"$ keyrail {command} {flag}" for flag in flags(help_of(command)))


def _operators():
    pages = [page.read_text() for page in Path("docs").rglob("*.md")]

    def is_documented(service):
        space, _, name = service.name.partition("::")
        mention = re.compile(rf"({space}::|ops\.{space}\.|`){name}\b")
        about = re.compile(rf"{space}::|ops\.{space}\.")
        return any(about.search(page) and mention.search(page) for page in pages)

    for op in kr.ops:
        if "service" not in op.tags or is_documented(op):
            # A derived form has no kernels, and its schema follows from its origin's.
            yield f"op {op.schema if op.kernels else op.name}"


def current():
    return sorted({*_modules(), *_operators(), *_commands()})


def _parameters(signature):
    """Each as (name, kind, default), with "" for no default."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [(a.arg, "position") for a in arguments.posonlyargs]
    positional += [(a.arg, "either") for a in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    named = positional + [(a.arg, "keyword") for a in arguments.kwonlyargs]
    found = [
        (*parameter, ast.unparse(default) if default else "")
        for parameter, default in zip(named, defaults + arguments.kw_defaults, strict=True)
    ]
    rest = [("*", arguments.vararg), ("**", arguments.kwarg)]
    return found + [(stars, "rest", "()") for stars, is_there in rest if is_there]


def _takes_the_same_calls(old_signature, new_signature):
    new = _parameters(new_signature)
    by_name = {p[0]: p for p in new if p[1] != "position"}
    unmatched = set(new)
    for place, (name, kind, default) in enumerate(_parameters(old_signature)):
        at_place = next((p for p in new[place : place + 1] if p[1] in ("position", "either")), None)
        match = at_place if kind == "position" else by_name.get(name)
        if (
            match is None
            or (kind == "either" and match != at_place)
            or default not in ("", match[2])
        ):
            return False
        unmatched.discard(match)
    return all(default for _, _, default in unmatched)


def _extends_schema(old, new):
    """A schema grows only by trailing arguments with defaults."""
    (old_arguments, old_results), (arguments, results) = old.split(") -> "), new.split(") -> ")
    added = arguments.removeprefix(old_arguments)
    if results != old_results or added == arguments or (old_arguments != "(" and added[:2] != ", "):
        return False
    parts = re.sub(r"\[.*?\]|\".*?\"|'.*?'", "", added).split(", ")
    return all("=" in part for part in parts if part not in ("", "*"))


def broken(old_lines, new_lines):
    """The old lines that no new line makes good."""
    new = {name: opener + rest for name, opener, rest in (x.partition("(") for x in new_lines)}

    def is_kept(line):
        name = line.partition("(")[0]
        old, now = line[len(name) :], new.get(name)
        if now is None or old in ("", now):
            return now is not None
        compare = _extends_schema if name.startswith("op ") else _takes_the_same_calls
        return now != "" and compare(old, now)

    return [line for line in old_lines if not is_kept(line)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force", action="store_true", help="write it even if it breaks programs")
    force = parser.parse_args().force
    if not LISTING.exists():
        parser.error("run it from the root of the repository")
    lines = current()
    if (lost := broken(LISTING.read_text().splitlines(), lines)) and not force:
        sys.exit("\n".join(["These would break:", *lost]))
    LISTING.write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
