"""float8 against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import keyrail as kr

NAMES = ["float8_e4m3fn", "float8_e5m2"]
each_float8 = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast")


def every_value(name):
    dtype = np.dtype(name)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def check_cast(values, name):
    for view in values, values[::-3]:
        actual = kr.asarray(view).astype(name).numpy()
        assert actual.dtype == name
        assert actual.tobytes() == view.astype(name).tobytes()


@each_float8
@pytest.mark.parametrize(
    "source", [*NAMES, "int8", "uint8", "int16", "uint16", "float16", "bfloat16"]
)
def test_from_every_value_of_a_short_dtype(source, name):
    check_cast(every_value(source), name)


@each_float8
def test_from_float32_on_every_instruction_set(name):
    """The upper half has every bit that is kept, and the one that rounds."""
    upper = np.arange(2**16, dtype=np.uint32) << 16
    values = np.concatenate([upper | lower for lower in (0, 1, 0x8000, 0xFFFF)]).view(np.float32)
    targets = kr.ops.cpu.targets()
    for target in [*targets, targets[0]]:
        kr.ops.cpu.set_target(target)
        check_cast(values, name)
        check_cast(every_value(name), "float32")


def nearest(values, name):
    """By a search among all the numbers, so that it relies on nobody's rounding."""
    numbers = every_value(name)[:128].astype(np.float64)
    numbers = numbers[np.isfinite(numbers)]
    numbers = np.append(numbers, 2 * numbers[-1] - numbers[-2])  # The code for an overflow.
    middles = (numbers[:-1] + numbers[1:]) / 2
    below, above = (np.searchsorted(middles, abs(values), side) for side in ("left", "right"))
    return np.where(below % 2, above, below) + 128 * np.signbit(values), middles


@each_float8
def test_float64_is_rounded_once(name):
    middles = nearest(np.zeros(1), name)[1]
    around = [np.nextafter(middles, 0), middles, np.nextafter(middles, np.inf)]
    values = np.concatenate([*around, [0, 5e-324, 1e-60, 1e60, np.inf]])
    values = np.concatenate([values, -values])
    expected = nearest(values, name)[0].tolist()
    assert kr.asarray(values).astype(name).view(kr.uint8).tolist() == expected
    assert kr.asarray(values.tolist(), name).view(kr.uint8).tolist() == expected


@each_float8
@pytest.mark.parametrize("source", ["bool", "int32", "uint32", "int64", "uint64", "float64"])
def test_from_a_long_dtype(source, name):
    powers = 2 ** np.arange(63)
    check_cast(np.concatenate([np.arange(-70000, 70000), powers, -powers]).astype(source), name)


@each_float8
@pytest.mark.parametrize("target", ["bool", "float16", "bfloat16", "float64", "complex64"])
def test_to_a_wider_dtype(name, target):
    check_cast(every_value(name), target)


@each_float8
@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "uint64"])
def test_to_an_integer_that_holds_the_value(name, target):
    values, limits = every_value(name), np.iinfo(target)
    wide = values.astype(np.float64)
    check_cast(values[(wide >= limits.min) & (wide <= limits.max)], target)


@each_float8
def test_limits(name):
    ours, theirs = kr.finfo(name), ml_dtypes.finfo(name)
    for field in ["bits", "eps", "max", "min", "smallest_normal", "smallest_subnormal"]:
        assert getattr(ours, field) == float(getattr(theirs, field))


@each_float8
def test_numpy_shares_the_memory(name):
    array = every_value(name).reshape(16, 16).T
    x = kr.asarray(array)
    assert x.dtype == name
    assert np.shares_memory(x.numpy(), array)
    assert np.asarray(x).tobytes() == x.to("mtia").numpy().tobytes() == array.tobytes()
    assert kr.asarray(array[0, 4]).item() == float(array[0, 4])
