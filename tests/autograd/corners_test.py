"""Gradients where a plain formula would give none, or a wrong one."""

import numpy as np
import pytest

import keyrail as kr


def cofactors(matrix):
    def minor(i, j):
        return np.delete(np.delete(matrix, i, 0), j, 1)

    size = range(len(matrix))
    return [[(-1) ** (i + j) * np.linalg.det(minor(i, j)) for j in size] for i in size]


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_the_gradient_of_a_singular_determinant_is_its_cofactors(device):
    batch = [[[1, 2, 3], [2, 4, 6], [0, 5, 1]], np.ones((3, 3)), [[0, 2, 1], [3, 1, 1], [1, 0, 4]]]
    batch = np.array(batch, float)
    found = kr.grad(lambda x: kr.linalg.det(x).sum())(kr.asarray(batch, device=device))
    np.testing.assert_allclose(found.numpy(), list(map(cofactors, batch)), atol=1e-12)
    assert kr.grad(kr.linalg.det)(kr.zeros((1, 1))).tolist() == [[1]]


@pytest.mark.parametrize("order", [2, 3, 0.5])
def test_the_gradient_of_a_norm_is_zero_at_zero(order):
    total = kr.grad(lambda x: kr.linalg.vector_norm(x, axis=1, ord=order).sum())
    np.testing.assert_allclose(total(kr.asarray([[0.0, 0], [0, -2]])).numpy(), [[0, 0], [0, -1]])


def test_a_norm_curves_where_one_element_is_zero():
    curvature = kr.grad(lambda x: kr.grad(kr.linalg.vector_norm)(x)[0])
    assert curvature(kr.asarray([0.0, -2])).tolist() == [0.5, 0]


def test_padding_passes_a_gradient_to_its_values():
    def total(values):
        return kr.pad(kr.ones(2), (1, 3), constant_values=values).sum()

    assert kr.grad(total)(2.0).item() == 4
    assert kr.grad(total)(kr.ones(2)).tolist() == [1, 3]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: kr.arange(x, 5),
        lambda x: kr.full_like(kr.ones(2), x),
        lambda x: kr.nn.scaled_dot_product_attention(*[kr.ones((1, 2, 2))] * 3, scale=x),
    ],
)
def test_a_tensor_that_requires_a_gradient_is_not_taken_for_a_number(f):
    x = kr.asarray(2.0).requires_grad_()
    with pytest.raises(TypeError, match="no gradient could reach"):
        f(x)
    with kr.no_grad():
        assert f(x).tolist() == f(2.0).tolist()


def test_a_random_composite_is_not_run_again_for_its_gradient():
    rng = kr.random.default_rng(0)
    op = kr.library.define("corners::noisy(Tensor x) -> Tensor", tags="random")
    kr.library.impl(op, "shape", lambda x: x)
    kr.library.impl(op, "composite", lambda x: x * rng.random(size=x.shape))
    with pytest.raises(NotImplementedError, match="give it a derivative"):
        kr.grad(op)(1.0)


def test_a_derivative_may_give_a_list_for_a_first_argument_that_is_one():
    op = kr.library.define("corners::product(Tensor[] xs) -> Tensor")
    kr.library.impl(op, "composite", lambda xs: xs[0] * xs[1])
    kr.library.impl(op, "derivative", lambda grad, y, xs: [grad * xs[1], grad * xs[0]])
    assert [x.item() for x in kr.grad(op)([2.0, 3.0])] == [3, 2]


def test_no_grad_decorates_generators_and_needs_no_brackets():
    @kr.no_grad
    def settings():
        try:
            sent = yield kr.is_grad_enabled()
            yield sent, kr.is_grad_enabled()
        except KeyError:
            yield "caught", kr.is_grad_enabled()

    running = settings()
    assert next(running) is False and kr.is_grad_enabled()
    assert running.send(1) == (1, False)
    assert running.throw(KeyError()) == ("caught", False)
    assert list(running) == [] and kr.is_grad_enabled()
