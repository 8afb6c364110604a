"""The order of hooks, and which value each belongs to."""

import gc
import weakref

import pytest

import keyrail as kr


def leaf(*numbers):
    return kr.asarray(numbers, dtype=kr.float64).requires_grad_()


def noting(log, name, factor=None):
    def hook(gradient):
        log.append((name, gradient.tolist()))
        return None if factor is None else gradient * factor

    return hook


def test_order():
    log, x = [], leaf(1)
    y = x * 7

    def after(inputs, outputs):
        log.append(("after", inputs[0].tolist(), outputs[0].tolist()))
        return (inputs[0] + 1,)

    def before(outputs):
        log.append(("before", outputs[0].tolist(), y.grad.tolist()))
        return (outputs[0] * 5,)

    y.grad_fn.register_hook(after)
    y.grad_fn.register_prehook(before)
    y.register_hook(noting(log, "first", 2))
    y.retain_grad()
    y.register_hook(noting(log, "second", 3))
    x.register_hook(noting(log, "leaf"))
    y.backward()
    assert log == [
        ("first", [1]),
        ("second", [2]),
        ("before", [6], [6]),
        ("after", [210], [30]),
        ("leaf", [211]),
    ]
    assert (x.grad.tolist(), y.grad.tolist()) == ([211], [6])


def test_an_input_of_grad_runs_its_own_hooks_and_not_its_nodes():
    log, x = [], leaf(1)
    y = x * 2
    for each in (x, y):
        each.register_hook(noting(log, "tensor", 3))
    y.grad_fn.register_prehook(log.append)
    assert kr.autograd.grad(y * 5, y)[0].tolist() == [15]
    assert log == [("tensor", [5])]
    assert kr.autograd.grad(x * 5, x)[0].tolist() == [15] and x.grad is None


@pytest.mark.parametrize("through", ["itself", "view", "base"])
def test_hooks_stay_with_a_value_and_retain_grad_follows_the_newest(through):
    log, base = [], leaf(1, 1) * 1
    y = base[:] if through == "base" else base
    y.register_hook(noting(log, "old"))
    y.retain_grad()
    earlier = y * 100
    {"itself": y, "view": y[:], "base": base}[through].multiply_(2)
    y.register_hook(noting(log, "new"))
    (y * 3 + earlier).sum().backward()
    old = 100 if through == "base" else 106
    assert log == [("new", [3, 3]), ("old", [old, old])]
    assert y.grad.tolist() == [3, 3]


@pytest.mark.parametrize("way", ["eager", "mutations", "mutations_and_views", "traced"])
def test_a_hook_on_a_view_whose_base_was_written(way):
    def f(x):
        seen = []
        x.requires_grad_()
        y = x * 1
        v = y[:1]
        y *= 2
        v.register_hook(seen.append)
        v.sum().backward()
        return seen, x.grad

    if way == "traced":
        f = kr.make_graph(kr.functionalize(f))(kr.ones(3))
    elif way != "eager":
        f = kr.functionalize(f, remove=way)
    seen, gradient = f(kr.arange(1.0, 4))
    assert [each.tolist() for each in seen] == [[1]] and gradient.tolist() == [2, 0, 0]


def test_removal():
    log, y = [], leaf(1) * 2
    once = y.register_hook(lambda g: (log.append("once"), once.remove())[0])
    y.register_hook(lambda g: log.append("always"))
    with y.grad_fn.register_prehook(lambda g: log.append("before")):
        y.backward(retain_graph=True)
    y.grad_fn.register_hook(lambda *g: log.append("never")).remove()
    y.backward()
    assert log == ["once", "always", "before", "always"]
    del y
    once.remove()


@pytest.mark.parametrize("bad", [kr.ones(3), kr.ones(2, dtype=kr.float32), "text", object()])
def test_a_hook_has_to_return_a_gradient(bad):
    for register in (lambda y: y.register_hook, lambda y: y.grad_fn.register_prehook):
        y = leaf(1, 2) * 2
        register(y)(lambda g: bad)
        with pytest.raises((RuntimeError, TypeError)):
            y.sum().backward()


def test_an_exception_comes_through_and_leaves_the_thread_as_it_was():
    y = leaf(1) * 2
    y.register_hook(lambda g: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        y.backward()
    assert kr.is_grad_enabled()


def test_a_hook_can_run_a_pass_of_its_own():
    x = leaf(3)
    x.register_hook(lambda g: g * kr.grad(lambda t: t * t)(5.0))
    (x * 2).backward()
    assert x.grad.tolist() == [20]


def test_bad_targets():
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        kr.ones(1).register_hook(print)
    with pytest.raises(TypeError, match="expected a function"):
        leaf(1).register_hook(3)


def test_a_hook_goes_with_its_node():
    def hook(gradient):
        pass

    y, watched = leaf(1) * 2, weakref.ref(hook)
    handle = y.register_hook(hook)
    del y, hook
    gc.collect()
    assert watched() is None
    handle.remove()


def test_a_base_retains_what_reaches_it_through_a_view_that_was_written():
    y = leaf(1, 1) * 1
    y.retain_grad()
    y[:1].multiply_(2).sum().backward()
    assert y.grad.tolist() == [1, 0]


@pytest.mark.parametrize("kind", ["tensor", "before", "after"])
def test_what_a_hook_writes_to_a_gradient_reaches_no_other(kind):
    a, b, start = leaf(1), leaf(1), kr.ones(1)
    y = a + 0
    if kind == "tensor":
        y.register_hook(lambda grad: grad.multiply_(3))
    elif kind == "before":
        y.grad_fn.register_prehook(lambda grads: [grads[0].multiply_(3)])
    else:
        y.grad_fn.register_hook(lambda made, given: [made[0].multiply_(3)])
    (y + b).backward(start)
    assert [x.item() for x in (a.grad, b.grad, start)] == [3, 1, 1]
