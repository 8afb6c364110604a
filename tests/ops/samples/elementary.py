"""Elementary functions, and the operators that round, clip, shift and take signs or parts."""

import math
from itertools import product

import numpy as np

from .draw import COMPLEXES, DTYPES, FLOAT32, FLOATS, INTEGERS, REALS
from .pointwise import binary, real_only, unary
from .spec import call, invalid, numpy_functions, samples_for


def more_precisely(function):
    """NumPy's complex functions lose digits near 0, unless they are given more."""

    def reference(x):
        if x.dtype.kind != "c":
            return function(x)
        return np.asarray(function(x.astype(np.clongdouble))).astype(x.dtype)

    return reference


def of_two_floats(function):
    """The operands promote with each other first. NumPy looks for a float for each by itself."""

    @real_only
    def reference(x1, x2):
        dtype = np.result_type(np.result_type(x1, x2), np.float16)
        return function(np.asarray(x1, dtype), np.asarray(x2, dtype))

    return reference


def floor_divide(x1, x2):
    """With an infinity, the standard prefers the plain quotient."""
    result = np.floor_divide(x1, x2)
    if result.dtype.kind != "f":
        return result
    x1, x2 = np.asarray(x1, result.dtype), np.asarray(x2, result.dtype)
    return np.where(np.isinf(x1) | np.isinf(x2), x1 / x2, result)


def logical(function):
    return lambda x1, x2: function(np.asarray(x1, bool), np.asarray(x2, bool))


def each(adapt, names):
    return {name: adapt(function) for name, function in numpy_functions(names).items()}


ELEMENTARY = "sin cos tan asin acos atan sinh cosh asinh acosh atanh expm1 log1p log2 log10"
samples_for(each(more_precisely, ELEMENTARY), ulps=6, row_major=False)(unary)
samples_for(each(of_two_floats, "atan2 hypot"), ulps=6, row_major=False)(binary)
samples_for(each(of_two_floats, "logaddexp"), ulps=6, floor=1, row_major=False)(binary)

EXACT_BINARY = numpy_functions("remainder bitwise_left_shift bitwise_right_shift")
EXACT_BINARY |= each(of_two_floats, "copysign nextafter") | {"floor_divide": floor_divide}
EXACT_BINARY |= each(logical, "logical_and logical_or logical_xor")
samples_for(EXACT_BINARY, row_major=False)(binary)

EXACT_UNARY = numpy_functions("positive logical_not floor ceil trunc signbit isinf isfinite")
EXACT_UNARY["conj"] = lambda x: np.conj(x).astype(x.dtype)
samples_for(EXACT_UNARY, row_major=False)(unary)
ROUNDED_IF_COMPLEX = numpy_functions("sign square") | {"reciprocal": lambda x: 1 / x}
samples_for(ROUNDED_IF_COMPLEX, ulps=3, row_major=False)(unary)


def rounded(x, decimals=0):
    """Bools stay bools, and float16 is computed as float32."""
    wide = {"bool": np.int8, "float16": np.float32}.get(x.dtype.name, x.dtype)
    return np.round(x.astype(wide), decimals).astype(x.dtype)


@samples_for({"round": rounded}, row_major=False)
def _(draw):
    yield from unary(draw)
    for dtype in FLOATS:
        yield call(np.arange(-9, 9, 0.25).astype(dtype))
    for dtype, decimals in product([*INTEGERS[1:4], *FLOATS, *COMPLEXES], [-2, -1, 1, 3]):
        yield call(draw.lay_out(draw.values((3, 19), dtype) * dtype.type(75)), decimals)
    yield invalid(TypeError, draw.array((3,)), 0.5)


@real_only
def clip(x, low=None, high=None):
    return x.copy() if low is None and high is None else np.clip(x, low, high)


@samples_for({"clip": clip}, row_major=False)
def _(draw):
    for x in [*draw.arrays(extreme=True), *draw.large_arrays(extreme=True)]:
        low, high = (draw.array(draw.broadcastable(x.shape), x.dtype, extreme=True) for _ in "lh")
        yield call(x, low, high)
        yield call(x, draw.choice([low, None]), draw.choice([high, None]))
    for dtypes in product(REALS, repeat=2):
        yield call(draw.array((19,), dtypes[0]), draw.array((2, 1), dtypes[1]), 3)
    bounds = [(0, 2), (3, 1), (-0.5, 1.5), (None, 1), (-1000, 1000), (1000, None), (math.nan, 1)]
    for dtype, pair in product(DTYPES[1:], bounds):
        yield call(draw.array((19,), dtype, extreme=True), *pair)
    yield invalid(ValueError, draw.array((2,)), 0, draw.array((3,)), mentions=[(2,), (3,)])
    yield invalid(TypeError, draw.array((2,), FLOAT32), 1j, mentions=["complex64"])


@samples_for({"real": np.real})
def _(draw):
    yield from map(call, draw.arrays())
    yield invalid(TypeError, "text")


@samples_for({"imag": np.imag})
def _(draw):
    yield from map(call, draw.arrays(COMPLEXES))
    yield invalid(TypeError, "text")
