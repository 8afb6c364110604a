"""Which of the adapter's kernels serves each of ATen's operators.

An operator that is not named here is either one of PyTorch's composites, whose parts come back to
the device, or reaches the adapter's general kernel anyway.
"""

from __future__ import annotations

from functools import partial

import torch

import keyrail as kr
from keyrail.torch._table import LOWERINGS

# PyTorch would break these up above the device. They stay whole when no gradient is recorded.
WHOLE = """
    linear matmul scaled_dot_product_attention layer_norm group_norm batch_norm max_pool2d
"""
# Like views, these touch no element.
_METADATA = "is_set_to set_.source_Storage set_.source_Tensor"
# These read memory outside their operand's elements, or make no tensor, so PyTorch's way is better.
_LEFT_TO_PYTORCH = """
    as_strided_copy as_strided_scatter clone copy resize resize_as _unsafe_view lift_fresh_copy
    view_copy unsafe_split unsafe_split_with_sizes _linalg_check_errors
"""
# Autocast follows PyTorch's rules for the CPU. All else that has such a rule runs in float32.
_LOWER = """
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d _convolution
    addbmm addmm baddbmm bmm linalg_vecdot linear matmul mm prelu mkldnn_rnn_layer
    scaled_dot_product_attention _native_multi_head_attention
"""
_WIDEST = "cat stack index_copy"


class Kernels:
    """Registers the adapter's kernels, and more of them as users add lowerings."""

    def __init__(self) -> None:
        self._lowered: set[str] = set()  # Operators, defined or not.
        self._packets: set[str] = set()
        self._note_lowerings()
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("aten::"):
                _serve(name, _kernel(name, self._packets))
                _serve(name, _autocast_policy(name))

    def follow_table(self) -> None:
        packets = self._note_lowerings()
        for name in torch._C._dispatch_get_all_op_names() if packets else ():
            if name.partition(".")[0].removesuffix("_") in packets:
                _serve(name, _kernel(name, packets))
        kr.ops.torch_adapter.forget_recipes()

    def _note_lowerings(self) -> set[str]:
        """Serves the custom operators among the new ones, and gives ATen's new packets."""
        names = {op.name() for op in LOWERINGS if isinstance(op, torch._ops.OpOverload)}
        names |= {name.removesuffix(".default") for name, _ in LOWERINGS.late}
        packets = set()
        for name in names - self._lowered:
            if name.startswith("aten::"):
                packets.add(name.partition(".")[0])
            elif not name.startswith("prims::") and not _has_kernel(name, "PrivateUse1"):
                _serve(name, "replay")  # Or a kernel for all devices would hide the lowering.
        self._lowered |= names
        self._packets |= packets
        return packets


def _serve(name: str, way: str | None) -> None:
    if way is not None:
        kr.ops.torch_adapter.serve(name, way)


def _has_kernel(name: str, key: str) -> bool:
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _kernel(full_name: str, lowered: set[str]) -> str | None:
    name, has_kernel = full_name.removeprefix("aten::"), partial(_has_kernel, full_name)
    if has_kernel("PrivateUse1"):
        return None
    if has_kernel("CompositeImplicitAutograd"):
        return "whole" if name in WHOLE.split() else None
    packet, _, overload = name.partition(".")
    is_lowered = f"aten::{packet.removesuffix('_')}" in lowered
    if not (has_kernel("CPU") or is_lowered) or packet in _LEFT_TO_PYTORCH.split():
        return None
    schema = torch._C._get_schema(f"aten::{packet}", overload)
    is_view = any(x.alias_info is not None and not x.alias_info.is_write for x in schema.returns)
    if is_view or name in _METADATA.split():
        return "metadata" if has_kernel("CPU") else None
    if has_kernel("CPU"):
        return "replay"
    # A composite that takes a device makes an empty tensor there, and fills it.
    tags = getattr(getattr(torch.ops.aten, packet), overload or "default").tags
    makes_tensor = any(x.name == "device" for x in schema.arguments)
    return None if makes_tensor or torch.Tag.inplace_view in tags else "replay"


def _autocast_policy(name: str) -> str | None:
    if not _has_kernel(name, "AutocastCPU"):
        return None
    packet = name.removeprefix("aten::").partition(".")[0]
    return (
        "lower" if packet in _LOWER.split() else "widest" if packet in _WIDEST.split() else "single"
    )
