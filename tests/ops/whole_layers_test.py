"""Functions that are one operator to a device or a graph, and its parts to autograd."""

import numpy as np
import pytest

import keyrail as kr
from keyrail.library import impl

attend = kr.nn.scaled_dot_product_attention


def batch_norm(x):
    mean, variance = (kr.ones(2, dtype=x.dtype, device=x.device) for _ in range(2))
    return kr.nn.batch_norm(x, mean, variance, training=True)


def attend_in_groups(x):
    return attend(x, x[:2], x[2:], enable_gqa=True)


CALLS = {
    "einsum": lambda x: kr.einsum("bij,bkj->kbi", x, x),
    "pad": lambda x: kr.pad(x, (1, 2), constant_values=3),
    "batch_norm_training": batch_norm,
    "dropout_attention": lambda x: attend(x, x, x, None, 0.5, generator=kr.random.default_rng(1)),
}


def data(device="cpu"):
    return kr.random.default_rng(0).standard_normal((4, 2, 3), kr.float32, device=device)


class Names(kr.DispatchMode):
    def __init__(self):
        self.seen = []

    def dispatch(self, op, args, kwargs):
        self.seen.append(op.name)
        return NotImplemented


def calls_of(f, *args):
    with Names() as names:
        f(*args)
    return names.seen


def cubes(f):
    return lambda x: (f(x) ** 3).sum()


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_has_the_whole_call(name):
    graph = kr.make_graph(CALLS[name])
    assert name in [node.op.name for node in graph(data()).nodes]


@pytest.mark.parametrize("name", CALLS)
def test_a_device_takes_the_whole_call_and_gives_the_same_gradient(name):
    op, f, taken = kr.ops[name], cubes(CALLS[name]), []

    def kernel(*args, **kwargs):
        taken.append(name)
        results = kr.ops.ops.decompose(op, [*args, *kwargs.values()])
        return results[0] if len(results) == 1 else tuple(results)

    with impl(op, "mtia", kernel):
        gradient = kr.grad(f)(data("mtia"))
    assert taken == [name]
    np.testing.assert_allclose(gradient.numpy(), kr.grad(f)(data()).numpy(), 1e-4, 1e-4)


def test_a_backward_pass_does_not_repeat_the_forward_one():
    assert calls_of(kr.grad(cubes(CALLS["einsum"])), data()).count("matmul") == 3
    assert calls_of(kr.grad(cubes(CALLS["dropout_attention"])), data()).count("softmax") == 1
    assert calls_of(kr.grad(cubes(batch_norm)), data()).count("batch_norm_training") == 1
    seen = calls_of(kr.grad(cubes(attend_in_groups)), data())
    assert seen.count("scaled_dot_product_attention") == 1


def test_what_was_padded_may_be_overwritten():
    x = data().requires_grad_()
    y = x * 2
    padded = kr.pad(y, 1)
    y.add_(1)
    padded.sum().backward()
    assert (x.grad == 2).all()


def test_a_kernel_that_knows_no_groups_gets_views():
    x, keys = data(), []

    def kernel(query, key, value, attn_mask, is_causal, *, scale):
        keys.append((query.shape, key.shape, kr.shares_storage(key, x)))
        return query * 2

    with impl(kr.ops.scaled_dot_product_attention, "cpu", kernel):
        assert attend_in_groups(x).tolist() == (x * 2).tolist()
    assert keys == [((2, 2, 2, 3), (2, 1, 2, 3), True)]


def test_einsum_with_no_matrix_product_may_be_a_view_and_is_not_narrowed():
    x = data()
    assert kr.shares_storage(kr.einsum("ijk->kj...i", x), x)
    with kr.autocast():
        assert kr.einsum("i,j", x[0, 0], x[0, 1]).dtype == kr.float32
        assert kr.einsum("i,i", x[0, 0], x[0, 1]).dtype == kr.bfloat16


@pytest.mark.parametrize("name", CALLS)
def test_a_traced_gradient_suits_other_sizes(name):
    f = kr.grad(cubes(CALLS[name]))
    graph = kr.make_graph(f, "symbolic")(kr.ones((4, 2, 5), dtype=kr.float32))
    np.testing.assert_allclose(graph(data()).numpy(), f(data()).numpy(), 1e-5, 1e-5)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_graph_gives_eagers_result_and_layout(name, device, mode):
    def f(x):
        y = CALLS[name](x[1:])
        return y, kr.tanh(y[1:]).sum(0)

    rng = kr.random.default_rng(0)
    graph = kr.make_graph(f, mode)(rng.standard_normal((5, 2, 600), kr.float32, device=device))
    for width, start in [(600, 0), (600, 1), (7, 2)] if mode == "symbolic" else [(600, 0)] * 2:
        x = rng.standard_normal((start + 5, 2, width), kr.float32, device=device)[start:]
        for found, expected in zip(graph(x), f(x), strict=True):
            assert (found.tolist(), found.strides) == (expected.tolist(), expected.strides)


def test_the_steps_of_a_whole_call_fuse_until_it_gets_a_kernel():
    x, taken = kr.random.default_rng(0).standard_normal((8, 2, 600), kr.float32), []
    op = kr.ops.batch_norm_training
    graph = kr.make_graph(lambda x: kr.nn.relu(op(x)[0]))(x)

    def parts():
        return [[node.op.name for node in part.nodes] for part in graph.parts(x)]

    def kernel(*args):
        taken.append(op)
        return tuple(kr.ops.ops.decompose(op, list(args)))

    assert parts()[-1] == [op.name, "relu"]
    expected = graph(x).tolist()
    with impl(op, "cpu", kernel):
        assert graph(x).tolist() == expected
        assert parts() == [["relu"]]
    assert taken == [op]


def test_autocast_narrows_both_products_of_attention_with_dropout():
    with kr.autocast():
        graph = kr.make_graph(CALLS["dropout_attention"], decompose=True)(data())
    products = [node for node in graph.nodes if node.op.name == "matmul"]
    assert [node.results[0].dtype for node in products] == [kr.bfloat16] * 2
    assert graph(data()).dtype == kr.bfloat16
