"""Gradients through views, writes to them and writes to their bases."""

import random

import numpy as np
import pytest

import keyrail as kr

VIEWS = [
    lambda x: x[1:],
    lambda x: x[::-1],
    lambda x: x[..., ::2],
    lambda x: x[0, ...],
    lambda x: x.T,
    lambda x: x[None],
    lambda x: x.diagonal(),
    lambda x: x.reshape(-1),
    lambda x: x.unfold(0, 2, 1),
    lambda x: x.as_strided((2, 2), (1, 3), 1),
    lambda x: kr.broadcast_to(x, (2, *x.shape)),
    lambda x: x.transpose_(),
    lambda x: x.unsqueeze_(0),
    lambda x: x * 0.5,
    lambda x: x.T + 1,
]
WRITES = [
    lambda x, y: x.multiply_(y.mean()),
    lambda x, y: x.add_(y),
    lambda x, y: x.copy_(y),
    lambda x, y: x.sin_(),
    lambda x, y: x.fill_(0.25),
    lambda x, y: x.fill_(y.sum()),
    lambda x, y: kr.subtract(y.sum(), x, out=x),
    lambda x, y: kr.less(y.sum(), 1e9, out=x),
    lambda x, y: x.__setitem__([0, 0], y.mean() * 2),
    lambda x, y: x.__setitem__(kr.zeros(x.shape) == 0, y.mean()),
]


def program(seed):
    def run(x):
        rng = random.Random(seed)
        # Tensors with a history, with none, with one that was cut, and with only a view to show.
        alive = [x * 1, kr.zeros((3, 4)), kr.ones((4, 3)).detach(), kr.ones(20)[4:16]]
        for _ in range(14):
            a, b, view, write = map(rng.choice, (alive, alive, VIEWS, WRITES))
            try:
                if rng.random() < 0.5:
                    alive.append(view(a))
                elif b.size > 0:
                    # A later write may change b, so a product has to save something else.
                    write(a, b if write in WRITES[1:3] else b + x[0, 0])
            except (ValueError, IndexError):
                pass
        return sum((kr.cos(kr.arange(y.size)).reshape(y.shape) * y * y).sum() for y in alive)

    return run


@pytest.mark.parametrize("seed", range(200))
def test_random_programs_match_finite_differences(seed):
    f = program(seed)
    x, v = kr.asarray(np.random.default_rng(seed).normal(size=(2, 3, 4)))
    x, v = x.copy(), v.copy()
    gradient = kr.grad(f)
    found = gradient(x)
    expected = (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6
    assert (found * v).sum().item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
    if seed % 4 == 0:
        second = kr.grad(lambda x: (gradient(x) * v).sum())(x)
        expected = (gradient(x + 1e-6 * v) - gradient(x - 1e-6 * v)) / 2e-6
        np.testing.assert_allclose(second.numpy(), expected.numpy(), 1e-4, 1e-4)
    if seed % 4 == 1:
        graph = kr.make_graph(kr.functionalize(gradient))(v)
        np.testing.assert_allclose(graph(x).numpy(), found.numpy(), 1e-9, 1e-9)


def leaf(*numbers):
    return kr.asarray(numbers, dtype=kr.float64).requires_grad_()


def test_a_write_through_a_view_reaches_a_base_that_had_no_history():
    x, base = leaf(1, 2), kr.zeros(4)
    other, cut = base[2:], base.detach()
    base[1:3] = x * 3
    assert base.requires_grad and not base.is_leaf and not cut.requires_grad
    (base.sum() + other.sum()).backward()
    assert x.grad.tolist() == [3, 6]


def test_a_refused_write_leaves_no_mark():
    x, base = leaf(1), kr.zeros(4)
    repeated = kr.broadcast_to(base[:2], (2, 2))  # As many elements as the storage has.
    with pytest.raises(ValueError, match="read-only"):
        repeated.add_(x)
    assert not base.requires_grad
    base += x
    (base.sum() + repeated.sum()).backward()
    assert x.grad.tolist() == [8]


def test_the_history_of_such_a_base_outlives_functionalize():
    def fill(x):
        base = kr.zeros(4)
        base[1:3] = x * 3
        return base

    x = leaf(1, 2)
    kr.functionalize(fill)(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: x[1:].fill_(0), lambda x: x.unsqueeze_(0)]
)
def test_a_leaf_changes_only_under_no_grad(write):
    x = leaf(1, 2)
    with pytest.raises(RuntimeError, match="a leaf that requires a gradient"):
        write(x)
    assert x.tolist() == [1, 2]
    with kr.no_grad():
        write(x)
    assert x.tolist() != [1, 2] and x.is_leaf and x.requires_grad


def test_a_storage_cannot_be_swapped_or_resized_under_a_history():
    for change in (lambda y: y.resize_(5), lambda y: y.set_(kr.ones(2)), kr.ones(2).set_):
        with pytest.raises(RuntimeError, match="requires a gradient"):
            change(leaf(1, 2) * 1)


@pytest.mark.parametrize("wrap", [lambda f: f, kr.functionalize, kr.make_graph])
@pytest.mark.parametrize("write", [lambda y: y.add_(1), lambda y: y.detach()[:1].fill_(0)])
def test_using_a_saved_tensor_that_was_overwritten_names_the_operator(wrap, write):
    def f(x):
        y = kr.exp(x)
        write(y)
        y.sum().backward()

    with pytest.raises(RuntimeError, match=r"gradient of exp needs its result, float64\[2\]"):
        wrap(f)(leaf(1, 2))


def test_only_what_is_needed_is_saved():
    x = leaf(1, 2)
    y = x * 1
    z = y * kr.ones(2) + y
    y += 1
    z.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_layout_that_changed_unrecorded_is_an_error():
    y = kr.ones((2, 3)).requires_grad_() * 2
    with kr.no_grad():
        y.transpose_()
    with pytest.raises(RuntimeError, match="under no_grad"):
        y.sum().backward()


def test_a_view_under_no_grad_is_cut_off_from_such_a_base():
    x, base = leaf(1, 2), kr.zeros(4)
    base[1:3] = x * 3
    with kr.no_grad():
        target, of_detached = base[1:3], base.detach()[1:3]
    assert not target.requires_grad and not of_detached.requires_grad
    (base[1:3] * target).sum().backward()
    assert x.grad.tolist() == [9, 18]


@pytest.mark.parametrize("start", [lambda z: z, kr.Tensor.detach, lambda z: z + leaf(0, 0)])
def test_a_write_as_another_dtype_loses_no_gradient_in_silence(start):
    x, z = leaf(1, 2), start(kr.zeros(2, dtype=kr.complex128))
    z.real[...] = x
    with pytest.raises(NotImplementedError, match="complex"):
        kr.autograd.grad(abs(z).sum() + x.sum(), [x])
    y = x * 1
    y.view(kr.float32).fill_(0)
    with pytest.raises(NotImplementedError, match="both float64 and float32"):
        y.sum().backward()


def test_a_recorded_write_through_a_view_under_no_grad_loses_no_gradient():
    x, z, buffer = leaf(1, 2), leaf(5), kr.zeros(2)
    buffer[:] = x
    result, viewed = x * 2, x * 2
    earlier = viewed[:]
    with kr.no_grad():
        hidden = [y[:1] for y in (buffer, result, viewed)]
    with pytest.raises(RuntimeError, match="taken under no_grad"):
        hidden[0].copy_(z)
    hidden[1].copy_(z)
    hidden[2].copy_(z)
    for y in (result, viewed, earlier):
        with pytest.raises(RuntimeError, match="taken under no_grad"):
            y.sum().backward()
