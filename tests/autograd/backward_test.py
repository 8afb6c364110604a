"""Backward passes: their options, their errors, their memory, and operators from elsewhere."""

import copy
import pickle
import threading

import pytest

import keyrail as kr


def leaf(*numbers):
    return kr.asarray(numbers, dtype=kr.float64).requires_grad_()


def allocated():
    return kr.memory_stats("cpu")["allocated_bytes"]


def test_flags():
    x = leaf(1, 2)
    y = kr.exp(x)
    assert (x.requires_grad, x.is_leaf, x.grad_fn, x.grad) == (True, True, None, None)
    assert (y.requires_grad, y.is_leaf, y.grad_fn.name()) == (True, False, "exp")
    assert y.grad_fn == y.grad_fn and y.grad_fn.next_functions[0][0].name() == "leaf"
    assert repr(x) == "Tensor([1., 2.], requires_grad=True)"
    for constant in (y.detach(), y > 0, y.argmax(), y.astype(kr.int32), kr.zeros_like(y)):
        assert not constant.requires_grad and constant.is_leaf
    assert kr.shares_storage(y, y.detach())
    with kr.no_grad():
        assert not (x * 2).requires_grad
        with kr.enable_grad():
            assert (x * 2).requires_grad
    assert not kr.no_grad()(kr.exp)(x).requires_grad
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert twin.is_leaf and twin.requires_grad and twin.tolist() == [1, 2]
    x.requires_grad = False
    assert not (x * 2).requires_grad


def test_each_leaf_adds_to_a_gradient_of_its_own():
    a, b, start = leaf(1, 2), leaf(3, 4), kr.ones(2)
    for _ in range(2):
        (a + b).backward(start)
    a.grad *= 0
    assert (a.grad.tolist(), b.grad.tolist(), start.tolist()) == ([0, 0], [2, 2], [1, 1])
    a.grad = None
    (a * b).sum().backward(inputs=a)
    assert (a.grad.tolist(), b.grad.tolist()) == ([3, 4], [2, 2])


def test_several_outputs_and_unused_inputs():
    a, b = leaf(2), leaf(3)
    assert kr.autograd.grad([a * a, a * 5], [a], [None, kr.asarray([10.0])])[0].tolist() == [54]
    assert kr.autograd.grad(a * a, [a, b], allow_unused=True)[1] is None
    assert kr.autograd.grad(a * a, [a, b], materialize_grads=True)[1].tolist() == [0]


def test_create_graph():
    x = leaf(2)
    (first,) = kr.autograd.grad(x**4, x, create_graph=True)
    (second,) = kr.autograd.grad(first, x, create_graph=True)
    second.backward()
    assert (first.item(), second.item(), x.grad.item()) == (32, 48, 48)


