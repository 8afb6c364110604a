"""Tensors of more than 2^31 elements."""

import pytest

import keyrail as kr

ROWS, COLS = 2**15 + 1, 2**16
SIZE = ROWS * COLS
HIGH, LOW = 2**31 + 5, SIZE - 1  # Where the two elements that are not 1 lie.


@pytest.fixture(scope="module")
def x():
    x = kr.ones(SIZE, dtype=kr.int8)
    x[HIGH], x[LOW] = 7, -3
    return x


def marks(y):
    return [y[i].item() for i in (0, HIGH - 1, HIGH, LOW)]


def test_pointwise(x):
    assert marks(x + x) == [2, 2, 14, -6]
    assert marks(x > 1) == [False, False, True, False]
    assert marks((x.reshape(ROWS, COLS) * x[:COLS]).reshape(-1)) == [1, 1, 7, -3]


def test_reductions(x):
    assert (x.sum().item(), x.max().item(), x.min().item()) == (SIZE + 2, 7, -3)
    assert kr.count_nonzero(x).item() == SIZE
    assert x.reshape(ROWS, COLS).sum(1)[-2:].tolist() == [COLS, COLS + 2]
    assert x.reshape(ROWS, COLS).max(0)[4:7].tolist() == [1, 7, 1]


def test_argmax(x):
    assert (x.argmax().item(), x.argmin().item()) == (HIGH, LOW)
    assert x.reshape(ROWS, COLS).argmax(0)[5].item() == ROWS - 1


def test_indexing(x):
    assert x[HIGH - 1 : HIGH + 2].tolist() == [1, 7, 1]
    assert x[::HIGH].tolist() == [1, 7]
    assert kr.take(x, kr.asarray([HIGH, 0, -1])).tolist() == [7, 1, -3]
    with pytest.raises(IndexError, match=str(SIZE)):
        x[SIZE]


def test_copies(x):
    assert marks(x.copy()) == [1, 1, 7, -3]
    assert marks(x.astype(kr.uint8)) == [1, 1, 7, 253]
    assert x[::-1].copy()[LOW - HIGH].item() == 7
    assert x.reshape(ROWS, COLS).T.copy()[5, -2:].tolist() == [1, 7]


def test_sorting(x):
    ordered = kr.sort(x)
    assert marks(ordered) == [-3, 1, 1, 7]
    assert kr.searchsorted(ordered, 7).item() == LOW
