"""Runs of equal elements or slices: `unique` in all its forms, and `mode`."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, positions, vector
from keyrail.torch._table import Call, lowers


def _starts_a_run(differs: Tensor, length: int) -> Tensor:
    """From whether each element along the last axis differs from the next."""
    first = filled([*differs.shape[:-1], kr.sym_min(length, 1)], True, kr.bool, differs.device)
    return ops.concat([first, differs], -1)


def _is_nothing(example: Any) -> bool:
    return example.ndim == 1 and type(example.shape[0]) is int and example.shape[0] == 0


def _as_asked(call: Call, results: list[Tensor], *asked: bool) -> list[Tensor]:
    """What was not asked for is empty, unless PyTorch's kernel for this form gives it anyway."""
    values, *extras = results
    nothing = ops.zeros([0], kr.int64, device=values.device)
    wanted = zip(extras, call.example[1:], asked, strict=False)
    return [values, *(nothing if not ask and _is_nothing(e) else y for y, e, ask in wanted)]


@lowers("_unique", "_unique2")
def unique(call: Call, x: Tensor, _: bool, *asked: bool) -> list[Tensor]:
    values, _, inverse, counts = ops.unique_all(x)
    return _as_asked(call, [values, inverse, counts], *asked)


def _rows(x: Tensor, axis: int) -> Tensor:
    """A row for each slice along the axis."""
    x = ops.moveaxis(x, [axis], [0])
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each run of equal rows starts, the run of each row, and the length of each run."""
    is_start = _starts_a_run(ops.any(rows[1:] != rows[:-1], [1]), rows.shape[0])
    (starts,) = ops.nonzero(is_start)
    ends = ops.concat([starts, filled([1], rows.shape[0], kr.int64, rows.device)])[1:]
    return starts, ops.cumulative_sum(is_start) - 1, ends - starts


@lowers("unique_consecutive")
def unique_consecutive(
    call: Call, x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None
) -> list[Tensor]:
    line, axis = (x.reshape(-1), 0) if dim is None else (vector(x), dim)
    starts, inverse, counts = _runs(_rows(line, axis))
    results = [ops.gather(line, starts, axis), inverse.reshape(x.shape) if dim is None else inverse]
    return _as_asked(call, [*results, counts], with_inverse, with_counts)


def _lexicographic_order(rows: Tensor) -> Tensor:
    """Ranks each column, then each pair of neighbouring columns, and so on until one is left."""
    count = rows.shape[0]
    keys = rows.T
    while keys.shape[0] > 1:
        order = ops.argsort(keys)
        ordered = ops.take_along_axis(keys, order)
        ranks = ops.cumulative_sum(_starts_a_run(ordered[:, 1:] != ordered[:, :-1], count), 1)
        ranks = ops.take_along_axis(ranks, ops.argsort(order))
        paired = keys.shape[0] // 2 * 2
        keys = ops.concat([ranks[:paired:2] * (count + 1) + ranks[1:paired:2], ranks[paired:]])
    return ops.argsort(keys[0]) if keys.shape[0] > 0 else positions(count, rows.device)


@lowers("unique_dim")
def unique_slices(call: Call, x: Tensor, dim: int, _: bool, *asked: bool) -> list[Tensor]:
    rows = _rows(x, dim)
    order = _lexicographic_order(rows)
    starts, runs, counts = _runs(rows[order])
    values = ops.gather(x, order[starts], dim)
    return _as_asked(call, [values, ops.index_put_.pure(runs, [order], runs), counts], *asked)


@lowers("mode")
def mode(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The least of the commonest values, and where it last occurs."""
    x = ops.moveaxis(vector(x), [dim], [-1])
    order = ops.argsort(x)
    ordered = ops.take_along_axis(x, order)
    is_start = _starts_a_run(ordered[..., 1:] != ordered[..., :-1], x.shape[-1])
    runs = ops.cumulative_sum(is_start.reshape(-1))
    so_far = positions(x.size, x.device) - ops.searchsorted(runs, runs)
    end = ops.argmax(so_far.reshape(x.shape), -1, keepdims=True)
    results = (ops.take_along_axis(each, end) for each in (ordered, order))
    return [ops.moveaxis(y, [-1], [dim]) if keepdim else y.squeeze(-1) for y in results]
