"""A graph's nodes, values and expressions, as Python objects."""

from __future__ import annotations

from typing import Any, TypeAlias

from keyrail import _core
from keyrail._core import Device, DType, Operator, Tensor
from keyrail._ops import ops

Size: TypeAlias = "int | Expression"


class Expression:
    """A number that differs from call to call: a variable, or arithmetic on variables.

    `str` gives Python source in terms of the variables' names, such as `s0 + 1`, and `source` the
    same in terms of the arguments: `x.shape[0] + 1`. `op` is "variable", or a sign such as "+" or
    "min". In one graph, equal expressions are one object.
    """

    __slots__ = ("_decoder", "_number", "_operands", "name", "op", "producer", "source")

    name: str
    source: str
    op: str
    producer: Node | None  # For a variable that depends on data, the node that gives it.

    def __init__(self, decoder: Decoder, number: int):
        self.op, self._operands, self.name, self.source = ops.proxy.expression(
            decoder.handle, number
        )
        self.producer = decoder.node if self.op == "variable" else None
        self._decoder = decoder
        self._number = number

    @property
    def operands(self) -> tuple[Any, ...]:
        """Two numbers or expressions; none for a variable."""
        return self._decoder.decode_all(self._operands)

    def __repr__(self) -> str:
        return self.name


class Value:
    """A tensor in a graph, with the metadata that it had when it was traced."""

    __slots__ = ("_offset", "_strides", "device", "dtype", "name", "producer", "shape")

    name: str
    dtype: DType
    device: Device
    shape: tuple[Size, ...]
    producer: Node | None  # None for an input or a constant.

    def __init__(self, decoder: Decoder, number: int):
        fields = ops.proxy.value(decoder.handle, number)
        self.name, self.dtype, self.device, shape, strides, offset = fields
        self.shape = decoder.decode_all(shape)
        self._strides: tuple[Size, ...] = decoder.decode_all(strides)
        self._offset: Size = decoder.decode(offset)
        self.producer = decoder.node

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def stride(self) -> tuple[Size, ...]:
        """Returns the strides, in elements."""
        return self._strides

    def storage_offset(self) -> Size:
        """Returns the offset from the start of the storage, in elements."""
        return self._offset

    def __repr__(self) -> str:
        return self.name


class Node:
    """One call of an operator.

    `args` are in schema order, with defaults filled, a `Value` for each tensor and an `Expression`
    for each symbolic number. `results` has one item for each result of the schema: a `Value`, a
    list of them, an `Expression`, or what the program read.
    """

    __slots__ = ("_last_uses", "_text", "args", "op", "results")

    op: Operator
    args: tuple[Any, ...]
    results: tuple[Any, ...]

    def __init__(self, decoder: Decoder, index: int):
        self.op, args, results, last_uses, text = ops.proxy.node(decoder.handle, index)
        self.args = decoder.decode_all(args)
        decoder.node = self
        self.results = decoder.decode_all(results)
        decoder.node = None
        self._last_uses = [decoder.value(number) for number in last_uses]
        self._text: str = text

    def __repr__(self) -> str:
        return self._text


class Part:
    """Nodes that a device has compiled, and runs as one. The device chose the `name`."""

    __slots__ = ("device", "name", "nodes")

    def __init__(self, name: str, device: _core.Device, nodes: tuple[Node, ...]):
        self.name = name
        self.device = device
        self.nodes = nodes

    def __repr__(self) -> str:
        return f"{self.name} on {self.device}: {', '.join(node.op.name for node in self.nodes)}"


class Decoder:
    """Turns the terms that the proxy plugin describes into objects, each of them once."""

    def __init__(self, handle: _core.Object):
        self.handle = handle
        self.node: Node | None = None  # The one whose results are being decoded.
        self._values: dict[int, Value] = {}
        self._expressions: dict[int, Expression] = {}

    def value(self, number: int) -> Value:
        if number not in self._values:
            self._values[number] = Value(self, number)
        return self._values[number]

    def decode(self, term: list[Any]) -> Any:
        kind, payload = term
        if kind == "plain":
            return payload
        if kind == "value":
            return self.value(payload)
        if kind == "expression":
            if payload not in self._expressions:
                self._expressions[payload] = Expression(self, payload)
            return self._expressions[payload]
        items = self.decode_all(payload)
        return list(items) if kind == "list" else slice(*items)

    def decode_all(self, terms: list[Any]) -> tuple[Any, ...]:
        return tuple(map(self.decode, terms))


class Contents:
    """All of a graph, which only inspection needs."""

    def __init__(self, handle: _core.Object):
        num_nodes, inputs, constants, outputs = ops.proxy.outline(handle)
        decoder = Decoder(handle)
        self.inputs = decoder.decode_all(inputs)
        self.constants: dict[Value, Tensor] = {decoder.value(n): x for n, x in constants}
        self.nodes = tuple(Node(decoder, index) for index in range(num_nodes))
        self.outputs = decoder.decode_all(outputs)
