"""Random programs with views and writes have the same gradient, whichever modes are around them."""

import random

import numpy as np
import pytest
from python_bridge.tests.wrappers import Wrapper, map_tensors

import keyrail as kr

DERIVED = [
    lambda x, y: x[1:],
    lambda x, y: x[::-1],
    lambda x, y: x[..., ::2],
    lambda x, y: x[-1, ...],
    lambda x, y: x.T,
    lambda x, y: x[None],
    lambda x, y: x.diagonal(),
    lambda x, y: x.reshape(-1),
    lambda x, y: x.unfold(0, 2, 1),
    lambda x, y: kr.flip(x),
    lambda x, y: kr.unstack(x, axis=-1)[0],
    lambda x, y: x.transpose_(),
    lambda x, y: kr.broadcast_to(x, (2, *x.shape)),
    lambda x, y: x.contiguous(),
    lambda x, y: x + y.mean(),
    lambda x, y: kr.concat([x, x + 1]),
    lambda x, y: x[[0, 0]],
    lambda x, y: kr.cumulative_sum(x, axis=0),
    lambda x, y: kr.tanh(x) + 0,
    lambda x, y: kr.nn.softmax(x) + 0,
    lambda x, y: kr.nn.rms_norm(x + 1, x.shape[-1:]) + 0,
    lambda x, y: (x + 1) @ (x.mT + 2),
    lambda x, y: kr.sort(x + 0, axis=-1),
    lambda x, y: kr.where(x > 0.1234, x, y.sum()),
    lambda x, y: kr.pad(x, 1),
    lambda x, y: (x + 0).var(axis=0, keepdims=True),
]
WRITES = [
    lambda x, y: x.multiply_(y.mean()),
    lambda x, y: x.add_(y),
    lambda x, y: x.copy_(y),
    lambda x, y: x.sin_(),
    lambda x, y: x.fill_(0.25),
    lambda x, y: kr.subtract(y.sum(), x, out=x),
    lambda x, y: x.__setitem__(0, y.mean()),
    lambda x, y: x.__setitem__([0, 0], y.mean() * 2),
    lambda x, y: x.__setitem__(x > 0.1234, y.mean()),
    lambda x, y: x[1:].add_(x[:-1]),
]


def program(seed, example):
    """Keeps the steps that are valid on the example, so that an error later on is a fault."""
    rng, steps = random.Random(seed), []

    def start(x):
        cut = kr.ops.autograd.detach(kr.ones_like(x))  # The method would make a graph opaque.
        return [x * 1, kr.zeros_like(x), cut.T, kr.ones_like(x)[1:]]

    def take(alive, step, a, b):
        result = step(alive[a], alive[b])
        if step in DERIVED:
            alive.append(result)

    alive = start(example)
    while len(steps) < 10:
        step = rng.choice(rng.choice([DERIVED, WRITES]))
        a, b = rng.randrange(len(alive)), rng.randrange(len(alive))
        if alive[a].size > 0 and alive[b].size > 0:
            try:
                take(alive, step, a, b)
            except (ValueError, IndexError):
                continue
            steps.append((step, a, b))

    def run(x):
        alive = start(x)
        for step in steps:
            take(alive, *step)
        return sum(kr.sin(y * (i + 1) / 7 + x[0, 0, ...]).sum() for i, y in enumerate(alive))

    return run


class PassingMode(kr.DispatchMode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs)


class PassingTensor(kr.Tensor):
    @classmethod
    def __keyrail_dispatch__(cls, op, args, kwargs):
        result = super().__keyrail_dispatch__(op, args, kwargs)
        return result if op.mutates else map_tensors(lambda x: x.as_subclass(cls), result)


class Strided(Wrapper):
    def __new__(cls, inner):
        layout = inner.shape, inner.stride()
        self = kr.Tensor.make_wrapper(cls, *layout, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self


def under_a_mode(f):
    def run(x):
        with PassingMode():
            return f(x)

    return run


def under_autocast(f):
    return kr.autocast(kr.float16)(f)  # It leaves float64 alone.


def without_views(f):
    return kr.functionalize(f, "mutations_and_views")


def traced(f, mode, finish=lambda graph: graph, **options):
    return lambda x: finish(kr.make_graph(f, mode, **options)(x * 0.5))(x)


AROUND = {
    "mode": under_a_mode,
    "autocast": under_autocast,
    "functional": kr.functionalize,
    "no views": without_views,
    "fake graph": lambda f: traced(f, "fake"),
    "real graph": lambda f: traced(f, "real"),
    "symbolic graph": lambda f: traced(f, "symbolic"),
    "decomposed graph": lambda f: traced(f, "fake", decompose=True),
    "functional graph": lambda f: traced(kr.functionalize(f), "fake", kr.Graph.optimize),
    "symbolic functional graph": lambda f: traced(kr.functionalize(f), "symbolic"),
    "graph of a mode": lambda f: traced(without_views(under_a_mode(f)), "fake"),
}
TENSORS = {
    "plain": lambda x: x,
    "mtia": lambda x: x.to("mtia"),
    "subclass": lambda x: x.as_subclass(PassingTensor),
    "wrapper": Strided,
}


def case(seed):
    x, direction = (
        kr.asarray(a).copy() for a in np.random.default_rng(seed).normal(size=(2, 3, 4))
    )
    f = program(seed, x)
    gradient = kr.grad(f)(x)
    slope = (f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=1e-4, abs=1e-5)
    return f, x, gradient.numpy()


def check(found, expected):
    np.testing.assert_allclose(found.tolist(), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("kind", TENSORS)
@pytest.mark.parametrize("around", AROUND)
def test_modes_around_a_gradient_and_inside_it(around, kind):
    first = 100 * list(AROUND).index(around) + 10 * list(TENSORS).index(kind)
    for seed in range(first, first + 3):
        f, x, expected = case(seed)
        check(AROUND[around](kr.grad(f))(TENSORS[kind](x)), expected)
        from_outside = kr.grad(AROUND[around](f))
        if kind == "wrapper" and "graph" in around:
            with pytest.raises(NotImplementedError, match="through this graph"):
                from_outside(TENSORS[kind](x))
        elif around != "decomposed graph":  # Its primitives may save what a write then changes.
            check(from_outside(TENSORS[kind](x)), expected)
