"""A tensor that an operator's composite captures gets its gradient, or an error."""

import itertools

import numpy as np
import pytest

import keyrail as kr

NUMBERS = itertools.count()


def leaf(*numbers):
    return kr.asarray(numbers, dtype=kr.float64).requires_grad_()


def define(composite, schema="(Tensor x) -> Tensor", **kernels):
    op = kr.library.define(f"captures::op{next(NUMBERS)}{schema}")
    kernels = {"composite": composite, "shape": lambda x: x, **kernels}
    for role, kernel in kernels.items():
        kr.library.impl(op, role, kernel)
    return op


AROUND = {
    "eager": lambda f, x: f(x),
    "functional": lambda f, x: kr.functionalize(f)(x),
    **{
        mode: lambda f, x, mode=mode: kr.make_graph(f, mode)(x)(x)
        for mode in ("fake", "real", "symbolic")
    },
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("required", [False, True])
def test_a_captured_weight_gets_its_gradient(required, device, around):
    w = kr.asarray([2.0, 3.0], device=device).requires_grad_()
    x = kr.asarray([5.0, 7.0], device=device).requires_grad_(required)
    inner = define(lambda x: x * w * w)
    for op in (inner, define(lambda x, inner=inner: inner(x) + 1)):
        inside = AROUND[around](lambda x, op=op: kr.autograd.grad((op(x) + w).sum(), [w])[0], x)
        (outside,) = kr.autograd.grad((AROUND[around](op, x) + w).sum(), [w])
        assert inside.tolist() == outside.tolist() == [21, 43]
        assert not required or kr.autograd.grad(op(x).sum(), [x])[0].tolist() == [4, 9]


def test_it_is_the_value_of_the_call_that_counts():
    w = leaf(2)
    state = {"scale": w * w}
    y = define(lambda x: x * state["scale"])(kr.ones(1))
    state["scale"] = w * 100
    y.backward()
    assert w.grad.tolist() == [4]


def test_to_second_order():
    state = {}
    op = define(lambda x: x * x * state["w"] ** 2)

    def f(x, w):
        state["w"] = w
        return op(x)

    assert kr.grad(lambda x: kr.grad(f, 1)(x, 3.0))(5.0).item() == 60


def test_a_composite_that_needs_no_recording_runs_once_and_is_one_step():
    w, calls = leaf(2), []
    constant = define(lambda x: calls.append(1) or x * w.detach())
    assert not constant(kr.ones(1)).requires_grad and constant(leaf(1)).grad_fn.op == constant
    with kr.no_grad():
        assert not define(lambda x: calls.append(1) or x * w)(kr.ones(1)).requires_grad
    assert len(calls) == 3
    assert [node.op for node in kr.make_graph(constant)(kr.ones(1)).nodes] == [constant]


def test_a_derivative_speaks_only_for_the_arguments():
    w = leaf(2)
    op = define(lambda x: x * w, derivative=lambda grad, y, x: grad * 9)
    assert kr.grad(lambda x: op(x).sum())(kr.ones(1)).tolist() == [9]
    for x in (kr.ones(1), leaf(1)):
        with pytest.raises(NotImplementedError, match="its composite captures"):
            op(x).backward()
    frozen, x = define(kr.no_grad(lambda x: x * w), derivative=lambda g, y, x: g * 9), leaf(1)
    frozen(x).backward()
    assert x.grad.tolist() == [9]


def test_a_composite_that_writes_is_not_run_twice():
    def scale(x):
        x *= w

    w, x = leaf(2), kr.ones(1)
    define(scale, "(Tensor(a!) x) -> ()", shape=lambda x: None)(x)
    assert x.tolist() == [2]
    with pytest.raises(NotImplementedError, match="its composite captures"):
        x.backward()


def test_a_weight_that_is_passed_and_captured_loses_no_gradient():
    w = leaf(2)
    with pytest.raises(NotImplementedError, match="its composite captures"):
        define(lambda x: x * w)(w).backward()


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("nested", [False, True])
def test_a_captured_constant_may_not_change_before_the_pass(nested, around):
    scale = kr.asarray([2.0])
    inner = define(lambda x: x * (scale + 1))
    op = define(lambda x: inner(x)) if nested else inner

    def f(x, between):
        y = op(x)
        between()
        return y.sum()

    assert AROUND[around](lambda x: kr.grad(f)(x, lambda: None), kr.ones(1)).tolist() == [3]
    with pytest.raises(RuntimeError, match="needs its captured tensor"):
        AROUND[around](lambda x: kr.grad(f)(x, lambda: scale.add_(1)), kr.ones(1))


def test_nor_may_a_captured_array():
    scale = np.ones(1)
    y = define(lambda x: x * scale)(leaf(1))
    scale[0] = 2
    with pytest.raises(RuntimeError, match=r"captured tensor.*through an array"):
        y.backward()
