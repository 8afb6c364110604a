"""Backward passes from several outputs, and gradients as results."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from keyrail._core import Tensor, asarray
from keyrail._gradients.grad_mode import note_steering
from keyrail._gradients.history import Node, RemovableHandle
from keyrail._runtime.ops import ops
from keyrail._tracing.questions import listeners, note_use

__all__ = ["Node", "RemovableHandle", "backward", "grad"]


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """`Tensor.backward` for the sum of several tensors, in one pass."""
    outputs, targets = _listed(tensors), _listed(inputs)
    note_steering()
    ops.autograd.backward(outputs, _seeds(grad_tensors), targets, retain_graph, create_graph)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradient of the sum of `outputs` for each of `inputs`. No leaf's `grad` changes.

    An input that the outputs do not depend on is an error. With `allow_unused` it gets None, and
    with `materialize_grads` zeros. With `create_graph` the gradients can be differentiated.
    """
    targets = _listed(inputs)
    if listeners and targets is not None and len(targets) == 1:
        note_use(targets[0])
    if not create_graph:
        note_steering()
    found = ops.autograd.grad(
        _listed(outputs), _seeds(grad_outputs), targets, retain_graph, create_graph
    )
    for i, gradient in enumerate(found):
        if gradient is None and materialize_grads:
            found[i] = ops.zeros_like(targets[i])
        elif gradient is None and not allow_unused:
            raise RuntimeError(
                f"grad: the outputs do not depend on input {i}; pass allow_unused=True to get None"
            )
    return tuple(found)


def _listed(given: Any) -> Any:
    return given if given is None else [given] if isinstance(given, Tensor) else list(given)


def _seeds(given: Any) -> list[Tensor | None] | None:
    return None if given is None else [x if x is None else asarray(x) for x in _listed(given)]
