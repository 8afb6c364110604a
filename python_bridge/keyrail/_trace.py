"""Tracing a function into a graph."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal

from keyrail import _core, _tree
from keyrail._calling import Arguments, Results, merge, signature_of
from keyrail._core import Tensor
from keyrail._graph import Graph
from keyrail._mode_stack import FAKE_KEYS, RECORDING_KEYS, Scope, any_active
from keyrail._ops import ops


def make_graph(
    f: Callable[..., Any], mode: Literal["fake", "real"] = "fake"
) -> Callable[..., Graph]:
    """Returns a function that takes example arguments, runs `f` on them once, and gives a `Graph`.

        graph = kr.make_graph(f)(x, y)
        graph(x2, y2)

    Arguments and results may be nested tuples, lists and dicts. With mode "fake", `f` gets fake
    tensors, and nothing is computed or written. With "real" it gets the tensors themselves, and
    can read their values, which become guards.
    """
    if mode == "symbolic":  # type: ignore[comparison-overlap]
        raise NotImplementedError("make_graph: sizes cannot be symbolic; use mode 'fake' or 'real'")
    if mode not in ("fake", "real"):
        raise ValueError(f"make_graph: mode must be 'fake' or 'real', not {mode!r}")
    if not callable(f):
        raise TypeError(f"make_graph: expected a function, got {type(f).__name__}")
    signature = signature_of(f)

    def trace(*args: Any, **kwargs: Any) -> Graph:
        arguments = Arguments(signature, args, kwargs)
        inputs = arguments.tensors(args, kwargs)
        # Fakes that have left their mode would each turn on one that the trace cannot follow.
        real = mode == "real" and (any_active(FAKE_KEYS) or not any(x.is_fake for x in inputs))
        with Scope() as scope:
            instance, stand_ins = (_begin_real if real else _begin_fake)(scope, inputs)
            labels = [s for i, s in enumerate(arguments.labels) if i not in arguments.others]
            for declared in zip(inputs, stand_ins, labels, strict=True):
                ops.proxy.add_input(instance, *declared)
            if real:
                for tensor in _reachable(inputs, [f, *arguments.others.values()]):
                    ops.proxy.tie(instance, tensor)
            scope.push(["proxy"], instance)
            results = _run(f, instance, arguments, stand_ins)
        return Graph(ops.proxy.finish(instance), arguments, results)

    return trace


def _begin_fake(scope: Scope, inputs: Sequence[Tensor]) -> tuple[_core.Object, Sequence[Tensor]]:
    scope.suspend(RECORDING_KEYS + FAKE_KEYS)
    fake = ops.fake.new_mode(True)
    scope.push(FAKE_KEYS, fake)
    # Not the twins themselves: those stand for the tensors where the function has captured them.
    aliases = {id(tensor): ops.fake.alias(fake, tensor) for tensor in inputs}
    return ops.proxy.new_trace([]), [aliases[id(tensor)] for tensor in inputs]


def _begin_real(scope: Scope, inputs: Sequence[Tensor]) -> tuple[_core.Object, Sequence[Tensor]]:
    return ops.proxy.new_trace(scope.suspend(RECORDING_KEYS)), inputs


def _run(
    f: Callable[..., Any], instance: _core.Object, arguments: Arguments, inputs: Sequence[Tensor]
) -> Results:
    given = merge(inputs, arguments.others)
    args, kwargs = _tree.unflatten(arguments.spec, given)
    leaves, spec = _tree.flatten(f(*args, **kwargs))

    left, left_spec = _tree.flatten((args, kwargs))
    if left_spec != arguments.spec or any(a is not b for a, b in zip(given, left, strict=True)):
        raise RuntimeError(
            "make_graph: the function changed a list or a dict among its arguments, which a graph "
            "cannot repeat; return the new items, or write into the tensors"
        )
    ops.proxy.set_outputs(instance, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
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
        else:
            roots += gc.get_referents(obj)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
