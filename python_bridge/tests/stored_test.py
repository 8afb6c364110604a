"""Pickles of more than plain tensors, as the first release wrote them. Never rewrite the file."""

import pickle
from pathlib import Path

import pytest
from wrappers import Tagged, Wrapper

import keyrail as kr


@pytest.fixture
def stored():
    return pickle.loads(Path(__file__).with_name("v1_objects.pickle").read_bytes())


def test_a_leaf(stored):
    x = stored["leaf"]
    assert (x.tolist(), x.requires_grad, x.is_leaf) == ([1, 2], True, True)


def test_a_subclass(stored):
    x = stored["subclass"]
    assert (type(x), x.tolist(), x.tag) == (Tagged, [1.5, 2.5], "red")


def test_a_wrapper(stored):
    x = stored["wrapper"]
    assert (type(x), x.shape, x.dtype) == (Wrapper, (2,), kr.int64)
    assert (x.inner.tolist(), x.unit) == ([3, 4], "km")


def test_a_dtype_and_a_device(stored):
    assert (stored["dtype"], stored["device"]) == (kr.bfloat16, kr.Device("mtia:1"))


def test_a_generator_goes_on_where_it_was(stored):
    rng = kr.random.default_rng(7)
    rng.random(3)
    assert stored["generator"].random(4).tolist() == rng.random(4).tolist()
