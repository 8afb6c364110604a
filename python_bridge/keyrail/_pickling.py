"""Copies and pickles of tensors, and pickles of operators.

Stored pickles name this module and its `load_` functions, so none may move, and every version of
the format has to keep loading. docs/python.md describes the format.
"""

from __future__ import annotations

import math
import warnings
from typing import Any, SupportsIndex

from keyrail import _core
from keyrail._core import Device, DType, Operator, Tensor, asarray
from keyrail._runtime.ops import ops
from keyrail._tensors import subclasses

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
