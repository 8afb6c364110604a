"""Copies and pickles.

A pickle refers to functions and classes by name. It uses the public name where there is one, and
otherwise a name in this module. So this module may not move or drop a name that it imports or
defines for that, and every version of the format has to keep loading.
"""
# ruff: noqa: F401

from __future__ import annotations

import math
import sys
import warnings
from types import ModuleType
from typing import Any, SupportsIndex

from keyrail import _core
from keyrail._core import Device, DType, Operator, Tensor, asarray
from keyrail._functions.dtypes import FloatInfo, IntegerInfo
from keyrail._functions.inspection import NamespaceInfo
from keyrail._functions.sorting import UniqueAllResult, UniqueCountsResult, UniqueInverseResult
from keyrail._gradients.grad_mode import GradMode
from keyrail._graphs.graph import load_graph_bytes
from keyrail._modes.mode_stack import Block
from keyrail._modes.rates import GivenRates, Rates
from keyrail._modes.report import OperatorEstimate
from keyrail._runtime.ops import Namespace, ops
from keyrail._tensors import subclasses
from keyrail._tensors.subclasses import load_subclass

_VERSION = 1
_LARGE_BYTES = 1 << 16  # Below this a copy costs less than avoiding it.


def _is_differentiated(x: Tensor) -> bool:
    return x.requires_grad and ops.autograd.is_enabled() and ops.autograd.is_differentiated(x)


def __copy__(self: Tensor) -> Tensor:
    made = _copy_of_elements(self)
    subclasses.set_state(made, {**subclasses.state_of(self), **subclasses.state_of(made)})
    if (grad := self.grad) is not None:
        made.grad = grad.copy()
    return made


def _copy_of_elements(x: Tensor) -> Tensor:
    if type(x) is Tensor or subclasses.is_wrapper(x):
        return x.copy()
    return x.as_subclass(Tensor).copy().as_subclass(type(x))


def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    from copy import deepcopy

    if _is_differentiated(self):  # A new leaf would lose the gradient that kr.grad is finding.
        made = _copy_of_elements(self)
    elif type(self) is Tensor:
        made = self.detach().copy().requires_grad_(self.requires_grad)
    else:
        load, fields, _ = subclasses.reduce(self)
        made = load(*deepcopy(fields, memo))
    memo[id(self)] = made
    subclasses.set_state(made, deepcopy(subclasses.state_of(self), memo))
    if (grad := self.grad) is not None:
        made.grad = deepcopy(grad, memo)
    return made


def __reduce_ex__(self: Tensor, protocol: SupportsIndex) -> tuple[Any, ...]:
    if _is_differentiated(self):
        raise RuntimeError(
            "pickle: kr.grad is differentiating the tensor, and no gradient can follow it into a "
            "pickle; pickle x.detach()"
        )
    state: Any
    if type(self) is not Tensor:
        load, fields, state = subclasses.reduce(self)
    elif self.requires_grad:
        load, fields, state = load_leaf, (self.detach(),), subclasses.state_of(self)
    else:
        load, fields = _reduce_elements(self, may_share=protocol.__index__() >= 5)
        state = subclasses.state_of(self)
    if (grad := self.grad) is not None and not hasattr(self, "__setstate__"):
        # The second half of a state is assigned attribute by attribute.
        attributes, assigned = state if isinstance(state, tuple) else (state, {})
        state = attributes, {**assigned, "grad": grad}
    return (load, fields) if type(self) is Tensor and not state else (load, fields, state)


