"""Edge cases in which kernels, decompositions and the fallback have to give one answer."""

import itertools
from math import inf, isnan, nan

import numpy as np
import pytest

import keyrail as kr

DEVICES = ["cpu", "mtia", "acme"]
INTEGERS = [kr.int8, kr.int16, kr.int32, kr.int64, kr.uint8, kr.uint16, kr.uint32, kr.uint64]
FLOATS = [kr.float16, kr.bfloat16, kr.float32, kr.float64]
SPECIAL = [0.0, -0.0, 0.5, -1.0, 2.5, 3e38, -1e-30, inf, -inf, nan]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", FLOATS)
def test_a_float_is_cast_to_the_nearest_integer_that_fits(device, source):
    moderate = [0.9, -0.9, -1.0, 127.5, 128.0, -129.0, 255.5, 256.0, 4e4, -4e4, 7e4]
    large = [sign * 2.0**bits for bits in (31, 32, 63, 64, 100) for sign in (1, -1)]
    for numbers, dtype in itertools.product([moderate, [*large, inf, -inf, nan]], INTEGERS):
        x = kr.asarray(numbers * 20, source, device=device)  # Long enough for the vector loops.
        limits = kr.iinfo(dtype)
        expected = [0 if isnan(n) else int(min(max(n, limits.min), limits.max)) for n in x.tolist()]
        assert x.astype(dtype).tolist() == expected
        assert x[::-3].astype(dtype).tolist() == expected[::-3]
        assert kr.empty(x.shape, dtype, device=device).copy_(x).tolist() == expected


def pointwise_operators():
    return [
        op
        for op in kr.ops
        if op.plugin == "ops" and "pointwise" in op.tags and "." not in op.name and not op.mutates
    ]


@pytest.mark.parametrize("dtype", [kr.float32, kr.complex64])
@pytest.mark.parametrize("op", pointwise_operators(), ids=lambda op: op.name)
def test_special_values_are_the_cpus(op, dtype):
    pairs = kr.asarray(list(itertools.product(SPECIAL, SPECIAL)), kr.float32)
    args = list(pairs.T) if dtype == kr.float32 else [pairs.view(dtype)[:, 0]] * 2
    args = args[: op.schema.count("Operand x") or 1]
    args = [args[0].real > 0, *args] if op.name == "where" else args
    try:
        expected = op(*args).numpy()
    except TypeError:
        with pytest.raises(TypeError):
            op(*(x.to("mtia") for x in args))
        return
    decomposed = kr.make_graph(op, decompose=True)(*args)
    for got in [decomposed(*args), *(op(*(x.to(each) for x in args)) for each in DEVICES[1:])]:
        parts = [kr.stack([y.real, y.imag]).numpy() for y in (got, kr.asarray(expected))]
        np.testing.assert_allclose(*parts, rtol=1e-5, atol=1e-7)


def constant_rows(dtype, device):
    levels = kr.asarray([[123456.7], [-0.1], [3e20]], dtype)
    return kr.broadcast_to(levels, (3, 100)).copy().to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [kr.float32, kr.float64])
def test_equal_elements_have_no_spread(device, dtype):
    x = constant_rows(dtype, device)
    weight = kr.ones(100, dtype, device=device)
    results = [
        kr.nn.layer_norm(x),
        kr.var(x, axis=1),
        kr.std(x.T.copy(), axis=0),
        kr.nn.batch_norm(x.T, None, None, training=True),
        kr.grad(lambda weight: kr.nn.layer_norm(x, weight).sum())(weight),
    ]
    assert [abs(y).max().item() for y in results] == [0] * len(results)


@pytest.mark.parametrize("device", DEVICES)
def test_a_small_spread_about_a_large_mean(device):
    exact = 123456.5 + np.random.default_rng(0).integers(0, 3, (4, 1000)) / 128
    x = kr.asarray(exact, kr.float32, device=device)
    variance = exact.var(1, keepdims=True)
    normal = (exact - exact.mean(1, keepdims=True)) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(kr.nn.layer_norm(x).numpy(), normal, atol=1e-5)
    np.testing.assert_allclose(kr.var(x, axis=1).numpy(), variance[:, 0], rtol=1e-5)


WAYS = {
    "eager": lambda f, *args: f(*args),
    "functional": lambda f, *args: kr.functionalize(f)(*args),
    "decomposed": lambda f, *args: kr.make_graph(f, decompose=True)(*args)(*args),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "cumsum", "cumprod"])
def test_a_wider_out_is_accumulated_in(device, way, name):
    for numbers in (np.array([6e4, 6e4, -6e4, 6e4, 7], np.float16), np.array([2**62] * 4 + [0])):
        expected = getattr(np, name)(numbers.astype(np.float64))
        x, out = kr.asarray(numbers, device=device), kr.zeros(expected.shape, device=device)
        WAYS[way](lambda x, out: getattr(kr, name)(x, out=out), x, out)
        np.testing.assert_allclose(out.numpy(), expected, rtol=1e-14)


def test_a_narrower_out_or_a_dtype_leaves_the_sum_alone():
    x = kr.asarray([1e30, 1.0, -1e30, 1.0])
    assert kr.sum(x[::2], out=kr.ones((), kr.float16)).item() == 0
    half = kr.full(4, 6e4, dtype=kr.float16)
    assert kr.sum(half, dtype=kr.float16, out=kr.zeros(())).item() == inf
