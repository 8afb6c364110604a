"""Models, and the paths that the kit's samples do not reach, through the stand-in."""

import numpy as np
import pytest
from examples.tests import tiny_gpt2 as tiny
from plugins.cuda.bundle.models import resnet18

import keyrail as kr


@pytest.fixture(autouse=True)
def with_no_fallback():
    with kr.no_fallback():
        yield


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def on_gpu(array):
    return kr.asarray(array, device="cuda")


def test_gpt2():
    weights, prompt = tiny.random_weights(), [5, 200, 17, 90]
    tokens = list(tiny.model("cuda:1").generate(prompt, 12))
    assert tokens == tiny.reference_generate(weights, prompt, 12)


def test_resnet18():
    images = kr.asarray(numbers(2, 3, 40, 40) / 9)
    ours, expected = (resnet18(x, width=4, classes=10) for x in (images.to("cuda"), images))
    np.testing.assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(65_539,), (6, 48), (3, 2, 16)])
def test_packs_with_broadcasts_and_a_short_end(dtype, shape):
    x, row, column = (numbers(*s, dtype=dtype) for s in (shape, shape[-1:], (*shape[:-1], 1)))
    actual = kr.where(on_gpu(x) > 0, on_gpu(row), on_gpu(column)) * 2
    np.testing.assert_array_equal(actual.numpy(), np.where(x > 0, row, column) * 2, strict=True)


@pytest.mark.parametrize("name", ["sum", "max", "argmax", "argmin", "any"])
@pytest.mark.parametrize(("shape", "axis"), [((1 << 17,), 0), ((2, 1 << 16), 1), ((5000, 3), 0)])
def test_reductions_that_blocks_share(name, shape, axis):
    x = numbers(*shape)
    np.testing.assert_array_equal(getattr(on_gpu(x), name)(axis).numpy(), getattr(x, name)(axis))


@pytest.mark.parametrize("shape", [(40_000,), (17_000, 2)])
def test_scans_of_many_chunks(shape):
    x = numbers(*shape, dtype=np.int16)
    np.testing.assert_array_equal(on_gpu(x).cumsum(0).numpy(), x.cumsum(0), strict=True)


def test_more_axes_than_a_kernel_takes():
    x = numbers(*[2] * 11)
    np.testing.assert_array_equal((on_gpu(x).T + on_gpu(x)).numpy(), x.T + x)


def test_the_last_of_many_repeated_indices_wins():
    indices = np.random.default_rng(0).integers(-50, 50, 5000)
    expected, x = np.zeros((2, 50)), on_gpu(np.zeros((2, 50)))
    expected[:, indices] = np.arange(5000)
    x[:, on_gpu(indices)] = kr.arange(5000, device="cuda")
    np.testing.assert_array_equal(x.numpy(), expected)


def test_random_numbers_have_the_cpus_bits():
    ours, theirs = (kr.random.default_rng(5).normal(size=999, device=d) for d in ("cuda", "cpu"))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("dtype", [kr.float8_e4m3fn, kr.float8_e5m2], ids=str)
def test_float8_is_moved_but_not_converted(dtype):
    bits = np.arange(256, dtype=np.uint8).reshape(16, 16)
    x = on_gpu(bits).view(dtype)
    joined = kr.concat([x.T, kr.zeros((1, 16), dtype, device="cuda")])
    assert joined.view(kr.uint8).tolist() == [*bits.T.tolist(), [0] * 16]
    with pytest.raises(kr.DeviceError, match=f"cuda cannot convert {dtype} to float32"):
        x.astype(kr.float32)
