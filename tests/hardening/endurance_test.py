"""A quick run of endurance.py."""

import pytest
from endurance import WORK, X, growth, is_flat

ROUNDS = 5000


@pytest.mark.parametrize("name", WORK)
def test_memory_is_flat(name):
    assert is_flat(*growth(WORK[name], ROUNDS))


def test_a_leak_would_show():
    kept = []
    grown_bytes, grown_blocks = growth(lambda: kept.append(X + X), ROUNDS)
    assert not is_flat(grown_bytes, 0)
    assert not is_flat(0, grown_blocks)
