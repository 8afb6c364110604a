"""No promised name or parameter goes away. New ones may come."""

from pathlib import Path

import pytest
from names import public_names

PROMISED = [line.split() for line in Path(__file__).with_name("public_names.txt").open()]


def still_serves(old, new):
    """Whether each argument still lands where it did, by position and by name."""
    by_position = [name for name in old if not name.startswith("*")]
    kept = len(new) >= len(by_position) and all(
        was == now or (was == "_" and not now.startswith("*"))
        for was, now in zip(by_position, new, strict=False)
    )
    return kept and all(name in new or name[1:] in new for name in old if name.startswith("*"))


def test_every_promise_is_kept():
    today = public_names()
    assert len(PROMISED) > 500
    assert [n for n, *old in PROMISED if n not in today or not still_serves(old, today[n])] == []


@pytest.mark.parametrize("new", ["x axis", "x dim *out", "axis x *out", "x *axis *out", "x"])
def test_a_changed_parameter_is_noticed(new):
    assert still_serves(["x", "axis", "*out"], ["x", "axis", "dtype", "*where", "*out"])
    assert not still_serves(["x", "axis", "*out"], new.split())
