"""Views, copies and joins. Nothing is written until the end of a graph, so a view can be a copy."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._layouts import is_dense, is_symbolic, order_of, root_of, row_major
from keyrail.torch._lowerings.common import (
    along,
    as_complex,
    convert,
    may_be_one,
    pad,
    positions,
    vector,
    widen,
)
from keyrail.torch._table import Call, lowers, lowers_as_given
from keyrail.torch._tensors import inverse

# How PyTorch says that a slice runs to the end.
_NO_END = 2**62

lowers_as_given("permute prims::transpose", ops.permute_dims)
lowers_as_given("unsqueeze", ops.unsqueeze)
lowers_as_given("diagonal", ops.diagonal)
lowers_as_given("repeat", ops.tile)
lowers_as_given("tril", ops.tril)
lowers_as_given("triu", ops.triu)
lowers_as_given("view_as_complex", as_complex)


@lowers("alias", "detach", "lift_fresh", "lift_fresh_copy", "prims::view_of")
@lowers("_to_copy", "prims::convert_element_type", "prims::device_put")
def same_values(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


@lowers("clone", "prims::clone")
def clone(call: Call, x: Tensor, *, memory_format: Any) -> Tensor:
    return row_major(x) if memory_format == torch.contiguous_format else x


@lowers("copy", "copy_")
def copy(call: Call, x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """The write of `copy_` itself waits for `Interpreter.finish`."""
    return _stretched(convert(source, x.dtype), x.shape)


def _stretched(x: Tensor, shape: Sequence[int]) -> Tensor:
    return ops.broadcast_to(x.reshape(x.shape[max(x.ndim - len(shape), 0) :]), shape)


@lowers("view", "_unsafe_view", "_reshape_alias", "view_copy", "prims::reshape")
def view(call: Call, x: Tensor, shape: list[int], strides: Any = None) -> Tensor:
    # Whether axes can be merged with no copy may depend on whether one of them has size 1.
    if len(shape) < x.ndim and any(map(may_be_one, x.shape)):
        x = row_major(x)
    return ops.reshape(x, shape)


@lowers("view.dtype")
def view_dtype(call: Call, x: Tensor, dtype: Any) -> Tensor:
    return ops.view_dtype(ops.copy(x), call.dtype)


@lowers("view_as_real")
def view_as_real(call: Call, x: Tensor) -> Tensor:
    return ops.stack([x.real, x.imag], -1)


@lowers("resize")
def resize(call: Call, x: Tensor, shape: list[int], *, memory_format: Any) -> Tensor:
    """It keeps the elements in the order of their memory."""
    example = call.node.args[0].meta["val"]
    if not is_dense(example) or order_of(call.example) != list(range(len(shape))):
        call.refuse("on a tensor with gaps, or to another memory format")
    memory = kr.permute_dims(x, order_of(example)).reshape(-1)
    count = call.interpreter.evaluate(call.example.numel())
    return pad(memory, [(0, count - x.size)]).reshape(shape)


@lowers("transpose.int", "t")
def transpose(call: Call, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    return ops.swapaxes(x, dim0, dim1) if x.ndim > 1 else x


@lowers("squeeze", "squeeze.dim", "squeeze.dims", "prims::squeeze")
def squeeze(call: Call, x: Tensor, dims: int | list[int] | None = None) -> Tensor:
    if x.ndim == call.example.ndim:
        return x
    axes = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    # A size that PyTorch took as dynamic may be 1 in this run, and still has to stay.
    sizes = call.node.args[0].meta["val"].shape
    known = torch.fx.experimental.symbolic_shapes.statically_known_true
    return ops.squeeze(x, [axis for axis in axes if known(sizes[axis] == 1)])


@lowers("expand")
def expand(call: Call, x: Tensor, shape: list[int], *, implicit: bool) -> Tensor:
    sizes = [*[1] * (len(shape) - x.ndim), *x.shape]
    wanted = [old if type(n) is int and n == -1 else n for old, n in zip(sizes, shape, strict=True)]
    return ops.broadcast_to(x, wanted)


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Tensor, shape: list[int], kept: list[int]) -> Tensor:
    index = [slice(None) if axis in kept else None for axis in range(len(shape))]
    return ops.broadcast_to(ops.slice(x, index), shape)


def _range(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if type(end) is int and end >= _NO_END else end, step)


@lowers("slice.Tensor")
def slice_axis(call: Call, x: Tensor, dim: int, start: int, end: int, step: int) -> Tensor:
    if call.node.meta.get("unbacked_bindings") and start is not None:
        _explain_offset(call, x, dim, start)
    return ops.slice(x, along(x, dim, _range(start, end, step)))


def _explain_offset(call: Call, x: Tensor, dim: int, start: int) -> None:
    """Where data decides the sign of a start, PyTorch gives the view's offset a new symbol."""
    run, base = call.interpreter, call.node.args[0].meta["val"]
    if is_symbolic(offset := call.example.storage_offset()):
        size, is_negative = x.shape[dim], kr.sym_min(kr.sym_max(-start, 0), 1)
        first = kr.sym_min(kr.sym_max(start + size * is_negative, 0), size)
        run.relate(
            offset, run.evaluate(base.storage_offset()) + first * run.evaluate(base.stride(dim))
        )


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: Tensor, source: Tensor, dim: int, start: int, end: int, step: int
) -> Tensor:
    index = along(x, dim, _range(start, end, step))
    return ops.slice_scatter(x, convert(source, x.dtype), index)


