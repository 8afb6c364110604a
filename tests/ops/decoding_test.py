"""The CPU's kernels for language models, at sizes that reach their bands, panels and threads."""

import subprocess
import sys

import numpy as np
import pytest

import keyrail as kr
from keyrail import nn, ops

HALVES = [kr.float16, kr.bfloat16]


def wide(x):
    return x.to(kr.float64).numpy()


def normal(rng, dtype, *shape):
    return kr.asarray(rng.normal(size=shape)).to(dtype)


def with_any_threads(function):
    """The result, which has to have the same bits with one thread and with three."""
    before = kr.get_num_threads()
    results = []
    try:
        for threads in [1, 3]:
            kr.set_num_threads(threads)
            results.append(wide(function()))
    finally:
        kr.set_num_threads(before)
    np.testing.assert_array_equal(*results)
    return results[0]


@pytest.mark.parametrize("half", HALVES)
def test_every_half_is_widened_exactly(rng, half):
    weight = kr.asarray(np.arange(2**16, dtype=np.uint16)).view(half)
    one = kr.ones((1, 1), dtype=kr.float32)
    np.testing.assert_array_equal(wide(one @ weight[None])[0], wide(weight))
    padded = kr.zeros((2**16, 16), dtype=half)
    padded[:, 5] = weight
    found = nn.linear(kr.ones(16, dtype=kr.float32), padded)
    np.testing.assert_array_equal(wide(found), wide(weight))


@pytest.mark.parametrize("dtype", [*HALVES, kr.float32])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 577, 203), (3, 96, 1001), (4, 9001, 70), (23, 322, 150), (4, 3, 9001), (4, 3000, 20)],
)
def test_products_with_weights_of_each_type(rng, dtype, rows, inputs, outputs):
    weight, bias = normal(rng, dtype, outputs, inputs), normal(rng, dtype, outputs)
    for x in normal(rng, kr.float32, rows, inputs), normal(rng, dtype, rows, inputs):
        expected = wide(x) @ wide(weight).T + wide(bias)
        for w in weight, weight.T.copy().T:
            found = with_any_threads(lambda x=x, w=w: nn.linear(x, w, bias))
            np.testing.assert_allclose(found, expected, rtol=kr.finfo(x.dtype).eps, atol=3e-4)


