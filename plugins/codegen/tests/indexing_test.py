"""Indexing, sorting and drawing at sizes that reach paths which the conformance kit does not."""

import contextlib

import numpy as np
import pytest

import keyrail as kr


def integers(low, high, shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def fractions(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


@pytest.fixture(autouse=True)
def _no_fallback():
    with kr.no_fallback():
        yield


def both(function, *arrays):
    """Its result on the device, and on the CPU."""
    return [function(*(kr.asarray(a, device=d) for a in arrays)) for d in ("opencl", "cpu")]


def assert_as_on_cpu(function, *arrays):
    results = (each if isinstance(each, tuple) else (each,) for each in both(function, *arrays))
    for got, expected in zip(*results, strict=True):
        assert got.shape == expected.shape
        assert got.numpy().tobytes() == expected.numpy().tobytes()


def with_ties(*shape, dtype=np.float32):
    x = integers(-500, 500, shape).astype(dtype) / 7
    x.flat[::11] = np.resize(
        np.array([np.nan, -0.0, 0.0, -np.nan, np.inf], dtype), -(-x.size // 11)
    )
    return x


@contextlib.contextmanager
def launches(count):
    before = kr.device_stats("opencl")["generated_launches"]
    yield
    assert kr.device_stats("opencl")["generated_launches"] - before == count


@pytest.mark.parametrize("shape", [(1500, 5), (3, 700), (2, 5003), (4100, 3)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sorts_are_stable(shape, dtype):
    x = with_ties(*shape, dtype=dtype)
    for axis in (0, 1):
        assert_as_on_cpu(lambda x, axis=axis: kr.argsort(x, axis=axis), x)
        assert_as_on_cpu(lambda x, axis=axis: kr.sort(x, axis=axis, descending=True), x)


@pytest.mark.parametrize("k", [1, 50, 256, 140_001])
def test_the_largest_of_one_long_row(k):
    assert_as_on_cpu(lambda x: tuple(kr.topk(x, k)), with_ties(140_001))


def test_the_last_of_repeated_indices_wins():
    def put(x, rows, values):
        x[rows] = values
        return x

    for count in (16, 17, 3000):
        values = fractions(count, 4)
        assert_as_on_cpu(put, np.zeros((9, 4), np.float32), integers(-9, 9, count), values)


@pytest.mark.parametrize("count", [3, 300])
def test_a_failed_write_writes_nothing(count):
    x = kr.asarray(np.zeros(5, np.float32), device="opencl")
    indices = kr.asarray([1] * count + [-6], device="opencl")
    with pytest.raises(IndexError, match="index -6 is out of range for axis 0 of size 5"):
        x[indices] = 1
        x.numpy()
    assert not x.numpy().any()


def test_what_a_decoding_step_does_takes_one_launch_each():
    cache = kr.asarray(fractions(3, 20, 64), device="opencl")
    position = kr.asarray([7], device="opencl")
    with launches(1):
        row = kr.ops.gather(cache, position, 1)
    with launches(1):
        kr.ops.index_put_(cache, [position], row, 1)
    with launches(1):
        kr.concat([cache, row], axis=1)


def test_joining_more_parts_than_one_launch_takes():
    def join(x):
        return kr.concat(
            [x[:, :1], x[::-1], x[:, :0], x[:, 1::2], x, x[:, ::-1], x[:, 2:3]], axis=1
        )

    assert_as_on_cpu(join, with_ties(5, 12, 8))
    assert_as_on_cpu(join, with_ties(3, 40))


def test_a_very_common_index_adds_up_accurately():
    indices = np.where(np.arange(40_000) % 10 > 0, 3, integers(0, 50, 40_000))
    values = fractions(2, 40_000, 5)
    expected = np.zeros((2, 51, 5))
    np.add.at(expected, (slice(None), indices), values)
    got, _ = both(lambda v, i: kr.ops.scatter_add(v, i, 1, 51), values, indices)
    # Adding them one after another in float32 errs several times as much.
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_long_bags(mode):
    got, expected = both(
        lambda i, table, starts: kr.ops.embedding_bag(i, table, starts, mode, None, False, 2),
        integers(0, 300, 2000),
        fractions(300, 6),
        np.array([0, 0, 10, 700, 704, 1280]),
    )
    np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-6)


def test_masks_of_several_chunks():
    x = fractions(3, 4100)
    assert_as_on_cpu(lambda x, mask: (x[mask], *kr.nonzero(mask)), x, x < 0.3)


@pytest.mark.parametrize("count", [1001, 20_001])
def test_draws_have_the_bits_of_the_cpu(count):
    assert_as_on_cpu(
        lambda state: kr.ops.random_normal(state, [count], 1.0, 2.0, dtype=kr.float32),
        np.array([-5, 2**40]),
    )


def test_more_axes_than_a_kernel_takes():
    def pick_and_write(x, indices, values):
        turned = x.transpose(tuple(reversed(range(x.ndim))))
        picked = turned[:, indices]
        turned[:, indices] = values
        return picked, x, kr.argsort(turned, axis=1)

    assert_as_on_cpu(
        pick_and_write,
        fractions(*[2] * 9, 3, 2),
        np.array([2, 0, -1, 2]),
        fractions(4, 1, 2, 1, 2, 1, 2, 1, 2, 1),
    )
