"""Operators that pick elements or join tensors."""

from itertools import product

import numpy as np

from .draw import DTYPES, INT64, INTEGERS, SHAPES
from .reductions import AxisError
from .spec import call, invalid, numpy_functions, samples_for


def indices(draw, size):
    dtype = draw.choice([INT64, draw.choice(INTEGERS)])
    shape = draw.choice([(), (0,), (5,), (2, 3)]) if size else (0,)
    limit = min(size, 100) or 1
    return draw.lay_out(draw.numpy.integers(-limit * (dtype.kind == "i"), limit, shape, dtype))


def take(x, indices, axis=None):
    return np.take(x, indices.astype(np.int64), axis)


def bad_indices(draw, make):
    """`make` turns a table of 4 rows and indices into arguments."""
    table = draw.array((4, 3))
    for bad in [4, -5, 2**40]:
        yield invalid(IndexError, *make(table, np.array([0, bad, 1])), mentions=[bad, 4])
    yield invalid(IndexError, *make(table, np.array([2**64 - 1], np.uint64)))
    yield invalid(IndexError, *make(draw.array((0, 3)), np.array([0])), mentions=[0])
    yield invalid((TypeError, IndexError), *make(table, np.array([1.0])), mentions=["float64"])


@samples_for({"gather": take})
def _(draw):
    for x in [*draw.arrays(shapes=SHAPES[1:]), *draw.large_arrays()]:
        axis = draw.axis(x.ndim)
        yield call(x, indices(draw, x.shape[axis]), axis)
    yield call(draw.array((50, 67)), draw.numpy.integers(-50, 50, 5003), 0)
    yield from bad_indices(draw, lambda table, rows: (table, rows, 0))
    yield invalid(AxisError, draw.array((2, 3)), np.array([0]), 2, mentions=[2])


@samples_for({"take": take})
def _(draw):
    for x in draw.arrays(shapes=SHAPES[1:]):
        axis = draw.choice([None, draw.axis(x.ndim)])
        yield call(x, indices(draw, x.size if axis is None else x.shape[axis]), axis=axis)
    yield from bad_indices(draw, lambda table, rows: (table[:, 0], rows))


@samples_for({"embedding": lambda rows, table: take(table, rows, 0)})
def _(draw):
    for table in draw.arrays(shapes=[(1, 1), (33, 5), (4, 67), (3, 0)]):
        yield call(indices(draw, len(table)), table)
    yield from bad_indices(draw, lambda table, rows: (rows, table))


@samples_for({"concat": np.concat})
def _(draw):
    for x in draw.arrays(shapes=SHAPES[1:]):
        axis = draw.axis(x.ndim)
        parts = [x]
        for _ in range(draw.randint(0, 3)):
            shape = list(x.shape)
            shape[axis] = draw.randint(0, 4)
            parts.append(draw.array(shape, x.dtype))
        yield call(draw.sample(parts, len(parts)), axis=draw.choice([axis, axis, None]))
    for one, other in product(DTYPES, DTYPES):
        yield call([draw.array((2,), one), draw.array((3,), other)])
    for dtypes in product([INTEGERS[0], INTEGERS[4], np.dtype("float16")], repeat=3):
        yield call([draw.array((2,), dtype) for dtype in dtypes])
    yield call([draw.array(()), draw.array((2, 2))], axis=None)
    for shapes in [((2, 3), (2, 4)), ((2, 3), (3,))]:
        yield invalid(ValueError, [*map(draw.array, shapes)], mentions=shapes)
    yield invalid(ValueError, [])
    yield invalid(ValueError, [draw.array(()), draw.array(())])
    yield invalid(AxisError, [draw.array((2, 3))], axis=2, mentions=[2])


@samples_for({"stack": np.stack})
def _(draw):
    for x in draw.arrays():
        others = [draw.array(x.shape, draw.choice(DTYPES)) for _ in range(draw.randint(0, 1))]
        yield call([x, *others, x], axis=draw.axis(x.ndim + 1))
    yield invalid(ValueError, [draw.array((2,)), draw.array((3,))], mentions=[(2,), (3,)])
    yield invalid(ValueError, [])
    yield invalid(AxisError, [draw.array((2, 3))], axis=3, mentions=[3])


@samples_for(numpy_functions("tril triu"))
def _(draw):
    for x in draw.arrays(shapes=[shape for shape in SHAPES if len(shape) > 1], extreme=True):
        yield call(x, k=draw.choice([0, 0, 1, -1, 3, -40, 40]))
    yield invalid(ValueError, draw.array(()))
