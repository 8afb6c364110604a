"""Operators that reduce axes."""

import numpy as np

from .draw import BOOL, COMPLEXES, DTYPES, FLOATS, INT64, INTEGERS, REALS
from .pointwise import real_only
from .spec import call, invalid, numpy_functions, samples_for

AxisError = np.exceptions.AxisError


def accumulating(function):
    """NumPy's result dtype, with the values summed in extended precision."""

    def reference(x, axis=None, *, keepdims=False, **kwargs):
        result = function(x, axis, keepdims=keepdims, **kwargs)
        if result.dtype.kind not in "fc":
            return result
        wide = x.astype(result.dtype).astype(np.result_type(result.dtype, np.longdouble))
        return function(wide, axis, keepdims=keepdims).astype(result.dtype)

    return reference


def bad_axes(draw, as_axes):
    yield invalid(AxisError, draw.array((2, 3)), as_axes(2), mentions=[2])
    yield invalid(AxisError, draw.array((2, 3)), as_axes(-3), mentions=[-3])
    yield invalid(AxisError, draw.array((2, 3)), as_axes(2**32), mentions=[2**32])
    yield invalid(TypeError, draw.array((2, 3)), as_axes(0.5))


def over_axes(draw, extreme=True):
    for x in draw.arrays(extreme=extreme):
        yield call(x, keepdims=draw.flag())
        yield call(x, draw.axes(x.ndim), keepdims=draw.flag())
    for x in [
        *draw.arrays(shapes=[(70, 35)]),
        *draw.large_arrays(),
        draw.array((37, 1024), layout="contiguous"),
    ]:
        # Sums of these grow with their length, so that a tolerance can be relative.
        x = draw.lay_out(abs(x), "contiguous" if x.flags.c_contiguous else None)
        yield from (call(x, axis) for axis in [None, 0, -1])
    yield from bad_axes(draw, lambda axis: (axis,))
    yield invalid(ValueError, draw.array((2, 3)), (1, -1), mentions=[1])


samples_for(
    numpy_functions("all any count_nonzero") | {"max": real_only(np.max), "min": real_only(np.min)}
)(over_axes)


@samples_for({"mean": accumulating(np.mean)}, ulps=8, floor=1)
def _(draw):
    yield from over_axes(draw, extreme=False)
    yield call(np.full(100_000, 100, np.float16))  # Neither its sum nor its size fits a float16.
    yield call(np.full(4, 2**62))
    for dtype in FLOATS + COMPLEXES:
        yield call(draw.array((3, 19), draw.choice(REALS)), 1, dtype=dtype)
    yield invalid(TypeError, draw.array((3,)), dtype=INT64, mentions=["int64"])


@samples_for({"sum": accumulating(np.sum)}, ulps=16, floor=8)
def _(draw):
    yield from over_axes(draw, extreme=False)
    for x in draw.arrays(INTEGERS, [(3, 67)], extreme=True):
        yield call(x, draw.axes(x.ndim))
    for source in REALS:
        for dtype in DTYPES:
            yield call(draw.lay_out(abs(draw.values((3, 19), source))), 1, dtype=dtype)
    for dtype in FLOATS:
        yield call(np.array([[1, np.inf, 2], [np.inf, -np.inf, 0], [np.nan, 1, 1]], dtype), 1)
    yield call(np.ones(5000, np.float16))  # A float16 total would stop at 2048.
    yield call(np.full(1_000_000, 0.1, np.float32))  # A running float32 total would be 1% out.
    yield call(np.ones(1000, BOOL))


@samples_for({"argmax": real_only(np.argmax), "argmin": real_only(np.argmin)})
def _(draw):
    arrays = [*draw.arrays(extreme=True), *draw.arrays(), *draw.large_arrays()]
    for x in [*arrays, *draw.large_arrays(extreme=True)]:
        yield call(x, keepdims=draw.flag())
        if x.ndim:
            yield call(x, draw.axis(x.ndim), keepdims=draw.flag())
    yield from bad_axes(draw, lambda axis: axis)
