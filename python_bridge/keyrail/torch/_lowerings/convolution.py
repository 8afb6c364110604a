"""Convolutions of one to three axes, transposed or not, and their gradients."""

from __future__ import annotations

from typing import Any

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype, filled
from keyrail.torch._table import Call, lowers


def _as_call(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> tuple[Any, Any]:
    """Keyrail's operator, and its arguments."""
    stride, padding, dilation, transposed, output_padding, groups, *_ = settings
    # A call fixes symbolic settings by itself, but the derivative takes them only as numbers.
    stride, padding, dilation, output_padding = (
        list(map(int, each)) for each in (stride, padding, dilation, output_padding)
    )
    groups = int(groups)
    args = [x, weight, bias, stride, padding]
    if transposed:
        return ops.conv_transpose, [*args, output_padding, groups, dilation]
    return ops[f"conv{weight.ndim - 2}d"], [*args, dilation, groups]


@lowers("convolution", "_convolution")
def convolution(call: Call, *given: Any) -> Tensor:
    check_same_dtype("convolution", *given[:3])
    op, args = _as_call(*given)
    return op(*args)


@lowers("convolution_backward")
def convolution_backward(
    call: Call, gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any
) -> list[Tensor | None]:
    """By autograd's formula. The graph drops the forward call that comes with it."""
    op, args = _as_call(x, weight, filled(gradient.shape[1:2], 0, x.dtype, x.device), *settings)
    wanted = [*settings[-1], *[False] * (len(args) - 3)]
    return ops.autograd.derivative(op, args, [None], [gradient], wanted)[:3]
