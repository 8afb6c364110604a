"""Systems of linear equations: inverses, solutions from factors, and least squares."""

from __future__ import annotations

from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._least_squares import lstsq_driver
from keyrail.torch._lowerings.common import widen
from keyrail.torch._lowerings.factorizations import (
    absent,
    adjoint,
    check_matrices,
    check_status,
    factors_the_transpose,
    identity_like,
    must_succeed,
    succeeded,
)
from keyrail.torch._table import Call, lowers


def _is_vector(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])


def _for_each_matrix(x: Tensor, a: Tensor) -> Tensor:
    """PyTorch has one status or rank for each matrix, however many right-hand sides share it."""
    return ops.slice(x, [*[0] * (x.ndim + 2 - a.ndim), *map(slice, a.shape[:-2])])


@lowers("linalg_inv_ex")
def inverse(call: Call, x: Tensor, *, check_errors: bool) -> Any:
    return (ops.inv(x), succeeded(x)) if must_succeed(call, check_errors) else ops.try_solve(x)


@lowers("_linalg_solve_ex")
def solve(call: Call, a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> Any:
    is_vector = _is_vector(a, b)
    b = b.unsqueeze(-1) if is_vector else b if left else b.mT
    system = a if left else a.mT, b
    factors: Any = None, None
    if call.uses(1) or call.uses(2):
        is_transposed = factors_the_transpose(call, a)
        lu, pivots, status = ops.lu_factor(a.mT if is_transposed else a)
        if check_errors:
            check_status(call, status, "linalg.solve_ex")
        trans: Any = int(left == is_transposed)
        x = kr.linalg.lu_solve((lu, pivots), b, trans, check_singular=False)
        factors = lu, pivots + 1
    elif must_succeed(call, check_errors):
        x, status = ops.solve(*system), succeeded(a)
    else:
        x, status = ops.try_solve(*system)
        status = _for_each_matrix(status, a)
    return x.squeeze(-1) if is_vector else x if left else x.mT, *factors, status


@lowers("linalg_lu_solve")
def lu_solve(call: Call, lu: Tensor, pivots: Tensor, b: Tensor, **options: bool) -> Tensor:
    left = options["left"]
    trans: Any = 2 if options["adjoint"] == left else 0
    x = kr.linalg.lu_solve((lu, pivots - 1), b if left else adjoint(b), trans, check_singular=False)
    return x if left else adjoint(x)


@lowers("linalg_ldl_solve")
def ldl_solve(call: Call, factors: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool) -> Tensor:
    return ops.ldl_solve(factors, b, pivots.to(kr.int64), hermitian=hermitian)


@lowers("linalg_solve_triangular")
def solve_triangular(
    call: Call, a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    check_matrices("linalg.solve_triangular", a, b)
    system = (a, b) if left else (a.mT, b.mT)
    x = ops.solve_triangular(
        *system, lower=upper != left, unit_diagonal=unitriangular, check_singular=False
    )
    return x if left else x.mT


@lowers("triangular_solve")
def triangular_solve(
    call: Call, b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    matrix = a.mT if transpose else a
    x = solve_triangular(call, matrix, b, upper=upper != transpose, left=True, unitriangular=unit)
    return x, ops.broadcast_to(a, [*x.shape[:-2], *a.shape[-2:]])


@lowers("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(call: Call, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    check_matrices("cholesky_solve", b, factor)
    lower = adjoint(factor) if upper else factor
    halfway = ops.solve_triangular(lower, b, lower=True, check_singular=False)
    return ops.solve_triangular(adjoint(lower), halfway, check_singular=False)


@lowers("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Tensor, upper: bool) -> Tensor:
    check_matrices("cholesky_inverse", factor)
    lower = adjoint(factor) if upper else factor
    root = ops.solve_triangular(lower, identity_like(lower), lower=True)
    return adjoint(root) @ root


def _default_cutoff(x: Tensor) -> Any:
    return kr.finfo(x.dtype).eps * kr.sym_max(*x.shape[-2:])


def _largest(values: Tensor) -> Tensor:
    return kr.linalg.vector_norm(values, axis=-1, ord=kr.inf)


def _inverses_above(values: Tensor, cutoff: Tensor) -> tuple[Tensor, Tensor]:
    """Zero for the other values. The second result says which they are."""
    counts = abs(values) > cutoff.unsqueeze(-1)
    return ops.where(counts, 1 / values, 0), counts


@lowers("linalg_pinv.atol_rtol_tensor")
def pinv(call: Call, x: Tensor, *, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    check_matrices("linalg.pinv", x)
    x = widen(x)
    if hermitian:
        values, u = ops.eigh(x)
        vh = adjoint(u)
    else:
        u, values, vh = ops.svd(x, full_matrices=False)
    largest = _largest(values)
    cutoff = largest * (_default_cutoff(x) if rtol is None else rtol)
    if atol is not None:  # A positive one replaces the default.
        cutoff = ops.where(atol > 0, atol, cutoff) if rtol is None else ops.maximum(atol, cutoff)
    inverses, _ = _inverses_above(values, cutoff)
    return adjoint((u * inverses.unsqueeze(-2)) @ vh)


@lowers("linalg_lstsq")
def lstsq(call: Call, a: Tensor, b: Tensor, rcond: Any, *, driver: str | None) -> Any:
    driver, is_vector = lstsq_driver(driver), _is_vector(a, b)
    b = b.unsqueeze(-1) if is_vector else b
    rcond = float(_default_cutoff(a) if rcond is None else rcond)
    residuals = rank = values = absent(a)
    if driver == "gelsy":
        x, rank = ops.pivoted_lstsq(a, b, rcond)
        rank = _for_each_matrix(rank, a)
    elif driver == "gels":
        x, b = _of_full_rank(a, b)
    else:
        u, values, vh = ops.svd(a, full_matrices=False)
        # Where LAPACK finds no sense in the number, it takes the precision.
        if rcond < 0 or (driver == "gelsd" and not 0 < rcond < 1):
            rcond = kr.finfo(a.dtype).eps / (2 if driver == "gelsd" else 1)
        inverses, counts = _inverses_above(values, _largest(values) * rcond)
        x, rank = adjoint(vh) @ (inverses.unsqueeze(-1) * (adjoint(u) @ b)), ops.sum(counts, [-1])
    if driver != "gelsy" and a.shape[-2] > a.shape[-1]:
        residuals = ops.sum(ops.square(abs(b - a @ x)), [-2])
        if driver != "gels":  # One matrix that lacks full rank leaves none for any.
            residuals = residuals[ops.broadcast_to(ops.all(counts), residuals.shape[:1])]
    return x.squeeze(-1) if is_vector else x, residuals, rank, values


def _of_full_rank(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The solution, and `b`. For a matrix of zeros, LAPACK clears both and does not fail."""
    is_tall = bool(a.shape[-2] >= a.shape[-1])
    is_zero = ops.all(a == 0, [-2, -1], keepdims=True)
    q, r = ops.qr(a if is_tall else adjoint(a))
    r, b = ops.where(is_zero, identity_like(r), r), ops.where(is_zero, 0, b)
    if is_tall:
        return ops.solve_triangular(r, adjoint(q) @ b), b
    return q @ ops.solve_triangular(adjoint(r), b, lower=True), b
