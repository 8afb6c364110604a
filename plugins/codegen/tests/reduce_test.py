"""Reductions, scans and layers at sizes that reach the paths which small calls do not."""

import numpy as np
import pytest

import keyrail as kr

LOGITS = 50_257  # It does not divide into packs.


def on_device(array):
    return kr.asarray(array, device="opencl")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(0, 3, shape).astype(dtype)


@pytest.fixture(autouse=True)
def stays_on_the_device():
    with kr.no_fallback():
        yield


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((300_001, 12), 0)], ids=str)
def test_long_sums_keep_their_digits(shape, axis):
    total = on_device(np.full(shape, 0.1, np.float32)).sum(axis).numpy()
    np.testing.assert_allclose(total, shape[axis] * float(np.float32(0.1)), rtol=1e-6)


def test_a_sum_does_not_depend_on_where_its_operand_starts():
    a = normal(3, LOGITS)
    totals = [on_device(np.append(np.zeros(n, a.dtype), a))[n:].reshape(a.shape) for n in range(4)]
    assert len({x.sum(1).numpy().tobytes() for x in totals}) == 1
    np.testing.assert_allclose(totals[0].sum(1).numpy(), a.sum(1, np.float64), atol=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_finds_the_first_of_equals_and_of_nans(axis):
    a = np.round(normal(9, 3 * LOGITS) / 4)
    a[1] = -np.inf
    a[2, [140_000, 70_001]] = np.nan
    a[3, -1] = 99
    a = a if axis == 1 else a.T.copy()
    np.testing.assert_array_equal(on_device(a).argmax(axis).numpy(), a.argmax(axis))


@pytest.mark.parametrize("shape", [(5, LOGITS), (1, 4 * LOGITS), (40, 512)], ids=str)
def test_softmax_of_rows_that_start_with_masked_terms(shape):
    a = normal(*shape)
    a[0, : shape[1] * 3 // 4] = -np.inf
    powers = np.exp(a.astype(np.float64))
    expected = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(kr.nn.softmax(on_device(a)).numpy(), expected, rtol=4e-6)


def test_the_spread_of_equal_elements_is_zero():
    x = on_device(np.full((64, 5, 7, 9), 1234.567, np.float32))
    assert kr.var(x, axis=(0, 2, 3)).tolist() == [0] * 5


@pytest.mark.parametrize("shape", [(400_003,), (3001, 40)], ids=str)
def test_long_running_sums(shape):
    a = abs(normal(*shape))
    totals = kr.cumulative_sum(on_device(a), axis=0).numpy()
    np.testing.assert_allclose(totals, a.cumsum(0, np.float64), rtol=2e-7)


def test_a_running_product_stays_zero_after_a_zero():
    a = np.arange(100_000, dtype=np.float32)
    np.testing.assert_array_equal(kr.cumulative_prod(on_device(a)).numpy(), np.zeros_like(a))


def test_more_axes_than_a_kernel_takes():
    a = np.round(normal(*[2] * 9, 3, 2))
    x = on_device(a).transpose(tuple(reversed(range(a.ndim))))
    assert x.argmax().item() == a.T.argmax()
    np.testing.assert_array_equal(x.sum(4).numpy(), a.T.sum(4))
