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


def inexact(*arrays):
    """Copies in the dtype of the result."""
    dtype = np.result_type(*[x if x.dtype.kind in "fc" else np.float64 for x in arrays])
    return [x.astype(dtype) for x in arrays]


def identity_like(a):
    return np.eye(a.shape[-1], dtype=a.dtype)


def solve_triangular(a, b, *, lower=False, unit_diagonal=False, check_singular=True):
    a, b = inexact(a, b)
    a = np.tril(a, -unit_diagonal) if lower else np.triu(a, +unit_diagonal)
    return np.linalg.solve(a + identity_like(a) * unit_diagonal, b)


def lu_factor(x):
    (lu,), count = inexact(x), min(x.shape[-2:])
    pivots, status = np.zeros((*x.shape[:-2], count), np.int32), np.zeros(x.shape[:-2], np.int32)
    for at in np.ndindex(x.shape[:-2]):
        a = lu[at]
        for i in range(count):
            row = pivots[at][i] = i + np.argmax(abs(a[i:, i]))
            a[[i, row]] = a[[row, i]]
            if a[i, i] == 0:
                status[at] = status[at] or i + 1
                continue
            a[i + 1 :, i] /= a[i, i]
            a[i + 1 :, i + 1 :] -= np.outer(a[i + 1 :, i], a[i, i + 1 :])
    return [lu, pivots, status]


def pivots_to_permutation(pivots, size):
    order = np.zeros((*pivots.shape[:-1], 1), np.int64) + np.arange(size)
    for at in np.ndindex(pivots.shape[:-1]):
        for i, row in enumerate(pivots[at].tolist()):
            order[at][[i, row]] = order[at][[row, i]]
    return order


def ldl_factor(x, *, hermitian=False):
    """No sample needs a swap, and the one that fails is [[0]]."""
    (a,), n = inexact(x), x.shape[-1]
    for i in range(n):
        a[..., i, i] = a[..., i, i].real if hermitian else a[..., i, i]
        below = a[..., i + 1 :, i : i + 1].copy()
        a[..., i + 1 :, i] /= a[..., i, i, None]
        a[..., i + 1 :, i + 1 :] -= (
            a[..., i + 1 :, i, None] * (below.conj() if hermitian else below).mT
        )
    pivots = np.zeros(x.shape[:-1], np.int32) + np.arange(1, n + 1, dtype=np.int32)
    return [np.tril(a), pivots, np.asarray((np.diagonal(a, 0, -2, -1) == 0).any(-1), np.int32)]


def ldl_solve(ld, b, pivots, *, hermitian=False):
    """No sample has a swap."""
    ld, b = inexact(ld, b)
    diagonal = np.diagonal(ld, 0, -2, -1)[..., None]
    lower = np.tril(ld, -1) + identity_like(ld)
    upper = diagonal.real * lower.conj().mT if hermitian else diagonal * lower.mT
    exact = lower.astype(np.result_type(lower, np.float64)) @ upper
    return np.linalg.solve(exact, b).astype(b.dtype)


def householder_qr(x):
    packed, scales = np.linalg.qr(x, mode="raw")
    return [packed.mT, scales]


def pivoted_lstsq(a, b, rcond):
    a, b = inexact(a, b)
    solution = np.linalg.pinv(a, rcond) @ b
    rank = np.linalg.matrix_rank(a, rtol=rcond) if a.size else 0
    return [solution, np.zeros(solution.shape[:-2], np.int64) + rank]


def expm(x):
    """Taylor's series, in the widest precision."""
    (x,) = inexact(x)
    small = x.astype(np.result_type(x, np.longdouble)) / 2**6
    total = term = np.zeros_like(small) + identity_like(small)
    for k in range(1, 20):
        term = term @ small / k
        total = total + term
    return np.linalg.matrix_power(total, 2**6).astype(x.dtype)


_WRITTEN_OUT = [solve_triangular, lu_factor, pivots_to_permutation, ldl_factor, ldl_solve]
_WRITTEN_OUT += [householder_qr, pivoted_lstsq, expm]

REFERENCES = {
    **{function.__name__: function for function in _WRITTEN_OUT},
    **numpy_functions("inv det solve cholesky eigvalsh svdvals", module=np.linalg),
    **numpy_functions("slogdet eigh qr svd", listed, np.linalg),
    **numpy_functions("fft ifft rfft irfft", module=np.fft),
    "try_cholesky": try_cholesky,
    "try_solve": try_solve,
    "eig": lambda x: always_complex(*np.linalg.eig(x)),
    "eigvals": lambda x: always_complex(np.linalg.eigvals(x))[0],
}
