"""A graph's nodes, values and expressions, as Python objects."""

from __future__ import annotations

from typing import Any, NoReturn, Self, TypeAlias

from keyrail import _core
from keyrail._core import Device, DType, Operator, Tensor
from keyrail._runtime.ops import ops

Size: TypeAlias = "int | Expression"

_WEIGHT = 1  # KR_VALUE_WEIGHT


class _Immutable:
    """These only describe a graph, so a change to one could not change what the graph does."""

    __slots__ = ()

    def _set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(_refusal(f"the {name} of a graph's {type(self).__name__}"))
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(_refusal(f"the {name} of a graph's {type(self).__name__}"))

    def __copy__(self) -> Self:
        return self

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._set(**state[1])


class _FixedList(list[Any]):
    """A list among a node's arguments or results."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_refusal("a list in a graph's node"))

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _fixed(value: Any) -> Any:
    return _FixedList(map(_fixed, value)) if type(value) is list else value


def _refusal(what: str) -> str:
    return f"cannot change {what}; to rewrite a graph, trace graph.interpret"


class Expression(_Immutable):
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
    _decoder: Decoder
    _number: int
    _operands: list[Any]

    def __init__(self, decoder: Decoder, number: int):
        op, operands, name, source = ops.proxy.expression(decoder.handle, number)
        producer = decoder.node if op == "variable" else None
        self._set(op=op, name=name, source=source, producer=producer)
        self._set(_decoder=decoder, _number=number, _operands=operands)

    @property
    def operands(self) -> tuple[Any, ...]:
        """Two numbers or expressions; none for a variable."""
        return self._decoder.decode_all(self._operands)

    def __repr__(self) -> str:
        return self.name


class Value(_Immutable):
    """A tensor in a graph, with the metadata that it had when it was traced."""

    __slots__ = ("_offset", "_strides", "device", "dtype", "is_weight", "name", "producer", "shape")

    name: str
    dtype: DType
    device: Device
    shape: tuple[Size, ...]
    producer: Node | None  # None for an input or a constant.
    is_weight: bool  # A constant, an input that `weights=` named, or a view of either.
    _strides: tuple[Size, ...]
    _offset: Size

    def __init__(self, decoder: Decoder, number: int):
        name, dtype, device, shape, strides, offset, flags = ops.proxy.value(decoder.handle, number)
        self._set(name=name, dtype=dtype, device=device, shape=decoder.decode_all(shape))
        self._set(_strides=decoder.decode_all(strides), _offset=decoder.decode(offset))
        self._set(producer=decoder.node, is_weight=bool(flags & _WEIGHT))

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


class Node(_Immutable):
    """One call of an operator.

    `args` are in schema order, with defaults filled, a `Value` for each tensor and an `Expression`
    for each symbolic number. `results` has one item for each result of the schema: a `Value`, a
    list of them, an `Expression`, or what the program read.
    """

    __slots__ = ("_last_uses", "_text", "args", "op", "results")

    op: Operator
    args: tuple[Any, ...]
    results: tuple[Any, ...]
    _last_uses: list[Value]
    _text: str

    def __init__(self, decoder: Decoder, index: int):
        op, args, results, last_uses, text = ops.proxy.node(decoder.handle, index)
        self._set(op=op, args=decoder.decode_all(args), _text=text)
        decoder.node = self
        self._set(results=decoder.decode_all(results))
        decoder.node = None
        self._set(_last_uses=[decoder.value(number) for number in last_uses])

    def __repr__(self) -> str:
        return self._text


class Part(_Immutable):
    """Nodes that a device has compiled, and runs as one. The device chose the `name`."""

    __slots__ = ("device", "name", "nodes")

    name: str
    device: Device
    nodes: tuple[Node, ...]

    def __init__(self, name: str, device: Device, nodes: tuple[Node, ...]):
        self._set(name=name, device=device, nodes=nodes)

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
            return _fixed(payload)
        if kind == "value":
            return self.value(payload)
        if kind == "expression":
            if payload not in self._expressions:
                self._expressions[payload] = Expression(self, payload)
            return self._expressions[payload]
        items = self.decode_all(payload)
        return _FixedList(items) if kind == "list" else slice(*items)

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
