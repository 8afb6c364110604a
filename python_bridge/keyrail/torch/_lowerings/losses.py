"""Losses that PyTorch has no decomposition for, or only a slow or an unchecked one."""

from __future__ import annotations

import math
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._layouts import aten
from keyrail.torch._lowerings.common import check_probabilities, filled, positions, vector, widen
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import dtype_of

_NONE, _MEAN, _SUM = 0, 1, 2
_LEAST_LOG = -100
_NLL_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)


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


def _slopes_at_labels(gradient: Tensor, x: Tensor, target: Tensor, *options: Any) -> list[Tensor]:
    """The labels of an NLL loss, and the gradient at each. Both broadcast along the classes."""
    weight, reduction, ignored, total_weight = options
    axis, target = min(x.ndim - 1, 1), vector(target)[0] if x.ndim == 1 else target
    counts = target != ignored
    labels = ops.where(counts, target, 0).to(kr.int64)
    slopes = -widen(gradient) / total_weight if reduction == _MEAN else -widen(gradient)
    slopes = slopes.reshape(()) if x.ndim == 1 else slopes
    slopes = ops.where(counts, slopes if weight is None else slopes * weight[labels], 0.0)
    return [labels.unsqueeze(axis), slopes.unsqueeze(axis)]


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(call: Call, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    """With no scatter, so that it fuses with what follows."""
    labels, slopes = _slopes_at_labels(gradient, x, *args)
    count = x.shape[min(x.ndim - 1, 1)]
    is_class = (labels == 0) | ((labels > 0) & (labels < count))  # 0 also stands for ignored ones.
    ops.check_all(is_class, "target {} is out of bounds", labels, error="index")
    return ops.where(positions(count, x.device, max(x.ndim - 2, 0)) == labels, slopes, 0.0)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(call: Call, gradient: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    gradient, y, source = vector(widen(gradient)), vector(widen(y)), call.node.args[0]
    if source.target in _NLL_GRADIENTS and dim % y.ndim == min(y.ndim - 1, 1):
        # Each line has one element that is not zero, so its sum takes no pass over the classes.
        total = _slopes_at_labels(*call.interpreter.operands_of(source))[1]
        total = widen(total.to(dtype_of(source.meta["val"])))
    else:
        total = ops.sum(gradient, [dim], keepdims=True)
    return gradient - ops.exp(y) * total


def _sequences(x: Tensor, targets: Tensor, *lengths: Any) -> list[Tensor]:
    """The tensors that `ops.ctc_loss` takes."""
    given = [kr.asarray(each, device=x.device).to(kr.int64).reshape(-1) for each in lengths]
    return [x, targets, *given]


@lowers("_ctc_loss", "_ctc_loss.Tensor")
def ctc_loss(call: Call, *args: Any) -> tuple[Tensor, Tensor]:
    x, targets, input_lengths, target_lengths = _sequences(*args[:4])
    losses = ops.ctc_loss(x, targets, input_lengths, target_lengths, args[4])
    if targets.ndim == 1:
        total = target_lengths.sum()
        ops.check_all(total == targets.size, "the target lengths cover only {} targets", total)
    return losses, filled([x.shape[1], x.shape[0], 0], 0, x.dtype, x.device)


@lowers("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(call: Call, gradient: Tensor, *args: Any) -> Tensor:
    """PyTorch adds the probabilities, which a `log_softmax` before the loss takes off again."""
    losses, _, blank, zero_infinity = args[4:]
    x, targets, input_lengths, target_lengths = _sequences(widen(args[0]), *args[1:4])
    slopes = ops.exp(x) + ops.ctc_loss_gradient(x, targets, input_lengths, target_lengths, blank)
    counts = positions(x.shape[0], x.device, 1) < input_lengths
    if zero_infinity:
        counts = counts & (losses != math.inf)
    return ops.where(counts.unsqueeze(-1), slopes * gradient.unsqueeze(-1), 0.0)


def _per_class(gradient: Tensor, x: Tensor, reduction: int) -> Tensor:
    """The gradient of each term of a margin loss, which is a mean over the classes."""
    count = x.size if reduction == _MEAN else vector(x).shape[-1]
    return widen(gradient).reshape(-1, 1) / count


@lowers("multi_margin_loss_backward")
def margin_backward(call: Call, gradient: Tensor, x: Tensor, target: Tensor, *options: Any) -> Any:
    power, margin, weight, reduction = options
    rows, target = widen(x).reshape(target.size, vector(x).shape[-1]), target.reshape(-1, 1)
    is_target = positions(rows.shape[1], x.device) == target
    excess = margin - ops.take_along_axis(rows, target) + rows
    slopes = ops.where((excess > 0) & ~is_target, excess * 2 if power == 2 else 1.0, 0.0)
    slopes = slopes.to(rows.dtype) * (1 if weight is None else vector(weight)[target])
    slopes = ops.where(is_target, -ops.sum(slopes, [1], keepdims=True), slopes)
    return (slopes * _per_class(gradient, x, reduction)).reshape(x.shape)


@lowers("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    call: Call, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    """Each label, up to the first negative one, is pushed apart from all the other classes."""
    shape = math.prod(x.shape[:-1]), vector(x).shape[-1]
    rows, target = widen(x).reshape(shape), target.reshape(shape)
    is_label = ops.cumulative_sum(target < 0, 1) == 0
    labels = ops.where(is_label, target, 0)
    pairs = is_label.unsqueeze(2) & (is_target.reshape(shape) == 0).unsqueeze(1)
    excess = 1 - ops.take_along_axis(rows, labels).unsqueeze(2) + rows.unsqueeze(1)
    pushes = (pairs & (excess > 0)).to(rows.dtype)
    places = labels + positions(shape[0], x.device, 1) * shape[1]
    of_labels = ops.scatter_add(ops.sum(pushes, [2]), places, 0, rows.size).reshape(shape)
    return ((ops.sum(pushes, [1]) - of_labels) * _per_class(gradient, x, reduction)).reshape(
        x.shape
    )
