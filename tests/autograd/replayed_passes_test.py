"""A replay leaves each `grad`, hook and flag as eager would, or refuses."""

import pickle

import pytest
from python_bridge.tests.wrappers import Tagged, Wrapper

import keyrail as kr

MODES = ["fake", "real", "symbolic"]


def leaf(*numbers):
    return kr.asarray(numbers or (1, 2), dtype=kr.float64).requires_grad_()


def grad_of(x):
    return None if x.grad is None else x.grad.tolist()


def adds(w):
    (w * w).sum().backward()


def adds_twice(w):
    adds(w)
    (w * 3).sum().backward(inputs=w)


def starts_afresh(w):
    w.grad = None
    adds(w)
    return w.grad * 1


def descends(w):
    with kr.no_grad():
        w -= w.grad / 4


def clears_afterwards(w):
    adds(w)
    descends(w)
    w.grad = None


def zeroes_afterwards(w):
    adds(w)
    descends(w)
    w.grad.fill_(0)


def assigns(w):
    w.grad = w.detach() * 5


def nested(w):
    kr.make_graph(adds)(w)(w)


STEPS = [adds, adds_twice, starts_afresh, clears_afterwards, zeroes_afterwards, assigns, nested]
FORMS = {
    "itself": lambda graph: graph,
    "optimized": kr.Graph.optimize,
    "loaded": lambda graph: pickle.loads(pickle.dumps(graph)),
    "interpreted": lambda graph: lambda x: graph.interpret(lambda n, args: n.op(*args), x),
}


def check_steps(step, replay, w):
    eager = leaf(*w.tolist())
    for _ in range(3):
        found, expected = replay(), step(eager)
        assert (w.tolist(), grad_of(w)) == (eager.tolist(), grad_of(eager))
        assert found is None if expected is None else found.tolist() == expected.tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("step", STEPS)
def test_an_argument_gets_eager_s_grad(step, mode, form):
    for f in (step, kr.functionalize(step)):
        graph, w = FORMS[form](kr.make_graph(f, mode)(leaf())), leaf(3, 4)
        check_steps(step, lambda graph=graph, w=w: graph(w), w)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("step", STEPS)
def test_so_does_a_captured_tensor(step, mode):
    w = leaf()
    graph = kr.make_graph(lambda: step(w), mode)().optimize()
    w.grad = None
    check_steps(step, graph, w)


@pytest.mark.parametrize("make", [Wrapper, lambda x: x.as_subclass(Tagged)])
def test_so_does_a_subclass(make):
    def new():
        return make(kr.asarray([1.0, 2.0])).requires_grad_()

    graph, w, eager = kr.make_graph(adds)(new()), new(), new()
    for _ in range(2):
        graph(w)
        adds(eager)
    assert type(w.grad) is type(eager.grad) and grad_of(w) == [4, 8]


def test_a_replay_adds_to_the_grad_that_is_there():
    graph, w = kr.make_graph(adds)(leaf()), leaf()
    w.grad = held = kr.ones(2)
    graph(w)
    assert w.grad is held and held.tolist() == [3, 5]


def test_two_leaves_share_no_grad():
    def step(a, b):
        (a + b).sum().backward()

    graph, a, b = kr.make_graph(step)(leaf(), leaf()).optimize(), leaf(), leaf()
    graph(a, b)
    graph(a, b)
    assert grad_of(a) == grad_of(b) == [2, 2]


@pytest.mark.parametrize("outer", [lambda graph: graph, lambda g: kr.make_graph(g)(leaf())])
def test_a_step_that_reads_its_grad_refuses_an_earlier_one(outer):
    graph, w = outer(kr.make_graph(clears_afterwards)(leaf())), leaf()
    w.grad = kr.ones(2)
    with pytest.raises(kr.GuardError, match="no grad or one of zeros"):
        graph(w)
    assert w.tolist() == [1, 2]


@pytest.mark.parametrize("mode", MODES)
def test_a_replay_refuses_when_eager_would_reach_other_leaves(mode):
    def step(w, x):
        (w * x * b).sum().backward()

    b = kr.ones(2)
    graph = kr.make_graph(step, mode)(leaf(), kr.ones(2))
    for args in [(leaf(), leaf()), (leaf() * 1, kr.ones(2)), (kr.ones(2), kr.ones(2))]:
        with pytest.raises(kr.GuardError, match=r"gradient|leaf"):
            graph(*args)
    b.requires_grad_()
    with pytest.raises(kr.GuardError, match="a captured tensor"):
        graph(leaf(), kr.ones(2))


def test_a_replay_refuses_arguments_that_come_from_each_other():
    graph = kr.make_graph(lambda w, y: kr.autograd.grad((w * y).sum(), [w])[0])(leaf(), leaf())
    w = leaf()
    assert graph(w, leaf() * 2).tolist() == [2, 4]
    for y in (w, w * 2):
        with pytest.raises(kr.GuardError, match="comes from another"):
            graph(w, y)


def halve(grad):
    return grad / 2


