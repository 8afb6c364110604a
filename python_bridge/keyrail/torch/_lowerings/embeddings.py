"""Tables of rows, looked up singly or in bags."""

from __future__ import annotations

from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype, filled, pad, positions, widen
from keyrail.torch._lowerings.indexing import not_negative
from keyrail.torch._table import Call, lowers

_MODES = ("sum", "mean", "max")


@lowers("embedding")
def embedding(call: Call, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return ops.gather(weight, not_negative(indices), 0)


@lowers("embedding_dense_backward")
def embedding_backward(
    call: Call, gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    gradient = widen(gradient)
    if padding >= 0:
        gradient = ops.where((indices == padding).unsqueeze(-1), 0.0, gradient)
    total = ops.scatter_add(gradient, indices, 0, rows)
    if by_frequency:
        uses = ops.scatter_add(
            filled(indices.shape, 1, total.dtype, total.device), indices, 0, rows
        )
        total = total / ops.maximum(uses, 1).unsqueeze(-1)
    return total


def _bags(indices: Tensor, offsets: Tensor) -> Tensor:
    """The bag of each index. One past a last offset is in a bag that does not exist."""
    return ops.searchsorted(offsets, positions(indices.size, indices.device), "right") - 1


def _bag_sizes(indices: Tensor, offsets: Tensor, padding: int) -> Tensor:
    counted = (indices != padding).to(kr.float32)
    return ops.scatter_add(counted, _bags(indices, offsets), 0, offsets.size)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
) -> list[Tensor | None]:
    """The other results serve the backward pass: each index's bag, the bags' sizes, the winners."""
    check_same_dtype("embedding_bag", weight, sample_weights)
    skipped = padding if padding >= 0 else None
    y = ops.embedding_bag(
        indices, weight, offsets, _MODES[mode], sample_weights, has_last_offset, skipped
    )
    shapes = [list(map(call.interpreter.evaluate, example.shape)) for example in call.example]
    bags = sizes = winners = None
    if call.uses(1):
        bags = _bags(indices, offsets)[: shapes[1][0]]
    if call.uses(2):
        sizes = _bag_sizes(indices, offsets, padding)[: shapes[2][0]]
    if call.uses(3) and _MODES[mode] == "max":
        winners = _winners(weight, indices, offsets, padding, y)
    elif call.uses(3):
        winners = filled(shapes[3], 0, kr.int64, y.device)
    return [y, bags, sizes, winners]


def _winners(weight: Tensor, indices: Tensor, offsets: Tensor, padding: int, y: Tensor) -> Tensor:
    """For each bag and column, the first row that holds the largest value."""
    count, width = y.shape
    bags = _bags(indices, offsets)
    wins = (weight[indices] == pad(y, [(0, 1), (0, 0)])[bags]) & (indices != padding).unsqueeze(-1)
    # Losers write to a spare bag. Of the winners the last write stays, so the order is reversed.
    targets = ops.flip(ops.where(wins, bags.unsqueeze(-1), count), [0])
    rows = filled([count + 1, width], 0, indices.dtype, y.device)
    columns = positions(width, y.device)
    return ops.index_put_.pure(rows, [targets, columns], ops.flip(indices).unsqueeze(-1))[:count]


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    call: Call,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags_given: Tensor,
    _sizes_given: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    padding: int,
) -> Tensor:
    gradient = widen(gradient)
    count, width = gradient.shape
    sizes = _bag_sizes(indices, offsets, padding)[:count].unsqueeze(-1)
    if _MODES[mode] == "max":
        places = winners * width + positions(width, gradient.device)
        total = ops.scatter_add(ops.where(sizes > 0, gradient, 0.0), places, 0, rows * width)
        return total.reshape(rows, width)
    if _MODES[mode] == "mean":
        gradient = gradient / ops.maximum(sizes, 1)
    spread = pad(gradient, [(0, 1), (0, 0)])[_bags(indices, offsets)]
    if sample_weights is not None:
        spread = spread * sample_weights.unsqueeze(-1)
    return embedding_backward(call, spread, indices, rows, padding, by_frequency)


@lowers("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    call: Call,
    gradient: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags_given: Tensor,
    mode: int,
    padding: int,
) -> Tensor:
    spread = pad(widen(gradient), [(0, 1), (0, 0)])[_bags(indices, offsets)]
    return ops.where(indices == padding, 0.0, ops.sum(spread * weight[indices], [-1]))


@lowers("embedding_renorm")
def embedding_renorm(call: Call, weight: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    indices = indices.reshape(-1)
    rows = widen(weight[indices])
    norms = kr.linalg.vector_norm(rows, axis=1, keepdims=True, ord=p)
    shortened = ops.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return ops.index_put_.pure(weight, [indices], shortened)
