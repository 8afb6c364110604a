"""Guards against a size of 1 wherever a graph shows that it would then compute something else.

PyTorch traces as if no dynamic size were 1. That matters for the axes of an exported program, and
for sizes that depend on data.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

import keyrail as kr
from keyrail.torch._interpreter import Interpreter
from keyrail.torch._layouts import aten, is_symbolic

_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
_COPY_IF_NEEDED = (aten.contiguous, aten.flatten, aten.ravel, aten.reshape, aten.reshape_as)
_BATCH_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
)


def assume_in_run(nodes: Iterable[Node], interpreter: Interpreter) -> None:
    """For the nodes that the interpreter has run."""
    for node in nodes:
        if _packet(node) in _SQUEEZES and not _only_elements_matter(node):
            for axis in _kept_axes(node):
                kr.assume(interpreter.values[node.args[0]].shape[axis] != 1)
        elif node.target in _BATCH_NORMS and node.args[-3]:  # It is training.
            shape = interpreter.values[node.args[0]].shape
            if isinstance(count := shape[0] * math.prod(shape[2:]), kr.SymInt):
                kr.assume(count != 1)  # Eager raises.


def sizes_taken_as_larger(module: torch.fx.GraphModule) -> list[torch.SymInt]:
    """For an exported program, where its decomposition would show nothing."""
    sizes: list[Any] = []
    for part in module.modules():
        nodes = list(part.graph.nodes)
        written = {_aliases(x)[-1] for node in nodes for x in _written_by(node)}
        for i, node in enumerate(nodes):
            if _packet(node) in _SQUEEZES and not node.users:  # The model wanted only its shape.
                sizes += [node.args[0].meta["val"].shape[axis] for axis in _kept_axes(node)]
            elif _packet(node) in _COPY_IF_NEEDED and _aliases(node)[-1] in written:
                # With a size of 1 its operand may be contiguous, and then it is no copy.
                example = node.args[0].meta["val"]
                if not is_contiguous_or_false(example) and _copy_matters(node, nodes[i + 1 :]):
                    sizes += example.shape
    return [n for n in sizes if is_symbolic(n) and not has_free_unbacked_symbols(n)]


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _kept_axes(squeeze: Node) -> list[int]:
    """Those that it would remove if their size were 1."""
    shape = squeeze.args[0].meta["val"].shape
    named = squeeze.args[1] if len(squeeze.args) > 1 else range(len(shape))
    axes = [named] if isinstance(named, int) else named
    return [axis for axis in axes if shape and is_symbolic(shape[axis])]


def _only_elements_matter(node: Node) -> bool:
    """Whether its users give the same with one axis of size 1 less."""

    def ignores_shape(user: Node) -> bool:
        tags = getattr(user.target, "tags", ())
        others = [x for x in user.all_input_nodes if x is not node]
        if any(getattr(x.meta.get("val"), "ndim", 0) for x in others):
            return False
        if torch.Tag.pointwise in tags or _packet(user) is aten._to_copy:
            return _only_elements_matter(user)
        if torch.Tag.reduction in tags:
            has_axes = len(user.args) > 1 and user.args[1] not in (None, [])
            return not has_axes and getattr(user.meta["val"], "ndim", None) == 0
        return user.target in (aten.view.default, aten._unsafe_view.default) or (
            _packet(user) is aten._assert_tensor_metadata
        )

    return all(map(ignores_shape, node.users))


def _aliases(node: Node) -> list[Node]:
    """It, what it may be a view of, and so on to the tensor that owns the memory."""
    chain = [node]
    while True:
        source = node.args[0] if node.target is operator.getitem else node
        results = source.target._schema.returns if _packet(source) else ()
        if not results or results[0].alias_info is None:
            return chain
        chain.append(node := source.args[0])


def _written_by(node: Node) -> Iterator[Node]:
    parameters = node.target._schema.arguments if _packet(node) else ()
    for parameter, x in zip(parameters, node.args, strict=False):
        if parameter.is_write and isinstance(x, Node):
            yield x


def _copy_matters(copy: Node, later: list[Node]) -> bool:
    """Whether one of the copy and its original is read after the other is written."""
    root = _aliases(copy)[-1]
    written: set[bool] = set()  # True stands for the copy.
    for node in later:
        for x in node.all_input_nodes:
            if (chain := _aliases(x))[-1] is root:
                if (copy not in chain) in written:
                    return True
                if x in _written_by(node):
                    written.add(copy in chain)
    return True in written and root.op == "placeholder"
