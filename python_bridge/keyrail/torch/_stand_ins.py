"""Replaces calls in Dynamo's graph, before PyTorch decomposes or differentiates them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch


def replace_calls(
    module: torch.fx.GraphModule, targets: Collection[Any], stand_in: Callable[..., Any]
) -> None:
    for part in module.modules():
        if not isinstance(part, torch.fx.GraphModule):
            continue
        calls = [node for node in part.graph.nodes if node.target in targets]
        for node in calls:
            node.target = stand_in
        if calls:
            part.recompile()
