"""Tracing a function into a graph."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, TypeAlias

from keyrail import _core, _subclasses, _tree
from keyrail._calling import Arguments, Results, is_output, merge, signature_of
from keyrail._core import Operator, Tensor
from keyrail._graph import Graph
from keyrail._mode_stack import FAKE_KEYS, RECORDING_KEYS, Scope, any_active, restoring_modes
from keyrail._ops import ops
from keyrail._replay import Observer
from keyrail._unwrapping import Recipe, layout_of, open_argument, open_result

_Axes: TypeAlias = "bool | int | Iterable[int]"


def make_graph(
    f: Callable[..., Any],
    mode: Literal["fake", "real", "symbolic"] = "fake",
    *,
    dynamic: Mapping[str, _Axes] | Iterable[str] | None = None,
    min_size: Literal[1, 2] = 2,
    decompose: bool = False,
    keep: Iterable[Operator] = (),
) -> Callable[..., Graph]:
    """Returns a function that takes example arguments, runs `f` on them once, and gives a `Graph`.

        graph = kr.make_graph(f)(x, y)
        graph(x2, y2)

    Arguments and results may be nested tuples, lists and dicts. With mode "fake", `f` gets fake
    tensors, and nothing is computed or written. With "real" it gets the tensors themselves, and
    can read their values, which become guards.

    "symbolic" is like "fake", but sizes and `int` arguments are `SymInt`s, so that the graph serves
    others too. `dynamic` narrows that to some arguments, as in `["x", "start"]`, or to some of
    their axes, as in `{"x": [0], "cache": 1, "start": True}`. The graph assumes that those sizes
    are at least `min_size`. With 1, a branch on whether one is 1 becomes a guard.

    With `decompose`, the graph holds only `primitives()` and the operators in `keep`.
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
    signature = signature_of(f)

    @restoring_modes
    def trace(*args: Any, **kwargs: Any) -> Graph:
        arguments = Arguments(signature, args, kwargs, lambda label: chosen.axes(label) != [])
        inputs = arguments.inputs(args, kwargs)
        labels = [s for i, s in enumerate(arguments.labels) if i not in arguments.others]
        chosen.check(labels)
        originals = _subclass_instances(arguments.bind(args, kwargs))
        # Fakes that have left their mode would each turn on one that the trace cannot follow.
        real = mode == "real" and (any_active(FAKE_KEYS) or not any(x.is_fake for x in inputs))
        observer = Observer(inputs, originals)
        with Scope() as scope:
            if real:
                instance, stand_ins = ops.proxy.new_trace(scope.suspend(RECORDING_KEYS)), inputs
            else:
                stand_ins = _enter_fake_mode(scope, inputs, labels, chosen)
                instance = ops.proxy.new_trace([])
            for given, stand_in, label in zip(inputs, stand_ins, labels, strict=True):
                if isinstance(given, Tensor):
                    ops.proxy.add_input(instance, given, stand_in, label)
                else:
                    ops.proxy.add_integer(instance, stand_in, label)
            if real:
                for tensor in _reachable(inputs, [f, *arguments.others.values()]):
                    ops.proxy.tie(instance, tensor)
            ops.proxy.watch_writes(instance, True)
            scope.push(["proxy"], instance)
            call = _build_call(arguments, stand_ins, originals, real)
            if decompose:
                scope.push(["decompose"], ops.proxy.new_decomposer(kept))
            results = _run(observer.watching(f, stand_ins, real), instance, arguments, *call)
        handle, results.histories = observer.finish(instance)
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
        names = [name for name in self._axes if _covers(name, label)]
        return self._axes[max(names, key=len)] if names else []

    def check(self, labels: list[str]) -> None:
        for name, axes in self._axes.items():
            if axes != [] and not any(_covers(name, label) for label in labels):
                raise ValueError(
                    f"make_graph: dynamic= names {name!r}, but no tensor or int argument has that "
                    f"name; the graph's inputs would be {labels}"
                )


def _covers(name: str, label: str) -> bool:
    return label == name or label.startswith((name + "[", name + "."))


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
            made[id(given)] = _subclasses.dress(given, plain, fake)
        return made[id(given)]

    return list(map(stand_in, inputs, labels))


def _subclass_instances(obj: object) -> list[Tensor]:
    """Returns the tensors that flattening opens, in the order in which they are built again."""
    found = []
    for leaf in _tree.flatten(obj)[0]:
        if type(leaf) is not Tensor and (opened := open_argument(leaf)) is not None:
            found += [*_subclass_instances(opened[1]), leaf]
    return found


def _build_call(
    arguments: Arguments, inputs: Sequence[Any], originals: list[Tensor], real: bool
) -> tuple[Any, Any, list[Tensor]]:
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
            _subclasses.copy_flags(instances[-1], original)
        return instances[-1]

    args, kwargs = _tree.unflatten(arguments.spec, merge(inputs, arguments.others), build)
    return args, kwargs, instances


def _run(
    f: Callable[..., Any],
    instance: _core.Object,
    arguments: Arguments,
    args: Any,
    kwargs: Any,
    subclassed: list[Tensor],
) -> Results:
    def inner_tensors(x: Tensor) -> set[tuple[str, Tensor]]:
        # A tensor hashes by identity, so sets compare it that way.
        return {item for item in _subclasses.state_of(x).items() if isinstance(item[1], Tensor)}

    given, given_spec = _tree.flatten((args, kwargs))
    states = [(layout_of(x), inner_tensors(x)) for x in subclassed]
    leaves, spec = _tree.flatten(f(*args, **kwargs), open_result)

    left, left_spec = _tree.flatten((args, kwargs))
    if left_spec != given_spec or any(a is not b for a, b in zip(given, left, strict=True)):
        raise RuntimeError(
            "make_graph: the function changed a list or a dict among its arguments, which a graph "
            "cannot repeat; return the new items, or write into the tensors"
        )
    for x, (layout, inner) in zip(subclassed, states, strict=True):
        if layout_of(x) != layout or inner_tensors(x) != inner:
            raise RuntimeError(
                f"make_graph: the function gave a {type(x).__name__} among its arguments another "
                "layout or other inner tensors, which a graph cannot repeat; return a new one"
            )
    ops.proxy.set_outputs(instance, [leaf for leaf in leaves if is_output(leaf)])
    return Results(leaves, spec, arguments)


def _reachable(tensors: Sequence[Tensor], roots: list[object]) -> Iterator[Tensor]:
    """Yields the tensors that `roots` lead to, by closures, named globals, attributes and items.

    A real trace passes the very tensors, so no call can show whether one came as an argument.
    """
    wanted = {id(tensor): tensor for tensor in tensors}
    seen = set()
    while roots and wanted:
        obj = roots.pop()
        if id(obj) in seen or isinstance(obj, (ModuleType, FrameType)):
            continue
        seen.add(id(obj))
        if id(obj) in wanted:
            yield wanted.pop(id(obj))
        elif type(obj) is FunctionType:
            scope = obj.__globals__
            roots += [scope[name] for name in _names_in(obj.__code__) if name in scope]
            roots += [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
        elif isinstance(obj, Tensor):
            roots += _subclasses.state_of(obj).values()
        else:
            roots += gc.get_referents(obj)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
