"""Which calls of PyTorch's Keyrail runs on float8 tensors, and how PyTorch rounds to float8."""

from __future__ import annotations

from functools import cache

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

import keyrail as kr

_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Beside the views, these only move, convert, make or compare elements, or are made for float8.
_OPERATORS = """
    _to_copy convert_element_type device_put copy copy_ clone lift_fresh_copy _local_scalar_dense
    _unsafe_view view_copy as_strided_copy resize unsafe_split unsafe_split_with_sizes
    slice_scatter select_scatter diagonal_scatter as_strided_scatter
    cat stack flip rev roll repeat constant_pad_nd tril triu where
    index _unsafe_index index_select gather take embedding masked_select index_copy
    index_put _unsafe_index_put _index_put_impl
    empty empty_strided empty_permuted empty_like new_empty new_empty_strided scalar_tensor
    zero zeros zeros_like new_zeros ones ones_like new_ones fill full full_like new_full
    isnan _scaled_mm
"""
_LOWERED = frozenset(_OPERATORS.split())


def computes_in_float8(node: Node) -> bool:
    """Whether it is one of PyTorch's own operators, and needs arithmetic that Keyrail lacks."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    results = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    if not results or op.is_view or op._opname in _LOWERED:
        return False
    operands = tree_leaves([x.meta.get("val") for x in node.all_input_nodes])
    return any(getattr(x, "dtype", None) in _DTYPES for x in results + operands)


@cache
def _saturates() -> bool:
    """Recent releases give the largest float8_e4m3fn for what overflows, and older ones NaN."""
    with _disable_current_modes():
        huge = torch.full((), 1e9, dtype=torch.float32, device="cpu")
        return not huge.to(torch.float8_e4m3fn).isnan().item()


def narrowed(x: kr.Tensor, dtype: kr.DType) -> kr.Tensor:
    """As PyTorch converts to float8, which is by way of float32."""
    x = x.to(kr.float32)
    if dtype == kr.float8_e4m3fn and _saturates():
        limits = kr.finfo(dtype)
        x = kr.clip(x, limits.min, limits.max)
    return x.to(dtype)
