"""Factorisations of matrices, and Fourier transforms."""

from itertools import product

import numpy as np

from .draw import COMPLEXES, FLOAT32, FLOAT64, INT64, LAYOUTS
from .spec import call, invalid, samples_for

INEXACT = [FLOAT32, FLOAT64, *COMPLEXES]
SQUARE = [(0, 0), (1, 1), (2, 2), (5, 5), (0, 3, 3), (2, 0, 0), (2, 3, 4, 4), (70, 70)]
OBLONG = [(3, 5), (5, 3), (2, 4, 1), (3, 0), (0, 3), (0, 2, 3)]


def listed(function):
    return lambda *args, **kwargs: list(function(*args, **kwargs))


def regular(draw, shapes=SQUARE, dtypes=(*INEXACT, INT64)):
    """Matrices whose diagonals dominate and are well spread, so that every answer is stable."""
    for shape, dtype in product(shapes, dtypes):
        spread = np.eye(*shape[-2:]) * 32 * (max(shape[-2:]) + np.arange(shape[-1]))
        values = draw.values(shape, dtype) + spread
        yield draw.lay_out(values.astype(dtype), draw.choice(LAYOUTS[:4]))


def not_square(draw):
    for shape in [(3,), (2, 3), ()]:
        yield invalid(ValueError, draw.array(shape), mentions=[shape])


@samples_for({"inv": np.linalg.inv}, ulps=64, floor=0.1)
def _(draw):
    yield from map(call, regular(draw))
    yield invalid(ValueError, np.ones((2, 2)), mentions=["singular"])
    yield from not_square(draw)


@samples_for({"det": np.linalg.det, "slogdet": listed(np.linalg.slogdet)}, ulps=128)
def _(draw):
    yield from map(call, regular(draw, SQUARE[:-1]))
    yield from [call(np.ones((2, 2))), call(np.array([[0.0, 2], [3, 0]]))]
    yield from not_square(draw)


@samples_for({"solve": np.linalg.solve}, ulps=64, floor=1)
def _(draw):
    for a in regular(draw):
        n = a.shape[-1]
        for shape in [(n,), (n, 2), (n, 0), (2, *draw.broadcastable(a.shape[:-2]), n, 3)]:
            yield call(a, draw.array(shape, a.dtype))
    yield call(np.eye(2, dtype=FLOAT32), draw.array((2,), COMPLEXES[1]))
    yield invalid(ValueError, np.ones((2, 2)), np.ones(2), mentions=["singular"])
    for shape in [(3,), (3, 2), ()]:
        yield invalid(ValueError, np.eye(2), draw.array(shape), mentions=[shape])


@samples_for({"cholesky": np.linalg.cholesky}, ulps=64, floor=4)
def _(draw):
    for x in regular(draw):
        yield from [call(x), call(x, upper=True)]
    yield invalid(ValueError, -np.eye(2), mentions=["positive definite"])
    yield from not_square(draw)


def not_finite():
    return (
        invalid(ValueError, np.array([[1, 2], [bad, 4]]), mentions=["nan"])
        for bad in (np.inf, np.nan)
    )


@samples_for({"eigvalsh": np.linalg.eigvalsh, "svdvals": np.linalg.svdvals}, ulps=256)
def _(draw):
    yield from map(call, regular(draw))
    yield from not_finite()


def always_complex(*results):
    return [x.astype(np.result_type(x, np.complex64)) for x in results]


# The order and the signs of these are free, so linalg_test.py checks the values by multiplying out.
@samples_for(
    {
        "eigh": listed(np.linalg.eigh),
        "eig": lambda x: always_complex(*np.linalg.eig(x)),
        "eigvals": lambda x: always_complex(np.linalg.eigvals(x))[0],
    },
    ulps=None,
)
def _(draw):
    yield from map(call, regular(draw))
    yield from [*not_finite(), *not_square(draw)]


@samples_for({"qr": listed(np.linalg.qr)}, ulps=None)
def _(draw):
    for x in regular(draw, SQUARE + OBLONG):
        yield from [call(x), call(x, mode="complete")]
    yield invalid(ValueError, np.eye(2), mode="thin", mentions=["thin"])


@samples_for({"svd": listed(np.linalg.svd)}, ulps=None)
def _(draw):
    for x in regular(draw, SQUARE + OBLONG):
        yield from [call(x), call(x, full_matrices=False)]
    yield from not_finite()


def signals(draw, dtypes):
    shapes = [(1,), (2,), (12,), (37,), (3, 10), (4, 1, 7), (0, 4), (130, 67)]
    for shape, dtype in product(shapes, dtypes):
        x = draw.array(shape, dtype)
        yield call(x)
        for n in [1, 6, 41]:
            axis = draw.axis(len(shape)) if x.size else -1
            yield call(x, n, axis, draw.choice(["backward", "ortho", "forward"]))
    x = draw.array((4,))
    yield from [invalid(ValueError, x, 0), invalid(ValueError, x, norm="none", mentions=["none"])]
    yield invalid(np.exceptions.AxisError, x, axis=1)


@samples_for({name: getattr(np.fft, name) for name in ["fft", "ifft", "irfft"]}, ulps=16, floor=64)
def _(draw):
    yield from signals(draw, [*INEXACT, INT64])


@samples_for({"rfft": np.fft.rfft}, ulps=16, floor=64)
def _(draw):
    yield from signals(draw, [FLOAT32, FLOAT64, INT64])
    yield invalid(TypeError, draw.array((4,), COMPLEXES[0]), mentions=["complex64"])
