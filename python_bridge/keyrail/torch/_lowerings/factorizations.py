"""Factorisations of matrices, and the functions of a matrix that follow from them."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.products import conjugate
from keyrail.torch._layouts import aten
from keyrail.torch._lowerings.common import check_same_dtype, filled, positions, widen
from keyrail.torch._table import Call, lowers, lowers_as_given

_CHECKS_OF_STATUS = (aten._linalg_check_errors.default, torch.ops.higher_order.with_effects)


def adjoint(x: Tensor) -> Tensor:
    return conjugate(x).mT


def identity_like(x: Tensor) -> Tensor:
    """One matrix, even if `x` is a batch."""
    rows, columns = x.shape[-2:]
    return (positions(rows, x.device, 1) == positions(columns, x.device)).to(x.dtype)


def absent(like: Tensor) -> Tensor:
    """What PyTorch gives for a result that was not asked for."""
    return filled([0], 0, like.dtype, like.device)


def check_matrices(name: str, *tensors: Tensor) -> None:
    """Keyrail would promote, where eager refuses."""
    check_same_dtype(name, *tensors)
    if tensors[0].dtype.kind not in "fc":
        raise TypeError(f"{name} needs floating-point or complex tensors, not {tensors[0].dtype}")


def must_succeed(call: Call, check_errors: bool) -> bool:
    """Whether a failure is raised anyway. Then the operators that devices know best will do."""
    results = call.node.users
    return check_errors or any(
        user.target in _CHECKS_OF_STATUS for x in results for user in x.users
    )


def succeeded(x: Tensor) -> Tensor:
    return filled(x.shape[:-2], 0, kr.int32, x.device)


@lowers("_linalg_check_errors")
def check_status(call: Call, status: Tensor, name: str, **_: Any) -> None:
    ops.check_all(status == 0, f"{name} failed with LAPACK's status {{}}", status, error="linalg")


@lowers("linalg_cholesky_ex")
def cholesky(call: Call, x: Tensor, *, upper: bool, check_errors: bool) -> Any:
    if not must_succeed(call, check_errors):
        return ops.try_cholesky(x, upper=upper)
    factor = ops.cholesky(x, upper=upper)  # Like NumPy's, it lets NaN through.
    is_number = ~ops.isnan(ops.diagonal(factor, 0, -2, -1))
    ops.check_all(is_number, "a matrix is not positive definite", error="linalg")
    return factor, succeeded(x)


@lowers("linalg_ldl_factor_ex")
def ldl_factor(call: Call, x: Tensor, *, hermitian: bool, check_errors: bool) -> Any:
    factors, pivots, status = ops.ldl_factor(x, hermitian=hermitian)
    if check_errors:
        check_status(call, status, "linalg.ldl_factor_ex")
    return factors, pivots, status


@lowers("linalg_lu_factor_ex")
def lu_factor(call: Call, x: Tensor, *, pivot: bool, check_errors: bool) -> Any:
    check_matrices("linalg.lu_factor", x)
    if not pivot:
        raise ValueError("linalg.lu_factor: LU without pivoting is not implemented on the CPU")
    lu, pivots, status = ops.lu_factor(x)
    if check_errors:
        check_status(call, status, "linalg.lu_factor_ex")
    return lu, pivots + 1, status


@lowers("lu_unpack")
def lu_unpack(call: Call, lu: Tensor, pivots: Tensor, with_data: bool, with_pivots: bool) -> Any:
    permutation = lower = upper = absent(lu)
    rows, count = lu.shape[-2], kr.sym_min(*lu.shape[-2:])
    if with_pivots:
        if pivots.shape != (*lu.shape[:-2], count):
            raise ValueError(f"lu_unpack: pivots of shape {pivots.shape} do not suit {lu.shape}")
        order = ops.pivots_to_permutation(pivots - 1, rows)
        permutation = positions(rows, lu.device, 1) == order.unsqueeze(-2)
    if with_data:
        lower, upper = _unit_lower(lu[..., :count]), ops.triu(lu[..., :count, :])
    return permutation, lower, upper


def _unit_lower(x: Tensor) -> Tensor:
    result: Tensor = ops.tril(x, -1) + identity_like(x)
    return result


@lowers("linalg_lu")
def lu(call: Call, x: Tensor, *, pivot: bool) -> Any:
    factors, pivots, _ = lu_factor(call, x, pivot=pivot, check_errors=False)
    return lu_unpack(call, factors, pivots, True, True)


def factors_the_transpose(call: Call, x: Tensor) -> bool:
    """Eager spares itself a copy of a real, row-major matrix, as its backward pass knows."""
    source = call.node.args[0]
    if x.dtype.kind == "c" or not _ever_transposes(call.node.target):
        return False
    # The example for an eager call on a device lacks the gaps that the tensor itself may have.
    return source.meta["val"].is_contiguous() and (source.op != "placeholder" or x.is_contiguous())


@cache
def _ever_transposes(op: Any) -> bool:
    """That differs among operators and releases, so eager is asked."""
    with _disable_current_modes():
        x = torch.tensor([[1.0, 0.5], [0.0, 1.0]], dtype=torch.float32, device="cpu")
        results = op(x, x) if op is aten._linalg_solve_ex.default else op(x)
        factors = results[[result.name for result in op._schema.returns].index("LU")]
        return bool(factors[1, 0] != 0)


def _with_determinant(call: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The determinant as a sign and the diagonal that it multiplies, and then the factors."""
    lu, pivots, _ = ops.lu_factor(x.mT if factors_the_transpose(call, x) else x)
    swaps = ops.sum(pivots != positions(x.shape[-1], x.device), [-1])
    return (1 - 2 * (swaps & 1)).to(x.dtype), ops.diagonal(lu, 0, -2, -1), lu, pivots + 1


