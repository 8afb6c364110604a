"""Simplifies the graph of one eager call.

`Graph.optimize` would also fold constants, and each recipe would then hold memory on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keyrail as kr
from keyrail import ops
from keyrail._graphs.nodes import Node, Value


class _Postponed(NamedTuple):
    """A call that will write its result straight to where the graph would copy it."""

    op: kr.Operator
    args: tuple[Any, ...]

    def write_to(self, target: kr.Tensor) -> kr.Tensor:
        if self.op == ops.cast:
            return target.copy_(self.args[0])
        return (
            target.copy_(self.args[1]) if self.op == ops.full else self.op.out(target, *self.args)
        )


def tidier(graph: kr.Graph) -> Callable[[Node, tuple[Any, ...]], Any] | None:
    """A function for `graph.interpret`, or None if there is nothing to gain."""
    needed, steps = set(_values(graph.outputs)), []
    for node in reversed(graph.nodes):
        results = list(_values(node.results))
        if node.op.mutates or not results or "dynamic_shape" in node.op.tags or needed & {*results}:
            needed.update(_values(node.args))
            steps.append(node)
    live, idle = set(steps), set(filter(_changes_nothing, steps))
    postponed = _writable_directly([node for node in steps if node not in idle], graph)
    if len(live) == len(graph.nodes) and not idle and postponed is None:
        return None

    def run(node: Node, args: tuple[Any, ...]) -> Any:
        if node not in live:
            return _nones(list(node.results) if len(node.results) > 1 else node.results[0])
        if node in idle:
            return args[0]
        if node is postponed:
            return _Postponed(node.op, args)
        if node.op == ops.copy_ and isinstance(args[1], _Postponed):
            return args[1].write_to(args[0])
        return node.op(*args)

    return run


def _values(terms: Iterable[Any]) -> Iterator[Value]:
    for term in terms:
        if isinstance(term, Value):
            yield term
        elif isinstance(term, list):
            yield from _values(term)


def _nones(term: Any) -> Any:
    return list(map(_nones, term)) if isinstance(term, list) else None


def _changes_nothing(node: Node) -> bool:
    if node.op not in (ops.view, ops.broadcast_to):
        return False
    return _shape(node.args[0]) == _shape(node.results[0])


def _shape(value: Value) -> list[str]:
    return list(map(str, value.shape))


def _writable_directly(steps: list[Node], graph: kr.Graph) -> Node | None:
    """The node before a final `copy_`, if that is all that reads it. `steps` run backwards.

    Not at the end of a chain, which the device may fuse, but only while it makes a new tensor.
    """
    computing = [node for node in steps if not node.op.is_view]
    if len(computing) != 2 or graph.outputs or steps[:2] != computing or steps[0].op != ops.copy_:
        return None
    (target, source), producer = steps[0].args, steps[1]
    while isinstance(source, Value) and source.producer and _changes_nothing(source.producer):
        source = source.producer.args[0]
    is_direct = producer.op in (ops.cast, ops.full) or hasattr(producer.op, "out")
    if not is_direct or source not in producer.results or source.dtype != target.dtype:
        return None
    return producer if _shape(source) == _shape(target) else None
