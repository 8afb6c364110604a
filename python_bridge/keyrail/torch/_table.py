"""The table from PyTorch's operators to functions that call Keyrail's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

import keyrail as kr
from keyrail.torch._tensors import dtype_of

if TYPE_CHECKING:
    from keyrail.torch._interpreter import Interpreter

_F = TypeVar("_F", bound=Callable[..., Any])

# A lowering takes a `Call` and then every argument of the schema. It owes only the right values and
# shapes: its results may have any strides, alias its operands, and have a wider dtype.
LOWERINGS: dict[Any, Callable[..., Any]] = {}


class UnsupportedError(NotImplementedError):
    """The model uses an operator, a dtype or a kind of tensor that Keyrail cannot run."""

    __module__ = "keyrail.torch"


@dataclass(frozen=True)
class Call:
    """The node that is being lowered."""

    node: torch.fx.Node
    interpreter: Interpreter

    @property
    def device(self) -> kr.Device:
        return self.interpreter.device

    @property
    def example(self) -> Any:
        """What PyTorch says that the node gives, with no data."""
        return self.node.meta["val"]

    @property
    def dtype(self) -> kr.DType:
        """That of the first result, so PyTorch's promotion is already in it."""
        example = self.example
        return dtype_of(example[0] if isinstance(example, (tuple, list)) else example)

    def uses(self, result: int) -> bool:
        return any(user.args[1] == result and user.users for user in self.node.users)

    def refuse(self, case: str) -> NoReturn:
        raise UnsupportedError(f"Keyrail cannot run {name_of(self.node.target)} {case}")


def lowers(*targets: Any) -> Callable[[_F], _F]:
    """Enters a function for operators, named as in "abs", "add.Tensor" or "prims::iota"."""

    def enter(function: _F) -> _F:
        for target in targets:
            LOWERINGS[_find(target) if isinstance(target, str) else target] = function
        return function

    return enter


def lowers_as_given(names: str, function: Callable[..., Any]) -> None:
    """Enters a function that takes the operators' arguments as they are, and needs no `Call`."""
    lowers(*names.split())(lambda call, *args, **options: function(*args, **options))


def _find(name: str) -> Any:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    path = [namespace or "aten", packet, overload or "default"]
    # An operator that a later PyTorch has dropped is one that no graph holds.
    return reduce(lambda parent, part: getattr(parent, part, None), path, torch.ops)


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))


def check_operators(graph: torch.fx.Graph) -> None:
    """Names all that are missing at once, each with the line of the model that needs it."""
    missing: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "call_function" and node.target not in LOWERINGS:
            missing.setdefault(name_of(node.target), _origin(node))
    if missing:
        raise UnsupportedError(
            "Keyrail has no lowering for "
            + ", ".join(name + origin for name, origin in missing.items())
            + ". Under torch.compile, PyTorch itself runs a function that is marked with "
            "@torch.compiler.disable"
        )


def _origin(node: torch.fx.Node) -> str:
    notes = []
    original = node.meta.get("original_aten")
    if original is not None and name_of(original) != name_of(node.target):
        notes.append(f"part of {name_of(original)}")
    lines = [line.strip() for line in (node.meta.get("stack_trace") or "").splitlines()]
    notes += [line for line in lines if line.startswith("File ")][-1:]
    return f" ({'; '.join(notes)})" if notes else ""
