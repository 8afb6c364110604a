"""Lowerings that users write, and the wrappers in which custom operators reach a graph."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._layouts import is_dense, laid_out_like
from keyrail.torch._table import (
    LOWERINGS,
    Call,
    Lowering,
    find_operator,
    lowers,
    name_of,
    on_change,
    with_defaults,
)
from keyrail.torch._tensors import DTYPES

_F = TypeVar("_F", bound=Callable[..., Any])
_HIGHER_ORDER = torch.ops.higher_order


def lowering(torch_op: Any) -> Callable[[_F], _F]:
    """Returns a decorator for a function that computes one of PyTorch's operators with Keyrail's.

        @keyrail.torch.lowering("acme::scale")
        def scale(x, factor):
            return kr.ops.acme.scale(x, factor)

    `torch_op` is an overload, a packet of overloads, the result of `torch.library.custom_op`, or a
    name such as "acme::scale" or "aten::add.Tensor", which need not be defined yet.

    The function gets the operator's arguments, with Keyrail's tensors and dtypes, and with defaults
    filled in. It may return `NotImplemented` to pass a call on to the earlier lowering, or to
    PyTorch if there is none. What was compiled before the registration does not change.
    """
    found = getattr(torch_op, "_opoverload", torch_op)
    if isinstance(found, str):
        if not re.fullmatch(r"\w+::\w+(\.\w+)?", found):
            raise ValueError(f"lowering: expected a name such as 'acme::scale', not {found!r}")
        found = find_operator(found) or found
        if isinstance(found, str) and found.startswith("aten::"):
            raise ValueError(f"lowering: PyTorch has no operator {found!r}")
    overloads = [] if isinstance(found, str) else _overloads_of(found)

    def register(function: _F) -> _F:
        if not callable(function):
            raise TypeError(f"lowering: expected a function, not {type(function).__name__}")
        cover = partial(_covering, function)
        if isinstance(found, str):
            LOWERINGS.late.append((found, cover))
        for op in overloads:
            LOWERINGS[op] = cover(LOWERINGS.get(op))
        for callback in on_change:
            callback()
        return function

    return register


def _overloads_of(found: Any) -> list[OpOverload]:
    if not isinstance(found, (OpOverload, OpOverloadPacket)):
        raise TypeError(
            "lowering: expected an operator of torch.ops, a custom operator or a name, "
            f"not {found!r}"
        )
    # Iterating over a packet gives only the overloads that have been used so far.
    every = (
        [found] if isinstance(found, OpOverload) else [getattr(found, x) for x in found.overloads()]
    )
    if overloads := list(filter(_reaches_backends, every)):
        return overloads
    raise ValueError(
        f"lowering: PyTorch replaces {found} by other operators before a backend sees it; "
        "lower those, or call a torch.library.custom_op in its place"
    )


def _reaches_backends(op: OpOverload) -> bool:
    if not torch._C._dispatch_has_kernel(op.name()):  # It belongs to TorchScript.
        return False
    return not op._can_decompose() and not (op.namespace == "aten" and op._schema.is_mutable)


def _covering(function: Callable[..., Any], earlier: Lowering | None) -> Lowering:
    def lower(call: Call, *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented
        if (known := _known_keywords(function, call.operator, kwargs)) is not None:
            parameters = call.operator._schema.arguments
            given = dict(zip((p.name for p in parameters), args, strict=False)) | known
            ours = {
                p.name: map_aggregate(given[p.name], partial(_translated, call, p.is_write))
                for p in parameters
                if p.name in given
            }
            keywords = {name: ours.pop(name) for name in known}
            result = function(*ours.values(), **keywords)
        if result is not NotImplemented:
            _check_results(call, result)
            return result
        if earlier is None:
            call.refuse("with these arguments, which its lowering declined")
        return earlier(call, *args, **kwargs)

    return lower


def _known_keywords(
    function: Callable[..., Any], op: OpOverload, kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """Those that the function takes. None if the call has set one that it does not."""
    try:
        known = inspect.signature(function).parameters
    except ValueError:  # An operator of Keyrail's may have no signature.
        return kwargs
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return kwargs
    for parameter in op._schema.arguments:
        if parameter.kwarg_only and parameter.name not in known:
            given, default = kwargs[parameter.name], parameter.default_value
            if type(given) is not type(default) or given != default:
                return None
    return {name: value for name, value in kwargs.items() if name in known}


def _translated(call: Call, is_written: bool, argument: Any) -> Any:
    if isinstance(argument, Tensor) and not (is_written or argument.readonly):
        return ops.broadcast_to(argument, argument.shape)  # Read-only, since others still need it.
    if isinstance(argument, torch.dtype):
        return DTYPES.get(argument, argument)
    return call.device if isinstance(argument, torch.device) else argument


def _check_results(call: Call, results: Any) -> None:
    """Also the sizes that vary, which the interpreter trusts its own lowerings to get right."""
    examples, count = call.node.meta.get("val"), len(call.operator._schema.returns)
    if call.node.target is not call.operator:  # A wrapper has more results than its operator.
        first = int(call.node.target is _HIGHER_ORDER.with_effects)
        examples = examples[first : first + count]
    ours, theirs = tree_leaves(results) if count else [], tree_leaves(examples) if count else []
    problem = f"the lowering of {name_of(call.operator)} gave"
    if len(ours) != len(theirs):
        raise TypeError(f"{problem} {len(ours)} results, but the operator has {len(theirs)}")
    may_skip = call.node.target is call.operator and count == len(ours) > 1
    for i, (x, example) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(example, torch.Tensor) or (x is None and may_skip and not call.uses(i)):
            continue
        if not isinstance(x, Tensor):
            raise TypeError(f"{problem} {type(x).__name__}, and not a tensor of Keyrail's")
        shape = [
            None if free_unbacked_symbols(size) else call.interpreter.evaluate(size)
            for size in example.shape
        ]
        pairs = zip(x.shape, shape, strict=False)
        if x.ndim != len(shape) or any(b is not None and a != b for a, b in pairs):
            raise ValueError(f"{problem} the shape {x.shape}, but PyTorch expects {tuple(shape)}")


def _lower_inner(call: Call, op: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The results as the wrappers give them, with one None if there are none."""
    args, kwargs = with_defaults(op, args, kwargs)
    results = LOWERINGS[op](call, *args, **kwargs)
    return tuple(results) if len(op._schema.returns) > 1 else (results,)


