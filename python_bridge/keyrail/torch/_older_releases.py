"""Repairs faults in the tracing of PyTorch before 2.14, which would give wrong results.

Each repair makes it trace as later releases do. Those of wrong dtypes and values hold for every
tracer, since `torch.export` would record the faults. No interface tells of them, so this is the one
place that goes by the version.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._higher_order_ops import effects
from torch._subclasses import fake_impls

from keyrail.torch._layouts import aten
from keyrail.torch._own_tracing import is_own_tracing


def _repair_fake(op: Any, repair: Callable[..., Any]) -> None:
    """`repair` takes PyTorch's fake results, and then the operator's arguments."""
    if (theirs := fake_impls.op_implementations_dict.get(op)) is not None:
        fake_impls.op_implementations_dict[op] = lambda mode, op, *args, **kwargs: repair(
            theirs(mode, op, *args, **kwargs), *args, **kwargs
        )


def _bins(bins: torch.Tensor, x: Any, weights: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """They had the dtype of the operand."""
    if weights is None:
        return bins.new_empty(bins.shape, dtype=torch.int64)
    is_single = weights.dtype == torch.float32
    return bins.new_empty(bins.shape, dtype=torch.float32 if is_single else torch.float64)


def _uniques(results: tuple[torch.Tensor, ...], *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
    """The indices and the counts had the dtype of the values."""
    return results[0], *(x.new_empty(x.shape, dtype=torch.int64) for x in results[1:])


def _repair_multilabel_margin_loss() -> None:
    """PyTorch's decomposition used to count the padding of a row as a label of class 0."""
    op = aten.multilabel_margin_loss_forward.default
    theirs = decomposition_table[op]

    def decompose(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
        like_loss, is_target = theirs(x, target, reduction)
        x, target = torch.atleast_2d(x, target)
        is_label = (target == -1).cumsum(1) == 0
        margins = 1 - x.gather(1, torch.where(is_label, target, 0)).unsqueeze(2) + x.unsqueeze(1)
        counts = is_label.unsqueeze(2) & (is_target.reshape(x.shape) == 0).unsqueeze(1)
        losses = torch.where(counts, margins.clamp_min(0), 0).sum((1, 2)) / x.shape[1]
        loss = (losses, losses.mean(), losses.sum())[reduction]
        return loss.reshape(like_loss.shape), is_target

    decomposition_table[op] = op.py_kernels[torch._C.DispatchKey.Autograd] = decompose
    op._dispatch_cache.clear()


def _keep_linalg_checks() -> None:
    """They were dropped as unused, so a singular matrix raised no error."""
    theirs = effects._get_effect

    def get_effect(op: Any) -> Any:
        is_check = op is aten._linalg_check_errors.default and is_own_tracing()
        return effects._EffectType.ORDERED if is_check else theirs(op)

    effects._get_effect = get_effect


if torch.__version__ < (2, 14):
    _repair_multilabel_margin_loss()
    _repair_fake(aten.bincount.default, _bins)
    for _op in aten._unique2, aten.unique_dim, aten.unique_consecutive:
        _repair_fake(_op.default, _uniques)
    _keep_linalg_checks()
