"""Grouped matrix products, which are how a mixture of experts applies its weights.

PyTorch cannot trace its own operator in `float32`, nor the gradient of the one that Transformers
then uses, which reads the groups' ends in Python. `keyrail::grouped_mm` stands in for both.
"""

from __future__ import annotations

from typing import Any

import torch

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype
from keyrail.torch._stand_ins import replace_calls
from keyrail.torch._table import LOWERINGS, Call, find_operator, lowers
from keyrail.torch._tensors import CPU, from_torch, to_torch

_OF_TRANSFORMERS = "transformers::grouped_mm_fallback"


def _run(x: torch.Tensor, y: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """PyTorch runs this only on constants."""
    return to_torch(ops.grouped_matmul(*(from_torch(each, CPU) for each in (x, y, offs))))


def _like_result(x: torch.Tensor, y: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    stack = offs.shape if x.ndim == y.ndim else ()
    return x.new_empty([*stack, x.shape[-2], y.shape[-1]])


def _backward(ctx: Any, gradient: torch.Tensor) -> Any:
    x, y, offs = ctx.saved_tensors
    return _grouped(gradient, y.mT, offs), _grouped(x.mT, gradient, offs), None


_SCHEMA = "(Tensor input, Tensor weight, Tensor offs) -> Tensor"  # As in Transformers.
_grouped = torch.library.custom_op("keyrail::grouped_mm", _run, mutates_args=(), schema=_SCHEMA)
_grouped.register_fake(_like_result)
_grouped.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@lowers("_grouped_mm", "keyrail::grouped_mm", _OF_TRANSFORMERS)
def grouped_product(call: Call, x: Tensor, y: Tensor, ends: Tensor | None, *_: Any) -> Tensor:
    """PyTorch's shape rule has refused a bias, and another dtype for the result."""
    check_same_dtype("grouped_mm", x, y)
    return ops.matmul(x, y) if ends is None else ops.grouped_matmul(x, y, ends)


def decompose_grouped_mm(
    x: torch.Tensor, y: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """For the dtypes that eager takes, and PyTorch's shape rule does not."""
    if (
        x.dtype not in (torch.float32, torch.float16)
        or bias is not None
        or out_dtype not in (None, x.dtype)
    ):
        return NotImplemented
    if x.ndim == y.ndim == 3:
        return torch.bmm(x, y) if offs is None else NotImplemented
    return NotImplemented if offs is None else _grouped(x, y, offs)


def replace_grouped_products(module: torch.fx.GraphModule) -> None:
    """For Dynamo's graph, before gradients are traced. A user's own lowering is left its calls."""
    packet = find_operator(_OF_TRANSFORMERS)
    if packet is not None and LOWERINGS[packet.default] is grouped_product:
        replace_calls(module, [packet, packet.default], torch.ops.keyrail.grouped_mm.default)