@lowers(_HIGHER_ORDER.with_effects)
def in_order(call: Call, token: Tensor, op: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """How PyTorch keeps a call with effects from being moved or removed."""
    return token, *_lower_inner(call, op, *args, **kwargs)


@lowers(_HIGHER_ORDER.auto_functionalized)
def on_copies(call: Call, op: OpOverload, /, **kwargs: Any) -> tuple[Any, ...]:
    """Runs an operator that writes. The new values of what it wrote follow its results."""
    written = [parameter.name for parameter in op._schema.arguments if parameter.is_write]
    copies = {x: map_aggregate(call.node.kwargs.get(x), partial(_copy, call)) for x in written}
    return *_lower_inner(call, op, **kwargs | copies), *copies.values()


@lowers(_HIGHER_ORDER.auto_functionalized_v2)
def on_copied_bases(call: Call, op: OpOverload, /, **kwargs: Any) -> tuple[Any, ...]:
    """Likewise, but each argument that is written is described as a view of some base."""
    bases = [_copy(call, node) for node in call.node.kwargs["_all_bases"]]

    def view(prefix: str) -> Any:
        if f"{prefix}_length" in kwargs:
            count = kwargs[f"{prefix}_length"]
            return None if count is None else [view(f"{prefix}_{i}") for i in range(count)]
        if f"{prefix}_base_index" not in kwargs:
            call.refuse("with out=")
        if (index := kwargs[f"{prefix}_base_index"]) is None:
            return None
        if f"{prefix}_size" in kwargs:
            layout = (kwargs[f"{prefix}_{x}"] for x in ("size", "stride", "storage_offset"))
            return ops.as_strided(bases[index], *layout)
        if f"{prefix}_slice_dim" in kwargs:
            axis, start, end = (kwargs[f"{prefix}_slice_{x}"] for x in ("dim", "start", "end"))
            return ops.slice(bases[index], [*[slice(None)] * axis, slice(start, end)])
        return bases[index]

    named = {
        parameter.name: view(f"_{parameter.name}") if parameter.is_write else kwargs[parameter.name]
        for parameter in op._schema.arguments
        if parameter.is_write or parameter.name in kwargs
    }
    return *_lower_inner(call, op, **named), *bases


def _copy(call: Call, node: Node | None) -> Tensor | None:
    """In a storage of its own, where it lies just as PyTorch's example does."""
    if node is None:
        return None
    x, example, evaluate = (
        call.interpreter.values[node],
        node.meta["val"],
        call.interpreter.evaluate,
    )
    if is_dense(example):
        return laid_out_like(x, example, copy=True)
    offset, strides = evaluate(example.storage_offset()), list(map(evaluate, example.stride()))
    last = sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    memory = ops.zeros([offset + kr.sym_max(last + 1, 0)], x.dtype, device=x.device)
    return ops.as_strided(memory, x.shape, strides, offset).copy_(x)
