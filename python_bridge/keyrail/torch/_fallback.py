"""Has PyTorch run, on the CPU, a call that Keyrail has no lowering for.

The call becomes one node of Keyrail's graph. That node holds a Python object, so no pass merges,
folds or drops it, and no device's compiler is offered it. A custom operator that has a kernel for
tensors on Keyrail's devices gets those where they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

import keyrail as kr
from keyrail import _core
from keyrail.torch._device.sharing import wrap
from keyrail.torch._host_floats import moved
from keyrail.torch._layouts import STORAGE_READERS, aten, order_of
from keyrail.torch._table import Call, UnsupportedError, has_lowering, name_of, operator_of
from keyrail.torch._tensors import DTYPES, home_of, inverse, snapshot, span_of, to_torch

# They reach past their operand's elements, and only those would be passed.
_NEED_THE_STORAGE = (*STORAGE_READERS, aten.as_strided_scatter.default, aten.resize.default)
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_SYMBOLS = (kr.SymInt, kr.SymFloat, kr.SymBool)
_UNKNOWN = -1
_LARGEST_SIZE = 2**48

# Makes an argument of PyTorch's from the node's tensors and numbers.
_Loader = Callable[[list[kr.Tensor], list[Any]], Any]


def can_fall_back(node: Node) -> bool:
    changes_layout = torch.Tag.inplace_view in getattr(node.target, "tags", ())
    return node.target not in _NEED_THE_STORAGE and not changes_layout


def announce(device: kr.Device, name: str) -> None:
    """Counts a fallback, or raises if those are switched off."""
    try:
        _core.announce_fallback(device, name)
    except kr.DeviceError:
        raise kr.DeviceError(
            f"Keyrail has no lowering for this call of {name}, and may not leave it to PyTorch "
            "(falling back is switched off)"
        ) from None


def fall_back(call: Call) -> Any:
    """Like a lowering, but it finds its arguments itself."""
    node, run = call.node, call.interpreter
    _add_kernels(call.device.type)
    foreign = _ForeignCall(call)
    sizes = [size for x in foreign.examples for size in _sizes_of(x, run.evaluate)]
    op = _FALLBACK_OF_UNKNOWN_SIZE if any(n is _UNKNOWN for n in sizes) else _FALLBACK
    tensors, numbers = foreign.take_operands()
    name, held = name_of(operator_of(node)), kr.library.hold(foreign)
    results = iter(op(name, held, tensors, numbers, sizes, call.device))

    def take(example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return kr.ops.item(next(results))
        return next(results) if _is_computed(example) else example

    value = _map_results(take, foreign.wanted)
    run.bind_symbols(foreign.wanted, value)
    for written in _written_by(node):
        run.values[written].copy_(next(results))
    return value


class _ForeignCall:
    """One call of PyTorch's, with slots for the tensors and numbers that differ between runs."""

    def __init__(self, call: Call):
        node = call.node
        self._tensors: list[kr.Tensor] = []
        self._numbers: list[Any] = []
        self._target = node.target
        self.stays = _has_kernel_for_devices(node)
        self._leaves, self._spec = tree_flatten((tuple(node.args), dict(node.kwargs)))
        if not self.stays:
            self._leaves = list(map(_for_cpu, self._leaves))
        self._written = _written_by(node)
        self._loaders = {
            x: self._loader(call, moved(call.interpreter.values[x], call.device), x.meta.get("val"))
            for x in node.all_input_nodes
        }
        seed = call.interpreter.random_state() if call.interpreter.draws_for(node) else None
        self._seed = None if seed is None else self._loader(call, seed, None)
        self.wanted = _wanted(node)
        self.examples = [x for x in tree_leaves(self.wanted) if _is_computed(x)]
        self.examples += [x.meta["val"] for x in self._written]

    def take_operands(self) -> tuple[list[kr.Tensor], list[Any]]:
        """Once only, since a graph must not hold the tensors of its trace."""
        operands = self._tensors, self._numbers
        del self._tensors, self._numbers
        return operands

    def __call__(self, tensors: list[kr.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
        values = {node: load(tensors, numbers) for node, load in self._loaders.items()}
        values |= {node: values[node].clone() for node in self._written}
        leaves = [values[x] if isinstance(x, Node) else x for x in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._spec)
        state = None if self._seed is None else self._seed(tensors, numbers)
        with torch.no_grad(), torch._C._DisableAutocast(), _drawing_from(state):
            result = self._target(*args, **kwargs)
        results = [*_computed_parts(self.wanted, result), *map(values.get, self._written)]
        return [
            _finished(
                torch.as_tensor(x, dtype=_dtype_of(example), device=getattr(x, "device", "cpu"))
            )
            for x, example in zip(results, self.examples, strict=True)
        ]

    def _loader(self, call: Call, value: Any, example: Any) -> _Loader:
        if isinstance(value, _SYMBOLS):
            self._numbers.append(value)
            slot = len(self._numbers) - 1
            return lambda _, numbers: numbers[slot]
        if not isinstance(value, kr.Tensor):
            constant = _for_cpu(value)
            return lambda *_: constant
        self._tensors.append(value)
        slot = len(self._tensors) - 1
        if not isinstance(example, torch.Tensor):
            return lambda tensors, _: tensors[slot].tolist()
        share = _on_device if self.stays and not example.is_cpu else _on_host
        try:
            layout = [
                *map(call.interpreter.evaluate, (example.storage_offset(), *example.stride()))
            ]
        except UnsupportedError:
            order = order_of(example)
            return lambda tensors, _: _packed(share(tensors[slot]), order)
        first = len(self._numbers)
        self._numbers += layout
        place = slice(first, first + len(layout))
        return lambda tensors, numbers: _laid_out(share(tensors[slot]), *numbers[place])


def _has_kernel_for_devices(node: Node) -> bool:
    """Whether it has tensors on a device, and its author has registered a kernel for those."""
    op = operator_of(node)
    if not isinstance(op, torch._ops.OpOverload) or op.namespace == "aten" or has_lowering(node):
        return False
    examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    is_on_device = any(isinstance(x, torch.Tensor) and home_of(x) for x in examples)
    return is_on_device and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.PrivateUse1)


def _wanted(node: Node) -> Any:
    """The node's example, with None for unused results, whose shapes PyTorch often has wrong."""
    example = node.meta.get("val")
    if not isinstance(example, (tuple, list)) or any(x.target is not getitem for x in node.users):
        return example
    used = {user.args[1] for user in node.users}
    return [x if i in used else None for i, x in enumerate(example)]


def _written_by(node: Node) -> list[Node]:
    parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    named = dict(zip((p.name for p in parameters), node.args, strict=False)) | dict(node.kwargs)
    written = tree_leaves([named.get(p.name) for p in parameters if p.is_write])
    return list(dict.fromkeys(x for x in written if isinstance(x, Node)))


def _is_computed(example: Any) -> bool:
    """A number that differs between runs is passed as a 0-d tensor."""
    return isinstance(example, (torch.Tensor, *_NUMBERS))


def _dtype_of(example: Any) -> torch.dtype:
    return example.dtype if isinstance(example, torch.Tensor) else _NUMBERS[type(example)]


def _map_results(function: Callable[[Any], Any], example: Any) -> Any:
    if isinstance(example, (tuple, list)):
        return [_map_results(function, x) for x in example]
    return function(example)


def _computed_parts(example: Any, result: Any) -> Iterator[Any]:
    if isinstance(example, (tuple, list)):
        for pair in zip(example, result, strict=True):
            yield from _computed_parts(*pair)
    elif _is_computed(example):
        yield result


def _sizes_of(example: Any, evaluate: Callable[[Any], Any]) -> Iterator[Any]:
    for size in getattr(example, "shape", ()):
        try:
            yield evaluate(size)
        except UnsupportedError:
            yield _UNKNOWN


def _for_cpu(constant: Any) -> Any:
    """An argument, or a branch of `cond`, with the CPU for each device that it names."""
    if isinstance(constant, torch.device):
        return torch.device("cpu")
    if not isinstance(constant, torch.fx.GraphModule):
        return constant
    graph = copy.deepcopy(constant.graph)
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _for_cpu)
    parts = {x.target: getattr(constant, x.target) for x in graph.find_nodes(op="get_attr")}
    parts = tree_map_only(torch.Tensor, torch.Tensor.cpu, tree_map(_for_cpu, parts))
    return torch.fx.GraphModule(parts, graph)


