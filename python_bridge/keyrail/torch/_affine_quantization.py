"""Decompositions of `quantized_decomposed`, which PyTorch's quantizers leave in a model.

Their kernels are Python functions of other operators. Most can be traced as they are, and so give
eager's dtypes, roundings and errors. Those that read a tensor's values are spelled anew here.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # It defines them.
from torch import Tensor

_ops = torch.ops.quantized_decomposed

_TRACEABLE = (
    _ops.quantize_per_tensor.default,
    _ops.dequantize_per_tensor.default,
    _ops.quantize_per_channel.default,
    _ops.dequantize_per_channel.default,
    _ops.quantize_per_token.default,
    _ops.dequantize_per_token.default,
    _ops.dequantize_per_channel_group.default,
    _ops.choose_qparams_per_token.default,
    _ops.choose_qparams_per_token_asymmetric.default,
    _ops.convert_element_type.no_fuse,
)


def _number(x: Tensor | int) -> Any:
    return x.reshape(()).float() if isinstance(x, Tensor) else x


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, low: Any, high: Any, dtype: Any) -> Tensor:
    torch._assert_async((scale != 0).all(), "the scale must not be 0")
    levels = torch.round(x.float() * _number(scale.reciprocal())) + _number(zero)
    return levels.clamp(_number(low), _number(high)).to(dtype)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor, *_: Any, out_dtype: Any = None) -> Tensor:
    dtype = out_dtype or torch.float32
    if dtype == torch.float64:
        return (x.to(dtype) - zero.reshape(())) * scale.reshape(())
    return ((x.to(dtype) - zero.reshape(())).float() * _number(scale)).to(dtype)


def _quantize_groups(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any, group_size: int
) -> Tensor:
    """PyTorch's shape rule has checked the groups."""
    torch._assert_async(~x.isnan().any(), "cannot quantize a NaN")
    groups = x.reshape(-1, min(group_size, x.shape[-1]))
    levels = groups * (1.0 / scales.reshape(-1, 1)) + zeros.reshape(-1, 1)
    return levels.round().clamp(low, high).to(dtype).reshape(x.shape)


def _range_with_zero(x: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    if not low <= 0 <= high or low == high:
        raise ValueError(f"the levels from {low} to {high} must include 0 and another")
    return x.min().clamp(max=0), x.max().clamp(min=0)


def _choose(x: Tensor, low: int, high: int, eps: float, dtype: Any) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(x, low, high)
    scale = ((most - least) / float(high - low)).float().clamp(min=eps).reshape(1)
    zero = (low - torch.round(least / scale).int()).clamp(low, high)
    return scale.double(), zero.long()


def _choose_symmetric(x: Tensor, low: int, high: int, eps: float, dtype: Any) -> Any:
    least, most = _range_with_zero(x, low, high)
    scale = (torch.maximum(-least, most) / ((high - low) / 2)).float().clamp(min=eps).reshape(1)
    zero = torch.full_like(scale, 128 if dtype == torch.uint8 else 0, dtype=torch.int64)
    return scale.double(), zero


AFFINE_QUANTIZATION: dict[Any, Callable[..., Any]] = {
    op: partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd) for op in _TRACEABLE
} | {
    _ops.quantize_per_tensor.tensor: _quantize,
    _ops.quantize_per_tensor.tensor2: _quantize,
    _ops.dequantize_per_tensor.tensor: _dequantize,
    _ops.dequantize_per_tensor.tensor2: _dequantize,
    _ops.quantize_per_channel_group.default: _quantize_groups,
    _ops.choose_qparams.tensor: _choose,
    _ops.choose_qparams_symmetric.tensor: _choose_symmetric,
}
