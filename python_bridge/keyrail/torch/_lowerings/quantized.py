"""Keyrail's operators on quantized weights, as operators that PyTorch's tracers keep whole."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import CPU, DTYPES, from_torch, to_torch


def _bits(codes: torch.Tensor | Tensor) -> int:
    return 4 if codes.dtype is torch.uint8 or codes.dtype is kr.uint8 else 8


def _width(codes: torch.Tensor) -> int:
    return codes.shape[-1] * (8 // _bits(codes))


def _on_cpu(*tensors: torch.Tensor | None) -> list[Tensor | None]:
    return [None if x is None else from_torch(x, CPU) for x in tensors]


def _run_dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return to_torch(ops.dequantize(*_on_cpu(codes, scales), _bits(codes), None, DTYPES[dtype]))


def _like_weight(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
    return codes.new_empty([*codes.shape[:-1], _width(codes)], dtype=dtype)


def _run_product(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    _check_operands(x, codes, bias)
    return to_torch(
        ops.quantized_linear(*_on_cpu(x, codes, scales), _bits(codes), None, *_on_cpu(bias))
    )


def _like_product(x: torch.Tensor, codes: torch.Tensor, scales: Any, bias: Any) -> Any:
    _check_operands(x, codes, bias)
    return x.new_empty([*x.shape[:-1], codes.shape[0]])


def _check_operands(x: torch.Tensor, codes: torch.Tensor, bias: Any) -> None:
    width = _width(codes)
    torch._check(
        x.ndim > 0 and x.shape[-1] == width,
        lambda: f"a quantized layer with {width} inputs cannot take the shape {tuple(x.shape)}",
    )
    torch._check(
        x.is_floating_point() and (bias is None or bias.dtype == x.dtype),
        lambda: f"a quantized layer needs floats, of its bias's dtype if it has one, not {x.dtype}",
    )


def _save_weight(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, gradient: torch.Tensor) -> Any:
    """The weight is frozen, but what comes before the layer, and its bias, can still be trained."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ _dequantize(*ctx.saved_tensors, gradient.dtype)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.sum_to_size(gradient.shape[-1])
    return of_x, None, None, of_bias


_custom_op = partial(torch.library.custom_op, mutates_args=(), device_types="cpu")
_dequantize = _custom_op("keyrail::dequantize", _run_dequantize)
_dequantize.register_fake(_like_weight)
_product = _custom_op("keyrail::quantized_linear", _run_product)
_product.register_fake(_like_product)
_product.register_autograd(_backward, setup_context=_save_weight)


@lowers("keyrail::dequantize")
def lower_dequantize(call: Call, codes: Tensor, scales: Tensor, dtype: Any) -> Tensor:
    return ops.dequantize(codes, scales, _bits(codes), None, call.dtype)


@lowers("keyrail::quantized_linear")
def lower_product(
    call: Call, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    return ops.quantized_linear(x, codes, scales, _bits(codes), None, bias)
