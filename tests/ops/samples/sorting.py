"""Sorting, searching in what is sorted, and sets."""

import numpy as np

from .draw import COMPLEXES, DTYPES, FLOAT64, INT64, INTEGERS, REALS
from .pointwise import real_only
from .reductions import AxisError, bad_axes
from .spec import call, invalid, samples_for


def argsort(x, axis=-1, *, descending=False, stable=True):
    if x.ndim == 0:
        raise AxisError(axis, 0)
    if descending:
        x = -x if x.dtype.kind == "f" else ~x
    return np.argsort(x, axis, kind="stable")


def sort(x, axis=-1, **options):
    return np.take_along_axis(x, argsort(x, axis, **options), axis)


@samples_for({"sort": real_only(sort), "argsort": real_only(argsort)})
def _(draw):
    arrays = [*draw.arrays(REALS), *draw.arrays(REALS, extreme=True), *draw.large_arrays()]
    for x in [*arrays, *draw.arrays(REALS, [(40_000,)], extreme=True)]:
        yield call(x, draw.axis(x.ndim or 1), descending=draw.flag(), stable=draw.flag())
    # Keys that differ only in their last bits, among others that are far apart.
    close = 1 + draw.numpy.integers(0, 500, 3000) * np.finfo(FLOAT64).eps
    yield call(np.concat([[np.inf], close, -close]))
    yield from bad_axes(draw, lambda axis: axis)
    yield invalid(TypeError, draw.array((3,), COMPLEXES[0]), mentions=["complex64"])


@samples_for({"searchsorted": np.searchsorted})
def _(draw):
    for sought in [*draw.arrays(REALS, extreme=True), *draw.large_arrays()]:
        dtype = draw.choice([sought.dtype, sought.dtype, draw.choice(REALS)])
        x = draw.array((draw.choice([0, 1, 2, 7, 64, 100]),), dtype, extreme=True)
        side = draw.choice(["left", "right"])
        yield call(draw.lay_out(np.sort(x)), sought, side)
        yield call(x, sought, side, draw.lay_out(np.argsort(x).astype(draw.choice(INTEGERS[:-1]))))
    for number in [2, 2.5, 300, -1, True]:
        yield call(np.array([0, 2, 2, 255], np.uint8), number)
    x = np.arange(3.0)
    yield invalid(ValueError, draw.array((2, 3)), 1, mentions=[(2, 3)])
    yield invalid(ValueError, x, 1, "middle", mentions=["middle"])
    yield invalid(ValueError, x, 1, sorter=np.arange(2), mentions=[(2,), (3,)])
    yield invalid(TypeError, x, 1, sorter=x, mentions=["float64"])
    yield invalid(IndexError, x, x, sorter=np.array([0, 1, 7]), mentions=[7])
    yield invalid(TypeError, x, 1j, mentions=["complex128"])


def isin(x1, x2, *, invert=False):
    """NumPy's own takes two integers of `x1` that round to one float for a match."""
    return np.asarray(np.equal.outer(x1, np.ravel(x2)).any(-1) != invert)


@samples_for({"isin": isin})
def _(draw):
    for x in [*draw.arrays(extreme=True), *draw.large_arrays([INT64])]:
        others = draw.array(draw.shape(), draw.choice([x.dtype, FLOAT64]), extreme=True)
        yield call(x, others, invert=draw.flag())
        yield call(x, draw.lay_out(x.ravel()[:40:3]))
    x = np.array([0, 44, 255], np.uint8)
    for number in [44, 300, -1, 44.0, 0.5]:
        yield from [call(x, number), call(number, x)]
    signed = np.array([-1, -(2**63), 5, 2**62, 2**63 - 1])
    unsigned = np.array([2**64 - 1, 2**63, 5, 2**62 + 1], np.uint64)
    for a, b in [(signed, unsigned), (signed, 2**63), (unsigned, -1)]:
        yield from [call(a, b), call(b, a)]
    yield invalid(TypeError, x, "44")


def unique(*parts):
    def reference(x):
        found = np.unique_all(x)
        return [getattr(found, part) for part in parts] if parts else found.values

    return reference


@samples_for(
    {
        "unique_all": unique("values", "indices", "inverse_indices", "counts"),
        "unique_counts": unique("values", "counts"),
        "unique_inverse": unique("values", "inverse_indices"),
        "unique_values": unique(),
    }
)
def _(draw):
    yield from map(call, [*draw.arrays(DTYPES, extreme=True), *draw.large_arrays()])
    parts = draw.numpy.choice([0.0, -0.0, 1.0, np.inf, np.nan], 120)
    yield call(parts.view(np.complex128))
    yield invalid(TypeError, "text")
