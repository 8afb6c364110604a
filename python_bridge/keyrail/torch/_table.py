"""The table from PyTorch's operators to functions that call Keyrail's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import torch

import keyrail as kr
from keyrail.torch._tensors import dtype_of

if TYPE_CHECKING:
    from keyrail.torch._interpreter import Interpreter

_F = TypeVar("_F", bound=Callable[..., Any])

# A lowering takes a `Call` and then every argument of the schema. It owes only the right values and
# shapes: its results may have any strides, alias its operands, and have a wider dtype.
Lowering: TypeAlias = Callable[..., Any]

# They run the operator that is their argument at this position.
_WRAPPERS = {"auto_functionalized": 0, "auto_functionalized_v2": 0, "with_effects": 1}


class _Table(dict[Any, Lowering]):
    """It also finds operators that were defined after their lowerings, but does not list them."""

    def __init__(self) -> None:
        # Oldest first: a name, and a function from the lowering so far to the new one.
        self.late: list[tuple[str, Callable[[Lowering | None], Lowering]]] = []

    def get(self, target: Any, default: Any = None) -> Any:
        found = super().get(target)
        if found is None and isinstance(target, torch._ops.OpOverload):
            packet = target._schema.name
            for name, cover in self.late:
                if name in (packet, f"{packet}.{target._overloadname}"):
                    found = cover(found)
        return default if found is None else found

    def __contains__(self, target: Any) -> bool:
        return self.get(target) is not None

    def __missing__(self, target: Any) -> Lowering:
        if target not in self:
            raise KeyError(target)
        return self.get(target)


LOWERINGS = _Table()

# Called after a user has added a lowering, to drop what was worked out from the table.
on_change: list[Callable[[], object]] = []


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
        return self.interpreter.place

    @property
    def operator(self) -> Any:
        return operator_of(self.node)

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
        """Leaves the call to PyTorch, or is the error where that is not possible."""
        raise UnsupportedError(f"Keyrail cannot run {name_of(self.operator)} {case}")


def lowers(*targets: Any) -> Callable[[_F], _F]:
    """Enters a function for operators, named as in "abs", "add.Tensor" or "prims::iota".

    A name need not be defined yet, nor in every release of PyTorch.
    """

    def enter(function: _F) -> _F:
        for target in targets:
            if not isinstance(target, str):
                LOWERINGS[target] = function
                continue
            name = target if "::" in target else f"aten::{target}"
            name = name if "." in name else f"{name}.default"
            if (op := find_operator(name)) is not None:
                LOWERINGS[op] = function
            else:
                LOWERINGS.late.append((name, lambda _: function))
        return function

    return enter


def lowers_as_given(names: str, function: Callable[..., Any]) -> None:
    """Enters a function that takes the operators' arguments as they are, and needs no `Call`."""
    lowers(*names.split())(lambda call, *args, **options: function(*args, **options))


def find_operator(name: str) -> Any:
    """The packet "aten::add" or the overload "aten::add.Tensor". None if it is not defined."""
    found = torch.ops
    for part in name.replace("::", ".").split("."):
        found = getattr(found, part, None)
    return found


def operator_of(node: torch.fx.Node) -> Any:
    """Its target, or the operator inside that."""
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _WRAPPERS:
        return node.args[_WRAPPERS[target.name()]]
    return target


def has_lowering(node: torch.fx.Node) -> bool:
    return operator_of(node) in LOWERINGS


def with_defaults(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Every argument, by position unless the schema wants a keyword."""
    args, kwargs = list(args), dict(kwargs)
    if isinstance(target, torch._ops.OpOverload):
        for parameter in target._schema.arguments[len(args) :]:
            value = kwargs.pop(parameter.name, parameter.default_value)
            if parameter.kwarg_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
    return args, kwargs


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))


def check_operators(graph: torch.fx.Graph) -> None:
    """Names all that are missing at once, each with the line of the model that needs it."""
    missing: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "call_function" and not has_lowering(node):
            missing.setdefault(name_of(operator_of(node)), _origin(node))
    if missing:
        raise UnsupportedError(
            "Keyrail has no lowering for "
            + ", ".join(name + origin for name, origin in missing.items())
            + ". Write one with @keyrail.torch.lowering, or use torch.compile, which leaves such "
            "operators to PyTorch"
        )


def _origin(node: torch.fx.Node) -> str:
    notes = []
    original = node.meta.get("original_aten")
    if original is not None and name_of(original) != name_of(operator_of(node)):
        notes.append(f"part of {name_of(original)}")
    lines = [line.strip() for line in (node.meta.get("stack_trace") or "").splitlines()]
    notes += [line for line in lines if line.startswith("File ")][-1:]
    return f" ({'; '.join(notes)})" if notes else ""
