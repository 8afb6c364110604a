"""The operators behind `fused=True` and `GradScaler`, which PyTorch expects each device to bring.

They are composed of ordinary eager calls. One graph for a whole call would be traced anew for each
learning rate, and would hold the new state of every parameter at once. Nothing here reads a value
back from the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

_Tensors = Sequence[Tensor]
_HALVES = torch.float16, torch.bfloat16


@cache
def register() -> torch.library.Library:
    """The kernels last as long as the result."""
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    optimizers: dict[str, Callable[..., None]] = {
        "_fused_adam_": partial(_adam, is_decoupled=False),
        "_fused_adamw_": partial(_adam, is_decoupled=True),
        "_fused_adagrad_": _adagrad,
        "_fused_sgd_": _sgd,
    }
    for name, kernel in optimizers.items():
        library.impl(name, kernel)
        library.impl(f"{name}.tensor_lr", kernel)
    library.impl("_amp_foreach_non_finite_check_and_unscale_", _check_and_unscale)
    library.impl("_amp_update_scale_", _update_scale)
    return library


def _each_parameter(
    params: _Tensors,
    grads: _Tensors,
    states: Sequence[_Tensors],
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Iterator[list[Tensor]]:
    """Gives each one's gradient, to read, and then the parameter and its states, to update.

    Those may be copies, which are written back unless a gradient has overflowed.
    """
    skips = None if found_inf is None else found_inf.reshape(()) == 1
    for grad, *stored in zip(grads, params, *states, strict=True):
        dtype = torch.float32 if grad.dtype in _HALVES else grad.dtype
        slope = grad.to(dtype)
        if grad_scale is not None:
            slope = slope / grad_scale.reshape(())
            grad.copy_(slope if skips is None else torch.where(skips, grad, slope))
        working = [x.to(dtype, copy=skips is not None) for x in stored]
        yield [-slope if maximize else slope, *working]
        for before, after in zip(stored, working, strict=True):
            if after is not before:
                before.copy_(after if skips is None else torch.where(skips, before, after))


def _bias_correction(beta: float, step: Tensor, dtype: torch.dtype) -> Tensor:
    """`1 - beta**step`, which as it stands would lose half of float32's digits."""
    return -torch.expm1(step.to(dtype) * (math.log(beta) if beta > 0 else -math.inf))


def _adam(
    params: _Tensors,
    grads: _Tensors,
    means: _Tensors,
    squares: _Tensors,
    peaks: _Tensors,
    steps: _Tensors,
    *,
    is_decoupled: bool,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Tensor | None,
) -> None:
    states = [means, squares, peaks] if amsgrad else [means, squares]
    each = _each_parameter(params, grads, states, maximize, **scaling)
    for (grad, param, mean, square, *peak), step in zip(each, steps, strict=True):
        if weight_decay != 0 and is_decoupled:
            param.mul_(1 - lr * weight_decay)
        elif weight_decay != 0:
            grad = grad.add(param, alpha=weight_decay)
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if amsgrad:
            square = peak[0].clamp_min_(square)
        spread = square.div(_bias_correction(beta2, step, param.dtype)).sqrt_().add_(eps)
        param.sub_(mean.div(spread).mul_(lr / _bias_correction(beta1, step, param.dtype)))


def _adagrad(
    params: _Tensors,
    grads: _Tensors,
    sums: _Tensors,
    steps: _Tensors,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    **scaling: Tensor | None,
) -> None:
    each = _each_parameter(params, grads, [sums], maximize, **scaling)
    for (grad, param, total), step in zip(each, steps, strict=True):
        if weight_decay != 0:
            grad = grad.add(param, alpha=weight_decay)
        total.addcmul_(grad, grad)
        rate = lr / (1 + (step.to(param.dtype) - 1) * lr_decay)
        param.sub_(grad.div(total.sqrt().add_(eps)).mul_(rate))


def _sgd(
    params: _Tensors,
    grads: _Tensors,
    velocities: _Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Tensor | None,
) -> None:
    if is_first_step:  # They come uninitialised, and would stay so if this step were skipped.
        for velocity in velocities:
            velocity.zero_()
    states = [velocities] if momentum != 0 else []
    for grad, param, *state in _each_parameter(params, grads, states, maximize, **scaling):
        if weight_decay != 0:
            grad = grad.add(param, alpha=weight_decay)
        for velocity in state:
            velocity.mul_(momentum).add_(grad, alpha=1 if is_first_step else 1 - dampening)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        param.sub_(grad * lr)


def _check_and_unscale(grads: _Tensors, found_inf: Tensor, inv_scale: Tensor) -> None:
    factor = inv_scale.reshape(())
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.copy_(grad.float() * factor) if grad.dtype in _HALVES else grad.mul_(factor)


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """`streak` counts the steps since the scale last changed."""
    overflowed = found_inf.reshape(()) != 0
    is_due, grown = streak.reshape(()) + 1 == interval, scale * growth
    if_finite = torch.where(is_due & grown.isfinite(), grown, scale)
    streak.add_(1).masked_fill_(overflowed | is_due, 0)
    return scale.copy_(torch.where(overflowed, scale * backoff, if_finite))
