"""A graph copies where a size of 1 gives eager a view, unless the difference could show."""

import itertools
import random

import numpy as np
import pytest

import keyrail as kr

WRAPPERS = {
    "plain": lambda f: f,
    "functional": kr.functionalize,
    "no views": lambda f: kr.functionalize(f, remove="mutations_and_views"),
}
MERGES = {
    "reshape": lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1),
    "flatten": lambda x: x.swapaxes(0, 1).reshape(-1),
    "contiguous": lambda x: x.swapaxes(0, 1).contiguous(),
    "take": lambda x: kr.take(x.swapaxes(0, 1), kr.arange(3)),
}


def seq(*shape):
    return kr.arange(1.0, kr.zeros(shape).size + 1).reshape(shape)


def trace(f, *args, dynamic=None):
    return kr.make_graph(f, "symbolic", dynamic=dynamic, min_size=1)(*args)


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("merge", MERGES)
def test_a_copy_that_is_only_read_serves_a_length_of_one(merge, wrap):
    def f(x, total):
        y = x + 1
        y *= 2
        total += MERGES[merge](y).sum()
        return MERGES[merge](x) * 3

    graph = trace(WRAPPERS[wrap](f), seq(3, 5, 2), seq(), dynamic={"x": 1})
    for length in 1, 2, 7:
        ours, eager = seq(), seq()
        assert graph(seq(3, length, 2), ours).tolist() == f(seq(3, length, 2), eager).tolist()
        assert ours.item() == eager.item()


def test_a_batch_and_a_length_may_both_be_one():
    def f(x):
        return (x * 2).swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)

    graph = trace(f, seq(2, 3, 5, 4), dynamic={"x": [0, 2]})
    for batch, length in itertools.product([1, 3], repeat=2):
        x = seq(batch, 3, length, 4)
        assert graph(x).tolist() == f(x).tolist()


def returns_both(x, merge):
    y = x * 2
    return y, merge(y)


def returns_two_copies(x, merge):
    y = x * 2
    return merge(y), merge(y)


def writes_the_original(x, merge):
    y = x * 2
    merged = merge(y)
    y[0] = 0
    return merged + 1


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("merge", ["reshape", "contiguous"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, merge: merge(x),
        lambda x, merge: merge(x)[0].add_(1).sum(),
        lambda x, merge: x * kr.shares_storage(x, merge(x)),
        lambda x, merge: x * merge(x).readonly,
        lambda x, merge: x * merge(x[1:]).storage_offset(),
        lambda x, merge: merge(x[1:]).as_strided((2,), (1,), 0) + 1,
        returns_both,
        returns_two_copies,
        writes_the_original,
    ],
)
def test_a_difference_that_could_show_is_guarded(f, merge, wrap):
    graph = trace(WRAPPERS[wrap](lambda x: f(x, MERGES[merge])), seq(3, 5, 2), dynamic={"x": 1})
    with pytest.raises(kr.GuardError):
        graph(seq(3, 1, 2))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_write_through_another_import_of_the_same_memory(wrap):
    def f(x, alias):
        merged = MERGES["reshape"](x)
        alias += 1
        return merged * 2

    def arguments(length):
        memory = np.zeros(30)
        return kr.asarray(memory[: 6 * length].reshape(3, length, 2)), kr.asarray(memory[:6])

    graph = trace(WRAPPERS[wrap](f), *arguments(5), dynamic={"x": 1})
    with pytest.raises(kr.GuardError):
        graph(*arguments(1))


@pytest.mark.parametrize("marked", [0, 1])
def test_requiring_a_gradient_of_what_may_be_one_tensor(marked):
    def f(x):
        turned = (x * 1).T
        pair = turned, turned.contiguous()
        pair[marked].requires_grad_()
        (pair[0] * pair[1]).sum().backward()
        return pair[marked].grad * 1

    graph = trace(f, seq(3, 5), dynamic={"x": 1})
    assert graph(seq(3, 2)).tolist() == f(seq(3, 2)).tolist()
    with pytest.raises(kr.GuardError):
        graph(seq(3, 1))


def random_program(seed):
    def f(x):
        rng, values = random.Random(seed), [x]
        for _ in range(6):
            y = rng.choice(values[-2:])
            step = rng.choice(
                [
                    lambda y: y.swapaxes(0, -1),
                    lambda y: y.swapaxes(0, -1).reshape(-1),
                    lambda y: y.swapaxes(0, min(1, y.ndim - 1)).reshape(-1, y.shape[-1]),
                    lambda y: y.swapaxes(0, -1).contiguous(),
                    lambda y: y[..., :2],
                    lambda y: y * 2,
                    lambda y: y + 1,
                    lambda y: y.add_(1),
                ]
            )
            values.append(step(y))
        return values[-1], rng.choice(values) * 1, rng.choice(values[2:])

    return f


def outcome(f, shape):
    x = seq(*shape)
    tensors = [x, *f(x)]
    sharing = [kr.shares_storage(a, b) for a, b in itertools.combinations(tensors, 2)]
    return [y.tolist() for y in tensors], sharing


@pytest.mark.parametrize("wrap", ["plain", "functional"])
def test_random_programs_give_eagers_values_and_sharing_or_fail_a_guard(wrap):
    served = 0
    for seed in range(150):
        f = random_program(seed)
        graph = trace(WRAPPERS[wrap](f), seq(3, 5, 4))
        for shape in [(3, 1, 4), (1, 5, 4), (1, 1, 4), (3, 5, 1), (2, 3, 6)]:
            try:
                found = outcome(graph, shape)
            except kr.GuardError:
                continue
            assert found == outcome(f, shape), (seed, shape)
            served += 1 in shape
    assert served > 20
