"""Products, distances, factorisations and Fourier transforms."""

from __future__ import annotations

import math
from typing import Any

import torch

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import widened
from keyrail.torch._layouts import aten
from keyrail.torch._lowerings.common import check_same_dtype, filled, operand, positions, widen
from keyrail.torch._table import Call, lowers, lowers_as_given

# With fewer multiplications in each matrix of a batch, eager does not call BLAS.
_LEAST_BATCHED_BLAS = 400
_CHECKS_OF_STATUS = (aten._linalg_check_errors.default, torch.ops.higher_order.with_effects)

lowers_as_given("mm bmm mv dot", ops.matmul)


@lowers("_int_mm")
def integer_product(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return ops.linear(x, y.T, filled(y.shape[1:], 0, call.dtype, call.device))


@lowers("addmm", "baddbmm", "addmv")
def add_product(call: Call, base: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    if alpha == beta == 1 and y.ndim == 2 and base.shape == y.shape[1:]:
        return ops.linear(x, y.T, base)
    if alpha == 0 and _is_left_to_blas(x, y):
        shape = list(map(call.interpreter.evaluate, call.example.shape))
        result = filled(shape, 0, x.dtype, x.device)
    else:
        result = ops.matmul(widen(x), widen(y))
        result = result if alpha == 1 else result * operand(alpha, result.dtype)
    if beta == 0:  # Then even a NaN in the base is ignored.
        return result
    return result + (base if beta == 1 else widen(base) * operand(beta, result.dtype))


def _is_left_to_blas(x: Tensor, y: Tensor) -> bool:
    """BLAS skips a product whose factor is 0. Eager's own loops let a NaN in it through."""
    if widened(x.dtype) != x.dtype:
        return False
    return x.ndim < 3 or bool(x.shape[1] * x.shape[2] * y.shape[2] >= _LEAST_BATCHED_BLAS)


@lowers("addbmm")
def add_products(call: Call, base: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    (batch, rows, inner), columns = x.shape, y.shape[2]
    x, y = x.swapaxes(0, 1).reshape(rows, batch * inner), y.reshape(batch * inner, columns)
    return add_product(call, base, x, y, **factors)


@lowers("_trilinear")
def trilinear(call: Call, *args: Any) -> Tensor:
    """Each of three tensors lacks some axes of their product, which is summed over others."""
    tensors, lacking, summed = args[:3], args[3:6], args[6]
    check_same_dtype("bilinear", *tensors)
    letters = "abcdefghijklmnopqrstuvwxyz"[: tensors[0].ndim + len(lacking[0])]

    def without(axes: list[int]) -> str:
        return "".join(letter for axis, letter in enumerate(letters) if axis not in axes)

    return kr.einsum(f"{','.join(map(without, lacking))}->{without(summed)}", *tensors)


def _norm(differences: Tensor, p: float) -> Tensor:
    if type(differences.shape[-1]) is int and differences.shape[-1] == 0:
        return ops.sum(differences, [-1])
    return kr.linalg.vector_norm(differences, axis=-1, ord=p)


@lowers("_cdist_forward")
def cdist(call: Call, x: Tensor, y: Tensor, p: float, mode: int | None) -> Tensor:
    return _norm(x.unsqueeze(-2) - y.unsqueeze(-3), p)


@lowers("_cdist_backward")
def cdist_backward(
    call: Call, gradient: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor
) -> Tensor:
    slopes = _slopes(x.unsqueeze(-2) - y.unsqueeze(-3), distances, p)
    return ops.sum(gradient.unsqueeze(-1) * slopes, [-2])


def _slopes(differences: Tensor, distances: Tensor, p: float) -> Tensor:
    """The derivative of each distance by each of its differences."""
    sizes, distances = abs(differences), distances.unsqueeze(-1)
    if p == 0:
        return ops.zeros_like(differences)
    share = sizes == distances if p == math.inf else (sizes / distances) ** (p - 1)
    return ops.where(sizes == 0, 0.0, ops.sign(differences) * share)


def _pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows i and j of each pair with i < j, in row-major order."""
    count = x.shape[0]
    rows, pairs = positions(count, x.device), positions(count * (count - 1) // 2, x.device)
    starts = rows * (2 * count - 1 - rows) // 2
    first = ops.searchsorted(starts, pairs, "right") - 1
    return first, pairs - starts[first] + first + 1


@lowers("_pdist_forward")
def pdist(call: Call, x: Tensor, p: float) -> Tensor:
    first, second = _pairs(x)
    return _norm(x[first] - x[second], p)


@lowers("_pdist_backward")
def pdist_backward(call: Call, gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = _pairs(x)
    pull = gradient.unsqueeze(-1) * _slopes(x[first] - x[second], distances, p)
    return ops.scatter_add(pull, first, 0, x.shape[0]) - ops.scatter_add(
        pull, second, 0, x.shape[0]
    )


def _must_succeed(call: Call, check_errors: bool) -> bool:
    """Whether a failure is raised anyway. Then the operators that devices know best will do."""
    results = call.node.users
    return check_errors or any(
        user.target in _CHECKS_OF_STATUS for x in results for user in x.users
    )


def _succeeded(x: Tensor) -> Tensor:
    return filled(x.shape[:-2], 0, kr.int32, x.device)


@lowers("linalg_inv_ex")
def inverse(call: Call, x: Tensor, *, check_errors: bool) -> Any:
    return (ops.inv(x), _succeeded(x)) if _must_succeed(call, check_errors) else ops.try_solve(x)


@lowers("linalg_cholesky_ex")
def cholesky(call: Call, x: Tensor, *, upper: bool, check_errors: bool) -> Any:
    if not _must_succeed(call, check_errors):
        return ops.try_cholesky(x, upper=upper)
    factor = ops.cholesky(x, upper=upper)  # Like NumPy's, it lets NaN through.
    is_number = ~ops.isnan(ops.diagonal(factor, 0, -2, -1))
    ops.check_all(is_number, "a matrix is not positive definite", error="linalg")
    return factor, _succeeded(x)


@lowers("_linalg_check_errors")
def check_status(call: Call, status: Tensor, name: str, **_: Any) -> None:
    ops.check_all(status == 0, f"{name} failed with LAPACK's status {{}}", status, error="linalg")


@lowers("linalg_qr")
def qr(call: Call, x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = ops.qr(x, mode="reduced" if mode == "r" else mode)
    return filled([0], 0, x.dtype, x.device) if mode == "r" else q, r


@lowers("_linalg_svd")
def svd(call: Call, x: Tensor, full: bool, with_vectors: bool, **_: Any) -> Any:
    return ops.svd(x, full_matrices=full) if with_vectors else (None, ops.svdvals(x), None)


@lowers("_linalg_eigh")
def eigh(call: Call, x: Tensor, triangle: str, with_vectors: bool) -> Any:
    x = x if triangle.upper() == "L" else ops.conj(x.mT)
    return ops.eigh(x) if with_vectors else (ops.eigvalsh(x), None)


def _refuse_factors(call: Call, *results: int) -> None:
    if any(map(call.uses, results)):
        call.refuse("where its LU factors are used, as they are by a backward pass")


@lowers("_linalg_det")
def det(call: Call, x: Tensor) -> Any:
    _refuse_factors(call, 1, 2)
    return ops.det(x), None, None


@lowers("_linalg_slogdet")
def slogdet(call: Call, x: Tensor) -> Any:
    _refuse_factors(call, 2, 3)
    return *ops.slogdet(x), None, None


@lowers("_linalg_solve_ex")
def solve(call: Call, a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> Any:
    _refuse_factors(call, 1, 2)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    system = (a, b.unsqueeze(-1)) if is_vector else (a, b) if left else (a.mT, b.mT)
    if _must_succeed(call, check_errors):
        x, status = ops.solve(*system), _succeeded(a)
    else:
        x, status = ops.try_solve(*system)
        # PyTorch has one for each matrix, however many right-hand sides share it.
        status = ops.slice(status, [*[0] * (x.ndim - a.ndim), *map(slice, a.shape[:-2])])
    return x.squeeze(-1) if is_vector else x if left else x.mT, None, None, status


# By PyTorch's codes: no scaling, by 1 / sqrt(n), and by 1 / n.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = ("forward", "ortho", "backward")


@lowers("_fft_c2c")
def fft(call: Call, x: Tensor, dims: list[int], norm: int, forward: bool) -> Tensor:
    transform, norms = (ops.fft, _FORWARD_NORMS) if forward else (ops.ifft, _INVERSE_NORMS)
    for dim in dims:
        x = transform(x, None, dim, norms[norm])
    return x


@lowers("_fft_r2c")
def rfft(call: Call, x: Tensor, dims: list[int], norm: int, one_sided: bool) -> Tensor:
    x = (ops.rfft if one_sided else ops.fft)(x, None, dims[-1], _FORWARD_NORMS[norm])
    return fft(call, x, dims[:-1], norm, True)


@lowers("_fft_c2r")
def irfft(call: Call, x: Tensor, dims: list[int], norm: int, size: int) -> Tensor:
    return ops.irfft(fft(call, x, dims[:-1], norm, False), size, dims[-1], _INVERSE_NORMS[norm])