def _on_host(x: kr.Tensor) -> torch.Tensor:
    """PyTorch has no negative strides."""
    return to_torch(kr.ops.copy(x) if min(x.stride(), default=0) < 0 else x)


def _on_device(x: kr.Tensor) -> torch.Tensor:
    return wrap(kr.ops.copy(x) if x.readonly or min(x.stride(), default=0) < 0 else x)


def _packed(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return x.permute(order).contiguous().permute(inverse(order))


def _laid_out(x: torch.Tensor, offset: int, *strides: int) -> torch.Tensor:
    """Just as PyTorch traced it, which a custom kernel may rely on."""
    steps = zip(x.shape, x.stride(), strides, strict=True)
    if not x.numel() or (offset == 0 and all(n == 1 or a == b for n, a, b in steps)):
        return x.as_strided(x.shape, strides)
    span = span_of(torch.empty_strided(x.shape, strides, device="meta"))
    result = x.new_empty(offset + span).as_strided(x.shape, strides, offset)
    once = tuple(slice(None if stride else 1) for stride in strides)
    result[once].copy_(x[once])
    return result


def _finished(result: torch.Tensor) -> torch.Tensor:
    """A collective returns before its result is there."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.ops._c10d_functional.wait_tensor(result)
    return result


@contextmanager
def _drawing_from(state: list[int] | None) -> Iterator[None]:
    """So that the graph's seed decides these numbers, as it does those of the lowerings."""
    if state is None:
        yield
        return
    earlier = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash(tuple(state)))
    try:
        yield
    finally:
        torch.default_generator.set_state(earlier)


