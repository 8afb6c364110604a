"""Operators that select by arrays of indices or by masks."""

import numpy as np

from .draw import BOOL, DTYPES, FLOAT32, INT64, INTEGERS, SHAPES
from .reductions import AxisError
from .spec import call, invalid, samples_for

WITH_ELEMENTS = [shape for shape in SHAPES if shape and 0 not in shape]


def within(draw, size, shape):
    dtype = draw.choice([INT64, draw.choice(INTEGERS)])
    limit = min(size, 100)
    return draw.lay_out(draw.numpy.integers(-limit * (dtype.kind == "i"), limit, shape, dtype))


def points(draw, x, shapes=((), (0,), (5,), (2, 3), (3, 1, 90))):
    """Index arrays for some consecutive axes, and the first of those axes."""
    axis = draw.randrange(x.ndim)
    sizes = x.shape[axis : draw.randint(axis + 1, x.ndim)]
    shape = draw.choice(shapes)
    return [within(draw, size, draw.broadcastable(shape)) for size in sizes], axis


def key(indices, axis):
    return (*[slice(None)] * axis, *indices, ...)


def index(x, indices, axis=0):
    return x[key(indices, axis)].copy()


def index_put(x, indices, values, axis=0):
    x[key(indices, axis)] = np.copy(values)
    return x


def bad_points(draw, *more):
    x, good = draw.target((4, 3)), np.array([0, 1, 2])
    for bad in [3, -4, 2**40, -(2**63), 2**63 - 1]:
        yield invalid(IndexError, x, [good, np.array([0, 1, bad])], *more, mentions=[bad, 3])
    yield invalid(IndexError, x, [np.array([2**64 - 1], np.uint64)], *more, mentions=[2**64 - 1])
    yield invalid(IndexError, x, [good, good[:2]], *more, mentions=[(3,), (2,)])
    yield invalid(IndexError, x, [good] * 3, *more, mentions=[(4, 3)])
    yield invalid(IndexError, x, [], *more)
    yield invalid(IndexError, x, [np.array([1.0])], *more, mentions=["float64"])
    yield invalid(IndexError, draw.target((0, 3)), [good], *more, mentions=[(0, 3)])
    yield invalid(AxisError, x, [good], *more, axis=2, mentions=[2])


@samples_for({"index": index})
def _(draw):
    for x in draw.arrays(shapes=WITH_ELEMENTS):
        yield call(x, *points(draw, x))
    yield call(draw.array((50, 67)), [within(draw, 50, (300, 1)), within(draw, 67, (211,))])
    yield call(draw.array((0, 3)), [np.array([], int)])
    yield from bad_points(draw)


@samples_for({"index_put_": index_put})
def _(draw):
    for model in draw.arrays(shapes=WITH_ELEMENTS):
        x = draw.target(model.shape, model.dtype)
        indices, axis = points(draw, x)
        shape = draw.broadcastable(index(x, indices, axis).shape)
        yield call(x, indices, draw.choice([1, draw.array(shape, x.dtype)]), axis)
    x, order = draw.target((67,), INT64), draw.numpy.permutation(67)
    yield from [call(x, [order], x), call(x, [order], x[::-1]), call(x, [x], order)]
    yield call(draw.target((67,)), [order], draw.array((1, 1, 67), INT64))
    yield invalid(ValueError, x, [order], draw.array((3,), INT64), mentions=[(3,), (67,)])
    yield invalid(OverflowError, draw.target((67,), INTEGERS[0]), [order], 300, mentions=[300])
    yield from bad_points(draw, 1)


@samples_for({"take_along_axis": lambda x, at, axis: np.take_along_axis(x, at, axis).copy()})
def _(draw):
    for x in draw.arrays(shapes=WITH_ELEMENTS):
        axis = draw.axis(x.ndim)
        shape = [draw.choice([size, size, 1]) for size in x.shape]
        shape[axis] = draw.randint(0, 5)
        yield call(x, within(draw, x.shape[axis], shape), axis)
    x = draw.array((4, 3))
    yield call(x, within(draw, 12, (5,)), None)
    yield invalid(ValueError, x, np.array([0]), 0, mentions=[(1,), (4, 3)])
    yield invalid(IndexError, x, np.array([[7]]), 0, mentions=[7, 4])
    yield invalid(AxisError, x, np.array([[0]]), 2, mentions=[2])


def masks(draw, shape):
    """With none, few, half and all set."""
    return [draw.lay_out(np.asarray(draw.numpy.random(shape) < p)) for p in (0, 0.02, 0.5, 1)]


@samples_for({"nonzero": lambda x: list(np.nonzero(x))})
def _(draw):
    yield from map(call, [*draw.arrays(extreme=True), *draw.large_arrays([BOOL, INT64])])
    yield from map(call, masks(draw, (3, 70, 45)))
    yield call(np.array([0, 1j, 1, 0]))


@samples_for({"masked_select": lambda x, mask: x[mask]})
def _(draw):
    for x in [*draw.arrays(), *draw.large_arrays([FLOAT32, INT64])]:
        yield call(x, draw.array(x.shape, BOOL))
    yield from (call(draw.array((3, 70, 45)), mask) for mask in masks(draw, (3, 70, 45)))
    yield invalid(IndexError, draw.array((2, 3)), draw.array((3,), BOOL), mentions=[(2, 3), (3,)])
    yield invalid(TypeError, draw.array((3,)), draw.array((3,)), mentions=["float32"])


def masked_fill(x, mask, value):
    np.copyto(x, np.copy(value), "unsafe", mask.copy())
    return x


@samples_for({"masked_fill_": masked_fill})
def _(draw):
    for model in draw.arrays():
        x = draw.target(model.shape, model.dtype)
        value = draw.choice([2.5, True, draw.array(draw.broadcastable(x.shape), x.dtype)])
        yield call(x, draw.array(draw.broadcastable(x.shape), BOOL), value)
    flags = draw.target((67,), BOOL)
    yield call(flags, flags[::-1], False)
    yield invalid(ValueError, flags, draw.array((2, 67), BOOL), 1, mentions=[(2, 67)])
    yield invalid(OverflowError, draw.target((67,), DTYPES[1]), flags, 300, mentions=[300])


@samples_for({"repeat_indices": lambda counts: np.repeat(np.arange(counts.size), counts.tolist())})
def _(draw):
    for dtype in INTEGERS:
        yield call(draw.lay_out(draw.numpy.integers(0, 4, draw.choice([1, 7, 67]), dtype)))
    yield invalid(ValueError, np.array([1, -2]), mentions=[-2])
    yield invalid(ValueError, np.array([2**62] * 3))
    yield invalid(ValueError, np.array([[1]]), mentions=[(1, 1)])
    yield invalid(TypeError, np.array([1.0]), mentions=["float64"])
