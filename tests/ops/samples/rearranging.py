"""Operators that move axes about, repeat or rotate elements, or resize a tensor in place."""

import math

import numpy as np

from .draw import INT64, SHAPES
from .reductions import AxisError
from .spec import call, invalid, samples_for
from .views import buffer_of, offset_of


@samples_for({"moveaxis": np.moveaxis})
def _(draw):
    for x in draw.arrays():
        count = draw.randint(0, x.ndim)
        yield call(x, draw.axes(x.ndim, count), draw.axes(x.ndim, count))
    x = draw.array((2, 3))
    yield call(x, 0, -1)
    yield invalid(ValueError, x, (0, 1), (1,))
    yield invalid(ValueError, x, (0, 1), (1, -1))
    yield invalid(AxisError, x, 0, 2, mentions=[2])


@samples_for({"repeat": np.repeat})
def _(draw):
    for x in draw.arrays():
        axis = draw.choice([None, draw.axis(x.ndim)]) if x.ndim else None
        shape = draw.choice([(), (1,), (x.size if axis is None else x.shape[axis],)])
        counts = draw.lay_out(draw.numpy.integers(0, 4, shape))
        yield call(x, draw.choice([draw.randint(0, 3), counts]), axis)
    x = draw.array((2, 3))
    yield call(np.ones((1,) * 64), 2, 5)
    yield from (invalid(ValueError, x, bad, 0, mentions=[-1]) for bad in [-1, np.array([1, -1])])
    yield invalid(ValueError, x, np.array([1, 2, 3]), 0, mentions=[(3,), (2,)])
    yield invalid(ValueError, x, 2**62)
    yield invalid(TypeError, x, 1.5, mentions=[1.5])
    yield invalid(AxisError, x, 1, 2, mentions=[2])


@samples_for({"tile": lambda x, counts: np.tile(x, counts).copy()})
def _(draw):
    for x in draw.arrays():
        yield call(x, tuple(draw.choices([0, 1, 2, 3], [1, 4, 4, 2], k=draw.randint(0, 4))))
    yield call(np.ones((1,) * 64), 2)
    yield invalid(ValueError, draw.array((2,)), (2, -1), mentions=[-1])
    yield invalid(ValueError, draw.array((2,)), (1,) * 65, mentions=[64])


@samples_for({"roll": np.roll})
def _(draw):
    for x in draw.arrays():
        yield call(x, draw.randint(-70, 70))
        if x.ndim:
            axes = [draw.axis(x.ndim) for _ in range(draw.randint(1, 3))]
            yield call(x, draw.choice([3, [draw.randint(-9, 9) for _ in axes]]), axes)
    x = draw.array((7, 3))
    yield from (call(x, shift, 0) for shift in [2**63 - 1, -(2**63), (1, 2)])
    yield invalid(ValueError, x, (1, 2, 3), (0, 1))
    yield invalid(AxisError, x, 1, 2, mentions=[2])


def resized(x, shape):
    if tuple(shape) == x.shape:
        return x
    return buffer_of(x)[offset_of(x) :][: math.prod(shape)].reshape(shape)


def resizings(draw):
    """Those that fit the storage, which a sample shares with NumPy and so cannot grow."""
    for x in draw.arrays(shapes=[shape for shape in SHAPES if 0 not in shape]):
        room = buffer_of(x).size - offset_of(x)
        yield x, draw.choice([x.shape, (), (0, 2), (room,), (2, room // 2)])


@samples_for({"resize_": resized})
def _(draw):
    yield from (call(x, shape) for x, shape in resizings(draw))
    yield invalid(ValueError, draw.array((2,)), (2, -1), mentions=[-1])
    yield invalid(BufferError, draw.array((2,)), (1000,), mentions=["shares"])


@samples_for({"resize_as_": lambda x, other: resized(x, other.shape)})
def _(draw):
    yield from (call(x, draw.array(shape)) for x, shape in resizings(draw))


@samples_for({"set_": lambda x, source: source})
def _(draw):
    yield from (call(draw.array(draw.shape(), x.dtype), x) for x in draw.arrays())
    yield invalid(TypeError, draw.array((2,)), draw.array((2,), INT64), mentions=["int64"])
