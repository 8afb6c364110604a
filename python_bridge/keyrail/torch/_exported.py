"""From a program of `torch.export` to a graph that needs no PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree

import keyrail as kr
from keyrail._tensors import trees
from keyrail.torch._assumptions import assume_conditions, assume_ranges, sizes_from_two
from keyrail.torch._decompositions import export_decompositions
from keyrail.torch._interpreter import (
    Interpreter,
    check_devices,
    check_graph,
    constants_of,
    is_random,
    varying,
)
from keyrail.torch._options import Tracer, choose_device
from keyrail.torch._own_tracing import own_tracing
from keyrail.torch._shared_state import State, decompose_with_state, written_state
from keyrail.torch._size_one import assume_in_run, sizes_taken_as_larger
from keyrail.torch._table import UnsupportedError, check_operators
from keyrail.torch._tensors import dtype_of, new_token, place_of, snapshot
from keyrail.typing import DeviceLike


def from_exported(
    program: torch.export.ExportedProgram,
    device: DeviceLike | None = None,
    *,
    decompose: bool = False,
    keep: Iterable[kr.Operator] = (),
) -> kr.Graph:
    """Returns a graph that computes what the program does, with its own copy of the weights.

    It is called like the model, but with row-major tensors of Keyrail's on `device`. What was
    exported as a keyword argument has to be one. A class among the arguments or results, such as a
    dataclass, becomes a dict. Axes that were exported as dynamic stay so. `decompose` and `keep`
    are as for `make_graph`. An operator that has no lowering is an `UnsupportedError`.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"from_exported: expected what torch.export.export gives, not {type(program).__name__}"
        )
    place, tracer = choose_device(device), Tracer(decompose, keep)
    check_devices(program.graph, "cpu")
    table = export_decompositions()
    # The next step loses these sizes, and the conditions of a program that was loaded.
    conditions, larger = program._guards_code, sizes_taken_as_larger(program.graph_module)
    larger += sizes_from_two(program)
    with own_tracing():
        program, state = decompose_with_state(program, lambda p: p.run_decompositions(dict(table)))
    conditions = dict.fromkeys([*conditions, *program._guards_code])
    check_operators(program.graph)
    check_graph(program.graph)
    inputs, captured = _split_inputs(program, state, place)
    outputs, writes = _split_outputs(program)
    seed = None
    if is_random(program.graph):
        seed = snapshot(torch.randint(2**62, (2,), device="cpu"), place)

    def interpret(*args: Any, **kwargs: Any) -> Any:
        given = trees.flatten((args, kwargs))[0]
        values = dict(zip(inputs, given, strict=True)) | captured
        interpreter = Interpreter(place, values, seed, falls_back=False)
        assume_ranges(program, interpreter, inputs)
        assume_conditions(conditions, program.call_spec.in_spec, names, given)
        for size in larger:
            kr.assume(interpreter.evaluate(size) != 1)
        interpreter.run(program.graph.nodes)
        assume_in_run(program.graph.nodes, interpreter)
        results = iter(interpreter.finish([x for x in outputs if isinstance(x, Node)], writes))
        if seed is not None:
            seed.add_(interpreter.draws)
        leaves = (next(results) if isinstance(x, Node) else x for x in outputs)
        return _build(program.call_spec.out_spec, leaves)

    examples = (_example(node.meta["val"], place) for node in inputs)
    args, kwargs = _build(program.call_spec.in_spec, examples)
    names = _names(program, len(args))
    # The program has its keywords in the order that they were given, which need not be the model's.
    interpret.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        + [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs]
    )
    named = dict(zip(names, args, strict=True)) | kwargs
    labels = [s for name, x in named.items() for s in trees.paths(trees.flatten(x)[1], name)]
    dynamic = {s: varying(node.meta["val"]) for s, node in zip(labels, inputs, strict=True)}
    with kr.autocast(enabled=False):  # The program has settled every dtype.
        graph = tracer(interpret, dynamic=dynamic, min_size=1)(*args, **kwargs)
    # The graph has laid some weights out anew, and the allocator would keep their old blocks.
    captured.clear()
    kr.empty_cache(place)
    return graph


def _split_inputs(
    program: torch.export.ExportedProgram, state: State, device: kr.Device
) -> tuple[list[Node], dict[Node, kr.Tensor]]:
    """The caller's inputs, and the values of the rest. Tied weights stay one tensor."""
    stored = program.state_dict | program.constants | state
    inputs, captured = [], constants_of(program.graph_module, device)
    copies: dict[Any, kr.Tensor] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    written = written_state(program)
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.kind == InputKind.TOKEN:
            captured[node] = new_token(device)
        elif not isinstance(tensor := stored.get(spec.target), torch.Tensor):
            raise UnsupportedError(f"Keyrail cannot hold {spec.arg.name}, a {spec.kind.name}")
        elif node.users or spec.target in written:
            key = place_of(tensor)
            if key not in copies:
                copies[key] = snapshot(tensor, device)
            captured[node] = copies[key]
    return inputs, captured


def _split_outputs(
    program: torch.export.ExportedProgram,
) -> tuple[list[Any], list[tuple[Node, Node]]]:
    """The caller's outputs, and the new values of inputs."""
    signature = program.graph_signature
    placeholders = zip(
        signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    )
    targets = {spec.target or spec.arg.name: node for spec, node in placeholders}
    outputs, writes = [], []
    for output, spec in zip(
        program.graph.output_node().args[0], signature.output_specs, strict=True
    ):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(output)
        elif spec.kind.name.endswith("MUTATION"):
            writes.append((targets[spec.target], output))
        elif spec.kind != OutputKind.TOKEN:
            raise UnsupportedError(f"Keyrail cannot give {spec.arg.name}, a {spec.kind.name}")
    return outputs, writes


def _example(example: Any, device: kr.Device) -> Any:
    """Something to trace with. It is row-major, as what is sent to a device or comes from C is."""

    def number(size: Any) -> Any:
        return size.node.hint if isinstance(size, torch.SymInt) else size

    if not isinstance(example, torch.Tensor):
        return number(example)
    return kr.empty(tuple(map(number, example.shape)), dtype=dtype_of(example), device=device)


def _names(program: torch.export.ExportedProgram, count: int) -> list[str]:
    """Of the arguments that were passed by position."""
    known = program.module_call_graph[0].signature.forward_arg_names or []
    return [known[i] if i < len(known) else f"arg{i}" for i in range(count)]


def _keys(spec: _pytree.TreeSpec) -> list[Any] | None:
    """If the container is one that becomes a dict."""
    keys = spec.context
    if isinstance(keys, list) and len(keys) == 2 and all(isinstance(k, list) for k in keys):
        keys = keys[0]  # A dataclass lists the fields that it has, and then those that are None.
    return keys if isinstance(keys, list) and len(keys) == spec.num_children else None


def _build(spec: _pytree.TreeSpec, leaves: Iterator[Any]) -> Any:
    """As PyTorch would, but only of containers that a graph file can hold."""
    if spec.is_leaf():
        return next(leaves)
    items = [_build(child, leaves) for child in spec.children()]
    if (keys := _keys(spec)) is not None:
        return dict(zip(keys, items, strict=True))
    if _pytree.is_namedtuple_class(spec.context):
        return spec.context(*items)
    return items if spec.type is list else tuple(items)