def _shapes(name: str, held: Any, _: Any, __: Any, sizes: list[Any], device: kr.Device) -> Any:
    def size(given: Any) -> Any:
        is_unknown = type(given) is int and given == _UNKNOWN
        return kr.library.unknown_size(max=_LARGEST_SIZE) if is_unknown else given

    remaining = iter(sizes)
    return [
        kr.empty(
            [size(next(remaining)) for _ in getattr(example, "shape", ())],
            dtype=DTYPES[_dtype_of(example)],
            device=device,
        )
        for example in _core.held(held).examples
    ]


def _run(name: str, held: Any, tensors: Any, numbers: Any, sizes: Any, device: kr.Device) -> Any:
    foreign = _core.held(held)
    if not foreign.stays:
        announce(device, name)
    results, remaining = foreign(tensors, numbers), iter(sizes)
    for x, example in zip(results, foreign.examples, strict=True):
        shape = tuple(next(remaining) for _ in getattr(example, "shape", ()))
        pairs = zip(x.shape, shape, strict=False)
        if x.ndim != len(shape) or any(b not in (a, _UNKNOWN) for a, b in pairs):
            raise ValueError(f"{name} gave the shape {tuple(x.shape)}, but its fake gave {shape}")
    # Copies, since PyTorch may give an argument back, or a tensor that it keeps.
    return [snapshot(x, device) for x in results]


def _define(name: str, *tags: str) -> kr.Operator:
    op = kr.library.define(
        f"torch::{name}(str name, Object call, Tensor[] tensors, Any[] numbers, SymInt[] sizes, "
        "Device device) -> Tensor[]",
        tags=("factory", "device_argument", "cross_device", "checks_data", *tags),
        doc="A call that PyTorch runs on the CPU, since Keyrail has no lowering for it.",
    )
    kr.library.impl(op, "shape", _shapes)
    return op


@cache
def _add_kernels(device_type: str) -> None:
    """One composite would serve all devices, but modes also run composites to see what they do."""
    for op in _FALLBACK, _FALLBACK_OF_UNKNOWN_SIZE:
        kr.library.impl(op, device_type, _run)


_FALLBACK = _define("fallback")
_FALLBACK_OF_UNKNOWN_SIZE = _define("fallback_of_unknown_size", "dynamic_shape")
