"""No draw is made twice, whoever shares the generator."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import keyrail as kr
from keyrail.random import default_rng


def first_draws(count):
    rng = default_rng(0)
    return sorted(rng.random().item() for _ in range(count))


def traced(f):
    return kr.make_graph(f)()


def functional(f, remove="mutations"):
    return traced(kr.functionalize(f, remove))


WAYS = {
    "eager": lambda f: f,
    "functionalized": kr.functionalize,
    "graph": traced,
    "decomposed": lambda f: kr.make_graph(f, decompose=True)(),
    "optimized": lambda f: traced(f).optimize(),
    "pure graph": functional,
    "pure graph without views": lambda f: functional(f, "mutations_and_views"),
    "pure graph, optimized": lambda f: functional(f).optimize(),
    "pure graph, interpreted": lambda f: partial(functional(f).interpret, lambda n, a: n.op(*a)),
    "pure graph, functionalized": lambda f: kr.functionalize(functional(f)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_draw_in_the_middle_of_a_call(way):
    rng, drawn, inside = default_rng(0), [], []
    call = WAYS[way](lambda: [rng.random(), rng.random()])

    def interlope(*args, **kwargs):
        # As a thread would, at the worst moment: the call has read the state.
        if not inside:
            inside.append(True)
            with ThreadPoolExecutor(1) as pool:
                drawn.extend(pool.submit(lambda: [*call(), rng.random()]).result())
        return NotImplemented

    with kr.library.impl(kr.ops.random_uniform, "cpu", interlope):
        own = call()
    assert sorted(x.item() for x in drawn + own) == first_draws(5)
    assert rng.state.tolist() == [0, 5]


@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("make", [traced, functional])
def test_threads_that_share_a_graph_on_a_device(make, own_streams):
    rng = default_rng(0)
    graph = make(lambda: rng.random(1 << 16)[0]).to("mtia")
    kr.synchronize("mtia")

    def work(_):
        with kr.Stream("mtia") if own_streams else kr.current_stream("mtia"):
            return [graph().item() for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        assert sorted(x for part in pool.map(work, range(3)) for x in part) == first_draws(30)


def test_a_mode_that_draws_from_the_same_generator():
    rng, drawn = default_rng(0), []

    class Draws(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            drawn.append(rng.random())
            result = op(*args, **kwargs)
            drawn.append(rng.random())
            return result

    with Draws():
        own = rng.random()
    assert sorted(x.item() for x in [*drawn, own]) == first_draws(len(drawn) + 1)


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_a_draw_is_given_back_only_if_it_was_the_last(device):
    state = default_rng(3).state.to(device)
    first, second = kr.ops.take_draws_(state), kr.ops.take_draws_(state, 2)
    assert (first.tolist(), second.tolist()) == ([3, 0], [3, 1])
    kr.ops.take_draws_(state, 1, first)
    assert state.tolist() == [3, 3]
    kr.ops.take_draws_(state, 2, second)
    assert state.tolist() == [3, 1]


def test_a_pure_graph_that_fails_has_drawn_nothing():
    rng = default_rng(0)
    f = kr.functionalize(lambda x: rng.random() * x.item())
    graph = kr.make_graph(f, "real")(kr.ones(()))
    with pytest.raises(kr.GuardError):
        graph(kr.zeros(()))
    assert rng.state.tolist() == [0, 1]


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_winds_its_generator_back(way):
    rng = default_rng(0)

    def twice():
        saved, first = rng.state.copy(), rng.random()
        rng.state.copy_(saved)
        return first, rng.random()

    call = WAYS[way](twice)
    pairs = [[x.item() for x in call()] for _ in range(2)]
    assert sorted(pairs) == [[x, x] for x in first_draws(2)]


@pytest.mark.parametrize("way", [*WAYS, "without views"])
def test_a_function_that_looks_at_its_generator_still_shares_it(way):
    rng, drawn, inside = default_rng(0), [], []

    def f():
        count = rng.state[1:]
        before = count * 1
        return rng.random(), count - before

    def interlope(*args, **kwargs):
        if not inside:
            inside.append(True)
            with ThreadPoolExecutor(1) as pool:
                drawn.append(pool.submit(rng.random).result())
        return NotImplemented

    call = WAYS.get(way, lambda f: kr.functionalize(f, "mutations_and_views"))(f)
    with kr.library.impl(kr.ops.random_uniform, "cpu", interlope):
        drawn.append(call()[0])
    assert sorted(x.item() for x in drawn) == first_draws(2)
    assert call()[1].tolist() == [1] and rng.state.tolist() == [0, 3]
