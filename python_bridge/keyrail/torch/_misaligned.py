"""Reads misaligned inputs where they lie. GPT-2's checkpoint leaves all its weights so when mapped.

Keyrail's tensors are always aligned, so such an input comes as bytes, with one more axis. Lowerings
get an aligned copy of it. But products and lookups are handed the bytes instead, and
`Graph.optimize` then drops each copy that nothing reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._tensors import dtype_of, span_of


@contextmanager
def reading_in_place(inputs: dict[Node, Any]) -> Iterator[dict[Node, Any]]:
    """For use in a trace. Gives the inputs as the lowerings expect them."""
    mode = _ReadInPlace()
    copies = {
        node: mode.aligned_copy(x, dtype_of(example))
        for node, x in inputs.items()
        if isinstance(example := node.meta.get("val"), torch.Tensor) and x.ndim > example.ndim
    }
    if not copies:
        yield inputs
        return
    with mode:
        yield inputs | copies


class _ReadInPlace(kr.DispatchMode):
    def __init__(self) -> None:
        # Each copy or view of one, by its id, and the bytes from which the copy was made.
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}

    def aligned_copy(self, data: Tensor, dtype: kr.DType) -> Tensor:
        """It has the same layout, so a view of it tells which bytes to read."""
        memory = ops.copy(ops.as_strided(data, [span_of(data)], [1], 0))
        strides = [stride // dtype.itemsize for stride in data.stride()[:-1]]
        copy = ops.as_strided(ops.view_dtype(memory, dtype), data.shape[:-1], strides, 0)
        self._origins[id(copy)] = copy, data
        return copy

    def dispatch(self, op: kr.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not any(id(x) in self._origins for x in args) or op.mutates:
            return NotImplemented
        if op.is_view:
            view = op(*args, **kwargs)
            if isinstance(view, Tensor) and view.dtype == args[0].dtype:
                self._origins[id(view)] = view, self._origins[id(args[0])][1]
            return view
        if op == ops.gather and id(args[0]) in self._origins:
            table, indices, axis = args
            return _numbers(op(self._bytes(table), indices, axis % table.ndim), table.dtype)
        if op in (ops.matmul, ops.linear) and args[0].dtype == args[1].dtype:
            x1, x2 = map(self._bytes, args[:2])
            if op == ops.matmul:
                return ops.cpu.matmul_of_bytes(x1, x2, None, args[0].dtype)
            bias = self._part(args[2])
            return ops.cpu.matmul_of_bytes(x1, ops.swapaxes(x2, 0, 1), bias, args[0].dtype)
        if "uses_offset" in op.tags:
            return NotImplemented
        return op(*map(self._part, args), **kwargs)

    def _bytes(self, x: Tensor) -> Tensor:
        """Those of the input that `x` stands for. Any other tensor stays as it is."""
        if id(x) not in self._origins:
            return x
        size = x.dtype.itemsize
        strides = [*(stride * size for stride in x.stride()), 1]
        data = self._origins[id(x)][1]
        return ops.as_strided(data, [*x.shape, size], strides, x.storage_offset() * size)

    def _part(self, x: Any) -> Any:
        """Of a large table, a few rows are all that has to be copied."""
        if id(x) in self._origins and _is_in_order(x):
            return _numbers(ops.copy(self._bytes(x)), x.dtype)
        return x


def _is_in_order(x: Tensor) -> bool:
    """Whether a row-major copy would neither repeat nor transpose anything."""
    steps = [n for size, n in zip(x.shape, x.stride(), strict=True) if (size == 1) is not True]
    return all(type(n) is int and n > 0 for n in steps) and steps == sorted(steps, reverse=True)


def _numbers(data: Tensor, dtype: kr.DType) -> Tensor:
    return ops.squeeze(ops.view_dtype(data, dtype), [-1])
