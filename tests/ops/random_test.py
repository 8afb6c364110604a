"""Generators: their streams, their state, and what they refuse."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest
from tests.ops.references import streams

import keyrail as kr
from keyrail.random import default_rng


def test_the_stream_is_the_documented_one():
    rng = default_rng(2**63 + 5)
    states = [(2**63 + 5, draw) for draw in range(4)]
    assert rng.random((2, 3)).tolist() == streams.uniform(states[0], (2, 3)).tolist()
    assert rng.integers(10, size=7).tolist() == streams.integers(states[1], (7,), 0, 10).tolist()
    assert rng.normal(1, 2).item() == pytest.approx(streams.normal(states[2], (), 1, 2), abs=1e-14)
    keys = streams.integers(states[3], (50,), 0, 2**64, dtype=np.uint64)
    assert rng.permutation(50).tolist() == np.argsort(keys).tolist()
    assert rng.state.tolist() == [5 - 2**63, 4]


def test_seed_zero_starts_with_the_published_block():
    words = default_rng(0).integers(2**64, size=2, dtype=kr.uint64)
    assert words.tolist() == [0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C]


@pytest.mark.parametrize("dtype", [kr.bfloat16, kr.float16, kr.float32, kr.float64], ids=str)
def test_moments(dtype):
    rng = default_rng(1)
    unit = rng.random(200_000, dtype).astype(kr.float64).numpy()
    assert 0 <= unit.min() < 0.001 and 0.99 < unit.max() < 1
    assert (unit.mean(), unit.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.005)
    normal = rng.standard_normal(200_000, dtype).astype(kr.float64).numpy()
    assert [(normal**k).mean() for k in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.08)


@pytest.mark.parametrize("name", ["normal", "uniform"])
def test_layouts_and_threads_do_not_matter(name):
    expected = getattr(default_rng(3), name)(1, 2, (301, 203), dtype=kr.float32).numpy()
    before = kr.get_num_threads()
    try:
        for threads in (1, 3):
            kr.set_num_threads(threads)
            base = kr.zeros((602, 602), dtype=kr.float32)
            for x in (base[:301, :203], base.T[:301, :203], base[::-2, 1:407:2]):
                assert getattr(x, f"{name}_")(1, 2, generator=default_rng(3)) is x
                np.testing.assert_array_equal(x.numpy(), expected)
    finally:
        kr.set_num_threads(before)


def test_parameters_may_be_arrays():
    scale = np.array([1.0, 2.0, 3.0])
    expected = default_rng(0).standard_normal((2, 3)).numpy() * scale + [[0], [10]]
    assert default_rng(0).normal([[0], [10]], scale).tolist() == expected.tolist()
    expected = default_rng(0).random((4, 3)).numpy() * scale
    assert default_rng(0).uniform(0, kr.asarray(scale), (4, 3)).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "first", "second", "error"),
    [
        ("normal", 0, [1.0, -1.0], ValueError),
        ("uniform", [0.0, 2.0], 1, ValueError),
        ("uniform", 0, [1.0, np.inf], OverflowError),
        ("uniform", [np.nan], 1, OverflowError),
        ("uniform", [-1e308], [1e308], OverflowError),
    ],
)
def test_arrays_are_checked_as_numpy_checks_them(name, first, second, error):
    rng = default_rng(0)
    for generator in np.random.default_rng(0), rng:
        with pytest.raises(error), np.errstate(over="ignore"):
            getattr(generator, name)(first, second)
    assert rng.state.tolist() == [0, 0]


def test_a_graph_checks_the_scale_at_each_call():
    rng = default_rng(0)
    graph = kr.make_graph(lambda scale: rng.normal(0, scale))(kr.ones(2)).optimize()
    assert graph(kr.zeros(2)).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"scale cannot be negative, and is -1\.0"):
        graph(-kr.ones(2))


def test_every_permutation_is_as_likely():
    rng = default_rng(0)
    counts = Counter(tuple(rng.permutation(3).tolist()) for _ in range(3000))
    assert [counts[order] for order in permutations(range(3))] == pytest.approx([500] * 6, abs=80)


def test_permutation_of_an_array():
    x = np.arange(12).reshape(3, 4)
    order = default_rng(5).permutation(4).tolist()
    assert default_rng(5).permutation(x, axis=1).tolist() == x[:, order].tolist()
    assert default_rng(5).permutation(0).shape == (0,)


def test_a_copy_continues_on_its_own():
    rng = default_rng()
    rng.random()
    twin = copy.deepcopy(rng)
    assert rng.random(3).tolist() == twin.random(3).tolist()
    assert default_rng(rng) is rng
    assert default_rng().state.tolist() != default_rng().state.tolist()


def test_threads_that_share_a_generator_get_separate_draws():
    rng = default_rng(0)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: rng.random(100_000)[0].item(), range(24)))) == 24


def test_dropout():
    x = kr.ones((50, 40))
    kept = default_rng(0).random(x.shape, kr.float32).numpy() >= 0.75
    assert kr.nn.dropout(x, 0.75, generator=default_rng(0)).tolist() == (4 * kept).tolist()
    assert kr.nn.dropout(x, 0.75, training=False) is x
    assert kr.nn.dropout(x, 0.75, inplace=True, generator=default_rng(0)) is x
    assert x.tolist() == (4 * kept).tolist()


@pytest.mark.parametrize(
    ("error", "draw"),
    [
        (ValueError, lambda rng: default_rng(-1)),
        (ValueError, lambda rng: default_rng(2**64)),
        (TypeError, lambda rng: default_rng(1.5)),
        (ValueError, lambda rng: rng.random(-1)),
        (ValueError, lambda rng: rng.integers(0)),
        (ValueError, lambda rng: rng.permutation(-1)),
        (kr.AxisError, lambda rng: rng.permutation([1, 2], axis=1)),
        (ValueError, lambda rng: rng.normal([1, 2], 1, size=3)),
        (TypeError, lambda rng: kr.arange(3).normal_(generator=rng)),
        (ValueError, lambda rng: kr.broadcast_to(kr.ones(1), (2,)).uniform_(generator=rng)),
        (TypeError, lambda rng: kr.nn.dropout(kr.ones(2), 0.5)),
        (ValueError, lambda rng: kr.nn.dropout(kr.ones(2), 2, generator=rng)),
    ],
)
def test_a_refused_draw_leaves_the_state(error, draw):
    rng = default_rng(7)
    with pytest.raises(error):
        draw(rng)
    assert rng.state.tolist() == [7, 0]


@pytest.mark.parametrize("dtype", [kr.float16, "bfloat16", kr.float32])
@pytest.mark.parametrize(("name", "a", "b"), [("uniform", -6e4, 6e4), ("normal", 0.1, 3.3)])
def test_array_parameters_draw_what_numbers_do(name, a, b, dtype):
    def draw(*parameters):
        return getattr(kr.random.default_rng(0), name)(*parameters, 200, dtype=dtype)

    actual, expected = draw([a], [b]), draw(a, b)
    assert actual.dtype == expected.dtype and actual.tolist() == expected.tolist()


def test_numpy_scalars_are_checked_like_numbers():
    with pytest.raises(ValueError, match="scale cannot be negative"):
        kr.random.default_rng(0).normal(0, np.float32(-1))
