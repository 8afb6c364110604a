"""Subclasses under fake mode, functionalization and tracing."""

import pickle

import pytest
from wrappers import Doubling, Opaque, Outer, Tagged, Wrapper

import keyrail as kr

each_mode = pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])


def seq(*shape):
    return kr.arange(1.0, kr.ones(shape).size + 1).reshape(shape)


def test_a_fake_twin_keeps_its_class_and_has_fake_inner_tensors():
    x, tagged = Outer(Wrapper(seq(2, 3))), seq(2).as_subclass(Tagged)
    x.unit = tagged.unit = "s"
    mode = kr.fake_mode()
    twin = mode.from_tensor(x)
    assert (type(twin), type(twin.inner), twin.unit) == (Outer, Wrapper, "s")
    assert twin.is_fake and twin.inner.inner is mode.from_tensor(x.inner.inner)
    assert twin is mode.from_tensor(x) and (twin + 1).inner.inner.is_fake
    assert (type(mode.from_tensor(tagged)), mode.from_tensor(tagged).unit) == (Tagged, "s")


@pytest.mark.parametrize("make", [Wrapper, Opaque, lambda x: x.as_subclass(Doubling)])
def test_fake_mode_dispatches_to_the_class_and_changes_nothing_real(make):
    x = make(seq(3))
    with kr.fake_mode():
        assert x.multiply_(2) is x
        y = x + 1
        with pytest.raises(kr.DataDependentError):
            y.tolist()
    assert (type(y), y.is_fake, x.is_fake, x.tolist()) == (type(x), True, False, [1, 2, 3])


def test_make_wrapper_takes_symbolic_sizes():
    with kr.fake_mode() as mode:
        x = mode.symbolic(Wrapper(seq(4, 3)), "x")
        y = kr.concat([x, x])
        assert type(y) is Wrapper and type(y.shape[0]) is kr.SymInt
        assert repr(y.shape) == "(2 * x.inner.shape[0], x.inner.shape[1])"
    assert mode.guards == ["x.inner.shape[0] >= 2", "x.inner.shape[1] >= 2"]


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("make", [Wrapper, Opaque, lambda x: x.as_subclass(Doubling)])
def test_functionalize_gives_eagers_answer(make, remove):
    def f(x):
        x[0].multiply_(3)
        y = x + 1
        y.transpose_()
        return y

    x, y = make(seq(2, 3)), make(seq(2, 3))
    assert kr.functionalize(f, remove)(x).tolist() == f(y).tolist()
    assert x.tolist() == y.tolist() == [[3, 6, 9], [4, 5, 6]]


@each_mode
@pytest.mark.parametrize(
    "make", [Wrapper, lambda x: Outer(Wrapper(x)), lambda x: x.as_subclass(Doubling)]
)
def test_a_replay_gives_eagers_answer(make, mode):
    captured = make(seq(3))

    def f(x):
        x[0].multiply_(3)
        return {"sum": x + captured}

    for traced in (f, kr.functionalize(f)):
        graph = kr.make_graph(traced, mode)(make(seq(2, 3)))
        x, y = make(-seq(2, 3)), make(-seq(2, 3))
        captured *= 2
        replayed, eager = graph(x)["sum"], f(y)["sum"]
        assert (type(replayed), replayed.tolist()) == (type(eager), eager.tolist())
        assert x.tolist() == y.tolist()


@each_mode
def test_the_function_sees_a_plain_subclass(mode):
    x = seq(2).as_subclass(Tagged)
    x.scale = 3
    graph = kr.make_graph(lambda x: x * (x.scale if type(x) is Tagged else 0), mode)(x)
    assert graph(x).tolist() == [3, 6]


def test_guards_name_inner_tensors_the_class_and_the_context():
    def f(x):
        return x + 1 if x.shape[1] > 2 else x

    graph = kr.make_graph(f, "symbolic", dynamic=["x"])(Wrapper(seq(2, 3)))
    assert graph(Wrapper(seq(5, 4))).shape == (5, 4)
    with pytest.raises(kr.GuardError, match=r"x\.inner\.shape\[1\]"):
        graph(Wrapper(seq(2, 2)))
    seconds = Wrapper(seq(2, 3))
    seconds.unit = "s"
    for other in (seconds, Outer(seq(2, 3)), seq(2, 3)):
        with pytest.raises(kr.GuardError, match=r"called as \(Wrapper\(inner=_, .*'m'"):
            graph(other)


@each_mode
def test_what_a_graph_cannot_repeat_is_refused(mode):
    for change in (lambda x: x.transpose_(), lambda x: setattr(x, "inner", x.inner + 1)):
        with pytest.raises(RuntimeError, match="cannot repeat"):
            kr.make_graph(change, mode)(Wrapper(seq(2, 3)))
    with pytest.raises(TypeError, match="Opaque needs __tensor_flatten__"):
        kr.make_graph(kr.exp, mode)(Opaque(seq(2)))
    with pytest.raises(TypeError, match="cannot hold the class Wrapper"):
        pickle.dumps(kr.make_graph(kr.exp, mode)(Wrapper(seq(2))))


@pytest.mark.parametrize("flattened", [["inner"], (["unit"], None), ("inner", None)])
def test_a_bad_flatten_is_refused(flattened):
    cls = type("Bad", (Wrapper,), {"__tensor_flatten__": lambda self: flattened})
    with pytest.raises(TypeError, match=r"Bad\.__tensor_flatten__"):
        kr.fake_mode().from_tensor(cls(seq(2)))


def test_a_python_mode_sees_the_wrapper_and_not_what_it_calls():
    seen = []

    class Spy(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            seen.append((op.name, type(args[0])))
            return op(*args, **kwargs)

    x = Wrapper(seq(2))
    with Spy():
        kr.exp(x)
    assert seen == [("exp", Wrapper)]


def test_an_estimate_counts_what_the_class_does():
    plain, doubling = (
        kr.estimate(lambda x: x + 1, "mtia")(kr.ones(8, dtype=kr.float32).as_subclass(cls)).flops
        for cls in (kr.Tensor, Doubling)
    )
    assert doubling == 2 * plain > 0


def test_a_twin_follows_its_wrapper_when_that_changes():
    x, mode = Outer(Wrapper(kr.ones(2))), kr.fake_mode()
    twin = mode.from_tensor(x)
    twin.note = "kept"
    assert mode.from_tensor(x).note == "kept"
    x.inner.inner, x.unit = kr.ones(4)[::2], "km"
    with mode:
        assert x[...].inner.inner.stride() == (2,)
    assert mode.from_tensor(x) is twin and twin.unit == "km"
    assert twin.inner.inner is mode.from_tensor(x.inner.inner)


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_what_a_handler_keeps_is_traced_under_functionalize(mode, remove):
    class Keeping(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            self.kept = op(*args, **kwargs)[::-1] * 2
            return NotImplemented

    def f(x):
        with Keeping() as keeping:
            x + 1
        return (Wrapper(x) * 10).inner + keeping.kept

    graph = kr.make_graph(kr.functionalize(f, remove), mode)(kr.ones(2))
    assert graph(kr.asarray([1.0, 2.0])).tolist() == [16, 24]