def twice(y):
    y.backward()
    y.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kr.ones(1).backward(), RuntimeError, "does not require a gradient"),
        (lambda: leaf(1, 2).backward(), RuntimeError, "only a scalar"),
        (lambda: leaf(1, 2).backward(kr.ones(3)), RuntimeError, r"shape \(2,\).*shape \(3,\)"),
        (lambda: twice(kr.exp(leaf(1))), RuntimeError, "exp saved.*retain_graph"),
        (lambda: kr.arange(3).requires_grad_(), TypeError, "int64"),
        (lambda: kr.asarray(1j).requires_grad_(), NotImplementedError, "complex128"),
        (lambda: (leaf(1) * 1j).real.backward(), NotImplementedError, "complex gradients"),
        (lambda: (leaf(1) * 2).requires_grad_(False), RuntimeError, "use detach"),
        (lambda: setattr(leaf(1), "grad", kr.ones(2)), RuntimeError, r"float64\[2\]"),
        (lambda: kr.autograd.grad(leaf(1), leaf(2)), RuntimeError, "allow_unused"),
        (lambda: kr.autograd.grad(leaf(1), []), ValueError, "no inputs"),
        (lambda: kr.grad(kr.sin)(kr.ones(2)), TypeError, "scalar"),
        (lambda: kr.grad(kr.sin)(1), TypeError, "int64"),
        (lambda: kr.grad(kr.sin, 1)(1.0), TypeError, "argnums"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_function_transforms():
    def f(params, x):
        return params["w"] * x**2 + params["b"][0], {"x": x * 1}

    (value, aux), found = kr.value_and_grad(f, (0, 1), True)({"w": 2.0, "b": [1.0, 9.0]}, 3.0)
    assert (value.item(), found[0]["w"].item(), found[1].item()) == (19, 9, 12)
    assert [each.item() for each in found[0]["b"]] == [1, 0]
    assert not (value.requires_grad or aux["x"].requires_grad or found[1].requires_grad)
    assert kr.grad(kr.grad(kr.grad(lambda x: x**4)))(2.0).item() == 48
    assert kr.grad(lambda x: x * kr.grad(lambda y: x * y * y)(x))(3.0).item() == 54
    with kr.no_grad():
        assert kr.grad(kr.square)(3.0).item() == 6
    w = leaf(3)
    kr.grad(lambda x: (w * w * x).sum())(1.0).backward()
    assert w.grad.tolist() == [6]


def test_a_million_operators():
    before = allocated()
    x = y = leaf(1)
    factor = kr.ones(1)
    for _ in range(500_000):
        y = kr.abs(y) * factor
    y.backward()
    assert x.grad.tolist() == [1]
    del x, y, factor
    assert allocated() == before


def test_saved_tensors_are_freed_as_the_pass_goes():
    levels, y = [], kr.zeros(10_000).requires_grad_()
    for _ in range(20):
        y = kr.tanh(y)
        y.register_hook(lambda g: levels.append(allocated()))
    y.sum().backward()
    assert all(levels[i] - levels[i + 1] >= y.nbytes for i in range(2, 19))


def overwrites_what_it_saved(x):
    y = x * 1
    y += y * y


def fills_a_buffer_from_itself(x):
    buffer = kr.ones(4)
    buffer[:2] = buffer[2:] * x
    buffer[2:] = kr.sin(buffer[:2])
    buffer[1:].exp_()


def writes_beside_a_leaf(x):
    buffer = kr.ones(4)
    w = buffer[:2].detach().requires_grad_()
    buffer[2:] = kr.sin(w * w)


def writes_through_a_hidden_view(x):
    y = kr.exp(x)
    with kr.no_grad():
        view = y[:]
    view.copy_(y * y)


def fills_buffers_from_each_other(x):
    a, b = kr.ones(4), kr.ones(4)
    u, v = (buffer[:2].detach().requires_grad_() for buffer in (a, b))
    product = u * v
    a[2:] = product
    b[2:] = product * a[2:]


@pytest.mark.parametrize(
    "f",
    [
        *(kr.exp, overwrites_what_it_saved, fills_a_buffer_from_itself, writes_beside_a_leaf),
        *(writes_through_a_hidden_view, fills_buffers_from_each_other),
    ],
)
def test_a_history_that_is_never_used_is_freed(f):
    before = allocated()
    f(leaf(1, 2))
    assert allocated() == before


def test_threads_share_a_leaf_and_not_no_grad():
    w = kr.ones(50_000).requires_grad_()

    def work():
        for _ in range(20):
            (w[::-1] * 2).sum().backward()

    with kr.no_grad():
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert kr.all(w.grad == 160)


def define(schema, cpu=None, composite=None, derivative=None):
    op = kr.library.define(f"autograd_test::{schema}")
    roles = {"cpu": cpu, "composite": composite, "derivative": derivative}
    if not op.mutates:
        roles["shape"] = lambda x, *rest: kr.empty_like(x[0] if type(x) is list else x)
    for role, function in roles.items():
        if function is not None:
            kr.library.impl(op, role, function)
    return op


def test_a_strangers_derivative():
    op = define("cube(Tensor x) -> Tensor", cpu=lambda x: x**3)
    with pytest.raises(NotImplementedError, match="autograd_test::cube: it has no derivative"):
        op(leaf(2)).backward()
    handle = kr.library.impl(op, "derivative", lambda grad, result, x: 3 * grad * result / x)
    assert kr.grad(kr.grad(op))(2.0).item() == pytest.approx(12)
    handle.remove()
    for bad in (kr.ones(3), kr.ones(2, dtype=kr.int8)):
        handle = kr.library.impl(op, "derivative", lambda *args, bad=bad: bad)
        with pytest.raises((TypeError, ValueError), match="derivative of autograd_test::cube gave"):
            op(leaf(1, 2)).sum().backward()
        handle.remove()


def test_a_strangers_list():
    op = define(
        "product(Tensor[] xs) -> Tensor",
        cpu=lambda xs: xs[0] * xs[1],
        derivative=lambda grad, result, xs: ([grad * xs[1], grad * xs[0]],),
    )
    found = kr.grad(lambda xs: op(xs))([2.0, 3.0])
    assert [each.item() for each in found] == [3, 2]


def test_a_strangers_decomposition():
    op = define("blend(Tensor x, Tensor y) -> Tensor", composite=lambda x, y: x * x * y)
    assert op(leaf(2), leaf(3)).grad_fn.op == op
    assert kr.grad(kr.grad(lambda x: op(x, x)))(2.0).item() == 12


def test_a_strangers_write():
    def scale(x, by):
        x *= by

    op = define("scale_(Tensor(a!) x, Tensor by) -> ()", composite=scale)
    x, by = leaf(1, 2), leaf(5)
    y = x * 1
    op(y[1:], by)
    y.sum().backward()
    assert (x.grad.tolist(), by.grad.tolist()) == ([1, 5], [2])


def test_a_built_in_formula_is_a_service():
    op, x = kr.ops.multiply, kr.asarray([2.0, 3.0])
    found = op.attribute("derivative")(op, [x, 4], [x * 4], [kr.ones(2)], [True, False])
    assert found[0].tolist() == [4, 4] and found[1] is None
