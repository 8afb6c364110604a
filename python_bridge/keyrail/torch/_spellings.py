"""Decompositions for the operators that PyTorch has none for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from keyrail.torch._layouts import aten

_F = TypeVar("_F", bound=Callable[..., Any])

SPELLINGS: dict[Any, Callable[..., Any]] = {}


def _spells(*names: str) -> Callable[[_F], _F]:
    """Enters a function for every overload of the operators that this release has."""

    def enter(function: _F) -> _F:
        for packet in (getattr(aten, name) for name in names if hasattr(aten, name)):
            SPELLINGS.update({getattr(packet, each): function for each in packet.overloads()})
        return function

    return enter


# Optimizers and `clip_grad_norm_` apply these to lists of tensors.
_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""
_FOREACH: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name) for name in _SAME_NAME.split()
} | {
    "addcdiv": lambda x, y, z, factor=1: x + y / z * factor,
    "addcmul": lambda x, y, z, factor=1: x + y * z * factor,
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, p=2, dtype=None: torch.linalg.vector_norm(x, p, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
    columns = (arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


for _name, _function in _FOREACH.items():
    _spells(f"_foreach_{_name}")(partial(_for_each, _function))
for _packet in aten._foreach_addcdiv, aten._foreach_addcmul:
    del SPELLINGS[_packet.Tensor]  # It packs its factors.

for _name in "detach", "select", "slice", "view_as_complex", "view_as_real":
    _view = getattr(aten, _name)
    _spells(f"{_name}_copy")(
        lambda *args, view=_view, **kwargs: view(*args, **kwargs).clone(
            memory_format=torch.contiguous_format
        )
    )

_spells("_is_all_true")(torch.all)
_spells("_is_any_true")(torch.any)


@_spells("hardshrink_backward", "softshrink_backward")
def _shrink_backward(gradient: Tensor, x: Tensor, bound: float) -> Tensor:
    return torch.where(x.abs() <= bound, 0, gradient)


@_spells("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    merger_weight: Tensor,
    merger_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """All of `nn.MultiheadAttention`, which is one operator outside training."""
    query, key, value = (
        torch.nn.functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    if need_weights:
        scores = query * (width // heads) ** -0.5 @ key.mT
        weights = (scores if seen is None else scores.where(seen, -torch.inf)).softmax(-1)
        y, weights = weights @ value, weights.mean(1) if averages else weights
    else:
        y, weights = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen), None
    y = y.transpose(1, 2).flatten(2)
    return torch.nn.functional.linear(y, merger_weight, merger_bias), weights
