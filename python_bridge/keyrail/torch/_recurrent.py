"""Decompositions of the fused cells, which `nn.LSTM` and `nn.GRU` call on any accelerator.

A cell gets its two matrix products, and has the rest to do. It hands its backward pass a workspace,
whose shape PyTorch fixes and whose contents are ours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import pw_cast_for_opmath

from keyrail.torch._layouts import aten


def _plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    sums = _plus(from_input, input_bias) + _plus(from_hidden, hidden_bias)
    write, keep, fresh, show = sums.chunk(4, 1)
    write, keep, fresh, show = gates = write.sigmoid(), keep.sigmoid(), fresh.tanh(), show.sigmoid()
    cell = keep * cell + write * fresh
    return show * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    old_cell: Tensor,
    cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of the gates' sums, of the old cell, and of a bias."""
    if of_hidden is None and of_cell is None:
        return None, None, None
    write, keep, fresh, show = gates.chunk(4, 1)
    of_hidden, squashed = torch.zeros_like(cell) if of_hidden is None else of_hidden, cell.tanh()
    of_cell = _plus(aten.tanh_backward(of_hidden * show, squashed), of_cell)
    parts = [
        aten.sigmoid_backward(of_cell * fresh, write),
        aten.sigmoid_backward(of_cell * old_cell, keep),
        aten.tanh_backward(of_cell * write, fresh),
        aten.sigmoid_backward(of_hidden * squashed, show),
    ]
    of_sums = torch.cat(parts, 1)
    return of_sums, of_cell * keep, of_sums.sum(0) if has_bias else None


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    reset, keep, fresh = _plus(from_input, input_bias).chunk(3, 1)
    more_reset, more_keep, recalled = _plus(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (reset + more_reset).sigmoid(), (keep + more_keep).sigmoid()
    fresh = (fresh + reset * recalled).tanh()
    gap = hidden - fresh
    return fresh + keep * gap, torch.cat([reset, keep, fresh, gap, recalled], 1)


def _gru_backward(of_hidden: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Any, ...]:
    """The gradients of the two products, of the old hidden state, and of the two biases."""
    reset, keep, fresh, gap, recalled = workspace.chunk(5, 1)
    of_fresh = aten.tanh_backward(of_hidden * (1 - keep), fresh)
    of_reset = aten.sigmoid_backward(of_fresh * recalled, reset)
    of_keep = aten.sigmoid_backward(of_hidden * gap, keep)
    products = [torch.cat([of_reset, of_keep, last], 1) for last in (of_fresh, of_fresh * reset)]
    return *products, of_hidden * keep, *(x.sum(0) if has_bias else None for x in products)


CELLS: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: pw_cast_for_opmath(_lstm),
    aten._thnn_fused_lstm_cell_backward_impl.default: pw_cast_for_opmath(_lstm_backward),
    aten._thnn_fused_gru_cell.default: pw_cast_for_opmath(_gru),
    aten._thnn_fused_gru_cell_backward.default: pw_cast_for_opmath(_gru_backward),
}
