"""Runs a functional graph of ATen operators on Keyrail's tensors, so that it can be traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

import keyrail as kr
from keyrail.torch._fallback import can_fall_back, fall_back
from keyrail.torch._float8 import computes_in_float8
from keyrail.torch._host_floats import before_widening, moved, place_of_operands, stays_on_host
from keyrail.torch._layouts import aten, is_symbolic, laid_out_like
from keyrail.torch._lowerings.common import convert
from keyrail.torch._table import (
    LOWERINGS,
    Call,
    UnsupportedError,
    has_lowering,
    name_of,
    operator_of,
    with_defaults,
)
from keyrail.torch._tensors import CPU, DTYPES, dtype_of, home_of, snapshot

_SYMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *items: reduce(kr.sym_max, items),
    "Min": lambda *items: reduce(kr.sym_min, items),
    "ToFloat": lambda number: number * 1.0,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
    "PowByNatural": operator.pow,
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
}


def check_graph(graph: torch.fx.Graph) -> None:
    """Raises `UnsupportedError` for a tensor that Keyrail cannot hold."""
    for node in graph.nodes:
        if (kind := foreign_kind(node)) is not None:
            raise UnsupportedError(f"Keyrail has no {kind}, which {node} has")
    check_devices(graph, "cpu")


def check_devices(graph: torch.fx.Graph, *allowed: str) -> None:
    for node in graph.nodes:
        for example in tensors_of(node):
            if example.device.type not in allowed:
                raise UnsupportedError(
                    f"{node} is on PyTorch's device {example.device}; keep the model and its "
                    "inputs on the CPU, and pass the name of Keyrail's device as 'device'"
                )


def foreign_kind(node: Node) -> torch.dtype | torch.layout | None:
    """A dtype or a layout among its results that Keyrail lacks."""
    for example in tensors_of(node):
        if example.dtype not in DTYPES:
            return example.dtype
        if example.layout != torch.strided:
            return example.layout
    return None


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def home_of_node(node: Node) -> kr.Device | None:
    """Where its results live, unless they are PyTorch's CPU tensors."""
    return next(filter(None, map(home_of, tensors_of(node))), None)


def places_of_draws(graph: torch.fx.Graph) -> list[kr.Device | None]:
    """The devices whose generators it needs. None stands for PyTorch's CPU."""
    return list(dict.fromkeys(home_of_node(node) for node in graph.nodes if _draws(node)))


def is_random(graph: torch.fx.Graph) -> bool:
    return any(map(_draws, graph.nodes))


def _draws(node: Node) -> bool:
    op = operator_of(node)
    if isinstance(op, torch._ops.HigherOrderOperator):
        parts = (_attribute(x) for x in node.all_input_nodes if x.op == "get_attr")
        return any(isinstance(x, torch.fx.GraphModule) and is_random(x.graph) for x in parts)
    # Attention has the tag for the sake of a dropout, which these forms of it refuse.
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and not (op.namespace == "aten" and "attention" in name_of(op))


def varying(example: Any) -> bool | list[int]:
    """What `make_graph` takes under `dynamic=` for an input like this."""
    if isinstance(example, torch.Tensor):
        return [axis for axis, size in enumerate(example.shape) if is_symbolic(size)]
    return is_symbolic(example)


