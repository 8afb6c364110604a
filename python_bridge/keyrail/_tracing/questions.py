"""What a traced function asks in Python, such as `x.requires_grad`, and the guards on that.

Keyrail's own functions ask autograd too, but only to prepare for a gradient, which needs no guard.
"""

from __future__ import annotations

import sys
import weakref
from _thread import get_ident
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from keyrail import _core
from keyrail._core import GuardError, Operator, Tensor
from keyrail._modes.mode_stack import FAKE_KEYS, any_active
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses
from keyrail._tracing.preparations import only_prepares

GRAD_MODE, NO_GRAD, FAKE = "is_grad_enabled()", "grad is None", "is_fake of the call's tensors"
QUESTIONS = (NO_GRAD, "requires_grad", "is_leaf", "retains_grad", GRAD_MODE, FAKE)
_is_fake = vars(Tensor)["is_fake"].__get__

# For each thread that is tracing.
listeners: dict[int, Listener] = {}


class GradGuard(NamedTuple):
    """The subject is the place of an input, a captured tensor, or None for the thread."""

    label: str
    subject: int | Tensor | None
    question: str
    answer: bool

    def __str__(self) -> str:
        text = self.question if self.subject is None else f"{self.label}.{self.question}"
        if self.answer:
            return text
        return (
            text.replace(" is None", " is not None") if self.question == NO_GRAD else f"not {text}"
        )

    def check(self, inputs: Sequence[Any]) -> None:
        x = inputs[self.subject] if isinstance(self.subject, int) else self.subject
        if self.question == FAKE:
            answer = any_active(FAKE_KEYS) or any(getattr(x, "is_fake", False) for x in inputs)
        else:
            answer = _ask(x, self.question)
        if listeners:
            tell(x, self.question, answer)
        if answer != self.answer:
            if self.question == FAKE:
                raise GuardError(
                    "the traced function found x.is_fake true, so the graph runs only on fake "
                    "tensors; remove that test, or trace with mode='real'"
                )
            raise GuardError(
                f"the graph assumes that {self}, but now {self._replace(answer=answer)}"
            )


def _ask(x: Any, question: str) -> bool:
    if question == GRAD_MODE:
        return bool(ops.autograd.is_enabled())
    if question == NO_GRAD:
        return ops.autograd.get_grad(x) is None
    return bool(getattr(ops.autograd, question)(x))


def tell(x: Tensor | None, question: str, answer: Any, asker: FrameType | None = None) -> None:
    """Passes the program's question on to this thread's trace, if it has one."""
    if (listener := listeners.get(get_ident())) is not None:
        listener.hear(x, question, answer, asker)


def is_fake(x: Tensor) -> bool:
    """Whether fake mode made it, with no data."""
    answer: bool = _is_fake(x)
    # A replay has real tensors in place of a trace's fakes. A shape rule sees no trace.
    if answer and listeners and _core.mode_top("proxy") is not None and not is_own_code(1):
        tell(None, FAKE, answer)
    return answer


def note_use(x: object) -> None:
    """The program hooks x, takes its gradient or makes it a leaf, each of which needs a check."""
    if (listener := listeners.get(get_ident())) is not None and isinstance(x, Tensor):
        listener.note_use(x)


def note_fake_mode(mode: _core.Object) -> None:
    """For one that hides its calls from this thread's trace, if it has one."""
    if (listener := listeners.get(get_ident())) is not None:
        listener.fake_modes.append(mode)


def note_default_device() -> None:
    if (trace := _core.mode_top("proxy")) is not None:
        ops.proxy.note_default_device(trace)


def is_own_code(depth: int) -> bool:
    """Whether the code that many calls above the caller is Keyrail's."""
    return str(sys._getframe(depth + 1).f_globals.get("__name__")).startswith("keyrail.")


def overheard(service: Operator, question: str) -> Callable[[Tensor], Any]:
    """The getter of a property. Outside a trace it only calls the service."""

    def listen(x: Tensor, answer: Any) -> None:
        if not is_own_code(1):
            tell(x, question, answer, sys._getframe(1))

    return _core.overheard(service, listen)


