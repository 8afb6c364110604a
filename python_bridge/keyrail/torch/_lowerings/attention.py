"""Scaled dot-product attention, in the fused form that PyTorch picks on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype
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
    known, add_fill = None if attn_mask is None else _known_mask(call.node), False
    if known is not None and not known.any():
        attn_mask = None
    elif known is not None and _is_causal(known, query.shape[-2], key.shape[-2]):
        # A mask is added, so it does not hide a NaN score as is_causal alone would.
        attn_mask, is_causal, add_fill = None, True, not is_causal
    args = query, key, value, attn_mask, is_causal
    options = {"scale": scale, "add_fill": add_fill, "enable_gqa": query.shape[1] != key.shape[1]}
    if not call.uses(1):
        return ops.scaled_dot_product_attention(*args, **options), None
    y, log_totals = ops.attention_with_log_totals(*args, **options)
    return y, log_totals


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
) -> Sequence[Tensor]:
    args = gradient, y, log_totals, query, key, value, attn_mask, is_causal
    return ops.attention_gradient(*args, scale=scale, enable_gqa=query.shape[1] != key.shape[1])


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
