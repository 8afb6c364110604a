"""The attributes and methods of Tensor that belong to autograd, and the nodes that they give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from keyrail import _core
from keyrail._core import Operator, Tensor
from keyrail._gradients.grad_mode import note_steering
from keyrail._runtime.ops import ops
from keyrail._tracing.questions import NO_GRAD, is_own_code, listeners, note_use, overheard, tell

_Gradients: TypeAlias = tuple[Tensor | None, ...]


class RemovableHandle:
    """A registered hook. Dropping the handle leaves the hook in place; `with` removes it."""

    __slots__ = ("_object",)

    def __init__(self, register: Operator, target: object, hook: Callable[..., object]) -> None:
        note_steering()
        self._object = register(target, ops.python.call, _core.hold(hook))

    def remove(self) -> None:
        """Removes the hook. Doing so again does nothing."""
        ops.autograd.remove_hook(self._object)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Node:
    """A recorded call, such as `y.grad_fn`, or the end of the way to a leaf."""

    __slots__ = ("_number", "_object", "op")

    op: Operator | None
    """The operator, in its plain form. None for a leaf."""

    def __init__(self, node: _core.Object) -> None:
        self._object = node
        self.op, self._number, _ = ops.autograd.describe_node(node)

    def name(self) -> str:
        """The operator's name, or "leaf"."""
        return "leaf" if self.op is None else self.op.name

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """For each tensor argument: its node, if it required a gradient, and which output it is."""
        edges = ops.autograd.describe_node(self._object)[2]
        return tuple((None if node is None else Node(node), output) for node, output in edges)

    def register_prehook(
        self, hook: Callable[[_Gradients], Sequence[Any] | None]
    ) -> RemovableHandle:
        """Calls `hook(grad_outputs)` before the node runs. It may return others in their place."""
        _check_callable("register_prehook", hook)
        return RemovableHandle(
            ops.autograd.hook_before, self._object, lambda given: hook(tuple(given))
        )

    def register_hook(
        self, hook: Callable[[_Gradients, _Gradients], Sequence[Any] | None]
    ) -> RemovableHandle:
        """Calls `hook(grad_inputs, grad_outputs)` after the node. It may return new grad_inputs."""
        _check_callable("register_hook", hook)
        return RemovableHandle(
            ops.autograd.hook_after,
            self._object,
            lambda made, given: hook(tuple(made), tuple(given)),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and other._number == self._number

    def __hash__(self) -> int:
        return hash(self._number)

    def __repr__(self) -> str:
        return f"<backward of {self.name()}>"


def _check_callable(caller: str, hook: object) -> None:
    if not callable(hook):
        raise TypeError(f"{caller}: expected a function, got {type(hook).__name__}")


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Makes it a leaf whose `grad` collects gradients, or stops that. Returns it."""
    ops.autograd.set_requires_grad(self, requires_grad)
    _core.watch(self)
    if not requires_grad:
        note_steering()
    elif listeners and not is_own_code(1):
        note_use(self)
    return self


def detach(self: Tensor) -> Tensor:
    """A view of the same elements that requires no gradient."""
    note_steering()
    alias: Tensor = ops.autograd.detach(self)
    return alias


def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Adds its gradient to the `grad` of each leaf that it depends on, or of each of `inputs`.

    Only a tensor of one element can do without a `gradient` to start from. The pass frees what the
    calls saved, unless `retain_graph`. With `create_graph` it is itself recorded.
    """
    targets = [inputs] if isinstance(inputs, Tensor) else inputs
    start = gradient if gradient is None else _core.asarray(gradient)
    note_steering()
    ops.autograd.backward([self], [start], targets, retain_graph, create_graph)


def retain_grad(self: Tensor) -> None:
    """Has backward passes fill its `grad`, although it is not a leaf."""
    ops.autograd.retain_grad(self)


def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Calls `hook(gradient)` with the gradient of its present value. It may return another."""
    _check_callable("register_hook", hook)
    _core.watch(self)
    if listeners and not is_own_code(1):
        note_use(self)
    return RemovableHandle(ops.autograd.hook_tensor, self, hook)


def _set_requires_grad(self: Tensor, requires_grad: bool) -> None:
    requires_grad_(self, requires_grad)


def _grad_fn(self: Tensor) -> Node | None:
    node = ops.autograd.grad_fn(self)
    _core.watch(self)  # A hook on the node may lead back to it.
    if listeners and not is_own_code(1):
        tell(self, "is_leaf", node is None)
    return None if node is None else Node(node)


def add_methods() -> None:
    if "autograd::grad" not in ops:  # Its plugin was refused, which `plugins()` explains.
        return
    services = ops.autograd
    attributes: dict[str, object] = {
        method.__name__: method
        for method in (requires_grad_, detach, backward, retain_grad, register_hook)
    }
    attributes |= {
        "requires_grad": property(
            overheard(services.requires_grad, "requires_grad"),
            _set_requires_grad,
            doc="Whether backward passes reach it.",
        ),
        "grad": property(
            overheard(services.get_grad, NO_GRAD),
            services.set_grad,
            lambda self: services.set_grad(self, None),
            doc="The sum of the gradients that it has collected, or None.",
        ),
        "is_leaf": property(
            overheard(services.is_leaf, "is_leaf"),
            doc="Whether no recorded call gave it its value.",
        ),
        "retains_grad": property(
            overheard(services.retains_grad, "retains_grad"),
            doc="Whether `retain_grad` was called.",
        ),
        "grad_fn": property(_grad_fn, doc="The node of the call that gave it its value, or None."),
    }
    for name, value in attributes.items():
        setattr(Tensor, name, value)
