"""Operators whose results are, or may be, views."""

import math
from itertools import product

import numpy as np

from .draw import DTYPES, FLOAT32, FLOAT64, INT64, SHAPES
from .reductions import AxisError
from .spec import call, invalid, samples_for

WITH_AXES = SHAPES[1:]
MATRICES = [shape for shape in SHAPES if len(shape) > 1]


def buffer_of(array):
    """All the memory of which the array is a view, in one dimension."""
    while array.base is not None:
        array = array.base
    return array.ravel("K")


def strided(buffer, shape, strides, offset=0):
    size = buffer.itemsize
    return np.ndarray(shape, buffer.dtype, buffer, offset * size, [s * size for s in strides])


def random_region(draw, size):
    """The shape, strides and offset of some elements among `size`, which may repeat."""
    while True:
        shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 3))]
        strides = [draw.randint(-6, 9) for _ in shape]
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        below, above = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        if below + above < size:
            return shape, strides, draw.randint(below, size - 1 - above)


def view_at(x, index):
    """An ellipsis makes NumPy give a 0-d view in place of a scalar."""
    return x[index if ... in index else (*index, ...)]


@samples_for({"slice": view_at})
def _(draw):
    for x in draw.arrays():
        yield from (call(x, draw.index(x.shape)) for _ in range(4))
    x = draw.array((4, 3))
    huge = [None, 2**63 - 1, -(2**63), 2**70]
    yield from (call(x, (slice(*bounds),)) for bounds in product(huge, repeat=3))
    yield invalid(IndexError, x, (7,), mentions=[7, 4])
    yield invalid(IndexError, x, (0, -4), mentions=[-4, 3])
    yield invalid(IndexError, x, (0, 0, 0), mentions=[3])
    yield invalid(IndexError, x, (..., ...))
    yield invalid(ValueError, x, (slice(None, None, 0),))


def permutations(draw):
    for x in draw.arrays():
        yield call(x, draw.axes(x.ndim, x.ndim))
    x = draw.array((2, 3))
    yield invalid(ValueError, x, (0,))
    yield invalid(ValueError, x, (1, -1))
    yield invalid(AxisError, x, (0, 5), mentions=[5])


samples_for({"permute_dims": np.permute_dims})(permutations)


@samples_for({"transpose": np.transpose})
def _(draw):
    yield from permutations(draw)
    yield from (call(draw.array(shape)) for shape in SHAPES)


@samples_for({"matrix_transpose": np.matrix_transpose})
def _(draw):
    yield from map(call, draw.arrays())


@samples_for({"swapaxes": np.swapaxes})
def _(draw):
    for x in draw.arrays(shapes=WITH_AXES):
        yield call(x, draw.axis(x.ndim), draw.axis(x.ndim))
    yield invalid(AxisError, draw.array((2, 3)), 0, -3, mentions=[-3])


@samples_for({"squeeze": lambda x, axis=None: np.squeeze(x[...], axis)})
def _(draw):
    for x in draw.arrays(shapes=[*SHAPES, (1, 4, 1, 1)]):
        yield from [call(x), call(x, draw.axes(x.ndim))]
    yield invalid(ValueError, draw.array((1, 7)), (1,), mentions=[7])
    yield invalid(AxisError, draw.array((1, 7)), (2,), mentions=[2])


@samples_for({"expand_dims": np.expand_dims})
def _(draw):
    for x in draw.arrays():
        count = draw.randint(0, 3)
        yield call(x, draw.choice([draw.axis(x.ndim + 1), draw.axes(x.ndim + count, count)]))
    yield invalid(AxisError, draw.array((2, 3)), (0, 4), mentions=[4])
    yield invalid(ValueError, draw.array((2, 3)), (0, -4))
    yield invalid(ValueError, np.ones((1,) * 64), 0)


@samples_for({"unsqueeze": np.expand_dims})
def _(draw):
    for x in draw.arrays():
        yield call(x, draw.axis(x.ndim + 1))
    yield invalid(AxisError, draw.array((2, 3)), 3, mentions=[3])
    yield invalid(ValueError, np.ones((1,) * 64), 0)


