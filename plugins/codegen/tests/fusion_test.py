"""Fused graphs: how many launches they take, and that they give the bits of eager calls."""

import numpy as np
import pytest

import keyrail as kr


def normal(*shape, dtype=np.float32):
    return kr.asarray(
        np.random.default_rng(shape).normal(0, 1, shape).astype(dtype), device="opencl"
    )


def count(name):
    return kr.device_stats("opencl")[name]


def rotary(x, cos, sin):
    x = x.transpose((1, 0, 2))
    return (x * cos + kr.concat([-x[..., 8:], x[..., :8]], axis=-1) * sin,)


def rotary_into_cache(cache, x, cos, sin):
    return (kr.concat([cache, *rotary(x, cos, sin)], axis=1),)


def residual_norm(x, y, weight):
    total = x + y
    wide = total.astype(kr.float32)
    scaled = wide / kr.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)
    return total, scaled.astype(x.dtype) * weight


def masked_softmax(scores, mask):
    return (kr.nn.softmax(kr.where(mask > 0, scores * 0.125, -1e9)) * 2,)


CASES = {
    rotary: lambda: (normal(5, 3, 16), normal(5, 16), normal(1, 5, 16)),
    residual_norm: lambda: [normal(*s, dtype=np.float16) for s in [(7, 577), (1, 7, 577), (577,)]],
    masked_softmax: lambda: (normal(2, 9, 33), normal(2, 9, 33)[::-1]),
}


def run_fused(function, *args):
    """Checks the results, and gives the number of launches."""
    graph = kr.make_graph(function)(*args)
    expected = function(*args)
    before = count("generated_launches")
    with kr.no_fallback():
        results = graph(*args)
    launches = count("generated_launches") - before
    for result, wanted in zip(results, expected, strict=True):
        assert result.numpy().tobytes() == wanted.numpy().tobytes()
    return launches


@pytest.mark.parametrize("function", CASES)
def test_one_launch(function):
    assert run_fused(function, *CASES[function]()) == 1


def test_a_split_sum_keeps_the_order_of_the_eager_one():
    x = normal(40_001, 12)
    assert run_fused(lambda x: (kr.sqrt((x * x).sum(0)),), x) == 2


def test_a_growing_length_and_other_numbers_compile_nothing():
    def step(length):
        args = normal(3, length, 16), normal(1, 3, 16), normal(1, 16), normal(16)
        assert run_fused(rotary_into_cache, *args) == 1
        assert run_fused(lambda x: (kr.nn.softmax(x * (1 / length)),), normal(3, 4 * length)) == 1

    step(2)
    before = count("kernels_compiled")
    for length in (3, 17, 100):
        step(length)
    assert count("kernels_compiled") == before


def test_a_shifted_value_is_not_written_over_its_source():
    def shifted(x):
        return (kr.roll(kr.sort(x) * 2, 1, axis=-1) + 1,)

    run_fused(shifted, normal(4, 1500))


def test_updates_in_place():
    def step(weight, moment, gradient):
        moment[...] = moment * 0.9 + gradient
        weight[...] = weight - moment * 0.1

    eager, fused = ([normal(3, 1001)[i].copy() for i in range(3)] for _ in range(2))
    step(*eager)
    graph = kr.make_graph(kr.functionalize(step))(*[x.copy() for x in fused])
    before = count("generated_launches")
    graph(*fused)
    assert count("generated_launches") - before == 1
    assert [x.tolist() for x in fused] == [x.tolist() for x in eager]