class Interpreter:
    """One run. It starts with the values of the inputs and constants, and a generator's state.

    `device` stands for PyTorch's CPU. A tensor that lives on a device is computed there, and then
    `seed` has a state for each of `places_of_draws`.

    If it `falls_back`, PyTorch runs each call that has no lowering, or that its lowering refuses.
    """

    def __init__(
        self,
        device: kr.Device,
        given: dict[Node, Any],
        seed: kr.Tensor | dict[kr.Device | None, kr.Tensor] | None,
        *,
        falls_back: bool = True,
    ):
        self.device = device
        self.values = dict(given)
        self.draws = 0
        self._seeds: dict[kr.Device | None, kr.Tensor]
        self._seeds = {None: seed} if isinstance(seed, kr.Tensor) else seed or {}
        self._home: kr.Device | None = None  # That of the node which is being lowered.
        self._falls_back = falls_back
        self._symbols: dict[Any, Any] = {}
        self._owned = [x for x in given.values() if isinstance(x, kr.Tensor)]
        for node, value in given.items():
            self.bind_symbols(node.meta.get("val"), value)

    @property
    def place(self) -> kr.Device:
        """Where the node that is being lowered runs."""
        return self._home or self.device

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op != "call_function":
                continue
            try:
                self._home = home_of_node(node)
                result = _conform(self._lower(Call(node, self)), node.meta.get("val"), self._home)
                is_kept = self.device == CPU or stays_on_host(node)
                self.values[node] = result if is_kept else moved(result, self.device)
            except Exception as error:
                error.add_note(f"while lowering {node.format_node()}")
                raise
            if node.meta.get("unbacked_bindings"):
                self.bind_symbols(node.meta["val"], self.values[node])

    def _lower(self, call: Call) -> Any:
        node = call.node
        try:
            if not has_lowering(node):
                call.refuse("at all")
            if computes_in_float8(node):
                call.refuse("on float8")
            arguments = with_defaults(node.target, node.args, node.kwargs)
            place = self._home or place_of_operands(node, self.values, self.device)
            args, kwargs = map_arg(arguments, partial(self._operand, node, place))
            return LOWERINGS[node.target](call, *args, **kwargs)
        except UnsupportedError:
            if not (self._falls_back and can_fall_back(node)):
                raise
        return fall_back(call)

    def operands_of(self, node: Node) -> Any:
        """The positional arguments of an earlier node, for a lowering that looks through it."""
        return map_arg(node.args, partial(self._operand, node, self.place))

    def _operand(self, user: Node, place: kr.Device, node: Node) -> Any:
        """PyTorch lets a CPU scalar or index join tensors on a device. Lowerings see one device."""
        value = self.values[before_widening(user, node)]
        if not isinstance(value, kr.Tensor) or home_of_node(node) == self._home:
            return moved(value, place)
        if not tensors_of(user) and user.target is not aten._local_scalar_dense.default:
            return value  # A size or an assertion needs no transfer.
        if value.dtype == kr.float64 and value.is_cpu and _computes_in_single(user):
            value = value.to(kr.float32)  # The device may have no float64.
        return value.to(self.place)

    def finish(self, outputs: Sequence[Node], writes: Sequence[tuple[Node, Node]]) -> list[Any]:
        """Gives the outputs in memory of their own, and then makes each write (input, source)."""
        results = [self._own(node) for node in outputs]
        targets = [self.values[target] for target, _ in writes]
        sources = [self.values[source] for _, source in writes]
        # A lowering may give a view where PyTorch copies, and an earlier write would show in it.
        sources = [x.copy() if _shares(x, targets) else x for x in sources]
        for target, source in zip(targets, sources, strict=True):
            target.copy_(convert(source, target.dtype))
        return results

    def random_state(self) -> kr.Tensor:
        """A state that no other draw has."""
        self.draws += 1
        return self._seeds[self._home] + self.draws

    def draws_for(self, node: Node) -> bool:
        return self._home in self._seeds and _draws(node)

    def evaluate(self, number: Any) -> Any:
        """The value in this run of a size, a stride or an offset of one of PyTorch's examples."""
        return self._value_of(number.node.expr) if isinstance(number, torch.SymInt) else number

    def relate(self, theirs: torch.SymInt, ours: Any) -> None:
        """Assumes that a size which PyTorch derives from others, such as `2 * n`, is just that."""
        expression = theirs.node.expr
        hidden = expression.free_symbols - self._symbols.keys()
        if len(hidden) == 1 and (line := expression.as_poly(*hidden)) and line.degree() == 1:
            # No input has the size `n` itself.
            factor, rest = map(self._value_of, line.all_coeffs())
            self._symbols[hidden.pop()] = (ours - rest) // factor
        if expression.args and not hidden:
            function = _SYMPY_FUNCTIONS[type(expression).__name__]
            kr.assume(function(*map(self._value_of, expression.args)) == ours)

    def _value_of(self, expression: Any) -> Any:
        if expression.is_number:
            return int(expression) if expression.is_integer else float(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        function = _SYMPY_FUNCTIONS.get(type(expression).__name__)
        if function is None:
            raise UnsupportedError(f"Keyrail cannot work out the size or stride {expression}")
        return function(*map(self._value_of, expression.args))

    def bind_symbols(self, example: Any, value: Any) -> None:
        """Each size is a variable of its own to Keyrail, so it is told which ones are equal."""
        if value is None:  # A result that nothing uses.
            return
        if isinstance(example, torch.Tensor):
            example, value = tuple(example.shape), value.shape
        if isinstance(example, (tuple, list)):
            for pair in zip(example, value, strict=True):
                self.bind_symbols(*pair)
        elif is_symbolic(example):
            kr.assume(self._symbols.setdefault(example.node.expr, value) == value)

    def _own(self, node: Node) -> Any:
        value, example = self.values[node], node.meta.get("val")
        value = moved(value, home_of_node(node) or self.device)
        if not isinstance(example, torch.Tensor):
            return value
        result = laid_out_like(value, example)
        if result.readonly or _shares(result, self._owned):
            result = laid_out_like(value, example, copy=True)
        self._owned.append(result)
        return result


def constants_of(module: torch.fx.GraphModule, device: kr.Device) -> dict[Node, Any]:
    """Tensors, and things that only PyTorch uses, such as the branches of a `cond`."""
    found = {x: attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
    return {
        node: snapshot(x, home_of(x) or device) if isinstance(x, torch.Tensor) else x
        for node, x in found.items()
    }


def _attribute(node: Node) -> Any:
    return attrgetter(node.target)(node.graph.owning_module)


def writes_of(graph: torch.fx.Graph) -> list[tuple[Node, Node]]:
    return [
        node.args[:2] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
    ]


def _shares(x: kr.Tensor, others: list[kr.Tensor]) -> bool:
    return any(kr.shares_storage(x, other) for other in others)


def _computes_in_single(node: Node) -> bool:
    """Whether it has floats on a device, and none of them is wider than float32."""
    examples = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    dtypes = {x.dtype for x in examples if home_of(x) and (x.is_floating_point() or x.is_complex())}
    return bool(dtypes) and dtypes.isdisjoint([torch.float64, torch.complex128])


def _conform(result: Any, example: Any, home: kr.Device | None) -> Any:
    """Gives it the dtype and the place that it has in PyTorch, and checks the shape."""
    if isinstance(example, (tuple, list)) and result is not None:
        return [_conform(*pair, home) for pair in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor) or result is None:
        return result
    if example.ndim == 0 and result.ndim > 0:  # Operators along an axis take 0-d as a vector.
        result = result.reshape(())
    if result.ndim != example.ndim or any(
        type(ours) is int and type(theirs) is int and ours != theirs
        for ours, theirs in zip(result.shape, example.shape, strict=True)
    ):
        raise RuntimeError(f"Keyrail gives shape {result.shape}, but PyTorch {example.shape}")
    result = convert(result, dtype_of(example))
    return result if home is None else result.to(home_of(example) or CPU)
