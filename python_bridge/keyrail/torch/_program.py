"""One of AOTAutograd's graphs, as a function of PyTorch's tensors that runs on a device."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput
from torch.fx import Node

import keyrail as kr
from keyrail._gradients.grad_mode import is_autocasting
from keyrail.torch._device.sharing import random_state, views_of, wrap
from keyrail.torch._errors import raise_as_eager
from keyrail.torch._fallback import announce
from keyrail.torch._host_floats import is_python_float
from keyrail.torch._interpreter import (
    Interpreter,
    constants_of,
    foreign_kind,
    home_of_node,
    places_of_draws,
    varying,
    writes_of,
)
from keyrail.torch._layouts import STORAGE_READERS, aten, is_dense, is_symbolic, root_of
from keyrail.torch._misaligned import reading_in_place
from keyrail.torch._openmp import stop_spinning
from keyrail.torch._options import Tracer
from keyrail.torch._outputs import split_outputs
from keyrail.torch._size_one import assume_in_run
from keyrail.torch._table import has_lowering, name_of, operator_of
from keyrail.torch._tensors import (
    CPU,
    can_share,
    from_torch,
    home_of,
    new_token,
    share,
    share_all,
    to_torch,
)
from keyrail.torch._weight_views import Views, WeightViews
from keyrail.torch._weights import weights_on

_MOST_GRAPHS = 16
# After a shorter run, waking PyTorch's threads again would cost more than their cores gain.
_LONG_RUN_SECONDS = 2e-3
_WITH_EFFECTS = torch.ops.higher_order.with_effects


def whole_in_pytorch(module: torch.fx.GraphModule, device: kr.Device) -> Callable[..., Any] | None:
    """Stands in for a `Program` if not even a fallback for each call would do."""
    obstacle = next(filter(_needs_pytorchs_tensors, module.graph.nodes), None)
    if obstacle is None:
        return None
    calls = [x for x in (obstacle, *obstacle.users) if x.op == "call_function"]
    name = name_of(operator_of(calls[0]) if calls else aten.alias.default)

    place = _first_home(module.graph) or device

    def run(args: list[Any]) -> Any:
        announce(place, name)
        return module(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _first_home(graph: torch.fx.Graph) -> kr.Device | None:
    return next(filter(None, map(home_of_node, graph.nodes)), None)


def _needs_pytorchs_tensors(node: Node) -> bool:
    """Whether it has a kind of tensor that Keyrail lacks, or changes an input as `set_` does."""
    is_mutable = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    is_write = node.target is aten.copy_.default or has_lowering(node)
    return foreign_kind(node) is not None or (is_mutable and not is_write)


class Program:
    """It is traced at the first call, and again for inputs that the guards refuse.

    Keyrail's guards can be narrower than PyTorch's, as they are on sizes of 1 and on aliasing.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        device: kr.Device,
        weights: Collection[int],
        on_graph: Callable[[kr.Graph], object] | None,
        tracer: Tracer | None = None,
    ):
        """`weights` are the positions of the parameters and buffers among the inputs."""
        self._boxed_call = True  # AOTAutograd then passes one list, and lets go of its items.
        graph = module.graph
        if _first_home(graph) is not None:  # The program has itself put each tensor in its place.
            device = CPU
        self._module, self._device, self._on_graph = module, device, on_graph
        self._tracer = tracer or Tracer()
        self._weights = weights_on(device)
        self._graphs: list[kr.Graph] = []
        self._is_long = False  # As the last run was.
        self._generators = places_of_draws(graph)
        self._writes = writes_of(graph)
        self._outputs, self._take_views = split_outputs(graph)
        self._finishers = [_finisher(node.meta["val"]) for node in self._outputs]
        self._nodes = needed_nodes(graph, self._outputs)

        needed = set(self._nodes)
        placeholders = graph.find_nodes(op="placeholder")
        used = [(i, node) for i, node in enumerate(placeholders) if node in needed]
        written = {target for target, _ in self._writes}
        strided = {root_of(node.args[0]) for node in needed if node.target in STORAGE_READERS}
        self._inputs = [node for _, node in used]
        self._weight_names = [f"inputs[{slot}]" for slot, (i, _) in enumerate(used) if i in weights]
        self._loaders = {
            i: self._loader(node, i in weights, node in written, node in strided)
            for i, node in used
        }
        # A model has many inputs. Those that need no copy are quicker to load together, and views
        # of its weights on the CPU can be kept.
        together = {i for i, node in used if _is_resident(node)}
        self._load_together = views_of if together else share_all
        viewed: set[int] = set()
        if not together and device == CPU:
            unshared = written | strided
            together = {i for i, node in used if _is_tensor(node) and node not in unshared}
            viewed = {i for i in together if i in weights and self._loaders[i] is share}
        self._weight_views = WeightViews()
        self._viewed, self._together = sorted(viewed), sorted(together - viewed)
        self._alone = sorted(self._loaders.keys() - together)
        loaded = self._viewed + self._together + self._alone
        self._order = sorted(range(len(loaded)), key=loaded.__getitem__)
        # PyTorch 2.11 may trace with only as much of a storage as the inputs on it cover.
        self._storage_sizes = [
            (i, int(size))
            for i, node in used
            if isinstance(node.meta.get("desc"), SyntheticBaseAOTInput)
            and not is_symbolic(size := node.meta["val"].numel())
        ]
        self._written = [
            (i, slot, i in weights and node not in strided and device != CPU)
            for slot, (i, node) in enumerate(used)
            if node in written
        ]

    def __call__(self, args: list[Any]) -> Any:
        if is_autocasting():  # PyTorch has settled every dtype.
            with kr.autocast(enabled=False):
                return self(args)
        for i, size in self._storage_sizes:
            args[i] = args[i][:size]
        weights = [args[i] for i in self._viewed]
        views = self._weight_views.take(weights) if weights else None
        try:
            results = self._compute(args, self._load(args, views))
        finally:
            if views is not None:
                self._weight_views.give_back(views, weights)
        outputs = self._take_views(args, results)
        args.clear()
        return outputs

    def _compute(self, args: list[Any], inputs: list[Any]) -> list[Any]:
        inputs += map(self._draw_seed, self._generators)
        try:  # An asynchronous device reports bad values when its results are read.
            results = self._run(inputs)
            results = [finish(x) for finish, x in zip(self._finishers, results, strict=True)]
            for i, slot, stays in self._written:
                if self._device != CPU or not can_share(args[i]):
                    args[i].data.copy_((to_torch if args[i].is_cpu else wrap)(inputs[slot]))
                if stays:
                    self._weights.put_back(args[i], inputs[slot])
        except Exception as error:
            raise_as_eager(error)
            raise
        return results

    def _load(self, args: list[Any], views: Views | None) -> list[Any]:
        loaded = [
            *(self._load_group(args, self._viewed) if views is None else views.tensors),
            *self._load_group(args, self._together),
            *(self._loaders[i](args[i]) for i in self._alone),
        ]
        return [loaded[place] for place in self._order]

    def _load_group(self, args: list[Any], group: list[int]) -> Sequence[kr.Tensor]:
        found = self._load_together([args[i] for i in group]) if group else None
        return found or [self._loaders[i](args[i]) for i in group]

    def _draw_seed(self, home: kr.Device | None) -> kr.Tensor:
        """From one of PyTorch's generators, so that `torch.manual_seed` works."""
        if home is not None:
            return random_state(kr.ops.torch_adapter.draw_seed(home), home)
        return from_torch(torch.randint(2**62, (2,), device="cpu"), self._device)

    def _run(self, inputs: list[Any]) -> Any:
        if self._is_long:
            stop_spinning()
        for graph in self._graphs:
            start = time.perf_counter()
            try:
                results = graph(*inputs)
            except kr.GuardError:
                continue
            self._is_long = time.perf_counter() - start > _LONG_RUN_SECONDS
            return results
        graph = self._trace(inputs)
        results = graph(*inputs)  # If it is the data that fails a guard, that is raised here.
        self._graphs = [graph, *self._graphs[: _MOST_GRAPHS - 1]]
        if self._on_graph is not None:
            self._on_graph(graph)
        return results

    def _trace(self, inputs: list[Any]) -> kr.Graph:
        constants = constants_of(self._module, self._device)

        def interpret(*inputs: Any) -> list[Any]:
            seeds = dict(zip(self._generators, inputs[len(self._inputs) :], strict=True))
            with reading_in_place(dict(zip(self._inputs, inputs, strict=False))) as given:
                interpreter = Interpreter(self._device, given | constants, seeds)
                interpreter.run(self._nodes)
                assume_in_run(self._nodes, interpreter)
                return interpreter.finish(self._outputs, self._writes)

        dynamic = {f"inputs[{i}]": varying(node.meta["val"]) for i, node in enumerate(self._inputs)}
        return self._tracer(interpret, dynamic=dynamic, weights=self._weight_names)(*inputs)

    def _loader(
        self, node: Node, is_weight: bool, is_written: bool, is_strided: bool
    ) -> Callable[[Any], Any]:
        device, weights, example = self._device, self._weights, node.meta["val"]
        if is_python_float(example) and not (is_weight or is_written or is_strided):
            device = CPU
        if isinstance(example, (torch.SymFloat, torch.SymBool)):
            return partial(kr.asarray, device=device)
        if not isinstance(example, torch.Tensor):
            return lambda number: number
        if _is_token(node):
            return lambda _: new_token(device)  # It arrives as None.
        if (home := home_of(example)) is not None:
            return partial(from_torch, device=home)
        if is_written and is_weight and not is_strided and device != CPU:
            return weights.take
        if is_written or is_strided:
            return partial(from_torch, device=device, writable=is_written, same_layout=is_strided)
        if device != CPU:
            return weights.load if is_weight else weights.load_if_known
        return share if _has_fixed_layout(example) else partial(from_torch, device=CPU)


