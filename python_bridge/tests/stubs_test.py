"""The stubs declare what the package has when it runs."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import keyrail as kr


def statements(module, inside=None):
    tree = ast.parse((Path(kr.__file__).parent / f"{module}.pyi").read_text())
    if inside:
        [tree] = (node for node in tree.body if getattr(node, "name", "") == inside)
    return tree.body


def declarations(module, inside=None):
    return {x.name: x for x in statements(module, inside) if isinstance(x, ast.FunctionDef)}


def assert_matches(declaration, function):
    """Each parameter has the same name, kind and default."""
    for node in ast.walk(declaration.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    declared = inspect.signature(eval(f"lambda {ast.unparse(declaration.args)}: 0"))

    def summary(signature):
        parameters = signature.parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name != "self"]

    assert summary(declared) == summary(inspect.signature(function)), declaration.name


@pytest.mark.parametrize("stem", ["__init__", "fft", "linalg", "nn"])
def test_a_stub_has_every_public_name(stem):
    module = importlib.import_module(f"keyrail.{stem}".removesuffix(".__init__"))
    operators, bound = declarations("_operators"), {}
    for node in statements(stem):
        if isinstance(node, ast.ImportFrom):
            bound |= {x.asname or x.name: (node.module, x.name) for x in node.names}
        elif isinstance(node, ast.Assign):
            bound[node.targets[0].id] = node.value
    assert ast.literal_eval(bound["__all__"]) == module.__all__
    assert set(module.__all__) <= {*bound, *declarations(stem)}
    made = [
        name
        for name, origin in bound.items()
        if isinstance(origin, tuple)
        and origin[0] == "keyrail._operators"
        and name in module.__all__
    ]
    assert made
    for name in made:
        declaration, function = operators[bound[name][1]], getattr(module, name)
        assert_matches(declaration, function)
        assert ast.get_docstring(declaration) == inspect.getdoc(function)


def test_the_stubs_match_the_tensor_type():
    by_hand, generated = (
        declarations("_core", "Tensor"),
        declarations("_operators", "OperatorMethods"),
    )
    assert not by_hand.keys() & generated.keys()
    declared = by_hand | generated
    public = {name for name in vars(kr.Tensor) if not name.startswith("_")}
    assert {name for name in declared if not name.startswith("_")} == public
    for name in public:
        assert getattr(kr.Tensor, name).__doc__, name
        if not declared[name].decorator_list:
            assert_matches(declared[name], getattr(kr.zeros(1), name))


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (None, "add(x1: ArrayLike, x2: ArrayLike, *, out: Tensor | None=None) -> Tensor"),
        (
            None,
            "allclose(a: ArrayLike, b: ArrayLike, rtol: float=1e-05, atol: float=1e-08) -> bool",
        ),
        (None, "flip(x: ArrayLike, axis: Axes | None=None) -> Tensor"),
        (None, "stack(arrays: Sequence[ArrayLike], axis: int=0) -> Tensor"),
        (
            None,
            "fft(x: ArrayLike, n: int | None=None, axis: int=-1, "
            "norm: Literal['backward', 'ortho', 'forward'] | None='backward') -> Tensor",
        ),
        ("OperatorMethods", "item(self, /) -> Any"),
        ("OperatorMethods", "mul_(self, /, x2: ArrayLike) -> Tensor"),
        ("OperatorMethods", "reshape(self, /, *shape: Shape, copy: bool | None=None) -> Tensor"),
    ],
)
def test_types_follow_the_schema(inside, expected):
    declaration = declarations("_operators", inside)[expected.partition("(")[0]]
    assert ast.unparse(declaration).startswith(f"def {expected}:\n")


def test_help_breaks_a_long_doc_into_lines():
    lines = kr.searchsorted.__doc__.splitlines()
    assert len(lines) > 2 and max(map(len, lines)) <= 80
    assert " ".join(lines) == kr.ops.searchsorted.doc


def test_an_alias_is_the_same_function():
    assert kr.arcsin is kr.asin and kr.linalg.matmul is kr.matmul
    assert (kr.matmul.__module__, kr.nn.relu.__module__) == ("keyrail", "keyrail.nn")
