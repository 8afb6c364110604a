"""The layers of `keyrail.nn` whose arguments, which are PyTorch's, differ from their operators'."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, overload

from keyrail._core import Tensor, asarray, make_function
from keyrail._nn.quantized import Quantized
from keyrail._runtime.ops import ops
from keyrail.random import Generator, draw_like
from keyrail.typing import ArrayLike

_Pair: TypeAlias = int | Sequence[int]

# These are quicker to call than their operators.
_linear: Callable[..., Tensor] = make_function("linear", __name__)
_quantized_linear: Callable[..., Tensor] = make_function("quantized_linear", __name__)


def linear(
    input: ArrayLike, weight: ArrayLike | Quantized, bias: ArrayLike | None = None
) -> Tensor:
    """`input @ weight.T + bias`, for a `weight` of shape `(outputs, inputs)`.

    `input` may have any leading axes, and `bias` has shape `(outputs,)`. A quantized weight has no
    say in the result's dtype.
    """
    if not isinstance(weight, Quantized):
        return _linear(input, weight, bias)
    return _quantized_linear(input, weight.codes, weight.scales, weight.bits, weight.offsets, bias)


def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """`input / sqrt(mean(input**2) + eps) * weight`, over last axes of `normalized_shape`.

    `eps` defaults to the epsilon of float32, or of float64 for that dtype.
    """
    x = asarray(input)
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"rms_norm: the shape {x.shape} does not end with {shape}")
    y: Tensor
    if len(shape) == 1:
        y = ops.rms_norm(x, weight, eps)
        return y
    if weight is not None:
        weight = asarray(weight)
        if weight.shape != shape:
            raise ValueError(f"rms_norm: the weight has shape {weight.shape}, not {shape}")
        weight = weight.ravel()
    y = ops.rms_norm(x.reshape(*x.shape[: -len(shape)], math.prod(shape)), weight, eps)
    return y.reshape(x.shape)


def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of axis 1, then scales by `weight` and adds `bias`.

    In training it uses the batch's own mean and variance, and moves the running ones, if there are
    any, towards them in place by `momentum`. Otherwise it uses the running ones.
    """
    y: Tensor
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("batch_norm: outside training it needs running_mean and running_var")
        y = ops.batch_norm(input, running_mean, running_var, weight, bias, eps)
        return y

    x = asarray(input)
    if math.prod(x.shape[:1] + x.shape[2:]) == 1:
        raise ValueError(f"batch_norm: shape {x.shape} does not have several values per channel")
    running = [
        old if old is None else asarray(old, copy=False) for old in (running_mean, running_var)
    ]
    if any(old is not None and old.readonly for old in running):
        raise ValueError("batch_norm: training writes the running statistics, which are read-only")
    copies = [old if old is None else old.copy() for old in running]  # Autograd may save them.
    y, _, _, *moved = ops.batch_norm_training(x, *copies, weight, bias, momentum, eps)
    for old, new in zip(running, moved, strict=True):
        if old is not None:
            old.copy_(new.detach())
    return y


@overload
def max_pool2d(
    input: ArrayLike,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def max_pool2d(
    input: ArrayLike,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    ceil_mode: bool = False,
    *,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def max_pool2d(
    input: ArrayLike,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The largest element of each window over the last two axes. `stride` defaults to the window.

    `ceil_mode` keeps a last window that overhangs. `return_indices` also gives where each largest
    element lies, as `row * width + column`.
    """
    args = input, kernel_size, stride, padding, dilation, ceil_mode
    y: Tensor = ops.max_pool2d(*args)
    return (y, ops.max_pool2d_indices(*args)) if return_indices else y


def avg_pool2d(
    input: ArrayLike,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over the last two axes. `stride` defaults to the window.

    `ceil_mode` keeps a last window that overhangs.
    """
    y: Tensor = ops.avg_pool2d(
        input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    return y


def dropout(
    x: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Zeroes each element with probability `p`, and divides the rest by `1 - p`.

    It needs a generator, except with `training=False` or `p=0`, when it gives `x` itself.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be from 0 to 1, not {p}")
    given = asarray(x)
    if not training or p == 0:
        return given

    def drop(state: Tensor) -> Tensor:
        y: Tensor = (
            ops.dropout.out(given, given, state, p) if inplace else ops.dropout(given, state, p)
        )
        return y

    return draw_like("dropout", given, generator, drop)


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`.

    A bool mask is true where a query may attend. `is_causal` lets query i see keys 0 to i.
    `scale` defaults to `1 / sqrt(query.shape[-1])`. `dropout_p` drops weights after the softmax,
    and needs a `generator`. With `enable_gqa`, each head of `key` and `value`, along axis -3,
    serves a group of consecutive heads of `query`.
    """
    y: Tensor
    if dropout_p == 0:
        y = ops.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal, scale, enable_gqa=enable_gqa
        )
        return y
    q, options = asarray(query), (dropout_p, attn_mask, is_causal, scale, enable_gqa)
    return draw_like(
        "scaled_dot_product_attention",
        q,
        generator,
        lambda state: ops.dropout_attention(q, key, value, state, *options),
    )


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits, whose classes lie along axis 1, or along the only axis.

    `target` holds an integer label for each sample, or probabilities in the shape of `input`.
    `weight` scales each class. `size_average` and `reduce` are older ways to say `reduction`.
    """
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    y: Tensor = ops.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)
    return y
