"""Broadcasts that take several passes to reduce are not stored, and give the right values."""

import numpy as np
import pytest
from fusion_test import normal, same
from random_chains_test import peak_of

import keyrail as kr


def gaps(a, b):
    return a[:, None] - b[None]


def chamfer(a, b):
    d = (gaps(a, b) ** 2).sum(-1)
    return d.min(axis=0).mean() + d.min(axis=1).mean()


def chamfer_by_coordinates(a, b):
    d = kr.sqrt(gaps(a[:, 0], b[:, 0]) ** 2 + gaps(a[:, 1], b[:, 1]) ** 2)
    return kr.sqrt(d.min(axis=0)[::2]).sum() + d.argmin(axis=1)


def standardized_peaks(a, b):
    d = gaps(a, b)
    return ((d - d.mean(axis=0)) / kr.std(d, axis=0)).max(axis=1)


PROGRAMS = {
    "var of rows": lambda a, b: kr.var(gaps(a, b), axis=1),
    "std of columns": lambda a, b: kr.std(gaps(a, b), axis=0, correction=1, keepdims=True),
    "var of all": lambda a, b: kr.var(gaps(a, b)),
    "std of distances": lambda a, b: kr.std(kr.abs(gaps(a, b)).sum(-1), axis=1),
    "prod of rows": lambda a, b: kr.prod(1 + gaps(a, b) / 1000, axis=1),
    "prod of columns": lambda a, b: kr.prod(1 + gaps(a, b) / 1000, axis=0),
    "chamfer": chamfer,
    "chamfer by coordinates": chamfer_by_coordinates,
    "standardized peaks": standardized_peaks,
}


def compiled(f, optimized, *args):
    graph = kr.make_graph(f)(*args)
    return graph.optimize() if optimized else graph


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("sizes", [(700, 900), (2100, 1500)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_memory_follows_the_inputs_and_not_the_broadcast(name, sizes, optimized):
    f, a, b = PROGRAMS[name], normal(sizes[0], 3), normal(sizes[1], 3, seed=1)
    graph = compiled(f, optimized, a, b)
    peak, found = peak_of(lambda: graph(a, b))
    assert peak < 4 * (a.nbytes + b.nbytes), graph.parts(a, b)
    if optimized:
        np.testing.assert_allclose(found.numpy(), f(a, b).numpy(), rtol=1e-4, atol=1e-5)
    else:
        assert same(found, f(a, b))


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_equal_elements_have_no_variance_and_others_keep_their_nans(axis, optimized):
    def f(a, b):
        return kr.var(gaps(a, b) if axis == 1 else gaps(b, a), axis=axis)

    a, b = normal(300, 3) * 1000, kr.full((777, 3), 0.1, dtype=kr.float32)
    a[5, 0], a[6, 1] = float("nan"), float("inf")
    graph = compiled(f, optimized, a, b)
    assert [part.name for part in graph.parts(a, b)] == ["fused in passes"]
    expected = np.where(np.isfinite(a.numpy()), 0, np.nan)
    np.testing.assert_array_equal(graph(a, b).numpy(), expected)


def test_an_optimized_product_overflows_where_eagers_does():
    def f(a, b):
        return kr.prod(gaps(a, b) * 1e3, axis=1)

    a, b = kr.round(normal(300, 3) * 20), kr.round(normal(200, 3, seed=1) * 9)
    expected = f(a, b).numpy()
    assert np.isnan(expected).any() and np.isinf(expected).any() and (expected == 0).any()
    np.testing.assert_array_equal(compiled(f, True, a, b)(a, b).numpy(), expected)


def test_a_broadcast_that_is_stored_anyway_is_computed_once():
    def f(a, b):
        d = gaps(a, b)
        return d, kr.var(d, axis=0), d.min(axis=1)

    a, b = normal(300, 3), normal(200, 3, seed=1)
    graph = compiled(f, False, a, b)
    assert "fused in passes" not in [part.name for part in graph.parts(a, b)]
    assert all(map(same, graph(a, b), f(a, b)))


def summary(d):
    return d.mean(axis=1), kr.std(d, axis=1), d.min(axis=0), d.max(axis=0)


@pytest.mark.parametrize(
    ("make", "shape", "takes_passes"),
    [
        (gaps, (600,), True),
        (lambda a, b: kr.exp(gaps(a, b)), (600,), False),
        (lambda a, b: kr.exp(gaps(a, b)), (3000,), True),
        (lambda a, b: (gaps(a, b) ** 2).sum(-1), (600, 32), False),
    ],
)
def test_costly_values_are_computed_many_times_only_to_save_much_memory(make, shape, takes_passes):
    a, b = normal(*shape), normal(*shape, seed=1)
    graph = compiled(lambda a, b: summary(make(a, b)), True, a, b)
    assert ("fused in passes" in [part.name for part in graph.parts(a, b)]) == takes_passes
