"""Operators that work element by element."""

import math
from itertools import product

import numpy as np

from .draw import BOOL, COMPLEXES, DTYPES, FLOAT32, FLOATS, INTEGERS, REALS
from .spec import call, invalid, numpy_functions, samples_for

NUMBERS = [
    True,
    0,
    2,
    3,
    -1,
    200,
    -200,
    2**31,
    2**63 - 1,
    2**63,
    0.5,
    2.0,
    -0.1,
    math.inf,
    math.nan,
]


def real_only(function):
    """NumPy orders complex numbers. The array API and Keyrail do not."""

    def reference(*args, **kwargs):
        if any(np.iscomplexobj(arg) for arg in args):
            raise TypeError
        return function(*args, **kwargs)

    return reference


def in_float64(function):
    """A function of real numbers, rounded once. Integers become floats as they do for `np.exp`."""

    @real_only
    def reference(x, *args, **kwargs):
        exact = function(x.astype(np.float64), *args, **kwargs)
        return np.asarray(exact).astype(np.result_type(x, np.float16))

    return reference


def binary(draw):
    for x in [*draw.arrays(extreme=True), *draw.large_arrays(extreme=True)]:
        yield call(x, draw.array(x.shape, x.dtype, draw.choice(["contiguous", None]), extreme=True))
        y = draw.array(draw.broadcastable(x.shape), x.dtype, extreme=True)
        yield call(x, y) if draw.flag() else call(y, x)
    for left, right in product(DTYPES, DTYPES):
        x = draw.array(draw.choice([(37,), (3, 19)]), left, extreme=True)
        yield call(x, draw.array(draw.choice([x.shape, ()]), right, extreme=True))
    for dtype, number in product(DTYPES, [*NUMBERS, 1 - 2j]):
        if (dtype, number) == (BOOL, 2**63):
            continue  # NumPy refuses to compare these, though it compares other integers exactly.
        if dtype.kind != "c" or number in [0.5, 2, 3, -1, -0.1, True, 1 - 2j]:
            x = draw.array((19,), dtype, extreme=not isinstance(number, complex))
            yield call(x, number) if draw.flag() else call(number, x)
    for dtype in [BOOL, np.dtype("uint8"), FLOAT32]:
        yield from (call(x, y) for x, y in draw.overlapping(dtype))
    int8 = INTEGERS[0]
    yield call(draw.array((5, 1), int8), draw.array((1, 4), int8))
    for shapes in [((2, 3), (4,)), ((0,), (2,)), ((2, 1, 3), (4, 2))]:
        yield invalid(ValueError, *[draw.array(shape, int8) for shape in shapes], mentions=shapes)
    yield invalid(TypeError, draw.array((2,), int8), "text")
    yield invalid(TypeError, draw.array((2,), int8), None)


def tame_if_complex(generator):
    """Special values in complex arithmetic are the array API suite's to check, not NumPy's."""

    def tamed(draw):
        for sample in generator(draw):
            arrays = [arg for arg in sample.args if isinstance(arg, np.ndarray)]
            if any(np.iscomplexobj(arg) for arg in sample.args):
                sample.args = tuple(
                    draw.lay_out(draw.values(arg.shape, arg.dtype).clip(1, 3).astype(arg.dtype))
                    if any(arg is array for array in arrays) and arg.dtype.kind != "c"
                    else arg
                    for arg in sample.args
                )
            yield sample

    return tamed


def power(x, y, **kwargs):
    """NumPy takes a square root for an exponent of 0.5, which differs from `pow` at -inf."""
    result = np.pow(x, y, **kwargs)
    if result.dtype.kind != "f":
        return result
    x, y = (np.broadcast_to(np.asarray(v, result.dtype), result.shape).flatten() for v in (x, y))
    return np.pow(x, y).reshape(result.shape)


