"""An exported program is right only for the sizes that it was exported for. These become guards."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree

import keyrail as kr
from keyrail.torch._interpreter import Interpreter
from keyrail.torch._layouts import is_symbolic
from keyrail.torch._table import UnsupportedError

# What PyTorch's conditions may name, in forms that keep Keyrail's sizes symbolic.
CONDITION_NAMES = {
    "__builtins__": {"abs": abs, "round": round},
    "max": lambda *items: reduce(kr.sym_max, items),
    "min": lambda *items: reduce(kr.sym_min, items),
    "math": math,
    "torch": SimpleNamespace(
        sym_max=kr.sym_max, sym_min=kr.sym_min, sym_float=lambda n: n * 1.0, _sym_sqrt=math.sqrt
    ),
}


def assume_ranges(
    program: torch.export.ExportedProgram, interpreter: Interpreter, inputs: list[Node]
) -> None:
    for node in inputs:
        example, value = node.meta["val"], interpreter.values[node]
        is_tensor = isinstance(example, torch.Tensor)
        pairs = zip(example.shape, value.shape, strict=True) if is_tensor else [(example, value)]
        for theirs, ours in pairs:
            if not is_symbolic(theirs):
                continue
            interpreter.relate(theirs, ours)
            bounds = program.range_constraints.get(theirs.node.expr)
            # PyTorch reports a least size of 2 where it means any.
            if (
                bounds is not None
                and bounds.lower.is_Integer
                and (bounds.lower > 2 or not is_tensor)
            ):
                kr.assume(ours >= int(bounds.lower))
            if bounds is not None and bounds.upper.is_Integer:
                kr.assume(ours <= int(bounds.upper))


def sizes_from_two(program: torch.export.ExportedProgram) -> list[torch.SymInt]:
    """Those that the user declared with `Dim(name, min=2)`.

    `Dim.AUTO` has the same range but means any size. Only the name tells them apart.
    """
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = [n for x in examples if isinstance(x, torch.Tensor) for n in x.shape if is_symbolic(n)]
    return [
        n
        for n in sizes
        if (bounds := program.range_constraints.get(n.node.expr)) is not None
        and bounds.lower == 2
        and any(
            source.name in n.node.shape_env.source_name_to_debug_name
            for source in n.node.shape_env.var_to_sources.get(n.node.expr, ())
        )
    ]


def assume_conditions(
    conditions: Iterable[str], spec: _pytree.TreeSpec, names: list[str], leaves: list[Any]
) -> None:
    """The branches that the model took. PyTorch keeps them as source: `L['x'].size()[0] != 5`."""
    for condition in conditions:
        if ".stride()" in condition or ".storage_offset()" in condition:
            continue  # No lowering depends on the layout of an input.
        try:
            holds = eval(condition, CONDITION_NAMES | {"L": _Arguments(spec, names, leaves)})
        except (AttributeError, LookupError, NameError, TypeError) as error:
            raise UnsupportedError(f"Keyrail cannot check that {condition}") from error
        kr.assume(holds)


class _Arguments(dict[str, Any]):
    """The model's arguments by name, with only the sizes of tensors."""

    def __init__(self, spec: _pytree.TreeSpec, names: list[str], leaves: list[Any]):
        leaves = [
            SimpleNamespace(size=lambda x=x: x.shape) if isinstance(x, kr.Tensor) else x
            for x in leaves
        ]
        args, kwargs = _pytree.tree_unflatten(leaves, spec)
        super().__init__(zip(names, args, strict=True), **{"flat_args": leaves} | kwargs)

    def __missing__(self, name: str) -> list[Any]:
        """A `*name`, whose items PyTorch calls `name_0`, `name_1` and so on."""
        return [self[key] for i in range(len(self)) if (key := f"{name}_{i}") in self]
