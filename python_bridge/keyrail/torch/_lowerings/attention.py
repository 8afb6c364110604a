"""Scaled dot-product attention, in the fused form that PyTorch picks on the CPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype, widen
from keyrail.torch._table import Call, lowers


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor | None]:
    """The second result, each row's log of its sum of exponentials, is for the backward pass."""
    if dropout != 0:
        call.refuse("with dropout")
    known = None if attn_mask is None else _known_mask(call.node)
    if known is not None and not known.any():
        attn_mask = None
    if not call.uses(1):
        add_fill = False
        if known is not None and _is_causal(known, query.shape[-2], key.shape[-2]):
            # A mask is added, so it does not hide a NaN score as is_causal alone would.
            attn_mask, is_causal, add_fill = None, True, not is_causal
        options = {
            "scale": scale,
            "add_fill": add_fill,
            "enable_gqa": query.shape[1] != key.shape[1],
        }
        y = ops.scaled_dot_product_attention(query, key, value, attn_mask, is_causal, **options)
        return y, None
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = _scores(query, key, attn_mask, is_causal, scale)
    largest = ops.max(scores, [-1], keepdims=True)
    sees_nothing = largest == -math.inf
    largest = ops.where(sees_nothing, 0.0, largest)
    powers = ops.exp(scores - largest)
    total = ops.where(sees_nothing, 1.0, ops.sum(powers, [-1], keepdims=True))
    return powers @ value / total, (largest + ops.log(total)).squeeze(-1)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    y: Tensor,
    log_totals: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, query = widen(gradient), widen(query)
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    weights = ops.exp(_scores(query, keys, attn_mask, is_causal, scale) - log_totals.unsqueeze(-1))
    expected = ops.sum(gradient * y, [-1], keepdims=True)
    of_scores = weights * (gradient @ values.mT - expected) * _scale(query, scale)
    return (
        of_scores @ keys,
        _summed_over_groups(of_scores.mT @ query, key),
        _summed_over_groups(weights.mT @ gradient, value),
    )


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    """All of `nn.TransformerEncoderLayer`, which is one operator outside training."""
    check_same_dtype("TransformerEncoderLayer", x, *args[:4], *args[11:15])
    projection, merger, (uses_gelu, norm_first, eps) = args[:2], args[2:4], args[4:7]
    norms, widener, narrower = (args[7:9], args[9:11]), args[11:13], args[13:15]
    hidden, is_padding = args[15], args[16] == 1
    seen = None if hidden is None else (hidden[:, None, None] if is_padding else hidden) == 0

    def attend(x: Tensor) -> Tensor:
        parts = ops.linear(x, *projection).reshape(*x.shape[:2], 3, heads, width // heads)
        y = ops.scaled_dot_product_attention(
            *(parts[:, :, i].swapaxes(1, 2) for i in range(3)), seen
        )
        return ops.linear(y.swapaxes(1, 2).reshape(x.shape), *merger)

    def feed_forward(x: Tensor) -> Tensor:
        return ops.linear((ops.gelu if uses_gelu else ops.relu)(ops.linear(x, *widener)), *narrower)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(ops.layer_norm(x, *norm, eps))
        else:
            x = ops.layer_norm(x + block(x), *norm, eps)
    return x


def _known_mask(node: Node) -> torch.Tensor | None:
    """The mask's values, if they follow from numbers alone.

    Models that are being compiled spell out the causal mask that they would otherwise leave to the
    kernel, which skips half of the work.
    """
    steps, pending = set(), [node.kwargs["attn_mask"]]
    while pending:
        if (step := pending.pop()) not in steps:
            if step.op != "call_function" or step.is_impure():
                return None
            steps.add(step)
            pending += step.all_input_nodes
    values: dict[Node, Any] = {}
    for step in sorted(steps):
        args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": "cpu"}
        values[step] = step.target(*args, **kwargs)
    return values[node.kwargs["attn_mask"]]


def _is_causal(mask: torch.Tensor, queries: int, keys: int) -> bool:
    sizes = queries, keys
    if not all(type(size) is int for size in sizes) or mask.shape[-2:] != sizes:
        return False
    return bool((mask == mask.new_full(sizes, -math.inf).triu(1)).all())


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = widen(query) @ key.mT * _scale(query, scale)
    if mask is not None:
        scores = scores + mask.to(scores.dtype)
    if is_causal:
        seen = ops.tril(ops.ones(scores.shape[-2:], kr.bool, device=scores.device))
        scores = ops.where(seen, scores, -math.inf)
    return scores


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Each head of keys or values may serve a group of the query's."""
    (batch, groups, *rest), heads = x.shape, query.shape[1]
    if groups == heads:
        return widen(x)
    repeated = ops.broadcast_to(widen(x).unsqueeze(2), (batch, groups, heads // groups, *rest))
    return repeated.reshape(batch, heads, *rest)


def _summed_over_groups(gradient: Tensor, x: Tensor) -> Tensor:
    (batch, groups, *rest), heads = x.shape, gradient.shape[1]
    if groups == heads:
        return gradient
    return ops.sum(gradient.reshape(batch, groups, heads // groups, *rest), [2])