ORDERING = numpy_functions("maximum minimum less less_equal greater greater_equal")
EXACT = numpy_functions("add subtract equal not_equal bitwise_and bitwise_or bitwise_xor")
samples_for(EXACT | {k: real_only(v) for k, v in ORDERING.items()}, row_major=False)(binary)
samples_for(numpy_functions("multiply divide"), ulps=2, row_major=False)(tame_if_complex(binary))
samples_for({"pow": power}, ulps=16, row_major=False)(tame_if_complex(binary))


def unary(draw):
    yield from map(call, [*draw.arrays(extreme=True), *draw.large_arrays(extreme=True)])
    yield invalid(TypeError, "text")


erf = np.vectorize(math.erf, otypes=[float])
erfc = np.vectorize(math.erfc, otypes=[float])
UNARY = numpy_functions("negative bitwise_invert isnan")
UNARY["relu"] = real_only(lambda x: np.maximum(x, x.dtype.type(0)))
ELEMENTARY = numpy_functions("abs exp log sqrt tanh") | {"erf": in_float64(erf)}
samples_for(UNARY, row_major=False)(unary)
samples_for(ELEMENTARY, ulps=6, row_major=False)(unary)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * erfc(-x / math.sqrt(2)) / 2


def activations(draw):
    yield from map(call, [*draw.arrays(FLOATS), *draw.large_arrays([FLOAT32])])
    for dtype in FLOATS:
        yield call(np.linspace(-12, 12, 241).astype(dtype))
        yield call(np.array([-6e4, -800, -100, 100, 800, 6e4, math.inf, math.nan], dtype))
    yield invalid(TypeError, draw.array((3,), COMPLEXES[0]), mentions=["complex64"])


ACTIVATIONS = {"sigmoid": in_float64(sigmoid), "silu": in_float64(lambda x: x * sigmoid(x))}
samples_for(ACTIVATIONS, ulps=6, floor=0.01, row_major=False)(activations)


@samples_for({"gelu": in_float64(gelu)}, ulps=6, floor=1, row_major=False)
def _(draw):
    for sample in activations(draw):
        yield sample
        if not sample.error:
            yield call(*sample.args, "tanh")
    yield invalid(ValueError, draw.array((3,)), "cubic", mentions=["cubic"])


@samples_for({"where": np.where}, row_major=False)
def _(draw):
    for x in [*draw.arrays(extreme=True), *draw.large_arrays()]:
        y = draw.array(draw.broadcastable(x.shape), x.dtype)
        yield call(draw.array(draw.choice([x.shape, y.shape]), BOOL), *draw.sample([x, y], 2))
    for left, right in product(DTYPES, DTYPES):
        yield call(draw.array((2, 19), BOOL), draw.array((19,), left), draw.array((), right))
    for dtype, number in product(DTYPES, [True, 3, -math.inf, 1j]):
        yield call(draw.array((19,), BOOL), *draw.sample([draw.array((19,), dtype), number], 2))
    yield call(draw.array((5,), BOOL), 1, 0.5)
    yield invalid(ValueError, draw.array((2,), BOOL), draw.array((3,)), 0, mentions=[(2,), (3,)])
    yield invalid(TypeError, draw.array((3,)), draw.array((3,)), 0, mentions=["float32"])


@samples_for({"allclose": np.allclose})
def _(draw):
    for x in draw.arrays(REALS):
        yield call(x, x.copy())
        yield call(x, draw.array(draw.broadcastable(x.shape), x.dtype))
    for a, b in product([0.0, 1e-9, 1.0, 1 + 1e-6, 1.1, math.inf, -math.inf, math.nan], repeat=2):
        yield call(np.array([a]), np.array([b]))
        yield call(np.array([a]), b, 0.095, 0.0)
    yield call(np.array([1], np.uint8), np.array([2], np.uint8), 0.0, 1.0)
    yield invalid(ValueError, draw.array((2,)), draw.array((3,)), mentions=[(2,), (3,)])
