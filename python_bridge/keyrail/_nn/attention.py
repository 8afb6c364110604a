"""Attention, with the options of PyTorch's that its operator leaves out."""

from __future__ import annotations

from keyrail._core import Tensor, asarray, sym_max
from keyrail._functions.dtypes import widened
from keyrail._nn.layers import dropout
from keyrail._runtime.ops import ops
from keyrail.random import Generator
from keyrail.typing import ArrayLike

_NAME = "scaled_dot_product_attention"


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
    if not enable_gqa and dropout_p == 0:
        y = ops.scaled_dot_product_attention(query, key, value, attn_mask, is_causal, scale)
        return y

    q, k, v = asarray(query), asarray(key), asarray(value)
    mask = None if attn_mask is None else asarray(attn_mask)
    if enable_gqa:
        q, k, v, mask = in_groups(q, k, v, mask)
    if dropout_p == 0:
        y = ops.scaled_dot_product_attention(q, k, v, mask, is_causal, scale)
    else:
        # On values of no width, the operator checks the rest and computes nothing.
        empty = v[..., :0] if v.ndim > 1 else v
        nothing = ops.scaled_dot_product_attention(q, k, empty, mask, is_causal, scale)
        wide = widened(nothing.dtype)
        weights = _weights(q.to(wide), k.to(wide), mask, is_causal, scale)
        weights = ops.broadcast_to(weights, (*nothing.shape[:-1], k.shape[-2]))
        y = (dropout(weights, dropout_p, generator=generator) @ v.to(wide)).to(nothing.dtype)
    return y.reshape(*y.shape[:-4], y.shape[-4] * y.shape[-3], *y.shape[-2:]) if enable_gqa else y


def in_groups(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Splits the axis of heads in two, so that keys and values broadcast and are not copied."""
    shapes = f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ValueError(f"{_NAME}: {shapes}, but enable_gqa needs an axis of heads")
    heads, groups = q.shape[-3], k.shape[-3]
    if groups == 0 or v.shape[-3] != groups or heads % groups != 0:
        raise ValueError(f"{_NAME}: {shapes}, whose heads do not make equal groups")

    def split(x: Tensor) -> Tensor:
        if x.ndim < 3 or x.shape[-3] != heads:
            return x.unsqueeze(-3) if x.ndim >= 3 else x
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])

    if mask is not None and mask.ndim >= 3 and mask.shape[-3] not in (1, heads):
        raise ValueError(f"{_NAME}: attn_mask of shape {mask.shape} does not have {heads} heads")
    return split(q), k.unsqueeze(-3), v.unsqueeze(-3), None if mask is None else split(mask)


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    hidden = float("-inf")
    scores = q @ k.mT * (sym_max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None and mask.dtype.kind == "b":
        scores = ops.where(mask, scores, hidden)
    elif mask is not None:
        scores = scores + mask.to(scores.dtype)
    if causal:
        seen = ops.tril(ops.ones(scores.shape[-2:], bool, scores.device))
        scores = ops.where(seen, scores, hidden)
    sees_nothing = (scores == hidden).all(-1, keepdims=True)
    weights: Tensor = ops.where(
        sees_nothing, 0.0, ops.softmax(ops.where(sees_nothing, 0.0, scores))
    )
    return weights
