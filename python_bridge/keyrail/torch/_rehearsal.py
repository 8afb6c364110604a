"""Asks eager PyTorch about a call while it is being traced, by making it on small stand-ins.

PyTorch traces with fake tensors. They accept much that its kernels refuse, such as `mm` of two
dtypes or a fill of -1e9 in float16, and now and then they have other strides than a kernel gives.
"""

from __future__ import annotations

import dis
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from keyrail.torch._device.sharing import DEVICE_TYPE
from keyrail.torch._errors import EagerOverflowError, EagerValueError
from keyrail.torch._layouts import aten, order_of
from keyrail.torch._tensors import DTYPES

# Like the pointwise operators, these care only which sizes are equal, and which are the larger.
_ANY_SIZE = """
    mm bmm mv dot vdot addmm baddbmm addbmm addmv addr linalg_cross _cdist_forward _euclidean_dist
    full full_like new_full fill scalar_tensor masked_fill complex polar heaviside lerp rsub isin
    index_add index_copy index_fill index_put index_reduce index_select take scatter select_scatter
    argmax argmin nansum var std var_mean std_mean histc grid_sampler_2d
    celu elu hardshrink hardtanh leaky_relu softplus softshrink threshold _prelu_kernel
    native_layer_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training binary_cross_entropy binary_cross_entropy_with_logits
    huber_loss smooth_l1_loss soft_margin_loss multi_margin_loss multilabel_margin_loss_forward
    nll_loss_forward nll_loss2d_forward
    bernoulli native_dropout normal normal_functional randint randint_like uniform
"""
# These have arguments that depend on the sizes. One pass over the real number of elements is cheap.
_REAL_SIZE = """
    roll channel_shuffle native_group_norm put diagonal_scatter linspace logspace
    multinomial randperm constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d sort topk
"""
_SHRUNK, _UNSHRUNK = frozenset(_ANY_SIZE.split()), frozenset(_REAL_SIZE.split())
_NOT_AT_SIZE_ONE = _UNSHRUNK | {"linalg_cross", "grid_sampler_2d"}
_SHAPE_PARAMETERS = ("size", "normalized_shape")
_LARGEST_SPECIAL_SIZE = 3  # That of `cross`.
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_rehearsed(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
        return False
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return False  # Its parts are.
    return torch.Tag.pointwise in op.tags or op._opname in _SHRUNK | _UNSHRUNK


def rehearsed(
    op: OpOverload, decomposition: Callable[..., Any] | None, *, sets_layout: bool
) -> Callable[..., Any]:
    """A decomposition that raises where eager does. With none given, the operator stays whole."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        # Only what the program calls is asked about, and not the parts of a decomposition.
        is_part = getattr(get_proxy_mode(), "decomp_layers", 1) > 1
        models = None if is_part else _rehearse(op, args, kwargs)
        if models is None or not sets_layout:
            return NotImplemented if decomposition is None else decomposition(*args, **kwargs)
        results = (decomposition or op)(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            return _in_order_of(models, results)
        if results is NotImplemented:
            return results
        return _in_order_of(models[0], results[0]), *results[1:]

    return decompose


def check_margin_targets(module: torch.fx.GraphModule) -> None:
    """For Dynamo's graph. PyTorch decomposes these losses before any table is consulted."""
    losses = (torch.nn.functional.multi_margin_loss, torch.nn.functional.multilabel_margin_loss)
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if node.target in losses):
        target = node.args[1] if len(node.args) > 1 else node.kwargs["target"]
        if (dtype := target.meta["example_value"].dtype) != torch.int64:
            raise EagerValueError(f"{node.target.__name__}: the target must be int64, not {dtype}")