@lowers("_linalg_det")
def det(call: Call, x: Tensor) -> Any:
    if not (call.uses(1) or call.uses(2)):
        return ops.det(x), None, None
    sign, diagonal, *factors = _with_determinant(call, x)
    return sign * ops.prod(diagonal, [-1]) + 0, *factors  # Never -0.


@lowers("_linalg_slogdet")
def slogdet(call: Call, x: Tensor) -> Any:
    if not (call.uses(2) or call.uses(3)):
        return *ops.slogdet(x), None, None
    sign, diagonal, *factors = _with_determinant(call, x)
    sign = sign * ops.prod(ops.sign(diagonal), [-1]) + 0
    return sign, ops.sum(ops.log(abs(diagonal)), [-1]), *factors


@lowers("linalg_qr")
def qr(call: Call, x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = ops.qr(x, mode="reduced" if mode == "r" else mode)
    return absent(x) if mode == "r" else q, r


@lowers("geqrf")
def householder_qr(call: Call, x: Tensor) -> Any:
    check_matrices("geqrf", x)
    return ops.householder_qr(x)


def _reflected(packed: Tensor, scales: Tensor, x: Tensor, *, inverse: bool) -> Tensor:
    """All the reflections at once. How much each takes from `x` solves a triangular system."""
    vectors = _unit_lower(widen(packed)[..., : scales.shape[-1]])
    duals = adjoint(vectors * (scales if inverse else conjugate(scales)).unsqueeze(-2))
    amounts = ops.solve_triangular(duals @ vectors, duals @ x, lower=inverse, unit_diagonal=True)
    result: Tensor = x - vectors @ amounts
    return result


@lowers("linalg_householder_product")
def householder_product(call: Call, packed: Tensor, scales: Tensor) -> Tensor:
    check_matrices("linalg.householder_product", packed, scales)
    return _reflected(packed, scales, identity_like(packed), inverse=False)


@lowers("ormqr")
def reflect(
    call: Call, packed: Tensor, scales: Tensor, x: Tensor, left: bool, inverse: bool
) -> Tensor:
    check_matrices("ormqr", packed, scales, x)
    if left:
        return _reflected(packed, scales, x, inverse=inverse)
    return adjoint(_reflected(packed, scales, adjoint(x), inverse=not inverse))


@lowers("_linalg_svd")
def svd(call: Call, x: Tensor, full: bool, with_vectors: bool, **_: Any) -> Any:
    return (
        ops.svd(x, full_matrices=full) if with_vectors else (absent(x), ops.svdvals(x), absent(x))
    )


@lowers("linalg_polar")
def polar(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    u, values, vh = ops.svd(widen(x), full_matrices=False)
    return u @ vh, _hermitian(values, adjoint(vh))


def _hermitian(eigenvalues: Tensor, eigenvectors: Tensor) -> Tensor:
    """Exactly so, whatever the rounding."""
    half = (eigenvectors * (eigenvalues / 2).unsqueeze(-2)) @ adjoint(eigenvectors)
    return half + adjoint(half)


@lowers("_linalg_eigh")
def eigh(call: Call, x: Tensor, triangle: str, with_vectors: bool) -> Any:
    x = x if triangle.upper() == "L" else adjoint(x)
    return ops.eigh(x) if with_vectors else (ops.eigvalsh(x), absent(x))


@lowers("linalg_matrix_sqrth")
def square_root(call: Call, x: Tensor) -> Tensor:
    values, vectors = ops.eigh(x)
    return _hermitian(ops.sqrt(ops.maximum(values, 0)), vectors)


@lowers("linalg_eig")
def eig(call: Call, x: Tensor) -> Any:
    return ops.eig(x) if call.uses(1) else (ops.eigvals(x), None)


lowers_as_given("_linalg_eigvals", ops.eigvals)
lowers_as_given("linalg_matrix_exp", ops.expm)
