"""What PyTorch's examples say about memory: which nodes are views, and where elements lie."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

import keyrail as kr
from keyrail.torch._tensors import inverse

aten = torch.ops.aten

# These see the storage, and not just the elements of their operand.
STORAGE_READERS = (aten.as_strided.default, aten.as_strided_copy.default)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def root_of(node: Node) -> Node:
    """The input, or the fresh result, whose storage a node's tensor is in."""
    while is_view(node) or node.target is aten.copy_.default:
        node = node.args[0]
    return node


def is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not number.node.expr.is_number


def _typical(number: Any) -> int:
    """A value that compares with others as the expression does, when all sizes are large."""
    if not isinstance(number, torch.SymInt):
        return number
    expression = number.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 5040)))


def order_of(example: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory. Those of size 1 stay where they are."""
    strides = list(map(_typical, example.stride()))
    free = [axis for axis, size in enumerate(example.shape) if _typical(size) > 1]
    placed = iter(sorted(free, key=lambda axis: -strides[axis]))
    return [next(placed) if axis in free else axis for axis in range(example.ndim)]


def is_dense(example: torch.Tensor) -> bool:
    """Whether the elements fill the start of their storage, each in a place of its own."""
    count = 1
    for axis in reversed(order_of(example)):
        size = _typical(example.shape[axis])
        if size > 1 and _typical(example.stride(axis)) != count:
            return False
        count *= size
    return _typical(example.storage_offset()) == 0


def row_major(x: kr.Tensor) -> kr.Tensor:
    """As `contiguous`, which would assume that a size is not 1, to know that it has to copy."""
    count = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if (size == 1) is not True and (stride == count) is not True:
            return kr.ops.copy(x)
        count *= size
    return x


def laid_out_like(x: kr.Tensor, example: torch.Tensor, *, copy: bool = False) -> kr.Tensor:
    """`x` with no gaps, and its axes in the example's order."""
    order = order_of(example)
    pack = kr.ops.copy if copy else row_major
    if order == sorted(order):
        return pack(x)
    return kr.permute_dims(pack(kr.permute_dims(x, order)), inverse(order))
