"""`numpy.linalg` and `numpy.fft`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import keyrail as kr
from keyrail import Tensor, fft, linalg
from keyrail._functions.products import conjugate
from keyrail._numpy.common import Unsupported, implements, tensors

_IS_NUMPY_1 = np.__version__.startswith("1.")

for _name in (
    *("cholesky", "det", "diagonal", "inv", "matmul", "matrix_norm", "matrix_power"),
    *("matrix_transpose", "norm", "slogdet", "svdvals", "trace", "vector_norm"),
):
    implements(f"linalg.{_name}")(getattr(linalg, _name))
for _name in fft.__all__:
    implements(f"fft.{_name}")(getattr(fft, _name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(f"fft.{_name}2")(partial(getattr(fft, f"{_name}n"), axes=(-2, -1)))


def _on_one_device(function: Callable[..., Tensor], a: Any, b: Any, **options: Any) -> Tensor:
    return function(*tensors(a, b), **options)


for _name in ("cross", "outer", "tensordot", "vecdot"):
    implements(f"linalg.{_name}")(partial(_on_one_device, getattr(linalg, _name)))
implements("tensordot")(partial(_on_one_device, kr.tensordot))


def _from_triangle(a: Tensor, triangle: str) -> Tensor:
    """Keyrail reads the lower triangle of a Hermitian matrix."""
    if triangle.upper() not in ("L", "U"):
        raise Unsupported
    return a if triangle.upper() == "L" else conjugate(a).mT


@implements("linalg.eigh")
def _eigh(a: Tensor, UPLO: str = "L") -> Any:
    return linalg.eigh(_from_triangle(a, UPLO))


@implements("linalg.eigvalsh")
def _eigvalsh(a: Tensor, UPLO: str = "L") -> Tensor:
    return linalg.eigvalsh(_from_triangle(a, UPLO))


def _gives_real(a: Tensor, eigenvalues: Tensor) -> bool:
    """Older releases of NumPy give real eigenvalues when they can."""
    tries = a.dtype.kind != "c" and np.linalg.eigvals([[1.0]]).dtype.kind == "f"
    return tries and not eigenvalues.imag.any()


@implements("linalg.eigvals")
def _eigvals(a: Tensor) -> Tensor:
    values = linalg.eigvals(a)
    return values.real if _gives_real(a, values) else values


@implements("linalg.eig")
def _eig(a: Tensor) -> Any:
    found = linalg.eig(a)
    values, vectors = found
    return linalg.EigResult(values.real, vectors.real) if _gives_real(a, values) else found


@implements("linalg.qr")
def _qr(a: Tensor, mode: Any = "reduced") -> Any:
    return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode=mode)


def _whole(a: Tensor, hermitian: bool) -> Tensor:
    """The matrix that NumPy sees, which with `hermitian` is made from the lower triangle."""
    return kr.tril(a) + conjugate(kr.tril(a, -1)).mT if hermitian else a


@implements("linalg.svd")
def _svd(
    a: Tensor, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = _whole(a, hermitian)
    return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)


@implements("linalg.pinv")
def _pinv(a: Tensor, rcond: Any = None, hermitian: bool = False, **given: Any) -> Tensor:
    if given and rcond is not None:
        raise Unsupported
    rtol = given.get("rtol", 1e-15 if rcond is None else rcond)
    return linalg.pinv(_whole(a, hermitian), rtol=rtol)


@implements("linalg.matrix_rank")
def _matrix_rank(a: Tensor, tol: Any = None, hermitian: bool = False, rtol: Any = None) -> Tensor:
    if a.ndim < 2:
        return a.any().astype(kr.int64)
    if tol is None:
        return linalg.matrix_rank(_whole(a, hermitian), rtol=rtol)
    if rtol is not None:
        raise Unsupported
    values = linalg.svdvals(_whole(a, hermitian))
    return (values > kr.asarray(tol, device=a.device)[..., None]).sum(-1)


@implements("linalg.solve")
def _solve(a: Any, b: Any) -> Tensor:
    a, b = tensors(a, b)
    if _IS_NUMPY_1 and b.ndim == a.ndim - 1:  # To it, that is a batch of vectors.
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b)


@implements("cross")
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = tensors(a, b)
    return kr.moveaxis(
        linalg.cross(kr.moveaxis(a, axisa, -1), kr.moveaxis(b, axisb, -1)), -1, axisc
    )
