"""Keeps the arithmetic of Python's floats on the host, since a device may have no float64.

`torch.compile` turns a float argument, a float from `item()`, or one that is worked out from sizes,
into a 0-d tensor of float64. It goes to the device once it has the dtype in which it is used.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

import keyrail as kr
from keyrail.torch._layouts import aten
from keyrail.torch._tensors import CPU

_CONVERT = torch.ops.prims.convert_element_type.default
_NUMBERS = (torch.SymFloat, torch.SymInt, torch.SymBool)


def is_python_float(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return example.ndim == 0 and example.dtype == torch.float64 and example.is_cpu
    return isinstance(example, torch.SymFloat)


def stays_on_host(node: Node) -> bool:
    """Whether its result is such a float, or another number that only goes into such floats."""
    is_operand = node.target is aten.scalar_tensor.default and bool(node.users)
    if is_operand and all(is_python_float(user.meta.get("val")) for user in node.users):
        return True
    return is_python_float(node.meta.get("val"))


def place_of_operands(node: Node, values: dict[Node, Any], device: kr.Device) -> kr.Device:
    """Where the 0-d tensors among its arguments belong."""
    if _makes_float(node):
        return CPU
    is_arithmetic = (
        isinstance(node.meta.get("val"), _NUMBERS)
        or node.target in (_CONVERT, aten._to_copy.default)
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
    )
    tensors = (values[x] for x in node.all_input_nodes if isinstance(values[x], kr.Tensor))
    return CPU if is_arithmetic and all(x.is_cpu for x in tensors) else device


def before_widening(user: Node, node: Node) -> Node:
    """What `user` may read in place of `node`, to skip a cast to float64 that it only undoes."""
    if user.target is _CONVERT and node.target is _CONVERT and node.args[1] == torch.float64:
        source = node.args[0]
        if source.meta["val"].is_floating_point():
            return source
    return node


def moved(value: Any, device: kr.Device) -> Any:
    """Takes a single number to or from the host, and leaves all else."""
    is_single = isinstance(value, kr.Tensor) and (value.size == 1) is True
    return value.to(device) if is_single and value.is_cpu != (device == CPU) else value


def _makes_float(node: Node) -> bool:
    is_cast = node.target in (_CONVERT, aten._local_scalar_dense.default)
    return is_cast and is_python_float(node.meta["val"])
