"""Graphs under autograd.

A graph holds operators alone, and a replay is differentiated through those. That would be wrong if
its function steered gradients, as `no_grad` and `detach` do. Such a graph is opaque: it runs
unrecorded, and a gradient that has to pass through it is an error.
"""

from __future__ import annotations

from _thread import get_ident
from _weakref import ref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keyrail import _core
from keyrail._core import Tensor
from keyrail._gradients.grad_mode import note_steering, steered
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses, trees
from keyrail._tensors.unwrapping import dispatching_instances
from keyrail._tracing.grad_uses import REQUIRES_GRAD, Journal, Use, Uses, with_guards_of_passes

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
    uses: Sequence[Use] = ()
    has_backward: bool = False  # A pass went to every leaf.
    has_grads: bool = False  # The graph gives the pair (result, grads that the uses hand out).
    captured: Sequence[Tensor] = ()  # Those that required a gradient, wrappers too.
    num_instances: int = 0  # Of subclasses that dispatch, among the arguments.
    bind: Callable[[Any, Any], Any] = lambda *call: call  # Puts those in the order of the trace.


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _wrappers(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in _tensors(values) if type(x) is not Tensor and subclasses.is_wrapper(x)]


def _requires_grad(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _sources(handle: _core.Object) -> tuple[list[Tensor], list[int]]:
    """The captured tensors, and the places of the changed ones among the inputs and those."""
    found = ops.proxy.sources(handle)
    return _tensors([x for x, _ in found]), [i for i, (_, changed) in enumerate(found) if changed]


class Observer:
    """Works out the histories of one trace."""

    def __init__(
        self, inputs: Sequence[Any], instances: Sequence[Tensor], bind: Callable[[Any, Any], Any]
    ) -> None:
        self._present = "autograd::grad" in ops
        self._inputs = _tensors(inputs) if self._present else []
        self._instances, self._bind = instances, bind
        # Each with its owner if that is captured. The trace refuses tensors that only it holds, so
        # the references to those are weak.
        self._uses: list[tuple[Use, ref[Tensor] | None]] = []
        self._recorded = self._present and ops.autograd.is_enabled()
        self._states = ops.autograd.states([*self._inputs, *instances], []) if self._present else []

    def watching(
        self, f: Callable[..., Any], trace: _core.Object, stand_ins: Sequence[Any], real: bool
    ) -> Callable[..., Any]:
        """`stand_ins` are for the inputs, and then for the instances."""

        def run(*args: Any, **kwargs: Any) -> Any:
            thread = get_ident()
            outer = steered.get(thread)
            journal = Journal(trace)
            try:
                steered[thread] = False
                result = f(*args, **kwargs)
            finally:
                self._is_opaque = steered[thread]
                if outer is None:
                    del steered[thread]
                else:
                    steered[thread] = outer
                journal.close()
            return self._see(result, journal, _tensors(stand_ins), real)

        return run if self._present else f

    def _see(self, result: Any, journal: Journal, stand_ins: list[Tensor], real: bool) -> Any:
        """Here a tensor answers for its twin. Returns what the graph is to give."""
        mode = None if real else _core.mode_top("fake")
        leaves = trees.flatten(result)[0]
        grads = self._find_uses(journal, leaves, stand_ins, mode) if journal.logs else []
        self._has_grads, self._has_backward = bool(grads), journal.reached_every_leaf
        self._results = [_requires_grad(x) for x in leaves + grads]
        self._is_opaque |= bool(_wrappers(leaves))
        originals = [] if real else ops.fake.originals(mode)
        self._writes = not all(x.is_leaf for x in stand_ins[: len(self._inputs)] + originals)
        self._captured_wrappers = [x for x in _wrappers(originals) if x.requires_grad]
        return (result, grads) if grads else result

    def _find_uses(
        self, journal: Journal, leaves: list[Any], stand_ins: list[Tensor], mode: Any
    ) -> list[Tensor]:
        arguments = {x: i for i, x in reversed(list(enumerate(stand_ins)))}
        results = {x: ~i for i, x in enumerate(leaves) if isinstance(x, Tensor)}
        trace = _core.mode_top("proxy")
        grads: list[Tensor] = []
        uses = self._uses
        for x, log in journal.logs.items():
            if x in arguments:
                uses.append((log.use(x, arguments[x], grads), None))
            elif (original := _captured(x, trace, mode)) is not None:
                uses.append((log.use(x, 0, grads), ref(original)))
            elif x in results:
                use = log.use(x, results[x], grads)._replace(old_grad=None)
                # No gradient could reach a leaf that the graph makes.
                use = use._replace(requires_grad=use.requires_grad and x.is_leaf)
                self._is_opaque |= bool(use.requires_grad)
                if (
                    use.action in ("assign", "add")
                    or use.requires_grad
                    or use.retains_grad
                    or use.new_hooks
                ):
                    uses.append((use, None))
        return grads

    def finish(self, trace: _core.Object) -> tuple[_core.Object, Histories | None]:
        """Gives the graph, and no histories if a replay need only make its calls."""
        if not self._present:
            return ops.proxy.finish(trace), None
        # `kr.grad` calls the services that mark a trace, and yet stays differentiable.
        ops.proxy.set_opaque(trace, self._is_opaque)
        handle = ops.proxy.finish(trace)
        wrappers = self._captured_wrappers
        if not (self._is_opaque or _wrappers(self._instances) or wrappers or self._uses):
            return handle, None
        captured, changed = _sources(handle)
        sources = self._inputs + captured
        inputs = [
            self._recorded and bool(s & REQUIRES_GRAD) for s in self._states[: len(self._inputs)]
        ]
        return handle, Histories(
            self._is_opaque,
            inputs,
            self._results,
            self._writes or not all(sources[i].is_leaf for i in changed),
            self._settled_uses(captured),
            self._has_backward,
            self._has_grads,
            [x for x in captured if x.requires_grad] + wrappers if self._recorded else [],
            len(self._instances),
            self._bind,
        )

    def _settled_uses(self, captured: list[Tensor]) -> list[Use]:
        held = set(captured)
        uses = []
        for use, weak in self._uses:
            owner = use.owner if weak is None else weak()
            if use.old_grad in held and use.action != "keep":
                raise RuntimeError(
                    "make_graph: the function used a tensor's grad and then replaced it, which a "
                    "graph cannot repeat; set grad to None before the backward pass, or zero it in "
                    "place"
                )
            if weak is None and use.old_grad is None:
                uses.append(use)
            elif owner is not None:
                old_grad = use.old_grad if use.old_grad in held else None
                uses.append(use._replace(owner=owner, old_grad=old_grad))
        sources: dict[int | Tensor, tuple[Tensor, int]] = dict(
            enumerate(zip([*self._inputs, *self._instances], self._states, strict=True))
        )
        for x, state in zip(captured, ops.autograd.states(captured, []), strict=True):
            sources[x] = x, state
        return with_guards_of_passes(uses, sources, self._has_backward)


def _captured(x: Tensor, trace: _core.Object | None, mode: _core.Object | None) -> Tensor | None:
    """The program's tensor that x is or stands for, unless the function has made it."""
    if mode is not None:
        original: Tensor | None = ops.fake.original(mode, x)
        return original
    return None if ops.proxy.is_result(trace, x) else x


class Replayer:
    """Runs one graph as its histories demand."""

    def __init__(self, handle: _core.Object, histories: Histories) -> None:
        self._handle, self._histories = handle, histories
        self._uses: Uses | None = None

    def _prepare(self) -> Uses:
        """At the first call, since many graphs are only looked at, optimized or saved."""
        histories = self._histories
        self._captured, changed = _sources(self._handle)
        self._wrappers = _wrappers(histories.captured)
        num_inputs, gap = len(histories.inputs), histories.num_instances
        # Each source's place among the subjects, and whether it required a gradient.
        required = set(histories.captured)
        self._sources = [
            *enumerate(histories.inputs),
            *((i, x in required) for i, x in enumerate(self._captured, num_inputs + gap)),
        ]
        self._changed = [self._sources[i][0] for i in changed]
        self._uses = Uses(histories.uses, num_inputs + gap, self._captured, histories.has_backward)
        return self._uses

    def __call__(self, run: Callable[[], Any], inputs: Sequence[Any], call: Any) -> Any:
        """`call` is the arguments as they were passed, if instances may be among them."""
        histories, uses = self._histories, self._uses or self._prepare()
        instances = dispatching_instances(histories.bind(*call)) if call else []
        subjects = _tensors(inputs) + instances + uses.captured
        states = uses.begin(subjects)
        wrappers = self._wrappers + _wrappers(instances) if instances else self._wrappers
        if wrappers:
            wrappers = [x for x in wrappers if x.requires_grad]
        if histories.is_opaque or wrappers:
            result = self._run_opaque(run, subjects, states, wrappers, uses.new_leaves)
        else:
            result = run()
        leaves = trees.flatten(result)[0] if uses.needs_result else ()
        result, grads = result if histories.has_grads else (result, ())
        uses.end(subjects, states, leaves, grads)
        return result

    def _run_opaque(
        self,
        run: Callable[[], Any],
        subjects: list[Tensor],
        states: list[int],
        wrappers: list[Tensor],
        new_leaves: list[int],
    ) -> Any:
        histories, services = self._histories, ops.autograd
        note_steering()
        requiring = [did for i, did in self._sources if states[i] & REQUIRES_GRAD]
        if not (requiring or wrappers or new_leaves):
            return run()
        switch, records = services.set_enabled, services.is_enabled()
        try:
            switch(False)  # In here, since Ctrl-C can land right after it.
            result = run()
        finally:
            switch(records)

        # The trace tells what has a history, unless it is more than that which requires a gradient.
        is_news = bool(wrappers) or not all(requiring)
        leaves = trees.flatten(result)[0]
        made = (
            leaves if is_news else [x for x, y in zip(leaves, histories.results, strict=True) if y]
        )
        is_all = is_news or histories.writes
        written = [subjects[i] for i in self._changed if is_all or states[i] & REQUIRES_GRAD]
        sources = [subjects[i] for i, _ in self._sources] + wrappers
        sources += [leaves[i].requires_grad_() for i in new_leaves]
        services.record_opaque(_tensors(made), written, sources, _REASON)
        return result
