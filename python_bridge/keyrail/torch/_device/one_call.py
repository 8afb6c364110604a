"""One eager call as a functional graph of the operators that have lowerings.

It is traced on fake CPU tensors, so it has the dtypes, layouts and errors of PyTorch's CPU.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_flatten, tree_unflatten

from keyrail.torch._decompositions import decompositions
from keyrail.torch._interpolation import kept_whole
from keyrail.torch._own_tracing import own_tracing

# `make_fx` keeps some of its state in globals.
_lock = threading.RLock()
# The adapter passes these on as the numbers that they are in C++.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


class OneCall:
    """The graph's inputs are the tensors, and then the numbers that are `variables`.

    `varied` is None to fix all sizes and numbers. Otherwise sizes are symbols, and so are those of
    the numbers that it lists, if the schema lets them be.
    """

    def __init__(
        self,
        op: torch._ops.OpOverload,
        args: Sequence[Any],
        tensors: Sequence[torch.Tensor],
        varied: Collection[int] | None,
    ):
        self.shape_env = ShapeEnv(duck_shape=False)
        self.symbols: list[Any] = []  # Of the tensors' sizes in order, and then of the variables.
        self.variables: list[int] = []
        self.numbers: list[int | float] = []
        self.scalars: list[int] = []  # Which variables stand for elements, and not for sizes.
        self.outs: list[int] = []  # Which tensors are `out=` arguments.
        self._op, self.is_symbolic = op, varied is not None
        with (
            _lock,
            _silenced(),
            own_tracing(),
            FakeTensorMode(shape_env=self.shape_env, allow_fallback_kernels=False),
        ):
            examples = [self._example_of(x) for x in tensors]
            self._flatten(args, varied or ())
            examples += [self._symbol(self.numbers[i], is_size=False) for i in self.variables]
            functional = dispatch_functionalize(self._call, FunctionalTensorMode())
            with enable_python_dispatcher():
                if self.is_symbolic and op._opname.startswith("reflection_pad"):
                    functional(*examples)  # For its checks, which the decomposition lacks.
                self.module = make_fx(functional, decompositions())(*examples)

        graph = self.module.graph
        self.inputs: list[Node] = list(graph.find_nodes(op="placeholder"))
        outputs = list(graph.output_node().args[0])
        count = len(outputs) - len(tensors)
        self.results: list[Node] = outputs[:count] + [outputs[count + i] for i in self.outs]
        self.writes: list[tuple[Node, Node]] = [
            (before, after)
            for i, (before, after) in enumerate(zip(self.inputs, outputs[count:], strict=False))
            if after is not before and i not in self.outs
        ]

    def _flatten(self, args: Sequence[Any], varied: Collection[int]) -> None:
        """In the order of adapter/signature.h."""
        self._leaves: list[Any] = []
        self._spec = tree_flatten(list(args))[1]
        tensor_places: list[int] = []
        number_places = []
        for parameter, value in zip(self._op._schema.arguments, args, strict=True):
            kind = _element_kind(parameter.real_type)
            for leaf in tree_flatten(value)[0]:
                if isinstance(leaf, torch.Tensor):
                    if parameter.is_out:
                        self.outs.append(len(tensor_places))
                    tensor_places.append(len(self._leaves))
                elif type(leaf) in (int, float):
                    may_vary = kind in ("SymIntType", "NumberType", "TensorType")
                    if may_vary and len(self.numbers) in varied:
                        self.scalars += [len(self.variables)] * (kind == "NumberType")
                        self.variables.append(len(self.numbers))
                        number_places.append(len(self._leaves))
                    self.numbers.append(leaf)
                self._leaves.append(_for_python(leaf, kind))
        self._places = tensor_places + number_places

    def _call(self, *inputs: Any) -> list[Any]:
        """Gives the new results, and then each tensor as the call has left it."""
        leaves = list(self._leaves)
        for place, value in zip(self._places, inputs, strict=True):
            leaves[place] = value
        schema = self._op._schema
        pairs = list(zip(schema.arguments, tree_unflatten(leaves, self._spec), strict=True))
        returned = kept_whole(self._op)(
            *(value for parameter, value in pairs if not parameter.kwarg_only),
            **{parameter.name: value for parameter, value in pairs if parameter.kwarg_only},
        )
        results = [returned] if len(schema.returns) == 1 else returned or []
        new = [x for kind, x in zip(schema.returns, results, strict=True) if not kind.alias_info]
        self.counts = [len(x) if isinstance(x, (list, tuple)) else -(x is None) for x in new]
        tensors = [x for x in tree_flatten(new)[0] if x is not None]
        if not all(isinstance(x, torch.Tensor) for x in tensors):
            raise NotImplementedError("a graph for an eager call gives only tensors")
        return tensors + [x for x in inputs if isinstance(x, torch.Tensor)]

    def _example_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """It has no gaps. PyTorch goes by the order of the axes, and lowerings by the elements."""
        shape = [
            self._symbol(n, is_size=True) if n > 1 and self.is_symbolic else n for n in tensor.shape
        ]
        steps = list(zip(tensor.shape, tensor.stride(), strict=True))
        strides, count = [0] * tensor.ndim, 1
        for axis in sorted(range(tensor.ndim), key=lambda i: (steps[i][1], steps[i][0] > 1, -i)):
            if steps[axis][1] != 0 or steps[axis][0] < 2:
                strides[axis] = count
                count = count * shape[axis] if steps[axis][0] > 1 else count
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="cpu")

    def _symbol(self, value: int | float, *, is_size: bool) -> Any:
        env, source = self.shape_env, ConstantSource(f"n{len(self.symbols)}")
        create = env.create_symbol if is_size else env.create_unspecified_symbol
        self.symbols.append(symbol := create(value, source, DimDynamic.DYNAMIC))
        wrap = env.create_symfloatnode if isinstance(value, float) else env.create_symintnode
        return wrap(symbol, hint=value, source=source)


@contextmanager
def _silenced() -> Iterator[None]:
    """Fake tensors log a traceback for each bad call, which the caller is about to be told of."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
    log.addFilter(of_others := lambda record: record.thread != thread)
    try:
        yield
    finally:
        log.removeFilter(of_others)


def _element_kind(schema_type: Any) -> str:
    while schema_type.kind() in ("OptionalType", "ListType"):
        schema_type = schema_type.getElementType()
    return schema_type.kind()


def _for_python(value: Any, kind: str) -> Any:
    if value is None or kind == "GeneratorType":  # The adapter draws a seed from it.
        return None
    if kind == "ScalarTypeType":
        return torch.ops.aten.empty([0], dtype=value, device="meta").dtype
    if kind == "LayoutType":
        return torch.ops.aten.empty([0], layout=value, device="meta").layout
    if kind == "MemoryFormatType":
        return _MEMORY_FORMATS[value]
    return torch.device("cpu") if kind == "DeviceObjType" else value
