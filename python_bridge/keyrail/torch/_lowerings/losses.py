"""Losses whose decompositions in PyTorch leave out the checks of their kernels."""

from __future__ import annotations

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_probabilities, widen
from keyrail.torch._table import Call, lowers

_NONE, _MEAN, _SUM = 0, 1, 2
_LEAST_LOG = -100


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    x, target = widen(x), widen(target)
    check_probabilities(x, "the input of binary_cross_entropy")
    check_probabilities(target, "the target of binary_cross_entropy")
    log_yes, log_no = (ops.maximum(log, _LEAST_LOG) for log in (ops.log(x), ops.log1p(-x)))
    losses = (target - 1) * log_no - target * log_yes
    if weight is not None:
        losses = losses * weight
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
