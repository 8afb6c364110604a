"""The package still offers all that surface.txt lists."""

import pytest
from surface import LISTING, broken, current


def test_the_public_surface_only_grows():
    listed = LISTING.read_text().splitlines()
    for start in ["keyrail.add(", "keyrail.Tensor.sum(", "op add(", "$ keyrail check --quick"]:
        assert any(line.startswith(start) for line in listed), start
    assert broken(listed, current()) == []


FUNCTION = "f(x, /, axis=0, *, out=None)"
SCHEMA = "op f(Tensor x, int[] axes=[0, 1]) -> Tensor"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FUNCTION, "f(renamed, /, axis=0, *, out=None)"),
        (FUNCTION, "f(x=1, axis=0, more=2, out=None, **rest)"),
        (SCHEMA, "op f(Tensor x, int[] axes=[0, 1], *, int[] more=[2, 3], str s='a, b') -> Tensor"),
        ("op g() -> int", "op g(int n=1) -> int"),
    ],
)
def test_growth_is_allowed(old, new):
    assert broken([old], [new, "new(x)"]) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FUNCTION, "g(x, /, axis=0, *, out=None)"),
        (FUNCTION, "f(x, /, dim=0, *, out=None)"),
        (FUNCTION, "f(x, /, axis=1, *, out=None)"),
        (FUNCTION, "f(x, /, *, axis=0, out=None)"),
        (FUNCTION, "f(x, axis=0, /, *, out=None)"),
        (FUNCTION, "f(x, /, more=1, axis=0, *, out=None)"),
        (FUNCTION, "f(x, /, axis=0, *, needed, out=None)"),
        (FUNCTION, "f(x, /, axis=0)"),
        (FUNCTION, "f"),
        (SCHEMA, "op f(Tensor x, int[] axes=[0, 1], *, int needed) -> Tensor"),
        (SCHEMA, "op f(Tensor x, int[] axes=[0, 1]) -> Tensor[]"),
        ("op g(int n=1) -> int", "op g(int n=10) -> int"),
        ("$ keyrail ops --all", "$ keyrail ops --every"),
    ],
)
def test_a_break_is_noticed(old, new):
    assert broken([old], [new]) == [old]
