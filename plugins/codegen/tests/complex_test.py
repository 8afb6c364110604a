"""The generated functions of complex numbers, against the CPU's, which are the C library's."""

import itertools

import numpy as np
import pytest

import keyrail as kr

NAMES = "exp log sqrt sin cos sinh cosh tanh asin acos atan asinh acosh atanh"
LIMITS = np.finfo(np.float64)
# Around the branch points, and wherever a formula changes or a step would overflow.
SIZES = [0, LIMITS.smallest_subnormal, 1e-305, 1e-160, 1e-9, 0.3, 0.5, 1 - 1e-12, 1, 1 + 1e-12]
SIZES += [1.6, 3, 21, 23, 709.5, 711, 1e20, 1e160, LIMITS.max, np.inf]
PARTS = [np.nan, *SIZES, *(-float(size) for size in SIZES)]
# So few that a general kernel takes them.
GRID = np.array([complex(a, b) for a, b in itertools.product(PARTS, PARTS)])


def agrees(got, wanted, size):
    """For one part of each result. `size` is that of the larger finite part."""
    with np.errstate(invalid="ignore", over="ignore"):
        is_near = abs(got - wanted) <= 8 * LIMITS.eps * size + 2 * LIMITS.smallest_subnormal
    has_sign = np.signbit(got) == np.signbit(wanted)
    # With a part that is not finite, C leaves the signs of some zeros and infinities open.
    is_open = ~np.isfinite(GRID) & ((wanted == 0) | np.isinf(wanted))
    same = np.where(is_open, abs(got) == abs(wanted), has_sign & (is_near | (got == wanted)))
    return np.where(np.isnan(wanted), np.isnan(got), same)


@pytest.mark.parametrize("name", NAMES.split())
def test_special_and_extreme_values(name):
    function = getattr(kr, name)
    with kr.no_fallback():
        got = function(kr.asarray(GRID, device="opencl")).numpy()
    wanted = function(kr.asarray(GRID)).numpy()
    size = np.nan_to_num(np.abs([wanted.real, wanted.imag]), posinf=0).max(axis=0)
    wrong = ~(agrees(got.real, wanted.real, size) & agrees(got.imag, wanted.imag, size))
    assert np.stack([GRID, got, wanted], axis=1)[wrong].tolist() == []
