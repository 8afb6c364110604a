"""Products, spreads, running totals and differences."""

import math

import numpy as np

from .draw import BOOL, DTYPES, FLOAT32, FLOATS, INT64, INTEGERS, REALS, SHAPES
from .reductions import AxisError, accumulating, bad_axes, over_axes
from .spec import call, invalid, samples_for


def factors(draw, shape, dtype):
    """Near the unit circle, so that no order of multiplication overflows."""
    values = draw.values(shape, dtype)
    if dtype.kind in "fc":
        values = np.sign(values) * (1 + draw.values(shape, FLOAT32) / 64)
    return draw.lay_out(np.asarray(values, dtype))


@samples_for({"prod": accumulating(np.prod)}, ulps=64)
def _(draw):
    for shape in [*SHAPES, (70, 35)]:
        for dtype in DTYPES:
            x = factors(draw, shape, dtype)
            yield call(x, draw.axes(x.ndim), keepdims=draw.flag())
            yield call(x)
    for x in draw.large_arrays([INT64]):
        yield from (call(draw.lay_out(x | 1), axis) for axis in [None, 0, -1])  # It wraps.
    for dtype in DTYPES:
        yield call(draw.lay_out(abs(draw.values((3, 4), INT64))), 1, dtype=dtype)
    yield call(np.array([[np.inf, 0], [np.nan, 1], [-0.0, 2]]), 1)
    yield call(np.array([1000, 1000, 0.001], np.float16))  # A float16 product would overflow.
    yield from bad_axes(draw, lambda axis: (axis,))


def spread(finish):
    def reference(x, axis=None, *, correction=0.0, keepdims=False):
        wide = x.astype(np.result_type(x, np.longdouble))
        squares = abs(wide - wide.mean(axis, keepdims=True)) ** 2
        total = squares.sum(axis, keepdims=keepdims)
        freedom = x.size / max(total.size, 1) - correction
        return finish(total / (freedom if freedom > 0 else np.nan)).astype(x.var().dtype)

    return reference


@samples_for({"var": spread(np.positive), "std": spread(np.sqrt)}, ulps=16, floor=1)
def _(draw):
    yield from over_axes(draw, extreme=False)
    for x in draw.arrays():
        yield call(x, draw.axes(x.ndim), correction=draw.choice([1.0, 0.5, 7.0, -1.0]))
    yield call(draw.values((5000,), FLOAT32).astype(float) + 1e6)
    yield call(np.array([-1000, 1000], np.float16))  # Only the deviation fits a float16.
    yield call(np.array([[1, np.inf], [1, np.nan]]), 1)


def cumulative(function):
    def reference(x, axis=None, *, dtype=None, include_initial=False):
        if x.ndim == 0:
            raise ValueError if axis is None else AxisError(axis, 0)
        result = function(x, axis=axis, dtype=dtype, include_initial=include_initial)
        if result.dtype.kind not in "fc":
            return result
        wide = x.astype(result.dtype).astype(np.result_type(result.dtype, np.longdouble))
        return function(wide, axis=axis, include_initial=include_initial).astype(result.dtype)

    return reference


def along_each_axis(draw, arrays):
    for x in arrays:
        for axis in [None, *range(-1, x.ndim - 1)]:
            yield call(x, axis, include_initial=draw.flag())
    for dtype in DTYPES:
        yield call(draw.lay_out(abs(draw.values((9, 4), draw.choice(REALS)))), 1, dtype=dtype)
    yield from bad_axes(draw, lambda axis: axis)
    yield invalid(ValueError, draw.array((2, 3)), mentions=[(2, 3)])


@samples_for({"cumulative_sum": cumulative(np.cumulative_sum)}, ulps=1, floor=1)
def _(draw):
    arrays = [*draw.arrays(), *draw.arrays(INTEGERS, [(9, 67)], extreme=True)]
    yield from along_each_axis(draw, [*arrays, *draw.large_arrays()])
    for dtype in FLOATS:
        yield call(np.array([[1, np.inf, 2], [np.inf, -np.inf, 0], [1, np.nan, 1]], dtype), 1)
        yield call(np.full(5000, 0.1, dtype))  # A plain running total would drift.


@samples_for({"cumulative_prod": cumulative(np.cumulative_prod)}, ulps=32)
def _(draw):
    arrays = [factors(draw, shape, dtype) for shape in SHAPES for dtype in DTYPES]
    arrays += [draw.lay_out(x | 1) for x in draw.large_arrays([INT64])]
    yield from along_each_axis(draw, arrays)


def diff(x, n=1, axis=-1, prepend=None, append=None):
    """Unlike NumPy's, it joins the ends and copies even if n is 0, as the standard has it."""
    if x.ndim == 0:
        raise ValueError
    ends = {
        name: end for name, end in [("prepend", prepend), ("append", append)] if end is not None
    }
    if n == 0:
        return np.concat([part for part in (prepend, x, append) if part is not None], axis)
    return np.diff(x, min(n, 100), axis, **ends)


@samples_for({"diff": diff}, row_major=False)
def _(draw):
    for x in draw.arrays():
        yield call(x)
        if x.ndim:
            axis = draw.axis(x.ndim)
            shape = list(x.shape)
            shape[axis] = draw.randint(0, 2)
            ends = [draw.choice([None, draw.array(shape, x.dtype)]) for _ in range(2)]
            yield call(x, draw.randint(0, 3), axis, *ends)
    yield call(draw.array((2, 3)), prepend=np.array(math.pi), append=np.array(True, BOOL))
    yield call(draw.array((5,)), 2**62)
    yield invalid(ValueError, draw.array((3,)), -1, mentions=[-1])
    yield invalid(AxisError, draw.array((3,)), axis=1, mentions=[1])
    yield invalid(ValueError, draw.array((2, 3)), prepend=draw.array((3, 1)), mentions=[(3, 1)])