def regrouped(draw, shape):
    """Another shape of the same size, made by splitting and merging axes. It may hold a -1."""
    sizes = []
    for size in shape:
        factor = draw.choice([f for f in range(1, 8) if size % f == 0])
        for part in [factor, size // factor]:
            if sizes and draw.flag():
                sizes[-1] *= part
            else:
                sizes.append(part)
    if draw.random() < 0.2:
        draw.shuffle(sizes)
    if sizes and draw.flag():
        sizes[draw.randrange(len(sizes))] = -1
    return tuple(sizes)


def reshapes(draw):
    for x in draw.arrays():
        yield from (call(x, regrouped(draw, x.shape)) for _ in range(3))
    x = draw.array((2, 3))
    for shape in [(4, 2), (4, -1), (-1, -1), (0, -1)]:
        yield invalid(ValueError, x, shape, mentions=[shape])
    wraps_to_six = (2**63 - 1, 2**63 - 1, 6)
    yield invalid(ValueError, x, wraps_to_six, mentions=[2**63 - 1])


samples_for({"view": lambda x, shape: x.reshape(shape, copy=False)})(reshapes)


@samples_for({"reshape": np.ndarray.reshape})
def _(draw):
    for sample in reshapes(draw):
        sample.kwargs["copy"] = draw.choice([None, None, False, True])
        yield sample


@samples_for({"view_dtype": np.ndarray.view})
def _(draw):
    for source, to in product(DTYPES, DTYPES[1:]):  # Most bytes are not valid bools.
        yield call(draw.values((3, 16), source), to)
        if source.itemsize >= to.itemsize:
            yield call(draw.array((3, 4), source, draw.choice(["contiguous", "transposed"])), to)
    yield call(draw.array((3, 4), FLOAT64, "mixed"), INT64)
    yield invalid(ValueError, np.ones(3, FLOAT32), FLOAT64, mentions=["float32", "float64"])
    yield invalid(ValueError, np.ones((), FLOAT64), FLOAT32)


@samples_for({"broadcast_to": np.broadcast_to})
def _(draw):
    for shape, dtype in product(SHAPES, DTYPES):
        yield call(draw.array(draw.broadcastable(shape), dtype), shape)
    for source, shape in [((3,), (4,)), ((1, 3), (3,)), ((3,), (1,))]:
        yield invalid(ValueError, draw.array(source), shape, mentions=[source, shape])
    yield invalid(ValueError, draw.array((1,)), (-1,), mentions=[-1])
    yield invalid(ValueError, draw.array((1,)), (2**40, 2**40), mentions=[2**40])


@samples_for({"flip": lambda x, axis: np.flip(x, axis) if x.ndim else x[...]})
def _(draw):
    for x in draw.arrays():
        yield call(x, axis=draw.choice([None, draw.axes(x.ndim)]))
    yield invalid(AxisError, draw.array((2, 3)), axis=(2,), mentions=[2])
    yield invalid(ValueError, draw.array((2, 3)), axis=(0, 0))


@samples_for({"diagonal": np.diagonal})
def _(draw):
    for x in draw.arrays(shapes=MATRICES):
        yield from [call(x), call(x, draw.randint(-6, 6), *draw.axes(x.ndim, 2))]
    yield invalid(ValueError, draw.array((3,)))
    yield invalid(ValueError, draw.array((3, 3)), 0, 1, -1)
    yield invalid(AxisError, draw.array((3, 3)), 0, 0, 2, mentions=[2])


def unfold(x, axis, size, step):
    axis %= x.ndim
    shape = [*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size]
    strides = [*x.strides[:axis], x.strides[axis] * step, *x.strides[axis + 1 :], x.strides[axis]]
    return strided(buffer_of(x), shape, [s // x.itemsize for s in strides], offset_of(x))


def offset_of(array):
    """How many elements into its buffer the array starts."""
    return (array.ctypes.data - buffer_of(array).ctypes.data) // array.itemsize if array.size else 0


@samples_for({"unfold": unfold})
def _(draw):
    for x in draw.arrays(shapes=[shape for shape in WITH_AXES if math.prod(shape)]):
        axis = draw.axis(x.ndim)
        yield call(x, axis, draw.randint(1, x.shape[axis]), draw.randint(1, 4))
    x = draw.array((4,))
    yield invalid(ValueError, x, 0, 5, 1, mentions=[5, 4])
    yield invalid(ValueError, x, 0, 2, 0, mentions=[0])
    yield invalid(AxisError, x, 1, 2, 1, mentions=[1])


@samples_for({"as_strided": lambda x, *region: strided(buffer_of(x), *region)})
def _(draw):
    for x in draw.arrays():
        yield call(x, *random_region(draw, buffer_of(x).size))
    outside = [((5,), (1,), 0), ((2,), (1,), 3), ((2,), (-1,), 0), ((1,), (1,), -1)]
    overflowing = [((5,), (2**62,), 0), ((2,), (2**62,), 0), ((1,), (1,), 2**62)]
    for region in [*outside, *overflowing, ((2, 2), (1,), 0), ((-1,), (1,), 2)]:
        yield invalid(ValueError, np.ones(4), *region)


@samples_for({"split": np.split})
def _(draw):
    for x in draw.arrays(shapes=WITH_AXES):
        axis = draw.axis(x.ndim)
        positions = [draw.randint(-3, x.shape[axis] + 2) for _ in range(draw.randint(0, 3))]
        yield from [call(x, draw.randint(1, 4), axis), call(x, positions, axis)]
    yield invalid(ValueError, draw.array((7,)), 2, mentions=[7, 2])
    yield invalid((ValueError, ZeroDivisionError), draw.array((4,)), 0)
    yield invalid(AxisError, draw.array((4,)), 2, 1, mentions=[1])


@samples_for(
    {"unstack": lambda x, axis: [np.moveaxis(x, axis, 0)[i, ...] for i in range(x.shape[axis])]}
)
def _(draw):
    for x in draw.arrays(shapes=WITH_AXES):
        yield call(x, axis=draw.axis(x.ndim))
    yield invalid(ValueError, draw.array(()), axis=0)
    yield invalid(AxisError, draw.array((4,)), axis=1, mentions=[1])
