"""`linear_cross_entropy` in chunks of rows, so that the logits never all exist at once."""

from __future__ import annotations

from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, positions, widen
from keyrail.torch._table import Call, lowers


def _shares(target: Tensor, classes: int, ignored: int, dtype: kr.DType) -> Tensor:
    """How much each class counts in each row."""
    if target.dtype.kind == "f":
        return target.to(dtype)
    target = target.unsqueeze(-1)
    is_valid = (target == ignored) | ((target >= 0) & (target < classes))
    ops.check_all(is_valid, "target {} is out of bounds", target, error="index")
    return ((target == positions(classes, target.device)) & (target != ignored)).to(dtype)


def _chunk(x: Tensor, matrix: Tensor, bias: Tensor | None, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each row, and its derivative by the logits."""
    logs = ops.log_softmax(ops.linear(x, matrix, bias), -1)
    losses = -ops.sum(ops.where(shares == 0, 0.0, shares * logs), [-1])
    return losses, ops.exp(logs) * ops.sum(shares, [-1], keepdims=True) - shares


@lowers("torch_nn::_linear_cross_entropy_batch_chunked")
def reduced_loss(
    call: Call,
    x: Tensor,
    matrix: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
    rows: int,
    *settings: Any,
) -> list[Tensor]:
    """The last three settings ask for the gradients of `x`, `matrix` and `bias` as well."""
    if smoothing != 0:
        call.refuse("with label smoothing")
    x, matrix, bias = widen(x), widen(matrix), None if bias is None else widen(bias)
    losses, by_x = [], []
    count = by_matrix = by_bias = filled((), 0, x.dtype, x.device)
    for start in range(0, max(x.shape[0], 1), rows):
        part = slice(start, start + rows)
        shares = _shares(target[part], matrix.shape[0], ignored, x.dtype)
        shares = shares if weight is None else shares * weight
        loss, slopes = _chunk(x[part], matrix, bias, shares)
        losses.append(loss)
        by_x.append(slopes @ matrix)
        by_matrix, by_bias = by_matrix + slopes.T @ x[part], by_bias + ops.sum(slopes, [0])
        count = count + ops.sum(shares)
    if reduction == "none":
        return [ops.concat(losses)]
    if reduction == "sum" or target.dtype.kind == "f":
        count = filled((), 1 if reduction == "sum" else x.shape[0], x.dtype, x.device)
    gradients = zip((ops.concat(by_x), by_matrix, by_bias), settings[-3:], strict=True)
    divisor = ops.where(count == 0, 1.0, count)
    return [
        ops.sum(ops.concat(losses)) / count,
        *(
            y / divisor if asked else filled([0] * y.ndim, 0, x.dtype, x.device)
            for y, asked in gradients
        ),
    ]


@lowers("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def losses_of_rows(call: Call, *args: Any) -> Tensor:
    *tensors, ignored, rows, _, _ = args
    return reduced_loss(call, *tensors, "none", ignored, 0.0, rows)[0]
