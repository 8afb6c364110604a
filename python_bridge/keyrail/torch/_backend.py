"""What `torch.compile` calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.partitioners import min_cut_rematerialization_partition

from keyrail.torch._decompositions import decompositions
from keyrail.torch._device.sharing import DEVICE_TYPE
from keyrail.torch._guards import guard_current_device
from keyrail.torch._interpolation import replace_interpolations
from keyrail.torch._interpreter import check_devices
from keyrail.torch._least_squares import replace_least_squares
from keyrail.torch._lowerings.experts import replace_grouped_products
from keyrail.torch._options import Tracer, choose_device
from keyrail.torch._overlap import guard_overlap, needs_fixed_sizes
from keyrail.torch._own_tracing import own_tracing
from keyrail.torch._program import Program, whole_in_pytorch
from keyrail.torch._rehearsal import check_margin_targets

_OPTIONS = ("device", "on_graph", "decompose", "keep")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile` knows as "keyrail".

    Tensors on a `keyrail.torch.device` are computed where they live. For a model of CPU tensors,
    the option "device" says where it runs, and is by default Keyrail's default device.
    "on_graph" is a function that gets each `Graph` that is made. "decompose" and "keep" are as for
    `make_graph`. The modes of `torch.compile` tune PyTorch's own compiler, and have no effect.
    """
    options = options or {}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ValueError(f"the keyrail backend has the options {_OPTIONS}, but not {unknown[0]!r}")
    on_graph = options.get("on_graph")
    if on_graph is not None and not callable(on_graph):
        raise TypeError(f"the option 'on_graph' must be a function, not {on_graph!r}")
    device = choose_device(options.get("device"))
    tracer = Tracer(options.get("decompose", False), options.get("keep", ()))
    weight_names: set[str] = set()
    first_inputs = list(example_inputs)

    def make_program(graph: torch.fx.GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        check_devices(graph.graph, "cpu", DEVICE_TYPE)
        return whole_in_pytorch(graph, device) or Program(graph, device, weights, on_graph, tracer)

    def compile_forward(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        context = torch._guards.TracingContext.try_get()
        weights = context.fw_metadata.static_input_indices if context else ()
        weight_names.update(name for i, name in enumerate(_input_names(graph)) if i in weights)
        program = make_program(graph, weights)
        guard_overlap(module, first_inputs, graph.graph)
        if context:
            guard_current_device(graph.graph)
        return program

    def compile_backward(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        weights = {i for i, name in enumerate(_input_names(graph)) if name in weight_names}
        return make_program(graph, weights)

    replace_interpolations(module)
    replace_grouped_products(module)
    replace_least_squares(module)
    check_margin_targets(module)
    compile_module = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_backward,
        decompositions=decompositions(),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    try:
        with own_tracing():
            return compile_module(module, example_inputs)
    except TorchDynamoException:  # Such as a request to trace again.
        raise
    except RuntimeError:
        if not needs_fixed_sizes(module, example_inputs):
            raise
    finally:
        first_inputs.clear()  # Some releases of PyTorch keep `compile_forward` for good.
    options = {**options, "device": device}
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


def _input_names(module: torch.fx.GraphModule) -> list[str]:
    """An input that is saved for the backward graph has the same name there."""
    return [node.name for node in module.graph.find_nodes(op="placeholder")]
