"""Splits a graph's outputs into what Keyrail computes, and the views that PyTorch takes of that.

So outputs alias the inputs and each other just as in eager, whatever the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from keyrail.torch._layouts import STORAGE_READERS, aten, is_dense, is_view, root_of


def split_outputs(graph: torch.fx.Graph) -> tuple[list[Node], Callable[..., Any]]:
    """Gives the nodes to compute, and a function from (inputs, their values) to the outputs."""
    computed: list[Node] = []
    positions = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    views = torch.fx.Graph()
    inputs, results = views.placeholder("inputs"), views.placeholder("results")
    made: dict[Node, Node] = {}

    def item(sequence: Node, position: int) -> Node:
        return torch.fx.Proxy(sequence)[position].node

    def make(node: Node) -> Node:
        if node in positions:
            return item(inputs, positions[node])
        if node.target is aten.copy_.default:
            return find(node.args[0])
        if _can_be_replayed(node):
            return views.call_function(node.target, *map_arg((node.args, node.kwargs), find))
        computed.append(node)
        return item(results, len(computed) - 1)

    def find(node: Node) -> Node:
        if node not in made:
            made[node] = make(node)
        return made[node]

    views.output(map_arg(graph.output_node().args[0], find))
    return computed, torch.fx.GraphModule(torch.nn.Module(), views).forward


def _can_be_replayed(node: Node) -> bool:
    if node.target in STORAGE_READERS and is_view(node):
        root = root_of(node)
        return root.op == "placeholder" or is_dense(root.meta["val"])
    return is_view(node)
