"""Tracing a function into a graph."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import is_not
from types import CodeType, NoneType
from typing import Any, Literal, TypeAlias

from keyrail import _core
from keyrail._core import Operator, Tensor
from keyrail._graphs.calling import Arguments, Results, is_output, merge, signature_of
from keyrail._graphs.graph import Graph
from keyrail._graphs.replay import Observer
from keyrail._modes.mode_stack import FAKE_KEYS, RECORDING_KEYS, Scope, any_active, restoring_modes
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses, trees
from keyrail._tensors.unwrapping import Recipe, dispatching_instances, layout_of, open_result
from keyrail._tracing.attributes import Reads
from keyrail._tracing.dict_order import Order, needs_plain_dicts, only_looks_up_keywords
from keyrail._tracing.questions import Listener, listeners
from keyrail._tracing.reachable import code_behind, names_in, reachable

_Axes: TypeAlias = "bool | int | Iterable[int]"
# The place of the keyword arguments in the spec of a call.
_KEYWORDS = (1,)
# Code that names none of these cannot go on after it has found an attribute missing.
_PROBES = frozenset(["getattr", "hasattr", "AttributeError", "vars", "dir", "__dict__"])


def make_graph(
    f: Callable[..., Any],
    mode: Literal["fake", "real", "symbolic"] = "fake",
    *,
    dynamic: Mapping[str, _Axes] | Iterable[str] | None = None,
    min_size: Literal[1, 2] = 2,
    decompose: bool = False,
    keep: Iterable[Operator] = (),
    weights: Iterable[str] = (),
) -> Callable[..., Graph]:
    """Returns a function that takes example arguments, runs `f` on them once, and gives a `Graph`.

        graph = kr.make_graph(f)(x, y)
        graph(x2, y2)

    Arguments and results may be nested tuples, lists, dicts and dataclasses. With mode "fake", `f`
    gets fake tensors, and nothing is computed or written. With "real" it gets the tensors
    themselves, and can read their values, which become guards.

    "symbolic" is like "fake", but sizes and `int` arguments are `SymInt`s, so that the graph serves
    others too. `dynamic` narrows that to some arguments, as in `["x", "start"]`, or to some of
    their axes, as in `{"x": [0], "cache": 1, "start": True}`. The graph assumes that those sizes
    are at least `min_size`. With 1, a branch on whether one is 1 becomes a guard.

    With `decompose`, the graph holds only `primitives()` and the operators in `keep`.

    `weights` names the arguments that most calls will pass again, such as a model's parameters. It
    changes no result, and tells a device's compiler which tensors are worth preparing once.
    """
    if not isinstance(mode, str):
        raise TypeError(
            "make_graph: mode must be a string; pass examples as in make_graph(f)(x, y)"
        )
    if mode not in ("fake", "real", "symbolic"):
        raise ValueError(f"make_graph: mode must be 'fake', 'real' or 'symbolic', not {mode!r}")
    if not callable(f):
        raise TypeError(f"make_graph: expected a function, got {type(f).__name__}")
    if dynamic is not None and mode != "symbolic":
        raise ValueError(f"make_graph: dynamic= needs mode='symbolic', not {mode!r}")
    if min_size not in (1, 2):
        raise ValueError(f"make_graph: min_size must be 1 or 2, not {min_size!r}")
    chosen = _Dynamic(dynamic if mode == "symbolic" else (), min_size)
    kept = list(keep)
    if kept and not decompose:
        raise ValueError("make_graph: keep= needs decompose=True")
    weight_names = {weights} if isinstance(weights, str) else set(weights)
    signature = signature_of(f)

    @restoring_modes
    def trace(*args: Any, **kwargs: Any) -> Graph:
        inputs: list[Any] = []
        arguments = Arguments(
            signature, args, kwargs, lambda label: chosen.axes(label) != [], inputs
        )
        labels = [s for i, s in enumerate(arguments.labels) if i not in arguments.others]
        chosen.check(labels)
        weight_labels = _weights_among(labels, weight_names)
        originals = (
            dispatching_instances(arguments.bind(args, kwargs)) if arguments.has_subclasses else []
        )
        # Fakes that have left their mode would each turn on one that the trace cannot follow.
        real = mode == "real" and (any_active(FAKE_KEYS) or not any(x.is_fake for x in inputs))
        observer = Observer(inputs, originals, arguments.bind)
        wrapper_labels = [f"(a {type(x).__name__} among the arguments)" for x in originals]
        listener = Listener([*inputs, *originals], labels + wrapper_labels, real)
        code = list(code_behind([f, *arguments.others.values()]))
        orders = _Orders(arguments, code)
        reads = Reads(not all(map(_PROBES.isdisjoint, map(names_in, code))))
        with Scope() as scope:
            if real:
                instance, received = ops.proxy.new_trace(scope.suspend(RECORDING_KEYS)), inputs
            else:
                received = _enter_fake_mode(scope, inputs, labels, chosen)
                instance = ops.proxy.new_trace([])
            for given, stand_in, label in zip(inputs, received, labels, strict=True):
                if isinstance(given, Tensor):
                    ops.proxy.add_input(instance, given, stand_in, label, label in weight_labels)
                else:
                    ops.proxy.add_integer(instance, stand_in, label)
            if real:
                for tensor in reachable(inputs, [f, *arguments.others.values()]):
                    ops.proxy.tie(instance, tensor)
            ops.proxy.watch_writes(instance, True)
            scope.push(["proxy"], instance)
            leaves = merge(received, arguments.others)
            call, subclassed = _build_call(orders.spec, leaves, originals, real)
            if decompose:
                scope.push(["decompose"], ops.proxy.new_decomposer(kept))
            watched = observer.watching(f, instance, [*received, *subclassed], real)
            listener.begin(instance, [*received, *subclassed])
            thread = get_ident()
            outer = listeners.get(thread)
            _core.count_traces(True)  # Too high a count, after Ctrl-C, does no harm.
            try:
                listeners[thread] = listener
                _watch_attributes(reads, arguments, received, labels)
                leaves, spec = _run(watched, instance, call, received, subclassed)
            finally:
                # Ctrl-C lands only in or after a call, so the calls come last.
                if outer is None:
                    del listeners[thread]
                else:
                    listeners[thread] = outer
                try:
                    _core.count_traces(False)
                    reads.close()
                finally:
                    reads.close()  # Finishes what Ctrl-C has cut short.
            listener.end()
            reads.refuse_replaced_tensors(received)
            reads.finish(f)
            results = Results(leaves, orders.settle(f, spec), arguments)
            del leaves  # The trace refuses tensors that only it holds.
        handle, results.histories = observer.finish(instance)
        if (histories := results.histories) is not None:
            if histories.has_grads:  # The caller gets only the first of the pair.
                arguments.followed = {k[1:]: v for k, v in arguments.followed.items()}
            if histories.uses and len(originals) > 1:  # A replay knows those by their order.
                arguments.unordered, arguments.followed = (), {}
        reads.guard_arrays(handle)
        arguments.assume([*reads.guards, *listener.guards(handle)])
        return Graph(handle, arguments, results)

    return trace


def primitives() -> frozenset[Operator]:
    """Returns the operators that have no decomposition, with their in-place and other forms.

    They are all that a graph holds after `make_graph(f, decompose=True)`.
    """
    return frozenset(ops.proxy.primitives())


class _Dynamic:
    """Which arguments and axes become symbols. A name covers all that is nested in it."""

    def __init__(self, dynamic: Mapping[str, _Axes] | Iterable[str] | None, min_size: int):
        self.min_size = min_size
        self._everything = dynamic is None
        if not isinstance(dynamic, Mapping):
            dynamic = dict.fromkeys([dynamic] if isinstance(dynamic, str) else dynamic or (), True)
        self._axes: dict[str, list[int] | None] = {}
        for name, axes in dynamic.items():
            if not isinstance(name, str):
                raise TypeError(f"make_graph: dynamic= takes the names of arguments, not {name!r}")
            if isinstance(axes, bool):
                self._axes[name] = None if axes else []
            elif isinstance(axes, (int, Iterable)):
                self._axes[name] = [axes] if isinstance(axes, int) else list(axes)
            else:
                raise TypeError(
                    f"make_graph: dynamic[{name!r}] must be a bool or some axes, not {axes!r}"
                )

    def axes(self, label: str) -> list[int] | None:
        """Returns None for all of them. The longest name that covers the label decides."""
        if self._everything:
            return None
        for name in _names_covering(label) if self._axes else ():
            if name in self._axes:
                return self._axes[name]
        return []

    def check(self, labels: list[str]) -> None:
        known = {name for label in labels for name in _names_covering(label)} if self._axes else ()
        for name, axes in self._axes.items():
            if axes != [] and name not in known:
                raise ValueError(
                    f"make_graph: dynamic= names {name!r}, but no tensor or int argument has that "
                    f"name; the graph's inputs would be {labels}"
                )


def _names_covering(label: str) -> Iterator[str]:
    """Yields `x[0].w`, `x[0]` and `x`."""
    while label:
        yield label
        label = label[: max(label.rfind("["), label.rfind("."), 0)]


def _weights_among(labels: list[str], names: set[str]) -> set[str]:
    if not names:
        return set()
    if unknown := names.difference(*map(_names_covering, labels)):
        raise ValueError(
            f"make_graph: weights= names {unknown.pop()!r}, but no tensor argument has that name; "
            f"the graph's inputs would be {labels}"
        )
    return {label for label in labels if not names.isdisjoint(_names_covering(label))}


def _enter_fake_mode(
    scope: Scope, inputs: Sequence[Any], labels: list[str], chosen: _Dynamic
) -> list[Any]:
    """Returns what the function gets in place of the inputs."""
    scope.suspend(RECORDING_KEYS + FAKE_KEYS)
    fake = ops.fake.new_mode(True)
    scope.push(FAKE_KEYS, fake)
    # A tensor that is passed twice has one stand-in, which varies as either place asks.
    varying: dict[int, list[int] | None] = {}
    for given, label in zip(inputs, labels, strict=True):
        earlier, axes = varying.get(id(given), []), chosen.axes(label)
        varying[id(given)] = None if earlier is None or axes is None else earlier + axes

    made: dict[int, Tensor] = {}

    def stand_in(given: Any, label: str) -> Any:
        if not isinstance(given, Tensor):
            return ops.fake.symbol(fake, given, label)
        # Not the twin itself: that stands for the tensor where the function has captured it.
        if id(given) not in made:
            axes = varying[id(given)]
            plain = (
                ops.fake.alias(fake, given)
                if axes == []
                else ops.fake.symbolic(fake, given, label, axes, chosen.min_size)
            )
            made[id(given)] = subclasses.dress(given, plain, fake)
        return made[id(given)]

    return list(map(stand_in, inputs, labels))


def _build_call(
    spec: trees.Spec, leaves: list[Any], originals: list[Tensor], real: bool
) -> tuple[Any, list[Tensor]]:
    """Returns what the function is called with, and the instances of subclasses in that."""
    instances: list[Tensor] = []

    def build(recipe: Recipe, parts: dict[str, Any]) -> Tensor:
        original = originals[len(instances)]
        if real and all(
            getattr(original, k[1:], None) is v for k, v in parts.items() if isinstance(v, Tensor)
        ):
            instances.append(original)
        else:
            instances.append(recipe.build(parts))
            subclasses.copy_flags(instances[-1], original)
        return instances[-1]

    return trees.unflatten(spec, leaves, build), instances


def _run(
    f: Callable[..., Any],
    instance: _core.Object,
    call: tuple[Any, Any],
    received: Sequence[Any],
    subclassed: list[Tensor],
) -> tuple[list[Any], trees.Spec]:
    """Returns the result, flattened."""

    def inner_tensors(x: Tensor) -> set[tuple[str, Tensor]]:
        # A tensor hashes by identity, so sets compare it that way.
        return {item for item in subclasses.state_of(x).items() if isinstance(item[1], Tensor)}

    def is_new(x: Tensor) -> bool:
        return ops.proxy.is_result(instance, x) and all(x is not given for given in received)

    given, given_spec = trees.flatten(call)
    states = [(layout_of(x), inner_tensors(x)) for x in subclassed]
    leaves, spec = trees.flatten(f(*call[0], **call[1]), partial(open_result, is_new))

    left, left_spec = trees.flatten(call)
    if left_spec != given_spec or any(map(is_not, given, left)):
        raise RuntimeError(
            "make_graph: the function changed a list or a dict among its arguments, or a "
            "dataclass, which a graph cannot repeat; return the new items, or write into the "
            "tensors"
        )
    for x, (layout, inner) in zip(subclassed, states, strict=True):
        if layout_of(x) != layout or inner_tensors(x) != inner:
            raise RuntimeError(
                f"make_graph: the function gave a {type(x).__name__} among its arguments another "
                "layout or other inner tensors, which a graph cannot repeat; return a new one"
            )
    ops.proxy.set_outputs(instance, [leaf for leaf in leaves if is_output(leaf)])
    return leaves, spec


def _watch_attributes(
    reads: Reads, arguments: Arguments, received: Sequence[Any], labels: list[str]
) -> None:
    for i, other in arguments.others.items():
        if type(other) not in (int, float, bool, str, NoneType):
            reads.add_argument(other, arguments.labels[i])
    for i, x in enumerate(received):
        if isinstance(x, Tensor) and (
            reads.probes or type(x) is not Tensor or object.__getstate__(x)
        ):
            reads.add_input(x, labels[i], i)
    for key in trees.odd_keys(arguments.spec) if arguments.kinds else ():
        reads.add_key(key)
    for kind in arguments.kinds:
        if type(kind) is Recipe:
            reads.add_argument(kind.context, f"(the context of a {kind.cls.__name__})")
        elif kind not in (tuple, list, dict) and trees.is_dataclass(kind):
            reads.add_class(kind)


class _Orders:
    """Has the function get dicts that tell whether it looked at their order."""

    def __init__(self, arguments: Arguments, code: list[CodeType]):
        self._orders: dict[trees.Place, Order] = {}
        self._arguments = arguments
        self.spec = arguments.spec
        if dict in arguments.kinds:
            self.spec = trees.replace_dicts(arguments.spec, self._watch)
        if self._orders.keys() - {_KEYWORDS} and any(map(needs_plain_dicts, code)):
            self._orders, self.spec = {}, arguments.spec

    def _watch(self, place: trees.Place, kind: Any, keys: Any) -> Any:
        return self._orders.setdefault(place, Order(place, keys))

    def settle(self, f: object, result: trees.Spec) -> trees.Spec:
        """Tells the arguments what was found, and returns the result's spec with plain dicts."""
        if not self._orders and not listeners:
            return result
        followed = {}

        def unwatch(place: trees.Place, kind: Any, keys: Any) -> Any:
            if type(kind) is Order:
                if self._orders.get(kind.place) is kind:
                    followed[place] = kind.place
                else:
                    kind.matters = True  # An outer trace's.
            return dict

        result = trees.replace_dicts(result, unwatch)
        if _KEYWORDS in self._orders:  # Python has copied them to a dict of its own.
            self._orders[_KEYWORDS].matters = not only_looks_up_keywords(f)
        unordered = {place for place, order in self._orders.items() if not order.matters}
        self._arguments.unordered = unordered
        self._arguments.followed = {k: v for k, v in followed.items() if v in unordered}
        return result
