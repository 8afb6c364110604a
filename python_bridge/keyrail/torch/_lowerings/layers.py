"""Softmax and the normalisations, which stay whole because devices have kernels for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, vector, widen
from keyrail.torch._table import Call, lowers


@lowers("_softmax")
def softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.softmax(vector(x).to(call.dtype), dim)


@lowers("_log_softmax")
def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.log_softmax(vector(x).to(call.dtype), dim)


@lowers("_safe_softmax")
def safe_softmax(call: Call, x: Tensor, dim: int, dtype: Any) -> Tensor:
    """A row of nothing but minus infinity gives zeros."""
    x = vector(x).to(call.dtype)
    return ops.where(ops.all(x == -math.inf, [dim], keepdims=True), 0.0, ops.softmax(x, dim))


def _statistics(call: Call, rows: Tensor, eps: float) -> list[Tensor | None]:
    """Each row's mean and 1 / deviation, which only a backward pass uses."""
    if not (call.uses(1) or call.uses(2)):
        return [None, None]
    rows = widen(rows)
    mean, variance = ops.mean(rows, [-1]), ops.var(rows, [-1])
    if rows.shape[-1] > 0:  # Normalising would magnify any error in the mean of equal elements.
        mean = ops.where(variance == 0, rows[..., 0], mean)
    statistics = mean, 1 / ops.sqrt(variance + eps)
    return [
        y.reshape(list(map(call.interpreter.evaluate, call.example[1].shape))) for y in statistics
    ]


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor | None]:
    rows = x.reshape((*x.shape[: -len(shape)], math.prod(shape))) if len(shape) > 1 else x
    weight, bias = (p if p is None or p.ndim == 1 else p.reshape(-1) for p in (weight, bias))
    y = ops.layer_norm(rows, weight, bias, eps)
    return [y.reshape(x.shape) if len(shape) > 1 else y, *_statistics(call, rows, eps)]


@lowers("native_group_norm")
def group_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Tensor | None]:
    y = ops.group_norm(x, groups, weight, bias, eps)
    return [y, *_statistics(call, x.reshape(batch, groups, channels // groups * area), eps)]


def _only(wanted: Sequence[bool], results: Sequence[Tensor]) -> list[Tensor | None]:
    return [each if is_wanted else None for each, is_wanted in zip(results, wanted, strict=True)]


@lowers("native_layer_norm_backward")
def layer_norm_backward(call: Call, *args: Any) -> list[Tensor | None]:
    gradient, x, shape, mean, scale, weight, _, wanted = args
    outer, width = x.shape[: -len(shape)], math.prod(shape)
    of_x, *others = ops.layer_norm_gradient(
        *(each.reshape((*outer, width)) if len(shape) > 1 else each for each in (gradient, x)),
        None if weight is None else weight.reshape(width),
        mean=mean.reshape(outer),
        scale=scale.reshape(outer),
    )
    return _only(wanted, [of_x.reshape(x.shape), *(each.reshape(shape) for each in others)])


@lowers("native_group_norm_backward")
def group_norm_backward(call: Call, *args: Any) -> list[Tensor | None]:
    gradient, x, mean, scale, weight, batch, _, _, groups, wanted = args
    mean, scale = (each.reshape(batch, groups) for each in (mean, scale))
    return _only(
        wanted, ops.group_norm_gradient(gradient, x, groups, weight, mean=mean, scale=scale)
    )


@lowers("native_batch_norm_backward")
def batch_norm_backward(call: Call, *args: Any) -> list[Tensor | None]:
    gradient, x, weight, running_mean, running_var, mean, scale, training, eps, wanted = args
    if training:
        return _only(wanted, ops.batch_norm_gradient(gradient, x, weight, mean=mean, scale=scale))
    # The statistics are constants, so no element's gradient depends on another's.
    channels, others = (x.shape[1], *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]
    gradient, scale = widen(gradient), 1 / ops.sqrt(widen(running_var) + eps)
    of_x = gradient * (scale if weight is None else scale * weight).reshape(channels)
    along = ops.sum(gradient * (x - widen(running_mean).reshape(channels)), others)
    return _only(wanted, [of_x, along * scale, ops.sum(gradient, others)])


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor | None]:
    """Gives the result, the batch's mean and 1 / deviation, and the new running statistics."""
    if not training:
        y = ops.batch_norm(x, running_mean, running_var, weight, bias, eps)
        if (call.example[1].numel() == 0) is not True:  # Only PyTorch's CPU gives no statistics.
            assert running_var is not None
            return [y, running_mean, 1 / ops.sqrt(running_var + eps), running_mean, running_var]
        nothing = filled([0], 0, x.dtype, x.device)
        return [y, nothing, nothing, running_mean, running_var]
    op = ops.batch_norm_training
    args = [x, running_mean, running_var, weight, bias, float(momentum), float(eps)]
    # The CPU fuses the last step of the decomposition with the calls that follow.
    is_fused = x.device.type == "cpu"
    y, mean, variance, *running = ops.ops.decompose(op, args) if is_fused else op(*args)
    return [y, mean, 1 / ops.sqrt(variance + eps), *running]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_in_inference(call: Call, *args: Any) -> list[Tensor | None]:
    *tensors, momentum, eps = args
    return batch_norm(call, *(*tensors, False, momentum, eps))[:3]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(call: Call, *args: Any) -> list[Tensor | None]:
    return batch_norm(call, *(*args[:3], None, None, *args[3:]))[:3]


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    call: Call, gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    axes = [axis for axis in range(direction.ndim) if axis != dim]
    unit = widen(direction) / norms
    of_length = ops.sum(gradient * unit, axes, keepdims=True)
    return (gradient - unit * of_length) * (length / norms), of_length
