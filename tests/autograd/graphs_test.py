"""A graph gives eager's gradient, or an error."""

import pickle

import pytest
from python_bridge.tests.wrappers import Wrapper

import keyrail as kr

MODES = ["fake", "real", "symbolic"]


def leaf(*numbers):
    return kr.asarray(numbers, dtype=kr.float64).requires_grad_()


def detached(x):
    return (x * x.detach()).sum()


def unrecorded(x):
    with kr.no_grad():
        scale = x * 1
    return (x * scale).sum()


def hooked(x):
    y = x * x
    if y.requires_grad:
        y.register_hook(lambda grad: grad / 2)
    return y.sum()


def first_order(x):
    x = x if x.requires_grad else x[...].requires_grad_()
    return (kr.autograd.grad((x * x).sum() / 2, [x])[0] * x).sum()


def padded(x):
    return kr.nn.embedding([0, 1], x[:, None], padding_idx=0).sum()


def nested(x):
    return kr.make_graph(detached)(x)(x)


FORMS = {
    "itself": lambda graph: graph,
    "optimized": kr.Graph.optimize,
    "loaded": lambda graph: pickle.loads(pickle.dumps(graph)),
    "interpreted": lambda graph: lambda x: graph.interpret(lambda n, args: n.op(*args), x),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("f", [detached, unrecorded, hooked, first_order, padded, nested])
def test_a_function_that_steers_gradients_replays_but_cannot_be_differentiated(f, mode, form):
    for example in [leaf(1, 2)] + [kr.ones(2)] * (f is not hooked):
        graph = FORMS[form](kr.make_graph(kr.functionalize(f), mode)(example))
        y = graph(leaf(3, 4))
        assert y.item() == f(leaf(3, 4)).item() and y.requires_grad
        with pytest.raises(NotImplementedError, match="through this graph"):
            y.backward()
        with pytest.raises(NotImplementedError, match="through this graph"):
            kr.grad(graph)(kr.ones(2))
        assert not graph(kr.ones(2)).requires_grad
        with kr.no_grad():
            assert not graph(leaf(3, 4)).requires_grad


@pytest.mark.parametrize("mode", MODES)
def test_a_traced_grad_can_be_differentiated(mode):
    graph = kr.make_graph(kr.grad(lambda x: (x**3).sum()), mode)(kr.ones(2))
    assert kr.grad(lambda x: graph(x).sum())(kr.asarray([1.0, 2.0])).tolist() == [6, 12]


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_replayed_step_leaves_eager_s_histories(mode, captured):
    def step(w, velocity):
        loss = (w * w).sum()
        (gradient,) = kr.autograd.grad(loss, [w])
        with kr.no_grad():
            velocity += gradient
            w -= velocity / 4
        return loss, gradient

    w, velocity = leaf(1, 2), kr.zeros(2)
    args, f = ((), lambda: step(w, velocity)) if captured else ((w, velocity), step)
    loss, gradient = kr.make_graph(kr.functionalize(f), mode)(*args)(*args)
    assert [x.requires_grad for x in (loss, gradient, velocity, w)] == [True, False, False, True]
    assert w.is_leaf


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", MODES)
def test_every_form_of_an_opaque_graph_knows_which_results_have_histories(mode, form):
    def f(x):
        return None, x.detach() * 2, x.shape[0], x * 2

    _, cut, _, kept = FORMS[form](kr.make_graph(f, mode)(leaf(1, 2)))(leaf(3, 4))
    assert (cut.requires_grad, kept.requires_grad) == (False, True)


@pytest.mark.parametrize("example", [lambda: leaf(1, 2), lambda: kr.ones(2)])
@pytest.mark.parametrize("total", [lambda: kr.zeros(2), lambda: leaf(0, 0) * 1])
@pytest.mark.parametrize("mode", MODES)
def test_what_an_opaque_graph_writes_to_refuses_gradients(mode, total, example):
    def add(total, x):
        total += x * x.detach()

    graph, x, total = kr.make_graph(add, mode)(kr.zeros(2), example()), leaf(1, 2), total()
    view = total[1:]
    graph(total, x)
    with pytest.raises(NotImplementedError, match="through this graph"):
        (view.sum() + x.sum()).backward()


def test_a_replay_changes_a_leaf_only_where_eager_would():
    graph = kr.make_graph(lambda x: x.add_(1))(kr.ones(2))
    with pytest.raises(RuntimeError, match="a leaf that requires a gradient"):
        graph(leaf(1, 2))


def test_a_wrapper_loses_no_gradient_in_silence():
    weight = Wrapper(kr.ones(2)).requires_grad_()
    for f, x in [(lambda x: x * 2, weight), (lambda x: x * weight, kr.ones(2))]:
        with pytest.raises(NotImplementedError, match="through this graph"):
            kr.make_graph(f)(x)(x).sum().backward()


@pytest.mark.parametrize("mode", MODES)
def test_a_trace_refuses_a_gradient_that_passes_through_an_earlier_history(mode):
    w = leaf(1, 2)
    y = w * 2
    with pytest.raises(RuntimeError, match="computed before the trace"):
        kr.make_graph(lambda y, w: kr.autograd.grad((y * w).sum(), [w]), mode)(y, w)
    with pytest.raises(RuntimeError, match="computed before the trace"):
        kr.make_graph(lambda: (y * w).sum().backward(), mode)()
    # These stop short of it.
    for f in (lambda y: kr.autograd.grad((y * y).sum(), [y])[0], kr.grad(lambda y: (y * y).sum())):
        assert kr.make_graph(f, mode)(y)(y).tolist() == [4, 8]
    other = leaf(5, 6)
    graph = kr.make_graph(lambda x: kr.autograd.grad((x * y).sum(), [x])[0], mode)(other)
    assert graph(other).tolist() == [2, 4]


def test_a_trace_refuses_the_gradient_of_a_leaf_that_is_passed_and_captured():
    w = leaf(1, 2)
    for f in (lambda x: kr.autograd.grad((x * w).sum(), [w]), lambda x: (x * w).sum().backward()):
        with pytest.raises(RuntimeError, match="both takes and captures"):
            kr.make_graph(f)(w)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_grad_from_before_the_trace_is_guarded(mode, captured):
    def add(w):
        (w * w).sum().backward()

    def add_and_drop(w):
        add(w)
        w.grad = None

    def trace(f):
        return kr.make_graph((lambda: f(w)) if captured else f, mode)(*args)

    w = leaf(1, 2)
    args, w.grad = () if captured else (w,), kr.zeros(2)
    graph = trace(add)
    w.grad.fill_(0)
    graph(*args)
    graph(*args)
    assert w.grad.tolist() == [4, 8]
    w.grad = kr.zeros(2)
    with pytest.raises(kr.GuardError, match="grad"):
        graph(*args)
    with pytest.raises(RuntimeError, match="replaced"):
        trace(add_and_drop)
