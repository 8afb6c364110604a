"""What a replay owes autograd beyond its calls: the uses of `grad` and hooks, and wrappers.

The graph library itself refuses a gradient through an opaque graph. It cannot see a wrapper, or a
leaf that the function made, so a replay that has those names them to it.
"""

from __future__ import annotations

from _thread import get_ident
from _weakref import ref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keyrail import _core
from keyrail._core import Tensor
from keyrail._gradients.grad_mode import note_steering, recording_as, steered
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses, trees
from keyrail._tensors.unwrapping import dispatching_instances
from keyrail._tracing.grad_uses import Journal, Use, Uses, with_guards_of_passes


class Histories(NamedTuple):
    """What autograd knew when a function had been traced."""

    num_inputs: int  # Of those that are tensors.
    uses: Sequence[Use] = ()
    has_backward: bool = False  # A pass went to every leaf.
    has_grads: bool = False  # The graph gives the pair (result, grads that the uses hand out).
    wrappers: Sequence[Tensor] = ()  # The captured ones that required a gradient.
    # If the result has a wrapper: for each tensor in it, whether that required a gradient.
    results: Sequence[bool] = ()
    num_instances: int = 0  # Of subclasses that dispatch, among the arguments.
    bind: Callable[[Any, Any], Any] = lambda *call: call  # Puts those in the order of the trace.


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _wrappers(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in _tensors(values) if type(x) is not Tensor and subclasses.is_wrapper(x)]


def _captured_by(handle: _core.Object) -> list[Tensor]:
    return _tensors([x for x, _ in ops.proxy.sources(handle)])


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
        self, f: Callable[..., Any], trace: _core.Object, received: Sequence[Any], real: bool
    ) -> Callable[..., Any]:
        """`received` is what f gets for the inputs, and then for the instances."""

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
            return self._see(result, journal, _tensors(received), real)

        return run if self._present else f

    def _see(self, result: Any, journal: Journal, received: list[Tensor], real: bool) -> Any:
        """Here a tensor answers for its twin. Returns what the graph is to give."""
        mode = None if real else _core.mode_top("fake")
        leaves = trees.flatten(result)[0]
        grads = self._find_uses(journal, leaves, received, mode) if journal.logs else []
        self._has_grads, self._has_backward = bool(grads), journal.reached_every_leaf
        tensors = _tensors(leaves + grads)
        self._results = [x.requires_grad for x in tensors] if _wrappers(leaves) else []
        self._is_opaque |= bool(self._results)
        originals = [] if real else ops.fake.originals(mode)
        self._captured_wrappers = [x for x in _wrappers(originals) if x.requires_grad]
        return (result, grads) if grads else result

    def _find_uses(
        self, journal: Journal, leaves: list[Any], received: list[Tensor], mode: Any
    ) -> list[Tensor]:
        arguments = {x: i for i, x in reversed(list(enumerate(received)))}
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
        if not (self._results or _wrappers(self._instances) or wrappers or self._uses):
            return handle, None
        return handle, Histories(
            len(self._inputs),
            self._settled_uses(_captured_by(handle)),
            self._has_backward,
            self._has_grads,
            wrappers if self._recorded else [],
            self._results,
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
        num_arguments = histories.num_inputs + histories.num_instances
        captured = _captured_by(self._handle)
        self._uses = Uses(histories.uses, num_arguments, captured, histories.has_backward)
        return self._uses

    def __call__(self, run: Callable[[], Any], inputs: Sequence[Any], call: Any) -> Any:
        """`call` is the arguments as they were passed, if instances may be among them."""
        histories, uses = self._histories, self._uses or self._prepare()
        instances = dispatching_instances(histories.bind(*call)) if call else []
        subjects = _tensors(inputs) + instances + uses.captured
        states = uses.begin(subjects)
        wrappers = [x for x in (*histories.wrappers, *_wrappers(instances)) if x.requires_grad]
        if wrappers or histories.results or uses.new_leaves:
            result = self._run_hidden(run, inputs, wrappers, uses.new_leaves)
        else:
            result = run()
        leaves = trees.flatten(result)[0] if uses.needs_result else ()
        result, grads = result if histories.has_grads else (result, ())
        uses.end(subjects, states, leaves, grads)
        return result

    def _run_hidden(
        self, run: Callable[[], Any], inputs: Any, wrappers: list[Tensor], new_leaves: list[int]
    ) -> Any:
        note_steering()
        with recording_as(False):
            result = run()
        leaves = trees.flatten(result)[0]
        made = [leaves[i].requires_grad_() for i in new_leaves]
        had_history = self._histories.results
        ops.proxy.end_hidden(self._handle, inputs, _tensors(leaves), had_history, wrappers, made)
        return result
