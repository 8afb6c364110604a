"""What a traced function does with the `grad`, the hooks and the flags of tensors.

No operator shows that. So a trace listens to autograd, and a replay checks that the tensors are as
the function found them, and leaves them as it did.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from keyrail import _core
from keyrail._core import GuardError, Operator, Tensor
from keyrail._gradients.grad_mode import steered
from keyrail._runtime.ops import ops

# The flags that `autograd::states` gives, and what a graph assumes when each is clear and set.
REQUIRES_GRAD, IS_RESULT, RETAINS_GRAD, HAS_GRAD, FOLLOWS_TARGET = 1, 2, 4, 8, 16
_ASSUMPTIONS = {
    REQUIRES_GRAD: ("requires no gradient", "requires a gradient"),
    IS_RESULT: ("is a leaf", "is not a leaf"),
    RETAINS_GRAD: ("does not retain its grad", "retains its grad"),
    HAS_GRAD: ("has no grad", "has a grad"),
    FOLLOWS_TARGET: ("neither is nor comes from another tensor whose gradient it takes", ""),
}

# Its number, its function and its state.
_Hook: TypeAlias = tuple[int, Operator, _core.Object]
Action: TypeAlias = Literal["keep", "clear", "assign", "add"]


class Use(NamedTuple):
    """What a replay has to check and to do for one tensor."""

    # A captured tensor, a place among the arguments' tensors, or ~place among the result's leaves.
    owner: int | Tensor
    mask: int = 0  # The flags that have to be as in `state`.
    state: int = 0
    is_target: bool = False  # A pass took its gradient, so it needs to have `hooks`.
    needs_zeros: bool = False  # The function read what a pass had added to no grad.
    action: Action = "keep"
    output: int = 0  # To assign or add: a place among the graph's extra results.
    requires_grad: bool | None = None
    retains_grad: bool = False
    hooks: Sequence[_Hook] = ()
    new_hooks: Sequence[_Hook] = ()
    old_grad: Tensor | None = None  # The graph has captured it.


class _Log:
    """One tensor as the function found it, and the events since."""

    def __init__(self, x: Tensor) -> None:
        self.state: int = ops.autograd.states([x], [])[0]
        self.grad = ops.autograd.get_grad(x) if self.state & HAS_GRAD else None
        self.hooks = ops.autograd.hooks(x) if self.state >= 2 * FOLLOWS_TARGET else ()
        self.events: set[str] = set()
        self.on_old_grad: list[str] = []  # The kinds of event before it was assigned, in order.

    def hear(self, event: str) -> None:
        if event in ("read", "add") and not self.events & {event, "assign"}:
            self.on_old_grad.append(event)
        self.events.add(event)

    def use(self, x: Tensor, owner: int | Tensor, grads: list[Tensor]) -> Use:
        """Call it once the function has returned. A grad to hand out is appended to `grads`."""
        events, services = self.events, ops.autograd
        flags = self.state % (2 * FOLLOWS_TARGET)
        if events == {"reach"}:
            return Use(owner, RETAINS_GRAD, flags, True, hooks=self.hooks)
        grad = services.get_grad(x)
        action: Action = "keep"
        if grad is not self.grad or ("assign" in events and not self.on_old_grad):
            adds = self.grad is None and "assign" not in events
            action = "clear" if grad is None else "add" if adds else "assign"
        elif "assign" in events and grad is None:
            action = "clear"
        if action in ("assign", "add"):
            grads.append(grad)

        is_target = bool(events & {"add", "reach"})
        mask = RETAINS_GRAD if is_target and "retain" not in events else 0
        if "add" in events:
            mask |= IS_RESULT if "require" in events else IS_RESULT | REQUIRES_GRAD
        if self.on_old_grad[:1] == ["read"]:
            mask |= HAS_GRAD
        known = {hook[0] for hook in self.hooks}
        return Use(
            owner,
            mask,
            flags,
            is_target,
            needs_zeros=self.grad is None and self.on_old_grad == ["add", "read"],
            action=action,
            output=len(grads) - 1,
            requires_grad=services.requires_grad(x) if "require" in events else None,
            retains_grad="retain" in events,
            hooks=self.hooks if is_target else (),
            new_hooks=[x for x in services.hooks(x) if x[0] not in known]
            if "hook" in events
            else (),
            old_grad=self.grad if self.on_old_grad else None,
        )


class Journal:
    """Listens to one trace, until it is closed."""

    def __init__(self, trace: _core.Object) -> None:
        self.logs: dict[Tensor, _Log] = {}
        self.reached_every_leaf = False
        self._is_asking = False
        self._listener = ops.autograd.listen(trace, ops.python.call, _core.hold(self._hear))

    def close(self) -> None:
        self._listener = None

    def _hear(self, event: str, x: Tensor | None) -> None:
        if x is None:
            self.reached_every_leaf |= event == "backward"
        elif not self._is_asking:
            self._is_asking = True
            try:
                if x not in self.logs:
                    self.logs[x] = _Log(x)
            finally:
                self._is_asking = False
            self.logs[x].hear(event)


def with_guards_of_passes(
    uses: list[Use], sources: dict[int | Tensor, tuple[Tensor, int]], reached_every_leaf: bool
) -> list[Use]:
    """Adds that no other tensor would have got or passed on a gradient.

    `sources` has each of the graph's by its owner, with its state before the trace.
    """
    by_owner = {use.owner: use for use in uses}
    tensors: dict[int | Tensor, Tensor] = {x: x for x in by_owner if isinstance(x, Tensor)}
    tensors |= {owner: x for owner, (x, _) in sources.items()}
    targets = [i for i, owner in enumerate(tensors) if by_owner.get(owner, _UNUSED).is_target]
    if not targets and not reached_every_leaf:
        return uses
    states = ops.autograd.states(list(tensors.values()), targets)
    for owner, now in zip(tensors, states, strict=True):
        use = by_owner.get(owner)
        state = sources[owner][1] % (2 * FOLLOWS_TARGET) if use is None else use.state
        mask = ~now & FOLLOWS_TARGET
        if reached_every_leaf and owner in sources and (use or _UNUSED).requires_grad is None:
            mask |= ~state & REQUIRES_GRAD
        by_owner[owner] = (
            Use(owner, mask, state) if use is None else Use(owner, use.mask | mask, *use[2:])
        )
    return list(by_owner.values())


_UNUSED = Use(0)


class Uses:
    """Checks and repeats the uses of one graph.

    A call's *subjects* are the tensors among its arguments, and after them `captured`.
    """

    def __init__(
        self,
        uses: Sequence[Use],
        num_arguments: int,
        captured: Sequence[Tensor],
        has_backward: bool,
    ) -> None:
        owners = [use.owner for use in uses if isinstance(use.owner, Tensor)]
        places = {x: i for i, x in enumerate(dict.fromkeys([*captured, *owners]), num_arguments)}
        self.captured = list(places)
        self._num_arguments = num_arguments
        self._has_backward = has_backward
        placed = [(places[u.owner] if isinstance(u.owner, Tensor) else u.owner, u) for u in uses]
        self._given = [(i, use) for i, use in placed if i >= 0]
        self._targets = [i for i, use in self._given if use.is_target]
        self._old_grads = [(i, use) for i, use in self._given if use.old_grad is not None]
        self._required = [i for i, use in self._given if use.requires_grad]
        self._cleared = [i for i, use in self._given if use.action == "clear"]
        self._changed = [
            (i, use)
            for i, use in placed
            if use.action in ("assign", "add")
            or use.requires_grad is False
            or use.retains_grad
            or use.new_hooks
        ]
        self.new_leaves = [~i for i, use in placed if i < 0 and use.requires_grad]
        self.needs_result = any(i < 0 for i, _ in placed)
        self._accepted: list[int] | None = None

    def begin(self, subjects: list[Tensor]) -> list[int]:
        """Checks the guards, and returns the subjects' states."""
        services = ops.autograd
        for i in self._required:
            subjects[i].requires_grad_()
        states: list[int] = services.states(subjects, self._targets)
        if steered:
            self._tell_outer_trace(subjects)
        for i, use in self._old_grads:
            if services.get_grad(subjects[i]) is not use.old_grad:
                raise GuardError(
                    "the graph assumes that a tensor still has the grad that the function read or "
                    "added to in the trace, but it has another, or none"
                )
        if states != self._accepted:
            follows_from_states = [
                self._check(i, use, subjects[i], states[i]) for i, use in self._given
            ]
            self._accepted = states if all(follows_from_states) else None
        return states

    def end(self, subjects: list[Tensor], states: list[int], leaves: Any, grads: Any) -> None:
        """Leaves the subjects, and the leaves of the result, as the function did."""
        services = ops.autograd
        for i in self._cleared:
            if states[i] & HAS_GRAD or steered:
                services.set_grad(subjects[i], None)
        for i, use in self._changed:
            x = subjects[i] if i >= 0 else leaves[~i]
            if use.action in ("assign", "add"):
                # A graph that was moved still has captured owners where they were.
                grad = grads[use.output].to(x.device)
                (services.add_grad if use.action == "add" else services.set_grad)(x, grad)
            if use.requires_grad is False and services.is_leaf(x):
                x.requires_grad_(False)
            if use.retains_grad and services.requires_grad(x):
                services.retain_grad(x)
            for _, function, state in use.new_hooks if services.requires_grad(x) else ():
                services.hook_tensor(x, function, state)
                _core.watch(x)

    def _check(self, place: int, use: Use, x: Tensor, state: int) -> bool:
        """Returns whether any tensor in this state would pass."""
        if differing := (state ^ use.state) & use.mask:
            flag = differing & -differing
            hint = (
                "; trace it with a grad of zeros, or set grad to None" if flag == HAS_GRAD else ""
            )
            self._refuse(
                place, x, _ASSUMPTIONS[flag][bool(use.state & flag)] + ", as in the trace" + hint
            )
        if use.is_target and not _are_same_hooks(use.hooks, ops.autograd.hooks(x)):
            self._refuse(place, x, "has the hooks that ran in the trace, and no others")
        if not (use.needs_zeros and state & HAS_GRAD):
            return True
        if ops.any(ops.autograd.get_grad(x)):
            self._refuse(
                place,
                x,
                "has no grad or one of zeros, since the function read the grad after a backward "
                "pass; set grad to None before each pass",
            )
        return False

    def _refuse(self, place: int, x: Tensor, assumption: str) -> None:
        name = f"tensor {place} of the call" if place < self._num_arguments else "a captured tensor"
        raise GuardError(f"the graph assumes that {name}, of shape {x.shape}, {assumption}")

    def _tell_outer_trace(self, subjects: list[Tensor]) -> None:
        announce = ops.autograd.announce
        if self._has_backward:
            announce("backward")
        for i, use in self._given:
            events = {
                "read": use.mask & HAS_GRAD,
                "reach": use.is_target,
                "add": use.mask & IS_RESULT and (use.needs_zeros or use.action != "assign"),
            }
            for event in [*filter(events.get, events), *["read"] * use.needs_zeros]:
                announce(event, subjects[i])