def _rehearse(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raises what eager would. Gives its results if their layout is in doubt, and else None."""
    named = dict(zip((p.name for p in op._schema.arguments), args, strict=False)) | kwargs
    with _disable_current_modes(), no_python_dispatcher(), torch._C.DisableTorchFunction():
        if _has_sizes_from_data(named) and op._opname not in _NOT_AT_SIZE_ONE:
            named = _at_size_one(named)
        if _has_sizes_from_data(named) or not all(map(_can_stand_in, tree_leaves(named))):
            return None
        small = _small_arguments(op, tree_map_only(_SYMBOLS, _hint, named))
        if op is aten.index_put.default and not _is_independent_of_masks(small):
            return None
        keywords = {name: small[name] for name in kwargs}
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([], is_random):
                results = op(*list(small.values())[: len(args)], **keywords)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if "not implemented for" in str(error):  # Only PyTorch's CPU lacks this dtype.
                return None
            if "overflow" in str(error):
                raise EagerOverflowError(f"{op}: a number is out of bounds: {error}") from None
            raise EagerValueError(f"{op} of {_describe((args, kwargs))}: {error}") from None
        tensors = [x for x in tree_leaves(small) if isinstance(x, torch.Tensor)]
        return None if all(x.is_contiguous() for x in tensors) else results


def _describe(arguments: Any) -> str:
    """Eager's message may quote the stand-ins' sizes, so this gives the real ones."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors) or "numbers"


def _hint(number: Any) -> Any:
    """Its value in the call that is being compiled, or None if that depends on data."""
    return number.node.hint if isinstance(number, _SYMBOLS) else number


def _has_sizes_from_data(named: dict[str, Any]) -> bool:
    tensors = [x for x in tree_leaves(named) if isinstance(x, torch.Tensor)]
    strided = [x for x in tensors if x.layout == torch.strided]
    return any(_hint(number) is None for x in strided for number in (*x.shape, *x.stride()))


def _at_size_one(named: dict[str, Any]) -> dict[str, Any]:
    """Sizes of 1 always match each other, and leave the dtypes and numbers to be checked."""

    def single(x: torch.Tensor) -> torch.Tensor:
        return torch.empty([1] * x.ndim, dtype=x.dtype, device="cpu") if _can_stand_in(x) else x

    shapes = {name: [1] * len(named[name]) for name in _SHAPE_PARAMETERS if name in named}
    return tree_map_only(torch.Tensor, single, named) | shapes


def _can_stand_in(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return all(map(_can_stand_in, (value.dtype, value.device, value.layout)))
    if isinstance(value, torch.dtype):
        return value in DTYPES
    if isinstance(value, torch.device):
        return value.type in ("cpu", DEVICE_TYPE)
    if isinstance(value, torch.layout):
        return value == torch.strided
    return not isinstance(value, torch.Generator) and (value is None or _hint(value) is not None)


def _small_arguments(op: OpOverload, named: dict[str, Any]) -> dict[str, Any]:
    shapes = [x.shape for x in tree_leaves(named) if isinstance(x, torch.Tensor)]
    shapes += [named[name] for name in _SHAPE_PARAMETERS if name in named]
    large = sorted({n for shape in shapes for n in map(_hint, shape) if n > _LARGEST_SPECIAL_SIZE})
    smaller = {size: small for small, size in enumerate(large, _LARGEST_SPECIAL_SIZE + 1)}

    def shrink(size: int) -> int:
        return size if op._opname in _UNSHRUNK else smaller.get(size, size)

    def stand_in(name: str, value: Any) -> Any:
        if name in _SHAPE_PARAMETERS:
            return shrink(value)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return 0 if name == "index" else value
        # 0 is always an index, and 1 a divisor or a probability.
        is_index = name in ("index", "indices", "target")
        return _filled_like(value, [shrink(_hint(n)) for n in value.shape], 0 if is_index else 1)

    return {name: tree_map(partial(stand_in, name), value) for name, value in named.items()}


def _filled_like(example: torch.Tensor, shape: list[int], number: int) -> torch.Tensor:
    """Its strides are zero, equal, dense or have gaps just where the example's do."""
    strides = [0] * len(shape)
    axes = zip(
        map(_hint, example.stride()), map(_hint, example.shape), range(len(shape)), strict=True
    )
    last_step, last_stride, dense_step, count = 0, 0, 1, 1
    for step, size, axis in sorted(axes):
        if step != last_step:
            last_step, last_stride = step, count if step == dense_step else 2 * count
        if step != 0:
            strides[axis] = last_stride
            dense_step = step * max(size, 1)
            count += last_stride * (max(shape[axis], 1) - 1) + max(last_stride - count, 0)
    memory = torch.full((count,), number, dtype=example.dtype, device="cpu")
    return memory.as_strided(shape, strides)


def _is_independent_of_masks(index_put: dict[str, Any]) -> bool:
    """How many values fit a mask depends on its data, which a stand-in lacks."""
    indices = [x for x in index_put["indices"] if x is not None]
    if not any(x.dtype in (torch.bool, torch.uint8) for x in indices):
        return True
    return len(indices) == 1 and index_put["values"].numel() == 1


def _in_order_of(model: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The result, with its axes in the same order in memory as the model's."""
    order = order_of(model)
    if model.numel() == 0 or order == order_of(result) or _program_has_read_strides():
        return result
    # The lowering of this copy moves nothing.
    room = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)
    return aten.copy(room, result)


def _program_has_read_strides() -> bool:
    """If so, Dynamo has put the fake tensors' answers into the graph, and they must stay true."""
    return any(
        step.argval in ("stride", "is_contiguous")
        and (step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr)
        for code in torch._guards.TracingContext.get_traced_code() or ()
        for step in dis.get_instructions(code)
    )