@lowers("select.int")
def select(call: Call, x: Tensor, dim: int, index: int) -> Tensor:
    if call.node.meta.get("unbacked_bindings"):
        _explain_offset(call, x, dim, index)
    return ops.slice(x, along(x, dim, index))


@lowers("select_scatter")
def select_scatter(call: Call, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return ops.slice_scatter(x, convert(source, x.dtype), along(x, dim, index))


@lowers("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(call: Call, x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [ops.slice(x, along(x, dim, slice(end - size, end))) for size, end in ends]


@lowers("split.Tensor", "unsafe_split.Tensor")
def split(call: Call, x: Tensor, size: int, dim: int) -> list[Tensor]:
    whole = len(call.example) - 1
    return split_with_sizes(call, x, [*[size] * whole, x.shape[dim] - size * whole], dim)


@lowers("unbind.int")
def unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [select(call, x, dim, i) for i in range(len(call.example))]


@lowers("diagonal_scatter")
def diagonal_scatter(
    call: Call, x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int
) -> Tensor:
    result = ops.copy(x)
    ops.diagonal(result, offset, dim1, dim2).copy_(convert(source, x.dtype))
    return result


@lowers("unfold")
def unfold(call: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return ops.unfold(x, dim, size, step) if x.ndim else vector(x)[:size]


@lowers("as_strided", "as_strided_copy")
def as_strided(
    call: Call, x: Tensor, shape: list[int], strides: list[int], offset: int | None
) -> Tensor:
    """Lays the whole storage out as PyTorch has it."""
    run, root = call.interpreter, root_of(call.node.args[0])
    example, memory = root.meta["val"], run.values[root]
    if offset is None:
        offset = run.evaluate(call.node.args[0].meta["val"].storage_offset())
    if example.dtype != call.example.dtype:
        call.refuse("on a view with another dtype")
    if is_dense(example):
        memory = kr.permute_dims(memory, order_of(example))
        return ops.strided_gather(memory, shape, strides, offset)
    if root.op != "placeholder" or not all(
        size == 1 or ours == run.evaluate(theirs)
        for size, ours, theirs in zip(memory.shape, memory.stride(), example.stride(), strict=True)
    ):
        call.refuse("on a result whose storage has gaps")
    offset += memory.storage_offset() - run.evaluate(example.storage_offset())
    return ops.as_strided(memory, shape, strides, offset)


@lowers("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Tensor, source: Tensor, shape: list[int], strides: list[int], offset: int | None
) -> Tensor:
    run, example = call.interpreter, call.node.args[0].meta["val"]
    source = convert(source, x.dtype)
    if is_dense(example):
        order = order_of(example)
        offset = 0 if offset is None else offset
        memory = ops.strided_scatter(kr.permute_dims(x, order), source, shape, strides, offset)
        return kr.permute_dims(memory, inverse(order))
    # What lands in the gaps, or before the first element, is not part of the result.
    start, steps = run.evaluate(example.storage_offset()), list(map(run.evaluate, example.stride()))
    count = run.evaluate(example.untyped_storage().nbytes()) // example.itemsize
    memory = ops.zeros([count], x.dtype, device=x.device)
    memory = ops.strided_scatter(memory, x, x.shape, steps, start)
    memory = ops.strided_scatter(
        memory, source, shape, strides, start if offset is None else offset
    )
    return ops.strided_gather(memory, x.shape, steps, start)


@lowers("flip", "prims::rev")
def flip(call: Call, x: Tensor, dims: list[int]) -> Tensor:
    return ops.flip(x, dims) if x.ndim else x


@lowers("cat", "prims::cat")
def cat(call: Call, tensors: list[Tensor], dim: int) -> Tensor:
    # An empty vector may join tensors of any rank.
    parts = [convert(x, call.dtype) for x in tensors if x.ndim == call.example.ndim]
    if parts[0].ndim == 1 and not -1 <= dim <= 0:
        return parts[0]
    return ops.concat(parts, dim) if len(parts) > 1 else parts[0]


@lowers("stack")
def stack(call: Call, tensors: list[Tensor], dim: int) -> Tensor:
    return ops.stack([convert(x, call.dtype) for x in tensors], dim)


@lowers("roll")
def roll(call: Call, x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    return ops.roll(x, shifts, dims or None)


@lowers("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, widths: list[int], value: Any) -> Tensor:
    return pad(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], value)


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_pad_backward(call: Call, gradient: Tensor, x: Tensor, widths: list[int]) -> Tensor:
    gradient = widen(gradient)
    for axis, before in zip(range(-1, -4, -1), widths[::2], strict=False):
        sources = ops.clip(positions(gradient.shape[axis], x.device) - before, 0, x.shape[axis] - 1)
        gradient = ops.scatter_add(gradient, sources, axis, x.shape[axis])
    return gradient