class Listener:
    """The questions of one trace. `given` are the caller's tensors and ints."""

    def __init__(self, given: Sequence[Any], labels: Sequence[str], real: bool):
        self._given, self._labels, self._real = given, labels, real
        self.fake_modes: list[_core.Object] = []
        self._places: dict[int, int] = {}
        self._answers: dict[tuple[int | Tensor | None, str], bool] = {}
        self._asked_of_result = False
        # The last question, if it was `requires_grad` of an input or a result: see `note_use`.
        self._undecided: tuple[weakref.ref[Tensor], int | None, bool] | None = None
        self._initial: list[tuple[bool, bool, bool]] = []  # A real trace may change these.
        if real and hasattr(Tensor, "grad"):
            self._initial = [(x.grad is None, x.requires_grad, x.is_leaf) for x in given]

    def begin(self, trace: _core.Object, received: Sequence[Any]) -> None:
        self._trace, self._received = trace, received

    def hear(self, x: Tensor | None, question: str, answer: Any, asker: FrameType | None) -> None:
        self._decide()
        if isinstance(answer, Tensor) and self._is_computed(answer):
            return  # A grad that the function itself has made.
        if not self._places:
            self._places = {id(x): i for i, x in reversed(list(enumerate(self._received)))}
        subject = self._places.get(id(x), x)
        is_computed = isinstance(subject, Tensor) and self._is_computed(subject)
        if x is not None and question == "requires_grad" and (is_computed or subject is not x):
            self._undecided = weakref.ref(x), self._places.get(id(x)), answer
            if asker is None or not only_prepares(asker.f_code, asker.f_lasti, answer):
                self._decide()
        elif is_computed:
            self._asked_of_result |= question != NO_GRAD
        else:
            answer = answer if isinstance(answer, bool) else answer is None
            self._answers.setdefault((subject, question), answer)

    def note_use(self, x: Tensor) -> None:
        """Forgets the last question, if the function asked only to see whether it may do this."""
        asked = self._undecided[0]() if self._undecided else None
        if asked is not None and _core.shares_storage(asked, x):
            self._undecided = None

    def _decide(self) -> None:
        if self._undecided is not None:
            _, place, answer = self._undecided
            self._undecided = None
            if place is None:
                self._asked_of_result = True
            else:
                self._answers.setdefault((place, "requires_grad"), answer)

    def _is_computed(self, x: Tensor) -> bool:
        return x.is_fake if subclasses.is_wrapper(x) else ops.proxy.is_computed(self._trace, x)

    def end(self) -> None:
        """Shapes that were worked out in an inner fake mode depend on the tensors that it met."""
        while self.fake_modes:
            for tensor in ops.fake.originals(self.fake_modes.pop()):
                ops.proxy.note_layout(self._trace, tensor)

    def guards(self, graph: _core.Object) -> list[GradGuard]:
        """Call it after the trace's modes have gone."""
        self._decide()
        if not self._answers and not self._asked_of_result:
            return []
        places = (i for i, x in enumerate(self._given) if isinstance(x, Tensor))
        changed = {
            next(places) if x is None else x: is_changed
            for x, is_changed in ops.proxy.sources(graph)
        }
        changed |= dict.fromkeys(places, False)  # Wrappers.
        found = {}
        follows_from_all = self._asked_of_result
        for (subject, question), answer in self._answers.items():
            is_unknown = self._real and isinstance(subject, Tensor)
            # If it differs, the function has set it.
            if is_unknown or question == FAKE or answer == self._at_first(subject, question):
                found[subject, question] = answer
            if question in ("requires_grad", "is_leaf") and subject is not None:
                # A write can give it a history, and so can its base if it is a view.
                is_exposed = changed.get(subject, is_unknown)
                is_parameter = all(self._at_first(subject, q) for q in ("requires_grad", "is_leaf"))
                follows_from_all |= is_exposed and not is_parameter
        if follows_from_all:
            found.setdefault((None, GRAD_MODE), _ask(None, GRAD_MODE))
            for source in changed:
                if self._tensor(source).dtype.kind == "f":
                    answer = self._at_first(source, "requires_grad")
                    found.setdefault((source, "requires_grad"), answer)
        return [GradGuard(self._label(x), x, q, answer) for (x, q), answer in found.items()]

    def _tensor(self, subject: Any) -> Any:
        return self._given[subject] if isinstance(subject, int) else subject

    def _at_first(self, subject: Any, question: str) -> bool:
        if self._initial and isinstance(subject, int) and question in QUESTIONS[:3]:
            return self._initial[subject][QUESTIONS.index(question)]
        return _ask(self._tensor(subject), question)

    def _label(self, subject: Any) -> str:
        if isinstance(subject, Tensor):
            return f"(the captured tensor of shape {subject.shape})"
        return "" if subject is None else self._labels[subject]
