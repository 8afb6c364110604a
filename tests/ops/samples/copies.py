"""Operators that copy or convert. A reference that writes does so to its own copy of the sample."""

from itertools import product

import numpy as np

from .draw import COMPLEXES, DTYPES, FLOAT32, INTEGERS, LAYOUTS, SHAPES
from .spec import call, invalid, samples_for
from .views import random_region, strided, view_at


def convertible(draw, shape, source, to):
    """An array whose conversion NumPy defines: no float is out of an integer's range."""
    if source.kind in "fc" and to.kind in "iu":
        values = draw.values(shape, source) * 10
        return draw.lay_out(abs(values).astype(source) if to.kind == "u" else values)
    return draw.array(shape, source, extreme=True)


def conversions(draw):
    """Pairs of an array and a dtype, but none that would drop an imaginary part."""
    for source, to in product(DTYPES, DTYPES):
        if source.kind != "c" or to.kind == "c":
            yield convertible(draw, draw.choice([(67,), (5, 19)]), source, to), to
    for x in [*draw.arrays(), *draw.large_arrays()]:
        yield x, draw.choice([x.dtype, np.result_type(x, FLOAT32)])


def assign(x, source):
    x[...] = np.copy(source) if isinstance(source, np.ndarray) else source
    return x


def assignments(draw):
    for source, dtype in conversions(draw):
        yield call(draw.target(source.shape, dtype), source)
    for shape, dtype in product(SHAPES, DTYPES):
        yield call(draw.target(shape, dtype), draw.array(draw.broadcastable(shape), dtype))
    for to, source in product(LAYOUTS[:-1], LAYOUTS):
        dtype = draw.choice(DTYPES)
        yield call(draw.array((67, 41), dtype, to), draw.array((67, 41), dtype, source))
    yield from fills(draw)


def fills(draw):
    for dtype, number in product(DTYPES, [True, 0, 100, 2.75]):
        yield call(draw.target(draw.shape(), dtype), number)
        yield call(draw.target(draw.shape(), dtype), draw.array((), dtype))
    yield call(draw.target((3,), COMPLEXES[0]), 1 - 2j)


def bad_writes(draw):
    yield invalid(OverflowError, draw.target((3,), INTEGERS[0]), 300, mentions=[300, "int8"])
    yield invalid(TypeError, draw.target((3,)), 1j, mentions=["float32"])
    yield invalid(ValueError, np.broadcast_to(draw.target((3,)), (2, 3)), 0.0)


samples_for({"strided_copy": lambda to, source: (assign(to, source), None)[1]})(assignments)


@samples_for({"copy_": assign})
def _(draw):
    yield from assignments(draw)
    yield from (call(x, y) for x, y in draw.overlapping(FLOAT32))
    yield call(draw.target((3,)), draw.array((1, 1, 3)))
    for shapes in [((3,), (4,)), ((3,), (2, 3)), ((2, 1), (2, 3))]:
        yield invalid(ValueError, *map(draw.target, shapes), mentions=shapes)
    yield invalid(TypeError, draw.target((3,)), draw.array((3,), COMPLEXES[0]))
    yield from bad_writes(draw)


@samples_for({"fill_": assign})
def _(draw):
    yield from fills(draw)
    x = draw.target((67,))
    yield call(x, x[5, ...])
    yield from bad_writes(draw)


@samples_for({"copy": np.ndarray.copy, "contiguous": lambda x: np.asarray(x, order="C")})
def _(draw):
    yield from map(call, [*draw.arrays(extreme=True), *draw.large_arrays()])


@samples_for({"transfer": lambda x, device: x.copy()})
def _(draw):
    yield from (call(x, "cpu") for x in draw.arrays())


@samples_for({"cast": np.ndarray.astype}, row_major=False)
def _(draw):
    yield from (call(x, dtype) for x, dtype in conversions(draw))


@samples_for({"astype": np.ndarray.astype}, row_major=False)
def _(draw):
    yield from (call(x, dtype, copy=draw.flag()) for x, dtype in conversions(draw))
    yield invalid(TypeError, draw.array((3,)), "float31")


@samples_for({"to": lambda x, device, dtype: x.astype(dtype, copy=False)}, row_major=False)
def _(draw):
    yield from (call(x, draw.choice([None, "cpu"]), dtype) for x, dtype in conversions(draw))


@samples_for({"type_as": lambda x, other: x.astype(other.dtype, copy=False)}, row_major=False)
def _(draw):
    yield from (call(x, draw.array((2,), dtype)) for x, dtype in conversions(draw))


@samples_for({"restride": lambda x, strides: x.copy()}, row_major=False)
def _(draw):
    for x in draw.arrays():
        dense = draw.array(x.shape, x.dtype, draw.choice(LAYOUTS[:2]))
        yield call(x, [stride // x.itemsize for stride in dense.strides])
    for strides in [(1,), (1, 1), (-3, 1)]:
        yield invalid(ValueError, draw.array((2, 3)), strides, mentions=[strides])


def slice_scatter(base, source, index):
    result = base.copy()
    assign(view_at(result, index), source)
    return result


@samples_for({"slice_scatter": slice_scatter})
def _(draw):
    for base in draw.arrays():
        index = draw.index(base.shape)
        source = draw.array(draw.broadcastable(view_at(base, index).shape), base.dtype)
        yield call(base, draw.choice([source, source, 1]), index)
    yield invalid(ValueError, draw.array((4,)), draw.array((3,)), (slice(2),), mentions=[(3,)])
    yield invalid(IndexError, draw.array((4,)), 0.0, (7,), mentions=[7, 4])


@samples_for({"strided_gather": lambda base, *region: strided(base.flatten(), *region).copy()})
def _(draw):
    for base in draw.arrays():
        if base.size:
            yield call(base, *random_region(draw, base.size))
    yield invalid(ValueError, draw.array((4,)), (3,), (2,), 0)
    yield invalid(ValueError, draw.array((4,)), (3,), (-1,), 1)


def strided_scatter(base, source, *region):
    result = base.flatten()
    assign(strided(result, *region), source)
    return result.reshape(base.shape)


@samples_for({"strided_scatter": strided_scatter})
def _(draw):
    for base in draw.arrays():
        if base.size:
            region = random_region(draw, base.size)
            places = strided(np.arange(base.size), *region)
            source = draw.array(draw.broadcastable(places.shape), base.dtype)
            overlaps = len(np.unique(places)) < places.size
            yield (
                invalid(ValueError, base, source, *region)
                if overlaps
                else call(base, source, *region)
            )
    yield invalid(ValueError, draw.array((4,)), 0.0, (3,), (2,), 0)