def needed_nodes(graph: torch.fx.Graph, outputs: Iterable[Node]) -> list[Node]:
    """In order: the outputs, the writes, the assertions, and all that those depend on."""
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in needed or (node.op == "call_function" and node.is_impure(impure_random=False)):
            needed.update([node, *node.all_input_nodes])
    # Strides are worked out from the symbols, which no edge shows.
    return [
        node
        for node in graph.nodes
        if node in needed or (node.op == "placeholder" and is_symbolic(node.meta.get("val")))
    ]


def _is_token(node: Node) -> bool:
    return any(user.target is _WITH_EFFECTS and user.args[0] is node for user in node.users)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor) and not _is_token(node)


def _is_resident(node: Node) -> bool:
    """Whether the input is a tensor that lives on one of Keyrail's devices."""
    return _is_tensor(node) and home_of(node.meta["val"]) is not None


def _has_fixed_layout(example: torch.Tensor) -> bool:
    return not any(map(is_symbolic, (*example.shape, *example.stride())))


def _finisher(example: Any) -> Callable[[Any], Any]:
    """How a result of the graph becomes what PyTorch expects."""
    if not isinstance(example, torch.Tensor):
        return lambda number: number.item() if isinstance(number, kr.Tensor) else number
    adopt = to_torch if home_of(example) is None else wrap
    if not _has_fixed_layout(example) or not is_dense(example):
        return adopt
    strides = tuple(map(int, example.stride()))

    def finish(result: kr.Tensor) -> torch.Tensor:
        tensor = adopt(result)
        # Only the strides of axes of size 1 can differ, but PyTorch tells memory formats by them.
        return tensor if tensor.stride() == strides else tensor.as_strided_(tensor.shape, strides)

    return finish
