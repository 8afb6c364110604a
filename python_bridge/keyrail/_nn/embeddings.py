"""The layers of `keyrail.nn` that look rows up in a table."""

from __future__ import annotations

from typing import Literal

from keyrail._core import Tensor, asarray, int64
from keyrail._functions.dtypes import widened
from keyrail._gradients.grad_mode import no_grad, note_steering
from keyrail._nn.quantized import Quantized
from keyrail._runtime.ops import ops
from keyrail.linalg import vector_norm
from keyrail.typing import ArrayLike


def embedding(
    input: ArrayLike,
    weight: ArrayLike | Quantized,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the indices in `input`.

    `max_norm` first shortens, in place, the rows in use whose norm is larger. The row at
    `padding_idx` gets no gradient, and `scale_grad_by_freq` divides each row's by how often the
    row is used. `sparse` has no effect. Of a quantized weight, only those rows are dequantized.
    """
    if type(weight) is not Tensor and isinstance(weight, Quantized):
        if max_norm is not None:
            raise ValueError("embedding: max_norm cannot rewrite the rows of a quantized weight")
        if weight.codes.ndim != 2:  # The operator's message would give the shape of the codes.
            raise ValueError(f"embedding: the weight must be a matrix, not of shape {weight.shape}")
        return _quantized_rows(input, weight, padding_idx, scale_grad_by_freq)
    y: Tensor = ops.embedding(input, weight)
    if padding_idx is not None:
        rows = asarray(weight).shape[0]
        if not -rows <= padding_idx < rows:
            raise IndexError(
                f"embedding: padding_idx {padding_idx} is out of range for {rows} rows"
            )
    if max_norm is not None:
        y = ops.embedding(input, _shorten_rows(input, weight, max_norm, norm_type))
    if scale_grad_by_freq or padding_idx is not None:
        note_steering()  # A replay may be asked for a gradient that this call was not.
    if scale_grad_by_freq and y.requires_grad:
        y = ops.embedding(input, _with_gradient_per_use(asarray(weight), input))
    if padding_idx is not None and y.requires_grad:
        indices = asarray(input, device=y.device).to(int64)
        padding = indices % rows == padding_idx % rows
        y = ops.where(padding.unsqueeze(-1), y.detach(), y)
    return y


def embedding_bag(
    input: ArrayLike,
    weight: ArrayLike,
    offsets: ArrayLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: Literal["sum", "mean", "max"] = "mean",
    sparse: bool = False,
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or max of the rows of `weight` in each bag of indices, or zeros if it is empty.

    The bags are the rows of a matrix `input`, or the parts of a vector that start at `offsets`.
    `padding_idx` is left out of every bag. `max_norm` first shortens, in place, the rows in use
    whose norm is larger. `scale_grad_by_freq` divides each row's gradient by how often the row is
    used. `sparse` has no effect.
    """
    options = offsets, mode, per_sample_weights, include_last_offset, padding_idx
    y: Tensor = ops.embedding_bag(input, weight, *options)
    if max_norm is not None:
        y = ops.embedding_bag(input, _shorten_rows(input, weight, max_norm, norm_type), *options)
    if scale_grad_by_freq:
        note_steering()
    if scale_grad_by_freq and y.requires_grad:
        y = ops.embedding_bag(input, _with_gradient_per_use(asarray(weight), input), *options)
    return y


def _quantized_rows(
    input: ArrayLike, table: Quantized, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    def factors(x: Tensor) -> Tensor:
        return embedding(input, x, padding_idx, scale_grad_by_freq=scale_grad_by_freq)

    codes, scales = ops.embedding(input, table.codes), factors(table.scales)
    offsets = None if table.offsets is None else factors(table.offsets)
    rows: Tensor = ops.dequantize(codes, scales, table.bits, offsets, table.dtype)
    return rows


def _with_gradient_per_use(table: Tensor, input: ArrayLike) -> Tensor:
    """The same values, whose gradient is divided by the uses of each row on its way back."""
    used = asarray(input, device=table.device)
    ones = ops.ones(used.shape, widened(table.dtype), table.device)
    counts = ops.scatter_add(ones, used, 0, table.shape[0]).clip(1).unsqueeze(-1)
    values = table.detach()
    zeros = ops.where(ops.isfinite(values), (table - values) / counts, 0.0)
    return values + zeros.to(table.dtype)  # type: ignore[no-any-return]


@no_grad()
def _shorten_rows(input: ArrayLike, weight: ArrayLike, max_norm: float, norm_type: float) -> Tensor:
    """Call it once the indices have been checked, so that nothing is written on bad input."""
    table, used = asarray(weight), asarray(input).ravel()
    rows = table.take(used, axis=0).to(widened(table.dtype))
    norms = vector_norm(rows, axis=1, keepdims=True, ord=norm_type)
    table[used] = ops.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return table
