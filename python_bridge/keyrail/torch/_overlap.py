"""Makes PyTorch compile again when the inputs that a function writes to overlap in another way.

AOTAutograd turns inputs that overlap into views of one base, at the offsets that they have in the
first call, and takes all others to be separate. It checks neither afterwards.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import descriptors
from torch.fx import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from keyrail.torch._guards import compile_again_unless
from keyrail.torch._interpreter import writes_of
from keyrail.torch._layouts import STORAGE_READERS, is_symbolic, root_of
from keyrail.torch._table import UnsupportedError
from keyrail.torch._tensors import overlapping_pairs


def guard_overlap(module: torch.fx.GraphModule, args: Sequence[Any], graph: torch.fx.Graph) -> None:
    """`module` and `args` are Dynamo's, and `graph` is what AOTAutograd made of them."""
    inputs = {
        i: (node, x)
        for i, (node, x) in enumerate(
            zip(module.graph.find_nodes(op="placeholder"), args, strict=False)
        )
        if _can_be_guarded(node, x)
    }
    assumption = _Assumption(inputs, graph)
    if assumption.is_trivial():
        return
    sources = [node.meta["grapharg"].source for node, _ in inputs.values()]
    if (pair := assumption.find_overlap([x for _, x in inputs.values()])) is not None:
        raise UnsupportedError(
            f"{sources[pair[0]].name} and {sources[pair[1]].name} overlap and one is written, but "
            "PyTorch does not know them as views of one tensor; slice them from one, or copy one"
        )
    reason = "the inputs overlap, or lie in their storage, in another way"
    compile_again_unless(assumption.holds, sources, reason)


def needs_fixed_sizes(module: torch.fx.GraphModule, args: Sequence[Any]) -> bool:
    """Whether some inputs with symbolic sizes share a storage but no base, as in inference mode.

    If one of them is written, AOTAutograd makes a base of their storage, and fails on its size.
    """
    inputs = [
        (x, any(map(is_symbolic, _layout(node.meta["example_value"]))))
        for node, x in zip(module.graph.find_nodes(op="placeholder"), args, strict=False)
        if _can_be_guarded(node, x) and x.layout == torch.strided and x._base is None
    ]
    storages = Counter(x.untyped_storage() for x, _ in inputs)
    return any(varies and storages[x.untyped_storage()] > 1 for x, varies in inputs)


def _can_be_guarded(node: Node, x: Any) -> bool:
    """A tensor of the caller's, with memory of its own."""
    argument = node.meta.get("grapharg")
    return (
        isinstance(x, torch.Tensor)
        and not is_traceable_wrapper_subclass(x)
        and argument is not None
        and argument.source is not None
        and not argument.pass_arg_as_tensor
    )


class _Assumption:
    """What one of AOTAutograd's graphs takes for granted about where its inputs lie."""

    def __init__(self, inputs: dict[int, tuple[Node, torch.Tensor]], graph: torch.fx.Graph):
        slots = {i: slot for slot, i in enumerate(inputs)}
        tensors = [x for _, x in inputs.values()]

        def slots_of(description: Any) -> list[int]:
            """The inputs behind one of the graph's."""
            plain = getattr(description, "base_of", description)
            if not isinstance(plain, descriptors.PlainAOTInput) or plain.idx not in slots:
                return []
            if plain is description:
                return [slots[plain.idx]]
            storage = tensors[slots[plain.idx]].untyped_storage()
            return [slot for slot, x in enumerate(tensors) if x.untyped_storage() is storage]

        written = [root_of(target).meta["desc"] for target, _ in writes_of(graph)]
        written += [getattr(x, "mutated_input", None) for x in graph.output_node().meta["desc"]]
        self._count = len(tensors)
        self._written = {slot for description in written for slot in slots_of(description)}

        # The views of each base, and its layout.
        self._bases: list[tuple[list[int], list[int | None]]] = []
        placed = {root_of(node).meta.get("desc") for node in graph.nodes if _names_offset(node)}
        for node in graph.find_nodes(op="placeholder"):
            if hasattr(node.meta["desc"], "base_of") and (views := slots_of(node.meta["desc"])):
                layout = [None if is_symbolic(n) else int(n) for n in _layout(node.meta["val"])]
                self._bases.append((views, layout))
                placed.add(node.meta["desc"])
        self._base_of = {slot: i for i, (views, _) in enumerate(self._bases) for slot in views}

        examples = [node.meta["example_value"] for node, _ in inputs.values()]
        self._offsets = {
            slot: tensors[slot].storage_offset()
            for description in placed
            for slot in slots_of(description)
            if not is_symbolic(examples[slot].storage_offset())
        }

    def is_trivial(self) -> bool:
        return not self._offsets and not (self._written and self._count > 1)

    def holds(self, tensors: list[torch.Tensor]) -> bool:
        return (
            all(tensors[slot].storage_offset() == n for slot, n in self._offsets.items())
            and all(_are_views(tensors, *base) for base in self._bases)
            and self.find_overlap(tensors) is None
        )

    def find_overlap(self, tensors: list[torch.Tensor]) -> tuple[int, int] | None:
        """Two inputs that the graph wrongly takes to be separate."""
        for i, j in overlapping_pairs(tensors, self._written):
            is_known = i in self._base_of and self._base_of[i] == self._base_of.get(j)
            # PyTorch itself guards that a tensor is passed twice.
            if not is_known and tensors[i] is not tensors[j]:
                return i, j
        return None


def _names_offset(node: Node) -> bool:
    return node.target in STORAGE_READERS and len(node.args) > 3 and node.args[3] is not None


def _layout(x: torch.Tensor) -> list[Any]:
    return [*x.shape, *x.stride(), x.storage_offset()]


def _are_views(tensors: list[torch.Tensor], slots: list[int], layout: list[int | None]) -> bool:
    """Whether just these share a storage, and AOTAutograd will find a base of that layout."""
    first = tensors[slots[0]]
    storage = first.untyped_storage()
    if slots != [slot for slot, x in enumerate(tensors) if x.untyped_storage() is storage]:
        return False
    base = next((tensors[slot]._base for slot in slots if tensors[slot]._base is not None), None)
    if base is None:  # It makes one of the whole storage, and `Program` uses the start of that.
        size, *rest = layout
        return rest == [1, 0] and (size or 0) <= storage.nbytes() // first.itemsize
    actual = _layout(base)
    return len(actual) == len(layout) and all(
        wanted in (None, n) for wanted, n in zip(layout, actual, strict=True)
    )