def gradient(w):
    return kr.autograd.grad((w * w).sum(), [w], create_graph=True)[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("f", "make"), [(starts_afresh, leaf), (gradient, leaf), (gradient, lambda: leaf() * 1)]
)
def test_a_replay_runs_the_hooks_of_the_trace_or_refuses(f, make, mode):
    plain, hooked, other = make(), make(), make()
    handle = hooked.register_hook(halve)
    other.register_hook(halve)
    with pytest.raises(kr.GuardError, match="hooks"):
        kr.make_graph(f, mode)(plain)(hooked)
    graph = kr.make_graph(f, mode)(hooked)
    assert graph(hooked).tolist() == graph(other).tolist() == [1, 2]
    handle.remove()
    with pytest.raises(kr.GuardError, match="hooks"):
        graph(hooked)
    with pytest.raises(TypeError, match="hook"):
        pickle.dumps(graph)


@pytest.mark.parametrize("mode", MODES)
def test_a_replay_leaves_the_hooks_that_the_function_registers(mode):
    def f(w):
        y = w * 2
        for x in (w, y):
            x.register_hook(halve)
        return y

    w = leaf()
    y = kr.make_graph(f, mode)(leaf())(w)
    assert [x.tolist() for x in kr.autograd.grad(y.sum(), [y])] == [[0.5, 0.5]]
    w.sum().backward()
    assert grad_of(w) == [0.5, 0.5]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inside", [False, True])
def test_a_result_retains_its_grad(inside, mode):
    def f(w):
        hidden = w * 2
        hidden.retain_grad()
        loss = (hidden * hidden).sum()
        if inside:
            loss.backward()
        return hidden, loss

    w = leaf()
    hidden, loss = kr.make_graph(f, mode)(leaf())(w)
    if not inside:
        loss.backward()
    assert (grad_of(hidden), grad_of(w)) == ([4, 8], [8, 16])


@pytest.mark.parametrize("mode", MODES)
def test_an_argument_retains_its_grad_or_is_refused(mode):
    def retaining():
        y = leaf() * 1
        y.retain_grad()
        return y

    y = retaining()
    kr.make_graph(gradient, mode)(retaining())(y)
    assert grad_of(y) == [2, 4]
    with pytest.raises(kr.GuardError, match="retain"):
        kr.make_graph(gradient, mode)(leaf() * 1)(retaining())


@pytest.mark.parametrize("mode", MODES)
def test_the_function_may_make_leaves(mode):
    def f(x):
        own = (x + 1).requires_grad_()
        loss = (x.requires_grad_() * own).sum()
        loss.backward(retain_graph=True)
        return own, loss

    x = kr.asarray([1.0, 2.0])
    own, loss = kr.make_graph(f, mode)(kr.ones(2))(x)
    assert all(y.is_leaf and y.requires_grad for y in (x, own))
    assert (grad_of(x), grad_of(own)) == ([2, 3], [1, 2])
    with pytest.raises(NotImplementedError, match="through this graph"):
        loss.backward()


@pytest.mark.parametrize(
    "form",
    [lambda graph: graph, lambda graph: graph.optimize(freeze=True), lambda g: g.to("mtia")],
)
def test_a_captured_weight_gets_its_gradient(form):
    w = leaf()
    graph = form(kr.make_graph(lambda x: (x * (w * w)).sum())(kr.ones(2)))
    graph(kr.ones(2, device=graph.inputs[0].device)).backward()
    assert grad_of(w) == [2, 4]


def test_the_service_that_runs_an_opaque_graph_refuses_gradients():
    def f(x):
        return x * x.detach()

    data = kr.asarray(memoryview(kr.make_graph(f)(kr.ones(2)).optimize().__reduce__()[1][0]))
    (y,) = kr.ops.proxy.run(kr.ops.proxy.deserialize(data)[0], [leaf()])
    assert y.tolist() == [1, 4]
    with pytest.raises(NotImplementedError, match="through this graph"):
        y.sum().backward()


def test_a_dict_of_parameters_may_come_in_another_order():
    def step(params):
        (params["a"] * params["b"] * 2).sum().backward()
        return kr.grad(lambda params: params["a"].sum())(params)

    a, b = leaf(1, 2), leaf(3, 4)
    found = kr.make_graph(step)({"a": leaf(), "b": leaf()})({"b": b, "a": a})
    assert (grad_of(a), grad_of(b), list(found)) == ([6, 8], [2, 4], ["b", "a"])


def test_a_trace_that_services_alone_make_is_opaque_too():
    proxy, x = kr.ops.proxy, leaf()
    trace = proxy.new_trace([])
    proxy.add_input(trace, x, x, "x")
    kr._core.mode_push("proxy", trace)
    try:
        proxy.set_outputs(trace, [x * kr.ops.autograd.detach(x)])
    finally:
        kr._core.mode_pop("proxy", trace)
    (y,) = proxy.run(proxy.finish(trace), [leaf()])
    with pytest.raises(NotImplementedError, match="through this graph"):
        y.sum().backward()
