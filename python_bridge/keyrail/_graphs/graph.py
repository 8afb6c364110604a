"""Traced graphs: calling them, looking inside, transforming and saving them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

from keyrail import _core
from keyrail._core import Tensor
from keyrail._gradients.grad_mode import autocast, is_autocasting, recording_as
from keyrail._graphs import nodes as _nodes
from keyrail._graphs.calling import Arguments, Results
from keyrail._graphs.nodes import Contents, Expression, Node, Part, Value
from keyrail._graphs.replay import Replayer
from keyrail._modes.mode_stack import Block
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses
from keyrail.typing import DeviceLike

# A notebook shows a graph with more nodes as text.
_LARGEST_PICTURE = 500


class Graph:
    """A traced function, from `make_graph`. Call it like the function, from any thread.

    A call checks the guards, raising `GuardError` before anything is written, and then runs the
    nodes in C++.
    """

    # For `isinstance` and annotations.
    Expression: TypeAlias = _nodes.Expression
    Node: TypeAlias = _nodes.Node
    Part: TypeAlias = _nodes.Part
    Value: TypeAlias = _nodes.Value

    __slots__ = (
        "__weakref__",
        "_arguments",
        "_cached",
        "_handle",
        "_is_simple",
        "_replayer",
        "_results",
        "_run",
    )

    def __init__(self, handle: _core.Object, arguments: Arguments, results: Results):
        self._handle = handle
        self._arguments = arguments
        self._results = results
        self._run: Callable[..., Any] = ops.proxy.run
        if subclasses.data_dispatches:
            # The nodes already hold whatever the class of a captured tensor did.
            self._run = lambda *args: _core.call_plainly(ops.proxy.run, args)
        self._replayer = None if results.histories is None else Replayer(handle, results.histories)
        self._is_simple = self._replayer is None and not arguments.followed
        self._cached: Contents | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._arguments.inputs(args, kwargs)
        if self._is_simple:
            return self._results.build(self._run(self._handle, inputs))
        return self._replay(lambda: self._run(self._handle, inputs), inputs, args, kwargs)

    def _replay(self, run: Callable[[], Any], inputs: Any, *call: Any) -> Any:
        if self._replayer is None:
            result = self._results.build(run())
        else:
            passed = call if self._arguments.has_subclasses else None
            result = self._replayer(lambda: self._results.build(run()), inputs, passed)
        return self._arguments.follow(result, inputs) if self._arguments.followed else result

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The operator calls, in order."""
        return self._contents().nodes

    @property
    def inputs(self) -> tuple[Value | Expression, ...]:
        """One value for each tensor among the arguments, and a variable for each symbolic int."""
        return self._contents().inputs

    @property
    def constants(self) -> tuple[Value, ...]:
        """The captured tensors, and the data of literals. `constant` gives each one's tensor."""
        return tuple(self._contents().constants)

    @property
    def outputs(self) -> tuple[Value | Expression, ...]:
        """One value for each tensor among the results, and an expression for each symbol."""
        return self._contents().outputs

    @property
    def guards(self) -> tuple[str, ...]:
        """What the graph assumes, one line for each assumption."""
        return (*self._arguments.guards(), *ops.proxy.guards(self._handle))

    def constant(self, value: Value) -> Tensor:
        """Returns the tensor that one of `constants` stands for."""
        tensor: Tensor = self._contents().constants[value]
        return tensor

    def interpret(
        self, fn: Callable[[Node, tuple[Any, ...]], Any], /, *args: Any, **kw: Any
    ) -> Any:
        """Runs the graph, guards included, with `fn(node, args)` in place of each call.

        `lambda node, args: node.op(*args)` changes nothing. To rewrite a graph, trace this.
        """
        inputs = self._arguments.inputs(args, kw)

        def run() -> Any:
            contents = self._contents()
            begun = ops.proxy.begin(self._handle, inputs)
            frame = _Frame(begun, contents.constants)
            frame.bind(list(contents.inputs), inputs)
            for state, copy in ops.proxy.take_draws(begun, inputs):
                frame.replace(state, copy)
            is_hidden = ops.proxy.refuses_gradients(self._handle, inputs)
            with (
                autocast(enabled=False) if is_autocasting() else nullcontext(),  # It has its casts.
                recording_as(False) if is_hidden else nullcontext(),
            ):
                for index, node in enumerate(contents.nodes):
                    frame.store(index, node, fn(node, tuple(map(frame.load, node.args))))
            outputs = frame.load(list(contents.outputs))
            ops.proxy.end(begun, inputs, [x for x in outputs if isinstance(x, Tensor)])
            return outputs

        return self._replay(run, inputs, args, kw)

    def optimize(self, *, freeze: bool = False, recognize: bool = True) -> Graph:
        """Returns a graph with dead and repeated nodes removed, and constants folded.

        Captured tensors stay shared, so later writes to them still count. `freeze=True` promises
        that there will be none, and also folds what follows from those that the graph only reads.

        With `recognize`, each linear layer, attention, softmax, norm and GELU that is spelled out
        in simpler operators becomes one node, which may round differently.
        """
        return Graph(
            ops.proxy.optimize(self._handle, freeze, recognize, True),
            self._arguments,
            self._results,
        )

    def parts(self, /, *args: Any, **kwargs: Any) -> tuple[Part, ...]:
        """Returns the groups of nodes that a call with these arguments would run as one, in order.

        It checks the guards and has the graph's devices compile it, but runs nothing.
        """
        found = ops.proxy.parts(self._handle, self._arguments.inputs(args, kwargs))
        return tuple(
            Part(name, device, tuple(self.nodes[index] for index in indices))
            for name, device, indices in found
        )

    def to(self, device: DeviceLike) -> Graph:
        """Returns a graph with every tensor on `device`: inputs, captured tensors and results.

        Captured tensors that are elsewhere are copied there, with their layouts and their aliasing.
        """
        return Graph(ops.proxy.to(self._handle, device), self._arguments, self._results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph and its constants to one file, all or nothing, for `load_graph`."""
        from keyrail._graphs import graph_file

        graph_file.save(self._handle, self._arguments, self._results, path)

    def to_dot(self) -> str:
        """Returns the graph in Graphviz's language."""
        from keyrail._graphs import picture

        return picture.to_dot(self._contents())

    def to_svg(self) -> str:
        """Returns a picture of the graph. It needs no Graphviz, and is what a notebook shows."""
        from keyrail._graphs import picture

        return picture.to_svg(self._contents())

    def _repr_svg_(self) -> str | None:
        num_nodes = ops.proxy.outline(self._handle, constants=False)[0]
        return self.to_svg() if num_nodes <= _LARGEST_PICTURE else None

    def __copy__(self) -> Graph:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from keyrail._graphs import graph_file

        return load_graph_bytes, (
            graph_file.to_bytes(self._handle, self._arguments, self._results),
        )

    def _contents(self) -> Contents:
        if self._cached is None:
            self._cached = Contents(self._handle)
        return self._cached

    def __str__(self) -> str:
        return str(ops.proxy.text(self._handle))

    __repr__ = __str__


def no_compile() -> Block:
    """Makes graphs dispatch each of their nodes, with nothing fused or compiled, on this thread."""
    return Block((ops.proxy.allow_compile, False))


def load_graph(path: str | os.PathLike[str], device: DeviceLike | None = None) -> Graph:
    """Reads a file that `Graph.save` wrote. With `device`, the graph goes there, as by `Graph.to`.

    It runs no code from the file. A damaged or newer file is a `ValueError`, and one that needs a
    plugin that is not loaded a `PluginError`. A large file's weights are mapped, so damage to them
    is found at the graph's first use. Changing the file afterwards does not change the graph.
    """
    from keyrail._graphs import graph_file

    return Graph(*graph_file.load(path, device))


def load_graph_bytes(data: bytes) -> Graph:
    from keyrail._graphs import graph_file

    return Graph(*graph_file.from_bytes(data))


class _Frame:
    """What a graph's values and expressions stand for while it is interpreted."""

    def __init__(self, run: _core.Object, constants: dict[Value, Tensor]):
        self._run = run
        self._live: dict[Value, Any] = dict(constants)

    def load(self, term: Any) -> Any:
        if isinstance(term, Value):
            return self._live[term]
        if isinstance(term, Expression):
            return ops.proxy.evaluate(self._run, term._number)
        if isinstance(term, slice):
            return slice(*map(self.load, (term.start, term.stop, term.step)))
        return list(map(self.load, term)) if isinstance(term, list) else term

    def bind(self, term: Any, result: Any) -> None:
        if isinstance(term, Value):
            self._live[term] = result
        elif isinstance(term, list):
            for item, part in zip(term, result, strict=True):
                self.bind(item, part)

    def replace(self, tensor: Tensor, other: Tensor) -> None:
        self._live = {value: other if x is tensor else x for value, x in self._live.items()}

    def store(self, index: int, node: Node, returned: Any) -> None:
        if node.results:
            results = [returned] if len(node.results) == 1 else list(returned)
            # `fn` may compute with things other than tensors, which leave nothing to check.
            if _holds(results, Tensor) or not _holds(node.results, Value):
                ops.proxy.check_results(self._run, index, results)
            self.bind(list(node.results), results)
        for value in node._last_uses:
            del self._live[value]


def _holds(items: Any, kind: type) -> bool:
    if isinstance(items, (list, tuple)):
        return any(_holds(item, kind) for item in items)
    return isinstance(items, kind)
