"""Operators that make tensors, and those that let the host read one."""

from itertools import product

import numpy as np

from .draw import DTYPES, FLOATS, INTEGERS, SHAPES, SIGNED
from .spec import call, invalid, numpy_functions, samples_for


def bad_shapes(*more):
    yield invalid(ValueError, (2, -1), *more, mentions=[-1])
    yield invalid(ValueError, (2**40, 2**40), *more, mentions=[2**40])  # The count overflows.
    yield invalid(ValueError, (2**62,), *more, mentions=[2**62])  # Only the bytes overflow.
    yield invalid(ValueError, (1,) * 65, *more, mentions=[64])
    yield invalid(TypeError, (2.5,), *more)


def of_a_shape(draw):
    for shape, dtype in product(SHAPES, [None, *DTYPES]):
        yield call(shape, dtype=dtype)
    yield from [call([300_007]), call((1,) * 64), call((2,), device="cpu")]
    yield from bad_shapes()


def like_a_tensor(draw):
    for x in draw.arrays():
        yield call(x, dtype=draw.choice([None, draw.choice(DTYPES)]))


samples_for(numpy_functions("zeros ones"))(of_a_shape)
samples_for(numpy_functions("empty"), ulps=None)(of_a_shape)
samples_for(numpy_functions("zeros_like ones_like"), row_major=False)(like_a_tensor)
samples_for(numpy_functions("empty_like"), ulps=None, row_major=False)(like_a_tensor)

FILL_VALUES = [True, 0, 7, 2.75]


@samples_for({"full": np.full})
def _(draw):
    for value, dtype in product(FILL_VALUES, [None, *DTYPES]):
        yield call(draw.shape(), value, dtype=dtype)
    yield from (call((3,), value) for value in [1j, 2**63, -(2**63), -0.0, np.nan])
    yield invalid(OverflowError, (3,), 300, dtype=SIGNED[0], mentions=[300, "int8"])
    yield from bad_shapes(1.0)


@samples_for({"full_like": np.full_like}, row_major=False)
def _(draw):
    for sample in like_a_tensor(draw):
        yield call(*sample.args, draw.choice(FILL_VALUES), **sample.kwargs)
    yield invalid(OverflowError, draw.array((3,), SIGNED[0]), 300, mentions=[300, "int8"])


@samples_for({"arange": np.arange}, ulps=2, floor=1)
def _(draw):
    for bounds, dtype in product([(0,), (67,), (3, 100, 7), (5, 2)], [None, *INTEGERS, *FLOATS]):
        yield call(*bounds, dtype=dtype)
    for _ in range(100):
        start, stop, step = (draw.randint(-40, 40) for _ in range(3))
        yield call(start, stop, step or 1)
        yield call(start / 4, stop, step / 8 or 1, dtype=draw.choice([None, *FLOATS]))
    yield from [call(-3), call(2.5), call(0, 1, 0.1), call(300_007), call(2**62, 2**62 + 3)]
    yield call(0, 1, np.inf)
    yield invalid((ValueError, ZeroDivisionError), 0, 5, 0)
    yield from (invalid(ValueError, stop) for stop in [np.inf, np.nan, 1e30])


@samples_for({"eye": np.eye})
def _(draw):
    for dtype, rows, cols in product(DTYPES, [0, 1, 5], [None, 0, 3]):
        yield call(rows, cols, k=draw.choice([0, 0, 1, -2, 9, -(2**40)]), dtype=dtype)
    yield invalid(ValueError, 2, -1, mentions=[-1])


@samples_for({"linspace": np.linspace}, ulps=2, floor=1)
def _(draw):
    for dtype, num, endpoint in product([None, *SIGNED, *FLOATS], [0, 1, 2, 67], [True, False]):
        yield call(draw.randint(-99, 99), draw.uniform(-99, 99), num, endpoint, dtype=dtype)
    yield from [call(0, 1), call(1j, 2, 5), call(0, 1, 40_001), call(0, 5e-324, 9)]
    yield invalid(ValueError, 0, 1, -1, mentions=[-1])
    yield invalid(TypeError, 0, 1j, 3, dtype=FLOATS[0], mentions=["float16"])


@samples_for({"item": lambda x: x.item()})
def _(draw):
    yield from map(call, draw.arrays(shapes=[(), (1,), (1, 1)], extreme=True))
    yield from (invalid(ValueError, draw.array(shape), mentions=[shape]) for shape in [(0,), (2,)])


@samples_for(dict.fromkeys(["literal", "read_data"], np.ndarray.copy))
@samples_for(dict.fromkeys(["share_data", "note_offset"], lambda x: None))
def _(draw):
    yield from map(call, draw.arrays(extreme=True))
