"""Exported buffers that are views of one another, which PyTorch cannot decompose if one is written.

They become one buffer, and the program takes the views itself.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from keyrail.torch._layouts import aten
from keyrail.torch._table import UnsupportedError
from keyrail.torch._tensors import address_of, overlapping_pairs, place_of, span_of

State = dict[str, torch.Tensor]


def decompose_with_state(
    program: ExportedProgram, decompose: Callable[[ExportedProgram], ExportedProgram]
) -> tuple[ExportedProgram, State]:
    """Gives the decomposed program, and the values to use in place of some that it stores."""
    program = _with_separate_examples(program)
    state = _state_of(program)
    groups = _overlapping(state)
    uses = Counter(x.untyped_storage() for x in state.values())
    shared = {name: x for name, x in state.items() if uses[x.untyped_storage()] > 1}
    # With each in memory of its own, PyTorch can tell which ones are written.
    apart = {name: _like(x, torch.empty_like(x)) for name, x in shared.items()}
    decomposed = decompose(_with_state(program, apart))

    written = written_state(decomposed)
    groups = [group for group in groups if not written.isdisjoint(group)]
    if groups and not written_state(program):
        program = _with_state(program, apart)
        program._graph_module = copy.deepcopy(program.graph_module)
        for group in groups:
            name = min(written.intersection(group))
            base = _merge(program, name, {each: state[each] for each in group})
            shared[name] = apart[name] = _like(state[name], base)
        program.graph_module.recompile()
        decomposed = decompose(_with_state(program, apart))
    else:
        for group in groups:
            if len({place_of(state[name]) for name in group}) > 1:
                raise _refusal(group, "the program is already decomposed as if they did not")
    return decomposed, shared


def _state_of(program: ExportedProgram) -> State:
    stored = program.state_dict | program.constants
    return {name: x for name, x in stored.items() if _is_plain(x) and x.is_cpu}


def _is_plain(x: object) -> bool:
    is_tensor = isinstance(x, torch.Tensor) and x.layout == torch.strided
    return is_tensor and not is_traceable_wrapper_subclass(x)


def written_state(program: ExportedProgram) -> set[str]:
    signature = program.graph_signature
    return {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}


def _like(original: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(original, torch.nn.Parameter)
    return torch.nn.Parameter(x, original.requires_grad) if is_parameter else x


def _with_state(program: ExportedProgram, state: State) -> ExportedProgram:
    program = copy.copy(program)
    program._state_dict = {name: state.get(name, x) for name, x in program.state_dict.items()}
    program._constants = {name: state.get(name, x) for name, x in program.constants.items()}
    return program


def _with_separate_examples(program: ExportedProgram) -> ExportedProgram:
    """The inputs that it was exported with may overlap too. Keyrail guards those of each call."""

    def inputs(program: ExportedProgram) -> list[torch.fx.Node]:
        names = program.graph_signature.user_inputs
        nodes = program.graph.find_nodes(op="placeholder")
        return [x for x in nodes if x.name in names and _is_plain(x.meta.get("val"))]

    storages = [node.meta["val"].untyped_storage() for node in inputs(program)]
    if len(set(storages)) < len(storages):
        program = copy.copy(program)
        program._graph_module = copy.deepcopy(program.graph_module)
        for node in inputs(program):
            x = node.meta["val"]
            node.meta["val"] = x.new_empty_strided(x.shape, x.stride())
    return program


def _overlapping(state: State) -> list[list[str]]:
    """The names of tensors that share memory, directly or through others."""
    names = list(state)
    groups = {name: [name] for name in names}
    for i, j in overlapping_pairs(list(state.values()), range(len(names))):
        joined = sorted({*groups[names[i]], *groups[names[j]]})
        groups.update(dict.fromkeys(joined, joined))
    return [group for name, group in groups.items() if len(group) > 1 and name == group[0]]


def _merge(program: ExportedProgram, name: str, views: State) -> torch.Tensor:
    """Makes the input `name` a base of all the views, and gives its value."""
    size = views[name].itemsize
    start = min(address_of(x) for x in views.values())
    if any(
        x.dtype != views[name].dtype or x.is_conj() or x.is_neg() or (address_of(x) - start) % size
        for x in views.values()
    ):
        raise _refusal(list(views), "they read that memory as different numbers")
    offsets = {each: (address_of(x) - start) // size for each, x in views.items()}
    count = max(offsets[each] + span_of(x) for each, x in views.items())
    base = torch.zeros(count, dtype=views[name].dtype, device="cpu")

    graph = program.graph
    placeholders = graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    nodes = {spec.target: node for spec, node in zip(specs, placeholders, strict=True)}
    users = {each: list(nodes[each].users) for each in views if each in nodes}
    for each, x in views.items():
        span = span_of(x)
        base[offsets[each] : offsets[each] + span] = x.detach().as_strided([span], [1])
        if users.get(each):
            with graph.inserting_after(placeholders[-1]):
                layout = list(x.shape), list(x.stride()), offsets[each]
                view = graph.call_function(aten.as_strided.default, (nodes[name], *layout))
            view.meta = users[each][0].meta | {"val": nodes[each].meta["val"]}
            for user in users[each]:
                user.replace_input_with(nodes[each], view)
    nodes[name].meta["val"] = nodes[name].meta["val"].new_empty(count)
    return base


def _refusal(names: list[str], reason: str) -> UnsupportedError:
    return UnsupportedError(f"{' and '.join(names)} overlap and one is written, but {reason}")
