"""Graphs under autograd.

A graph holds operators alone, and a replay is differentiated through those. That would be wrong if
its function steered gradients, as `no_grad` and `detach` do. Such a graph is opaque: it runs
unrecorded, and a gradient that has to pass through it is an error.
"""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keyrail import _core, _subclasses, _tree
from keyrail._core import GuardError, Tensor
from keyrail._grad_mode import note_steering, recording_as, steered
from keyrail._ops import ops

_REASON = (
    "cannot differentiate through this graph: its function used no_grad, detach, a hook, a "
    "backward pass or a wrapper, and a graph holds operators alone; trace the gradient too"
)


class Histories(NamedTuple):
    """What autograd knew when a function had been traced."""

    is_opaque: bool
    inputs: Sequence[bool]  # For each tensor among the inputs, whether it required a gradient.
    results: Sequence[bool]  # The same for each leaf of the result.
    writes: bool  # Whether a write may have given a source a history.
    captured: Sequence[Tensor] = ()  # Those that required a gradient, wrappers too.
    # Each captured `grad`, after its tensor or that one's place among the inputs.
    grads: Sequence[tuple[int | Tensor, Tensor]] = ()


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _wrappers(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in _tensors(values) if type(x) is not Tensor and _subclasses.is_wrapper(x)]


def _requires_grad(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _sources(handle: _core.Object) -> tuple[list[Tensor], list[int]]:
    """The captured tensors, and the places of the changed ones among the inputs and those."""
    found = ops.proxy.sources(handle)
    return _tensors([x for x, _ in found]), [i for i, (_, changed) in enumerate(found) if changed]


class Observer:
    """Works out the histories of one trace."""

    def __init__(self, inputs: Sequence[Any], wrappers: Sequence[Tensor]) -> None:
        self._present = "autograd::grad" in ops
        self._inputs = _tensors(inputs) if self._present else []
        self._recorded = self._present and ops.autograd.is_enabled()
        self._required = [self._recorded and x.requires_grad for x in self._inputs]
        self._grads = [(i, x.grad) for i, x in enumerate(self._inputs) if x.grad is not None]
        self._has_wrappers = bool(_wrappers(wrappers))

    def watching(
        self, f: Callable[..., Any], stand_ins: Sequence[Any], real: bool
    ) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            outer = steered.get(get_ident())
            try:
                steered[get_ident()] = False
                result = f(*args, **kwargs)
            finally:
                self._is_opaque = steered.pop(get_ident(), False)
                if outer is not None:
                    steered[get_ident()] = outer
            self._see(result, stand_ins, real)
            return result

        return run if self._present else f

    def _see(self, result: Any, stand_ins: Sequence[Any], real: bool) -> None:
        """Here a tensor answers for its twin."""
        leaves = _tree.flatten(result)[0]
        self._results = [_requires_grad(x) for x in leaves]
        self._is_opaque |= bool(_wrappers(leaves))
        seen = _tensors(stand_ins)
        originals = [] if real else ops.fake.originals(_core.mode_top("fake"))
        self._writes = not all(x.is_leaf for x in seen + originals)
        self._captured_wrappers = [x for x in _wrappers(originals) if x.requires_grad]
        self._replaced = [grad for i, grad in self._grads if seen[i].grad is not grad]
        self._left = [(x, x.grad) for x in originals if x.requires_grad]

    def finish(self, trace: _core.Object) -> tuple[_core.Object, Histories | None]:
        """Gives the graph, and no histories if a replay need only make its calls."""
        if not self._present:
            return ops.proxy.finish(trace), None
        # The trace refuses tensors that only it holds, so this keeps no others.
        self._left = [(x, left) for x, left in self._left if x.grad is not None]
        handle = ops.proxy.finish(trace)
        captured, changed = _sources(handle)
        held = set(captured)
        replaced = self._replaced + [x.grad for x, left in self._left if x.grad is not left]
        if held.intersection(replaced):
            raise RuntimeError(
                "make_graph: the function used a tensor's grad and then replaced it, which a graph "
                "cannot repeat; set grad to None before the backward pass, or zero it in place"
            )
        owners = dict.fromkeys([*captured, *(x for x, _ in self._left)])
        grads = [pair for pair in (*self._grads, *((x, x.grad) for x in owners)) if pair[1] in held]
        wrappers = self._captured_wrappers
        if not (self._is_opaque or self._has_wrappers or wrappers or grads):
            return handle, None
        sources = self._inputs + captured
        writes = self._writes or not all(sources[i].is_leaf for i in changed)
        required = [x for x in captured if x.requires_grad] + wrappers if self._recorded else []
        return handle, Histories(
            self._is_opaque, self._required, self._results, writes, required, grads
        )


class Replayer:
    """Runs one graph as its histories demand."""

    def __init__(self, handle: _core.Object, histories: Histories) -> None:
        self._histories = histories
        self._captured, self._changed = _sources(handle)
        held, required = set(self._captured), set(histories.captured)
        self._grads = [(owner, grad) for owner, grad in histories.grads if grad in held]
        self._wrappers = _wrappers(histories.captured)
        self._required = [*histories.inputs, *(x in required for x in self._captured)]

    def __call__(self, run: Callable[[], Any], inputs: Sequence[Any], call: Any) -> Any:
        """`call` is the arguments as they were passed, if wrappers may be among them."""
        histories, services = self._histories, ops.autograd
        sources = _tensors(inputs) + self._captured
        for owner, grad in self._grads:
            if services.get_grad(sources[owner] if isinstance(owner, int) else owner) is not grad:
                raise GuardError(
                    "the graph assumes that a tensor still has the grad that the function read or "
                    "added to in the trace, but it has another, or none"
                )
        wrappers = [
            x for x in _wrappers(_tree.flatten(call)[0]) + self._wrappers if x.requires_grad
        ]
        if not histories.is_opaque and not wrappers:
            return run()
        note_steering()
        requires = list(map(services.requires_grad, sources))
        if not (any(requires) or wrappers) or not services.is_enabled():
            return run()
        with recording_as(False):
            result = run()

        # The trace tells what has a history, unless it is more than that which requires a gradient.
        is_news = bool(wrappers) or any(map(bool.__gt__, requires, self._required))
        leaves = _tree.flatten(result)[0]
        made = (
            leaves if is_news else [x for x, y in zip(leaves, histories.results, strict=True) if y]
        )
        written = [sources[i] for i in self._changed if is_news or histories.writes or requires[i]]
        services.record_opaque(_tensors(made), written, sources + wrappers, _REASON)
        return result
