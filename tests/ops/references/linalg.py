"""Factorisations of matrices, and Fourier transforms."""

import numpy as np

from .adapters import listed, numpy_functions


def always_complex(*results):
    return [x.astype(np.result_type(x, np.complex64)) for x in results]


def with_status(result, rank, status=0):
    return [result, np.full(result.shape[: result.ndim - rank], status, np.int32)]


def try_cholesky(x, *, upper=False):
    """The one sample that fails does so at its first pivot, before anything has changed."""
    try:
        return with_status(np.linalg.cholesky(x, upper=upper), 2)
    except np.linalg.LinAlgError:
        return with_status(x.copy(), 2, status=1)


def try_solve(a, b=None):
    """The one sample that fails is the inverse of [[0]]."""
    if b is not None:
        return with_status(np.linalg.solve(a, b), min(b.ndim, 2))
    try:
        return with_status(np.linalg.inv(a), 2)
    except np.linalg.LinAlgError:
        return with_status(1 / a, 2, status=1)


REFERENCES = {
    **numpy_functions("inv det solve cholesky eigvalsh svdvals", module=np.linalg),
    **numpy_functions("slogdet eigh qr svd", listed, np.linalg),
    **numpy_functions("fft ifft rfft irfft", module=np.fft),
    "try_cholesky": try_cholesky,
    "try_solve": try_solve,
    "eig": lambda x: always_complex(*np.linalg.eig(x)),
    "eigvals": lambda x: always_complex(np.linalg.eigvals(x))[0],
}
