"""A graph refuses the calls for which it might be wrong, and only those."""

import numpy as np
import pytest

import keyrail as kr

pytestmark = pytest.mark.parametrize("mode", ["fake", "real"])


def seq(n):
    return kr.arange(1.0, n + 1)


def read_only(x):
    return kr.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: seq(2).astype(kr.float32), r"y\.dtype == float64, but it is float32"),
        (lambda: seq(3), r"y\.shape == \(2,\), but it is \(3,\)"),
        (lambda: seq(4)[::2], r"y\.stride\(\) == \(1,\), but it is \(2,\)"),
        (lambda: read_only(seq(2)), r"not y\.readonly"),
        (lambda: 2.0, "y is a tensor, but it is 2.0"),
        (lambda: [seq(2)], r"called as \(_, _\), but it is called as \(_, \[_\]\)"),
    ],
)
def test_a_guard_fails_before_anything_is_written(mode, bad, message):
    graph = kr.make_graph(lambda x, y: (x.add_(1), y.add_(1)), mode)(seq(2), seq(2))
    x = seq(2)
    with pytest.raises(kr.GuardError, match=message):
        graph(x, bad())
    assert x.tolist() == [1, 2]


def test_the_device_is_guarded(mode):
    graph = kr.make_graph(lambda x: x + 1, mode)(seq(2))
    with kr.fake_mode(), pytest.raises(kr.GuardError, match="'cpu', but it is 'cuda:0'"):
        graph(kr.ones(2, device="cuda"))


def test_what_the_graph_does_not_rely_on_is_free(mode):
    batch = seq(6).reshape(3, 2)
    graph = kr.make_graph(lambda p, q: p - q * 2, mode)(batch[0], batch[0][:])
    assert graph(batch[2], read_only(seq(2))).tolist() == [3, 2]
    x = seq(2)
    assert graph(x, x).tolist() == [-1, -2]


@pytest.mark.parametrize(
    "f", [lambda x: x.as_strided((1,), (1,), 1), lambda x: x[1:] * x.storage_offset()]
)
def test_the_offset_is_guarded_if_it_is_used(mode, f):
    graph = kr.make_graph(f, mode)(seq(4)[1:3])
    outer = kr.make_graph(graph, mode)(seq(4)[1:3])
    for g in (graph, outer):
        assert g((seq(4) * 2)[1:3]).tolist() == f((seq(4) * 2)[1:3]).tolist()
        with pytest.raises(kr.GuardError, match=r"storage_offset\(\) == 1, but it is 2"):
            g(seq(4)[2:])


@pytest.mark.parametrize(
    ("traced", "other"), [(1, 2), (1, 1.0), (1, True), (0.0, -0.0), (None, 0), ("a", "b")]
)
def test_other_arguments_are_guarded_by_type_and_value(mode, traced, other):
    graph = kr.make_graph(lambda x, option: x, mode)(seq(2), traced)
    assert f"option == {traced!r}" in graph.guards
    with pytest.raises(kr.GuardError, match=f"option == {traced!r}, but it is {other!r}"):
        graph(seq(2), other)


def test_nan_equals_nan_and_objects_go_by_identity(mode):
    class Model:
        def __init__(self):
            self.w = seq(2)

    model = Model()
    graph = kr.make_graph(lambda m, x, fill: m.w * x, mode)(model, seq(2), float("nan"))
    assert graph(model, seq(2), float("nan")).tolist() == [1, 4]
    with pytest.raises(kr.GuardError, match="m is the Model at"):
        graph(Model(), seq(2), float("nan"))


def test_one_tensor_in_two_places(mode):
    x, y = seq(2), seq(2) * 3
    graph = kr.make_graph(lambda p, q: p - q, mode)(x, x)
    assert graph(y, y).tolist() == [0, 0]
    with pytest.raises(kr.GuardError, match="q is p"):
        graph(x, y)


def fill_and_read(p, q):
    p.fill_(0)
    return q + 0


def separate_imports():
    array = np.arange(1.0, 5)
    return kr.asarray(array[:3]), kr.asarray(array[1:])


def overlapping_views():
    base = seq(4)
    return base[:3], base[1:]


@pytest.mark.parametrize("overlapping", [overlapping_views, separate_imports])
def test_written_inputs_have_to_alias_as_they_did(mode, overlapping):
    apart = kr.make_graph(fill_and_read, mode)(seq(3), seq(3))
    with pytest.raises(kr.GuardError, match="q overlaps p at a distance of 8 bytes"):
        apart(*overlapping())
    base = seq(6)
    assert apart(base[:3], base[3:]).tolist() == [4, 5, 6]

    together = kr.make_graph(fill_and_read, mode)(*overlapping())
    assert together(*overlapping()).tolist() == [0, 0, 4]
    for others in [(seq(3), seq(3)), overlapping()[::-1]]:
        with pytest.raises(kr.GuardError, match="assumes that q overlaps p"):
            together(*others)


def test_captured_tensors_are_guarded_too(mode):
    total = kr.zeros((2, 2))
    graph = kr.make_graph(lambda x: total.add_(x), mode)(seq(2))
    with pytest.raises(kr.GuardError, match="captured tensor c0 overlaps x"):
        graph(total[0])
    with kr.fake_mode(), pytest.raises(kr.GuardError, match="captured tensor c0 overlaps x"):
        graph(total[0])
    total.transpose_()
    with pytest.raises(kr.GuardError, match=r"c0\.stride"):
        graph(seq(2))


def test_an_input_whose_layout_changes_appears_once(mode):
    graph = kr.make_graph(lambda p, q: p.unsqueeze_(0) * q.ndim, mode)(seq(2), seq(2))
    x = seq(2)
    with pytest.raises(kr.GuardError, match="p, whose layout changes"):
        graph(x, x)
    assert x.shape == (2,)
