"""Products, distances and Fourier transforms."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import FLOAT8_DTYPES, widened
from keyrail.torch._lowerings.common import check_same_dtype, filled, operand, positions, widen
from keyrail.torch._table import Call, lowers, lowers_as_given

# With fewer multiplications in each matrix of a batch, eager does not call BLAS.
_LEAST_BATCHED_BLAS = 400

lowers_as_given("mm bmm mv dot", ops.matmul)


@lowers("_int_mm")
def integer_product(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return ops.linear(x, y.T, filled(y.shape[1:], 0, call.dtype, call.device))


@lowers("_scaled_mm")
def scaled_product(
    call: Call,
    x: Tensor,
    y: Tensor,
    x_scale: Tensor,
    y_scale: Tensor,
    bias: Tensor | None,
    result_scale: Tensor | None,
    *_: Any,
) -> Tensor:
    scales = [s.reshape(()) if (s.size == 1) is True else s for s in (x_scale, y_scale)]
    for scale, inner in zip(scales, (1, 0), strict=True):
        if scale.ndim and (scale.ndim != 2 or (scale.shape[inner] == 1) is not True):
            call.refuse("with a scale for each block")
    bias = None if bias is None else bias.reshape(-1)
    if call.dtype not in FLOAT8_DTYPES:
        return ops.scaled_matmul(x, y, *scales, bias, call.dtype)
    result = ops.scaled_matmul(x, y, *scales, bias)
    return result if result_scale is None else result / result_scale.reshape(())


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
    if (gradient.size == 0) is True:  # Then PyTorch does not broadcast the batch.
        return ops.zeros_like(x)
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
