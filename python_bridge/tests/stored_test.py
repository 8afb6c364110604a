"""Pickles of more than plain tensors, as the first release wrote them. Never rewrite the files."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import picklable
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


RELEASED = Path(__file__).with_name("v1_picklable.pickle")
# Programs keep these, so a release may add to them but never drop one.
LASTING_NAMES = {
    *("load_graph_bytes", "load_leaf", "load_operator", "load_subclass", "load_tensor"),
    *("FloatInfo", "IntegerInfo", "NamespaceInfo", "GivenRates", "OperatorEstimate", "Rates"),
    *("UniqueAllResult", "UniqueCountsResult", "UniqueInverseResult"),
    *("Block", "GradMode", "Namespace"),
}


def released(group):
    return [pickle.loads(data) for data in pickle.loads(RELEASED.read_bytes())[group]]


def test_the_functions_and_classes_of_the_first_release():
    today = picklable.functions_and_classes()
    for stored in released("functions and classes"):
        assert len(stored) > 150
        assert [name for name in stored if stored[name] != today[name]] == []


def contents(value):
    """What tells two results apart, as plain values."""
    if isinstance(value, kr.Graph):
        return value(kr.asarray([3.0, 4, 5])).tolist()
    if isinstance(value, kr.Graph.Value):
        return value.name, value.dtype, value.device, value.shape, value.stride()
    if isinstance(value, kr.Estimate):
        return str(value)
    if isinstance(value, kr.Tensor):
        return type(value), value.tolist()
    if isinstance(value, (tuple, list)):
        return type(value), [contents(item) for item in value]
    return type(value), repr(value) if type(value).__repr__ is not object.__repr__ else None


def test_the_results_of_the_first_release():
    today = {name: contents(value) for name, value in picklable.results().items()}
    for stored in released("results"):
        assert {name: contents(value) for name, value in stored.items()} == today
        with stored["no_grad"]:
            assert not kr.is_grad_enabled()
        assert stored["event"].query()


def test_a_pickle_can_be_the_first_to_import_keyrail():
    program = r"import pickle; print(pickle.loads(b'ckeyrail._creation\neye\n.')(1).tolist())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[1.0]]\n"


def test_new_pickles_name_only_what_cannot_move():
    leaf = kr.ones(2).requires_grad_()
    others = [leaf, leaf.as_subclass(Tagged), kr.ops, kr.ops.add, kr.no_compile()]
    data = pickle.dumps([picklable.functions_and_classes(), picklable.results(), others], 2)
    named = [x.split() for code, x, _ in pickletools.genops(data) if code.name == "GLOBAL"]
    private = {(x, name) for x, name in named if x.startswith("keyrail._")}
    assert private == {("keyrail._pickling", name) for name in LASTING_NAMES}
    assert contents(pickle.loads(data)[1]["graph inputs"]) == contents(
        picklable.results()["graph inputs"]
    )
