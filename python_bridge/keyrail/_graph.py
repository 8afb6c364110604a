"""Traced graphs: calling them, and looking inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keyrail import _core
from keyrail._calling import Arguments, Results
from keyrail._core import Device, DType, Operator, Tensor
from keyrail._ops import ops


class Value:
    """A tensor in a graph, with the metadata that it had when it was traced."""

    __slots__ = ("_offset", "_strides", "device", "dtype", "name", "producer", "shape")

    name: str
    dtype: DType
    device: Device
    shape: tuple[int, ...]
    producer: Node | None  # None for an input or a constant.

    def __init__(self, handle: _core.Object, number: int, producer: Node | None):
        fields = ops.proxy.value(handle, number)
        self.name, self.dtype, self.device, shape, strides, self._offset = fields
        self.shape = tuple(shape)
        self._strides = tuple(strides)
        self.producer = producer

    def stride(self) -> tuple[int, ...]:
        """Returns the strides, in elements."""
        return self._strides

    def storage_offset(self) -> int:
        """Returns the offset from the start of the storage, in elements."""
        return int(self._offset)

    def __repr__(self) -> str:
        return self.name


class Node:
    """One call of an operator.

    `args` are in schema order, with defaults filled, and with a `Value` for each tensor. `results`
    has one item for each result of the schema: a `Value`, a list of them, or what the program read.
    """

    __slots__ = ("_last_uses", "_text", "args", "op", "results")

    op: Operator
    args: tuple[Any, ...]
    results: tuple[Any, ...]

    def __init__(self, handle: _core.Object, index: int, values: dict[int, Value]):
        def decode(term: tuple[str, Any]) -> Any:
            kind, payload = term
            if kind == "value":
                if payload not in values:
                    values[payload] = Value(handle, payload, self)
                return values[payload]
            return [decode(item) for item in payload] if kind == "list" else payload

        self.op, args, results, last_uses, text = ops.proxy.node(handle, index)
        self.args = tuple(map(decode, args))
        self.results = tuple(map(decode, results))
        self._last_uses = [values[number] for number in last_uses]
        self._text: str = text

    def __repr__(self) -> str:
        return self._text


class _Contents:
    """A graph as Python objects, which only inspection needs."""

    def __init__(self, handle: _core.Object):
        num_nodes, inputs, constants, outputs = ops.proxy.outline(handle)
        values = {n: Value(handle, n, None) for n in [*inputs, *(n for n, _ in constants)]}
        self.inputs = tuple(values[number] for number in inputs)
        self.constants = {values[number]: tensor for number, tensor in constants}
        self.nodes = tuple(Node(handle, index, values) for index in range(num_nodes))
        self.outputs = tuple(values[number] for number in outputs)


class Graph:
    """A traced function, from `make_graph`. Call it like the function, from any thread.

    A call checks the guards, raising `GuardError` before anything is written, and then runs the
    nodes in C++.
    """

    __slots__ = ("__weakref__", "_arguments", "_cached", "_handle", "_results", "_run")

    def __init__(self, handle: _core.Object, arguments: Arguments, results: Results):
        self._handle = handle
        self._arguments = arguments
        self._results = results
        self._run = ops.proxy.run
        self._cached: _Contents | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._results.build(self._run(self._handle, self._arguments.tensors(args, kwargs)))

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The operator calls, in order."""
        return self._contents().nodes

    @property
    def inputs(self) -> tuple[Value, ...]:
        """One value for each tensor among the arguments."""
        return self._contents().inputs

    @property
    def constants(self) -> tuple[Value, ...]:
        """The captured tensors, and the data of literals. `constant` gives each one's tensor."""
        return tuple(self._contents().constants)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """One value for each tensor among the results."""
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
        tensors = self._arguments.tensors(args, kw)
        ops.proxy.check_inputs(self._handle, tensors)
        contents = self._contents()
        live = dict(zip(contents.inputs, tensors, strict=True)) | contents.constants
        for index, node in enumerate(contents.nodes):
            self._store(index, node, fn(node, tuple(_load(arg, live) for arg in node.args)), live)
            for value in node._last_uses:
                del live[value]
        return self._results.build([live[value] for value in contents.outputs])

    def _store(self, index: int, node: Node, returned: Any, live: dict[Value, Any]) -> None:
        if not node.results:
            return
        results = [returned] if len(node.results) == 1 else list(returned)
        # `fn` may compute with things other than tensors, which leave nothing to check.
        if isinstance(results[0], Tensor) or not isinstance(node.results[0], (Value, list)):
            ops.proxy.check_results(self._handle, index, results)
        _bind(list(node.results), results, live)

    def _contents(self) -> _Contents:
        if self._cached is None:
            self._cached = _Contents(self._handle)
        return self._cached

    def __str__(self) -> str:
        return str(ops.proxy.text(self._handle))

    __repr__ = __str__


def _load(arg: Any, live: dict[Value, Any]) -> Any:
    if isinstance(arg, list):
        return [_load(item, live) for item in arg]
    return live[arg] if isinstance(arg, Value) else arg


def _bind(target: Any, result: Any, live: dict[Value, Any]) -> None:
    if isinstance(target, Value):
        live[target] = result
    elif isinstance(target, list):
        for item, part in zip(target, result, strict=True):
            _bind(item, part, live)
