"""Traces the graph that the adapter replays for an eager call, through the table of lowerings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.printers import PythonPrinter

import keyrail as kr
from keyrail.torch._assumptions import CONDITION_NAMES
from keyrail.torch._device.one_call import OneCall
from keyrail.torch._device.sharing import DEVICES, random_state, view_of
from keyrail.torch._device.tidying import tidier
from keyrail.torch._interpreter import Interpreter, check_graph, constants_of, is_random
from keyrail.torch._layouts import is_dense, is_symbolic
from keyrail.torch._program import needed_nodes
from keyrail.torch._size_one import assume_in_run

SCHEMA = "trace(str op, str form, Any[] args, Tensor[] tensors, Device device, int[]? varied) -> ()"
_FRACTION_BITS = 53
_LARGEST_INTEGER = 2**63 - 1


def trace(
    name: str,
    overload: str,
    args: list[Any],
    tensors: list[torch.Tensor],
    device: torch.device,
    varied: list[int] | None,
) -> None:
    """Hands the adapter a recipe. With none, it runs the call in PyTorch on the CPU."""
    namespace, _, packet = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    if _narrows_its_result(op, args):
        return
    if varied is not None:
        with suppress(Exception):  # Not all can take symbols. A true error comes again below.
            return _keep(OneCall(op, args, tensors, varied), tensors, DEVICES[device.index])
    try:
        call = OneCall(op, args, tensors, None)
        check_graph(call.module.graph)
    except (MemoryError, RecursionError):  # The same call may do better another time.
        raise
    except Exception:
        return  # If it is the arguments that are wrong, the CPU's kernel has the better message.
    _keep(call, tensors, DEVICES[device.index])


def _narrows_its_result(op: torch._ops.OpOverload, args: list[Any]) -> bool:
    """As `div_` of integers would. Eager refuses that, but PyTorch 2.11's fake tensors do not."""
    if torch.Tag.pointwise not in op.tags or not op._schema.is_mutable:
        return False
    ones = tree_map_only(torch.Tensor, lambda x: x.new_ones([1] * x.ndim, device="cpu"), args)
    named = {parameter.name: x for parameter, x in zip(op._schema.arguments, ones, strict=True)}
    try:
        op(**named)
    except Exception as error:
        return "can't be cast" in str(error)
    return False


def _keep(call: OneCall, tensors: Sequence[torch.Tensor], device: kr.Device) -> None:
    graph = call.module.graph
    wanted = [*call.results, *(source for _, source in call.writes)]
    # A call that gives nothing is made for its effects, as a check is.
    graph.output_node().args = (wanted or [x for x in graph.nodes if x.op == "call_function"],)
    graph.eliminate_dead_code()  # So that lowerings skip the results that nothing uses.
    nodes = needed_nodes(graph, graph.output_node().all_input_nodes)
    constants, draws = constants_of(call.module, device), is_random(graph)
    numbers = [call.numbers[i] for i in call.variables]
    dtypes = {x.dtype for x in (*tensors, *(node.meta["val"] for node in call.results))}

    def interpret(views: list[kr.Tensor], parts: list[list[int]], seed: list[int]) -> list[Any]:
        values = [part[0] if len(part) == 1 else part[0] * 2.0 ** part[1] for part in parts]
        given = dict(zip(call.inputs, [*views, *values], strict=True))
        state = random_state(seed[0], device) if draws else None
        if call.is_symbolic:
            _assume_guards(call, [n for x in views for n in x.shape if _is_varying(n)] + values)
            for i in call.scalars:
                _assume_in_range(numbers[i], parts[i], dtypes)
        interpreter = Interpreter(device, given | constants, state)
        interpreter.run(nodes)
        assume_in_run(nodes, interpreter)
        results = interpreter.finish(call.results, call.writes)
        return [_with_strides(x, n.meta["val"]) for x, n in zip(results, call.results, strict=True)]

    inputs = list(map(view_of, tensors)), list(map(_as_integers, numbers)), [2] * draws
    dynamic = {"views": call.is_symbolic and bool(tensors), "parts": bool(numbers), "seed": draws}
    with kr.autocast(enabled=False):
        traced = first = kr.make_graph(interpret, "symbolic", dynamic=dynamic)(*inputs)
        if tidy := tidier(first):
            traced = kr.make_graph(
                lambda views, parts, seed: first.interpret(tidy, views, parts, seed),
                "symbolic",
                dynamic=dynamic,
            )(*inputs)
    kr.ops.torch_adapter.keep_recipe(
        traced._handle, call.variables, draws, call.is_symbolic, call.counts, call.outs
    )


def _is_varying(size: int) -> bool:
    return isinstance(size, kr.SymInt) or size > 1


def _as_integers(number: int | float) -> list[int]:
    """As adapter/eager.cc passes it."""
    if isinstance(number, int):
        return [number]
    fraction, exponent = math.frexp(number)
    return [int(math.ldexp(fraction, _FRACTION_BITS)), exponent - _FRACTION_BITS]


def _assume_in_range(number: int | float, parts: list[int], dtypes: set[torch.dtype]) -> None:
    """PyTorch may refuse a number that a dtype cannot hold, but only a new trace asks it."""
    for dtype in dtypes - {torch.bool}:
        is_inexact = dtype.is_floating_point or dtype.is_complex
        limits = (torch.finfo if is_inexact else torch.iinfo)(dtype)
        if isinstance(number, int):
            if limits.min <= number <= limits.max < _LARGEST_INTEGER:
                kr.assume(parts[0] >= int(limits.min))
                kr.assume(parts[0] <= int(limits.max))
        elif abs(number) < 2.0 ** (exponent := math.frexp(limits.max)[1] - 1):
            kr.assume(parts[1] <= exponent - _FRACTION_BITS)


def _assume_guards(call: OneCall, values: list[Any]) -> None:
    """What PyTorch has assumed of the symbols becomes the guards of Keyrail's graph."""
    names = CONDITION_NAMES | dict(zip(map(str, call.symbols), values, strict=True))
    conditions = [PythonPrinter().doprint(guard.expr) for guard in call.shape_env.guards]
    for symbol, value in call.shape_env.replacements.items():
        if symbol in call.symbols:
            conditions.append(f"{symbol} == {PythonPrinter().doprint(value)}")
    for condition in conditions:
        if not eval(condition, names):
            raise ValueError(f"the call itself breaks {condition}")


def _with_strides(x: kr.Tensor, example: torch.Tensor) -> kr.Tensor:
    """Only those of axes of size 1 can differ, but PyTorch tells memory formats by them."""
    if any(map(is_symbolic, example.shape)) or not is_dense(example):
        return x
    strides = tuple(map(int, example.stride()))
    return (
        x if x.stride() == strides else kr.ops.as_strided(x, x.shape, strides, x.storage_offset())
    )