class _Call:
    """Is pickled as a call, and so loads as its result."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _reduce_elements(x: Tensor, may_share: bool) -> tuple[Any, tuple[Any, ...]]:
    if may_share and x.is_cpu and not x.is_contiguous() and x.nbytes >= _LARGE_BYTES:
        # A transposed tensor goes as it lies, and is put in order when it loads.
        order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
        if (dense := x.transpose(order)).is_contiguous():
            back = [order.index(axis) for axis in range(x.ndim)]
            return Tensor.contiguous, (_Call(Tensor.transpose, (dense, back)),)
    data: Any = _core.row_major_bytes(x, may_share)
    if may_share:
        from pickle import PickleBuffer

        data = PickleBuffer(data)
    return load_tensor, (_VERSION, x.dtype.name, x.shape, str(x.device), data)


def load_leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_()


def load_tensor(version: int, *fields: Any) -> Tensor:
    if version != _VERSION:
        raise ValueError(f"pickle: the tensor has format {version!r}, which needs a newer Keyrail")
    name, shape, label, data = fields
    dtype = getattr(_core, name, None)
    if not isinstance(dtype, DType):
        raise ValueError(f"pickle: there is no dtype {name!r}")
    size = memoryview(data).nbytes
    if min(shape, default=0) < 0 or size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"pickle: {size} bytes are not a {name} tensor of shape {shape}")
    device = Device(label)
    if device.type != "cpu" and device not in _core.list_devices():
        warnings.warn(f"pickle: {label} is not here, so the tensor is on the CPU", stacklevel=2)
        device = Device("cpu")
    host = _adopted(data) if size >= _LARGE_BYTES else None
    if host is None:
        only_passes = device.type != "cpu" and type(data) is bytes and size > 0
        host = asarray(memoryview(data).cast("B"), device="cpu", copy=not only_passes)
    return host.view(dtype).reshape(shape).to(device)


def _adopted(data: Any) -> Tensor | None:
    """A tensor that takes over the bytearray into which protocol 5 has read the elements."""
    if type(data) is not bytearray:
        return None
    try:
        data.append(data.pop())
    except BufferError:  # It came out of band, and something else has a view of it.
        return None
    return _core.adopt_bytes(data)


def reduce_operator(op: Operator) -> tuple[Any, ...]:
    return load_operator, (op.name,)


def load_operator(name: str) -> Operator:
    if name not in ops:
        raise ValueError(f"pickle: no plugin defines the operator {name!r}")
    return ops[name]


def rename_members(holder: Any) -> None:
    """Has pickles name what a module or a class got from private modules as its own members."""
    is_class = isinstance(holder, type)
    module = holder.__module__ if is_class else holder.__name__
    for name in vars(holder) if is_class else dir(holder):
        member = vars(holder)[name]
        member = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
        home = getattr(member, "__module__", "") if callable(member) else ""
        if home != module and home.startswith(("keyrail._", "keyrail.torch._")):
            member.__module__ = module
            if is_class:
                member.__qualname__ = f"{holder.__qualname__}.{name}"
            if isinstance(member, type):
                rename_members(member)


def keep_names(package: Any, *modules: ModuleType) -> None:
    """Gives new pickles names that last, and has those of the first release found."""
    this = sys.modules[__name__]
    for holder in (package, *modules, Tensor, this):
        rename_members(holder)

    # That release's pickles name its private modules. Their contents are now in these places.
    for stems, holders in {
        "creation devices dispatch_mode dtypes elementwise estimate fake functional grad_mode "
        "graph inspection manipulation ops padding plugins products rates report selection "
        "shorthands sorting statistics streams symbols trace transforms": (package, this, Tensor),
        "attention embeddings layers": (package.nn,),
        "history printing subclasses tensor": (Tensor, package.autograd, this),
        "nodes": (package.Graph,),
    }.items():
        former = _former_module(holders)
        sys.modules.update({f"keyrail._{stem}": former for stem in stems.split()})


def _former_module(holders: tuple[Any, ...]) -> ModuleType:
    module = ModuleType("keyrail._released")
    members = vars(module)
    for holder in reversed(holders):
        members |= {name: x for name in vars(holder) if callable(x := getattr(holder, name))}
    members |= {"_unpickle": load_graph_bytes, "load": load_subclass}
    members |= {"describe": Tensor.__repr__, "show": Tensor.__str__}
    return module
