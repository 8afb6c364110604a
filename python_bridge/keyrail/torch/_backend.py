"""What `torch.compile` calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.partitioners import min_cut_rematerialization_partition

import keyrail as kr
from keyrail.torch._decompositions import decompositions
from keyrail.torch._interpolation import replace_interpolations
from keyrail.torch._overlap import guard_overlap, needs_fixed_sizes
from keyrail.torch._program import Program
from keyrail.torch._rehearsal import check_margin_targets

_OPTIONS = ("device", "on_graph")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile` knows as "keyrail".

    The option "device" says where the model runs, and is by default Keyrail's default device.
    "on_graph" is a function that gets each `Graph` that is made. The modes of `torch.compile` tune
    PyTorch's own compiler, and have no effect.
    """
    options = options or {}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ValueError(f"the keyrail backend has the options {_OPTIONS}, but not {unknown[0]!r}")
    on_graph = options.get("on_graph")
    if on_graph is not None and not callable(on_graph):
        raise TypeError(f"the option 'on_graph' must be a function, not {on_graph!r}")
    device = choose_device(options.get("device"))

    def compile_forward(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Program:
        context = torch._guards.TracingContext.try_get()
        weights = context.fw_metadata.static_input_indices if context else ()
        program = Program(graph, device, weights, on_graph)
        guard_overlap(module, example_inputs, graph.graph)
        return program

    def compile_backward(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Program:
        return Program(graph, device, (), on_graph)

    replace_interpolations(module)
    check_margin_targets(module)
    compile_module = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_backward,
        decompositions=decompositions(),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    try:
        return compile_module(module, example_inputs)
    except TorchDynamoException:  # Such as a request to trace again.
        raise
    except RuntimeError:
        if not needs_fixed_sizes(module, example_inputs):
            raise
    options = {"device": device, "on_graph": on_graph}
    for_each_size = torch.compile(module.forward, backend=backend, options=options, dynamic=False)
    return lambda *args: for_each_size(*args)  # Dynamo would unwrap a compiled function.


def _partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Saves weights and not views of them, so the backward graph finds them on the device."""
    for node in joint.graph.nodes:
        # Under `checkpoint`, drawing again would take the state of PyTorch's own generator.
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in node, *(user for user in node.users if user.target is operator.getitem):
                each.meta.pop("recompute", None)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def choose_device(named: Any) -> kr.Device:
    """Raises at once if it cannot run here."""
    return kr.empty(0, device=str(named) if isinstance(named, torch.device) else named).device
