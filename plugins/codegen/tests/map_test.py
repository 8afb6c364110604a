"""Pointwise kernels that are specialized for a layout, which the conformance kit has few of."""

import numpy as np
import pytest

import keyrail as kr

ROWS, COLUMNS = 67, 1003  # Neither divides into packs.


def on_device(array):
    return kr.asarray(array, device="opencl")


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-99, 99, shape).astype(dtype)


def compiled():
    return kr.device_stats("opencl")["kernels_compiled"]


LAYOUTS = {
    "dense": lambda a, b: (a, b),
    "row": lambda a, b: (a, b[0]),
    "column": lambda a, b: (a, b[:, :1]),
    "whole packs": lambda a, b: (a[:, :1000], b[0, :1000]),
    "shifted": lambda a, b: (a.reshape(-1)[1:], b.reshape(-1)[:-1]),
    "reversed": lambda a, b: (a[::-1, ::-1], b),
    "transposed": lambda a, b: (a, b.reshape(COLUMNS, ROWS).T),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    a, b = numbers(ROWS, COLUMNS), numbers(ROWS, COLUMNS, dtype=np.float16) + 1
    x, y = layout(on_device(a), on_device(b))
    with kr.no_fallback():
        difference = x - y
    np.testing.assert_array_equal(difference.numpy(), np.subtract(*layout(a, b)))


@pytest.mark.parametrize("columns", [slice(None), slice(1, 1001), slice(None, None, 2)], ids=str)
def test_a_write_leaves_its_neighbours(columns):
    a = numbers(ROWS, COLUMNS, dtype=np.int8)
    x = on_device(a)
    x[:, columns] *= 3
    a[:, columns] *= 3
    np.testing.assert_array_equal(x.numpy(), a)


def test_more_axes_than_a_kernel_takes():
    a = numbers(*[2] * 11)
    order = np.random.default_rng(0).permutation(11).tolist()
    with kr.no_fallback():
        x = on_device(a).transpose(order) + on_device(a)
    np.testing.assert_array_equal(x.numpy(), a.transpose(order) + a)


def test_other_sizes_and_numbers_compile_nothing():
    for size in (3, 20_000):
        on_device(numbers(size)) * 1.5
    before = compiled()
    for size in (1, 77, 16_384, 100_001):
        a = numbers(size)
        np.testing.assert_array_equal((on_device(a) * (size / 2)).numpy(), a * (size / 2))
    assert compiled() == before


@pytest.mark.parametrize("function", [kr.exp, kr.tanh, kr.nn.gelu, lambda x: x**1.5])
def test_small_and_large_calls_give_the_same_bits(function):
    x = on_device(np.random.default_rng(0).normal(0, 3, 20_000).astype(np.float32))
    np.testing.assert_array_equal(function(x)[:10_000].numpy(), function(x[:10_000]).numpy())