@pytest.mark.parametrize("step", [1, 5, -1, -3])
def test_a_bfloat16_weight_whose_rows_overlap(rng, step):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(400, dtype=np.uint16) + 0x3E00, 64)
    weight, x = kr.from_dlpack(windows[::step]).view(kr.bfloat16), normal(rng, kr.bfloat16, 9, 64)
    assert weight.stride() == (step, 1)
    expected = wide(x) @ wide(weight).T
    np.testing.assert_allclose(wide(nn.linear(x, weight)), expected, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group"),
    [(1, 576, 333, 32), (4, 1536, 130, 128), (7, 864, 70, 864), (1100, 96, 20, 96)],
)
def test_quantized_products(rng, bits, rows, inputs, outputs, group):
    codes, scales = ops.quantize(normal(rng, kr.float32, outputs, inputs), bits, group)
    x = normal(rng, kr.float32, rows, inputs) * kr.exp(normal(rng, kr.float32, rows, inputs) * 2)
    largest = np.abs(wide(x)).reshape(rows, -1, 32).max(axis=-1).repeat(32, axis=-1)
    bias = normal(rng, kr.float32, outputs)
    for offsets in None, normal(rng, kr.bfloat16, *scales.shape):
        weight = wide(ops.dequantize(codes, scales, bits, offsets))
        found = with_any_threads(
            lambda offsets=offsets: ops.quantized_linear(x, codes, scales, bits, offsets, bias)
        )
        # Errors of at most 2^-15 of each run's largest input, which add up as independent ones do.
        bound = 3 * 2**-15 * np.sqrt(largest**2 @ weight.T**2)
        assert (np.abs(found - (wide(x) @ weight.T + wide(bias))) <= bound).all()


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("unusual", [np.nan, np.inf, 1e-30])
def test_quantized_products_of_unusual_inputs(rng, rows, unusual):
    q = kr.quantize(normal(rng, kr.float32, 40, 64), bits=8)
    x = kr.zeros((rows, 64), dtype=kr.float32)
    x[-1, 3] = unusual
    expected = wide(nn.linear(x, kr.dequantize(q)))
    np.testing.assert_allclose(wide(nn.linear(x, q)), expected, rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(
    ("dtype", "group"), [(kr.float64, 32), (kr.float32, 6), (kr.bfloat16, 16), (kr.float16, 32)]
)
def test_quantized_products_of_each_dtype_and_group(rng, bits, rows, dtype, group):
    codes, scales = ops.quantize(normal(rng, kr.float32, 150, 96), bits, group)
    x, bias = normal(rng, dtype, rows, 96), normal(rng, dtype, 150)
    offsets = normal(rng, kr.float16, *scales.shape)
    for given in (None, None), (offsets, None), (None, bias), (offsets, bias):
        found = with_any_threads(lambda g=given: ops.quantized_linear(x, codes, scales, bits, *g))
        expected = wide(x) @ wide(ops.dequantize(codes, scales, bits, given[0])).T
        expected += 0 if given[1] is None else wide(bias)
        eps = kr.finfo(dtype).eps
        np.testing.assert_allclose(found, expected, rtol=eps, atol=min(500 * eps, 3e-3))


GROWTH = """
import keyrail as kr
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
kr.set_num_threads(2)
rows, inputs, outputs, group = {sizes}
codes = kr.ones((outputs, inputs // 2), dtype=kr.uint8)
q = kr.Quantized(codes, kr.ones((outputs, inputs // group), dtype=kr.float16), 4)
x = kr.full((rows, inputs), float("{value}"), dtype=kr.{dtype})
before = peak()
y = kr.nn.linear(x, q)
print(peak() - before - y.nbytes)
"""


@pytest.mark.parametrize(
    ("sizes", "value", "dtype"),
    [
        ((1, 1024, 32768, 16), 1, "float32"),
        ((1, 1024, 32768, 32), 1, "float64"),
        ((5, 1024, 32768, 32), np.nan, "float32"),
        ((1024, 32, 32768, 32), 1, "bfloat16"),
    ],
)
def test_neither_a_weight_nor_a_result_is_held_as_float32(sizes, value, dtype):
    script = GROWTH.format(sizes=sizes, value=value, dtype=dtype)
    growth = int(subprocess.check_output([sys.executable, "-c", script]))
    assert growth < 64 << 20  # Either would take twice that.


def attention(query, key, value, mask):
    key, value = (np.repeat(x, len(query) // len(key), axis=0) for x in (key, value))
    scores = query @ key.mT / np.sqrt(query.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ value


@pytest.mark.parametrize("dtype", [*HALVES, kr.float32])
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width"), [(9, 1, 1001, 64), (3, 2, 130, 80), (12, 5, 3, 16)]
)
def test_few_queries_attend_to_a_cache(rng, dtype, heads, queries, keys, width):
    query = normal(rng, kr.float32, queries, heads, width).swapaxes(0, 1) * 3
    key, value = (normal(rng, dtype, keys + 1, 3, width)[:keys].swapaxes(0, 1) for _ in range(2))
    prefix = np.arange(keys) <= keys // 3 + np.arange(queries)[:, None]
    scattered = rng.random((heads, queries, keys)) < 0.5
    scattered[..., -1] = True
    for mask in None, prefix, prefix[:, ::-1], scattered, rng.normal(size=keys).astype("f4"):
        given = None if mask is None else kr.asarray(mask)
        found = with_any_threads(
            lambda m=given: nn.scaled_dot_product_attention(query, key, value, m, enable_gqa=True)
        )
        expected = attention(wide(query), wide(key), wide(value), mask)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [*HALVES, kr.float32])
@pytest.mark.parametrize("place", [5, 30, 299])
def test_a_mask_hides_a_bad_key_but_not_a_bad_value(rng, dtype, place):
    query = normal(rng, kr.float32, 1, 32)
    key, value = normal(rng, dtype, 300, 32), normal(rng, dtype, 300, 32)
    mask = (kr.arange(300) < 20) & (kr.arange(300) != 5)
    expected = wide(nn.scaled_dot_product_attention(query, key, value, mask))
    key[place, 3], value[place, 7], expected[0, 7] = np.nan, np.inf, np.nan
    found = nn.scaled_dot_product_attention(query, key, value, mask)
    np.testing.assert_allclose(wide(found), expected, atol=1e-6)
    blind = nn.scaled_dot_product_attention(query, key[:5], value[:5], kr.zeros(5, dtype=kr.bool))
    assert not blind.any()


@pytest.mark.parametrize("value_at_200", [1, np.inf])
def test_a_blind_sample_changes_no_other(rng, value_at_200):
    query = normal(rng, kr.float32, 2, 1, 32)
    key, value = (normal(rng, kr.float32, 2, 300, 32) for _ in range(2))
    value[0, 200, 7] = value_at_200
    mask = kr.asarray([False, True])[:, None, None]
    found = wide(nn.scaled_dot_product_attention(query, key, value, mask))
    alone = wide(nn.scaled_dot_product_attention(query[1], key[1], value[1]))
    np.testing.assert_array_equal(found[0, 0], np.where(np.isinf(wide(value[0, 200])), np.nan, 0))
    np.testing.assert_allclose(found[1], alone, rtol=0, atol=0 if value_at_200 == 1 else 1e-6)
