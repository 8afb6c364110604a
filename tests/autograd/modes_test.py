"""Autograd above fake, functional and proxy modes."""

import numpy as np
import pytest

import keyrail as kr


def parameters():
    rng = kr.random.default_rng(0)
    return [rng.normal(size=shape).requires_grad_() for shape in [(5, 4), (5,), (3, 5)]]


def batch(size):
    return kr.sin(kr.arange(4.0 * size)).reshape(size, 4), kr.arange(size) % 3


def step(params, x, labels):
    hidden = kr.nn.layer_norm(kr.tanh(kr.nn.linear(x, *params[:2])), None, None)
    loss = kr.nn.cross_entropy(hidden @ params[2].T, labels)
    loss.backward()
    with kr.no_grad():
        for p in params:
            p -= 0.1 * p.grad
            p.grad = None
    return loss


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("captured", [False, True])
def test_a_training_step_is_one_functional_graph(remove, mode, captured):
    eager, traced = parameters(), parameters()
    given = () if captured else (traced,)
    f = (lambda x, labels: step(traced, x, labels)) if captured else step
    options = {"dynamic": {"x": 0, "labels": 0}} if mode == "symbolic" else {}
    graph = kr.make_graph(kr.functionalize(f, remove), mode, **options)(*given, *batch(6))
    assert [node.op.name for node in graph.nodes if node.op.mutates] == ["copy_"] * 3
    assert all(p.grad is None for p in traced)
    for size in (6, 9, 2) if mode == "symbolic" else (6, 6, 6):
        loss = graph(*given, *batch(size))
        assert loss.item() == pytest.approx(step(eager, *batch(size)).item())
    for p, expected in zip(traced, eager, strict=True):
        np.testing.assert_allclose(p.numpy(), expected.numpy())
        assert p.is_leaf and p.requires_grad


def test_a_replay_that_updates_no_parameter_can_be_differentiated():
    graph = kr.make_graph(lambda x: (x * x).sum())(kr.ones(2))
    assert kr.grad(graph)(kr.asarray([1.0, 2.0])).tolist() == [2, 4]


def test_fake_twins_keep_their_flags_and_real_tensors_their_gradients():
    x, plain = kr.ones(3).requires_grad_(), kr.ones(3)
    y = x * x
    x.grad = kr.ones(3)
    with kr.fake_mode() as mode:
        flags = [(t.requires_grad, t.is_leaf) for t in map(mode.from_tensor, (x, y, plain))]
        assert flags == [(True, True), (True, False), (False, True)]
        (x * y * plain.requires_grad_()).sum().backward()
        assert plain.grad.is_fake
    assert x.grad.tolist() == [1, 1, 1] and plain.grad is None and not plain.requires_grad
    y.sum().backward()
    assert x.grad.tolist() == [3, 3, 3]


def test_a_fake_that_has_left_its_mode_goes_backward():
    with kr.fake_mode():
        x = kr.ones((10**6, 10**6), device="cuda").requires_grad_()
    x[1:].mean().backward()
    assert (x.grad.is_fake, x.grad.shape, x.grad.device) == (True, x.shape, x.device)


def test_an_estimate_counts_the_backward_pass():
    def loss(w, x):
        return (x @ w).sum()

    args = kr.ones((64, 64)), kr.ones((64, 64))
    forward, both = (kr.estimate(f)(*args).flops for f in (loss, kr.grad(loss, (0, 1))))
    assert both == pytest.approx(3 * forward, rel=0.02)


def test_a_twin_follows_its_original_when_the_mode_is_entered_again():
    x, mode = kr.ones(2), kr.fake_mode()
    twin = mode.from_tensor(x)
    x.requires_grad_().grad = kr.ones(2)
    assert mode.from_tensor(x) is twin and twin.requires_grad and twin.grad is x.grad
    x.requires_grad_(False).grad = None
    assert mode.from_tensor(x) is twin and not twin.requires_grad and twin.grad is None


class Lenient(kr.DispatchMode):
    def dispatch(self, op, args, kwargs):
        if op == kr.ops.transpose:
            return args[0] * 1
        if op == kr.ops.multiply:
            return op(*[x.to("cpu") if isinstance(x, kr.Tensor) else x for x in args])
        return args[0] if op == kr.ops.slice and not args[1] else NotImplemented


def test_a_mode_may_answer_what_a_rule_rejects():
    x = kr.ones(2).requires_grad_()
    with Lenient():
        meaningless, mixed = kr.ops.transpose(x, [10**7, 5]), x * kr.full(2, 3.0, device="mtia")
        assert not x.detach().requires_grad and x.requires_grad
        mixed.sum().backward()
    assert x.grad.tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match="its shape rule rejects"):
        meaningless.sum().backward()