def to_rows(uses: Sequence[Use]) -> list[Sequence[Any]]:
    """For a graph file. The loaded graph has its own captured tensors, whose grads nobody sees."""
    given = [use for use in uses if isinstance(use.owner, int)]
    if any(use.hooks or use.new_hooks for use in given):
        raise TypeError(
            "a graph file cannot hold a hook on an argument or a result; trace a function that "
            "changes the gradient itself"
        )
    return [use[: Use._fields.index("hooks")] for use in given]


def from_rows(rows: Any, num_inputs: int, num_leaves: int, num_grads: int) -> list[Use]:
    uses = [Use(*row) for row in rows]
    for use in uses:
        if (
            any(type(number) is not int for number in (*use[:3], use.output))
            or use.owner not in range(-num_leaves, num_inputs)
            or use.mask not in range(2 * FOLLOWS_TARGET)
            or use.action not in get_args(Action)
            or (use.action in ("assign", "add") and use.output not in range(num_grads))
            or use[Use._fields.index("hooks") :] != ((), (), None)
        ):
            raise ValueError(f"{use} does not suit the graph")
    return uses


def _are_same_hooks(traced: Sequence[_Hook], present: Sequence[_Hook]) -> bool:
    def are_same(a: _Hook, b: _Hook) -> bool:
        in_python = a[1] is b[1] is ops.python.call
        return a[0] == b[0] or (in_python and _core.held(a[2]) == _core.held(b[2]))

    return len(traced) == len(present) and all(map(are_same, traced, present))
