"""PyTorch's products with packed weights of 8 and 4 bits, which all become `quantized_linear`.

Its codes of 4 bits are also stored as `code + 8`, but each kind of processor has its own order.
"""

from __future__ import annotations

from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import check_same_dtype
from keyrail.torch._table import Call, lowers

_GROUP_SIZES = (32, 64, 128, 256)


@lowers("_weight_int8pack_mm")
def int8_product(call: Call, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    check_same_dtype("_weight_int8pack_mm", x, scales)
    return ops.quantized_linear(x, codes, scales.unsqueeze(-1), 8)


def _int4_product(x: Tensor, codes: Tensor, group_size: int, factors: Tensor) -> Tensor:
    """`factors` has a scale and an offset for each group and row."""
    check_same_dtype("a product with packed weights", x, factors)
    if group_size not in _GROUP_SIZES:
        raise ValueError(f"the group size must be one of {_GROUP_SIZES}, not {group_size}")
    rows, width = codes.shape[0], 2 * codes.shape[1]
    if width % group_size != 0 or factors.shape != (width // group_size, rows, 2):
        raise ValueError(
            f"scales and zeros of shape {factors.shape} do not suit a weight of shape "
            f"{(rows, width)} in groups of {group_size}"
        )
    by_row = ops.copy(factors.reshape(width // group_size, 2 * rows).T)  # One dense transposition.
    scales, offsets = ops.copy(by_row[0::2]), ops.copy(by_row[1::2])
    return ops.quantized_linear(x, codes, scales, 4, offsets)


def _swap_halves(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes that hold the low halves of both, and bytes that hold the high ones."""
    lowered = first >> 4 if first.is_cpu else first // 16  # Fewer devices have shifts.
    return (first & 0x0F) | (second * 16), lowered | (second & 0xF0)


# On the CPU the rows form blocks. Each is stored column by column, with two rows in a byte.


@cache
def _cpu_layout() -> tuple[int, bool]:
    """The rows in a block, and whether a byte pairs its two halves and not two neighbours."""
    with _disable_current_modes():
        rows = torch.arange(256, dtype=torch.int32, device="cpu").unsqueeze(1)
        probe = torch.cat([rows % 2, torch.full_like(rows, 2)], dim=1)
        packed = torch._convert_weight_to_int4pack_for_cpu(probe, 1).flatten().tolist()
    return 2 * packed.index(0x22), packed[0] == 0


def _cpu_blocks(rows: int) -> list[tuple[slice, int, bool]]:
    """The full blocks and the rest: which rows, how many in a block, and how they are paired."""
    if rows % 16 != 0:
        raise ValueError(f"a packed weight needs a multiple of 16 rows, not {rows}")
    size, pairs_halves = _cpu_layout()
    rest = rows % size
    blocks = [(slice(0, rows - rest), size, pairs_halves)] if rows != rest or rows == 0 else []
    return blocks + ([(slice(rows - rest, rows), rest, False)] if rest != 0 else [])


def _joined(parts: list[Tensor]) -> Tensor:
    return ops.concat(parts, 0) if len(parts) > 1 else parts[0]


@lowers("_convert_weight_to_int4pack_for_cpu")
def pack_for_cpu(call: Call, values: Tensor, inner_tiles: int) -> Tensor:
    rows, width = values.shape
    if width % 2 != 0:
        raise ValueError(f"a packed weight needs an even number of columns, not {width}")
    parts = []
    for span, size, pairs_halves in _cpu_blocks(rows):
        part = values[span].to(kr.uint8)
        count = part.shape[0] // size
        if pairs_halves:
            pairs = part.reshape(count, 2, size // 2, width)
        else:
            pairs = part.reshape(count, size // 2, 2, width).swapaxes(1, 2)
        parts.append((pairs[:, 0] | (pairs[:, 1] * 16)).mT.reshape(count * size, width // 2))
    return _joined(parts)


@lowers("_weight_int4pack_mm_for_cpu")
def int4_product_for_cpu(
    call: Call, x: Tensor, packed: Tensor, group_size: int, factors: Tensor
) -> Tensor:
    rows, row_bytes = packed.shape
    parts = []
    for span, size, pairs_halves in _cpu_blocks(rows):
        count = packed[span].shape[0] // size
        columns = packed[span].reshape(count, row_bytes, 2, size // 2)
        firsts, seconds = _swap_halves(columns[:, :, 0], columns[:, :, 1])
        codes = ops.stack([firsts.mT, seconds.mT], 1 if pairs_halves else 2)
        parts.append(codes.reshape(count * size, row_bytes))
    return _int4_product(x, _joined(parts), group_size, factors)


# A program calls the next two on an accelerator. They have the layout of NVIDIA's GPUs, so weights
# that were packed there stay right. Its axes, and the bytes of an int32, are (row // 8, outer tile,
# row % 8, lane, inner tile, parity, side). The column of a byte's low (0) or high (1) half is
# 32 * tile + 16 * side + 8 * half + 2 * lane + parity.


@lowers("_convert_weight_to_int4pack")
def pack_for_gpu(call: Call, pairs: Tensor, inner_tiles: int) -> Tensor:
    """A byte of `pairs` has its first column in its high half."""
    rows, width = pairs.shape[0], 2 * pairs.shape[1]
    if inner_tiles not in (2, 4, 8) or rows % 8 != 0 or width % (16 * inner_tiles) != 0:
        raise ValueError(f"cannot pack a weight of shape {(rows, width)} in {inner_tiles} tiles")
    blocks, outer, inner = rows // 8, width // (16 * inner_tiles), inner_tiles // 2
    halves = pairs.reshape(blocks, 8, outer, inner, 2, 2, 4)
    odd, even = _swap_halves(halves[..., 0, :], halves[..., 1, :])
    packed = ops.permute_dims(ops.stack([even, odd], -1), [0, 2, 1, 5, 3, 6, 4])
    return ops.view_dtype(ops.copy(packed).reshape(blocks, outer, 32, 4 * inner), kr.int32)


@lowers("_weight_int4pack_mm")
def int4_product_for_gpu(
    call: Call, x: Tensor, packed: Tensor, group_size: int, factors: Tensor
) -> Tensor:
    blocks, outer, _, inner = packed.shape
    data = ops.view_dtype(ops.copy(packed), kr.uint8).reshape(blocks, outer, 8, 4, inner, 2, 2)
    halves = ops.stack(list(_swap_halves(data[..., 0, :], data[..., 1, :])), -1)
    codes = ops.permute_dims(halves, [0, 2, 1, 4, 5, 6, 3]).reshape(8 * blocks, 16 * outer * inner)
    return _int4_product(x, codes, group_size, factors)


# These keep the codes, the scales and the bias in one vector of floats, except with Arm's KleidiAI.


@lowers("_dyn_quant_pack_4bit_weight")
def pack_as_floats(
    call: Call, codes: Tensor, scales: Tensor, bias: Tensor | None, *_: int
) -> Tensor:
    if call.dtype != kr.float32:
        call.refuse("in KleidiAI's layout")
    parts = codes, scales, bias
    return ops.concat([x.reshape(-1).to(kr.float32) for x in parts if x is not None], 0)


@lowers("_dyn_quant_matmul_4bit")
def product_of_rounded_inputs(
    call: Call, x: Tensor, packed: Tensor, group_size: int, width: int, rows: int
) -> Tensor:
    if packed.dtype != kr.float32 or x.dtype != kr.float32 or width % 2 != 0:
        call.refuse("except in float32, with an even number of columns")
    if width % group_size != 0 or (group_size != width and group_size % 32 != 0):
        raise ValueError(f"cannot split {width} columns into groups of {group_size}")
    first_scale = rows * width // 2
    first_bias = first_scale + rows * (width // group_size)
    codes = packed[:first_scale].to(kr.uint8).reshape(rows, width // 2)
    scales = packed[first_scale:first_bias].reshape(rows, width // group_size)
    bias = packed[first_bias:] if packed.size > first_bias else None
    return ops.quantized_linear(_rounded_to_bytes(x), codes, scales, 4, None, bias)


def _rounded_to_bytes(x: Tensor) -> Tensor:
    """Each row, on 256 even steps that include 0. A tie rounds away from it."""
    low = ops.minimum(ops.min(x, [-1], keepdims=True), 0.0)
    high = ops.maximum(ops.max(x, [-1], keepdims=True), 0.0)
    density = ops.where(low == high, 1.0, 255.0 / (high - low))
    low, high, levels = low * density, high * density, x * density
    zero = ops.where((low - 128.0) + (high + 127.0) > 0, -128.0 - low, 127.0 - high)
    zero = ops.round(ops.clip(zero, -128.0, 127.0))
    whole = ops.trunc(levels)
    whole = whole + ops.trunc(2.0 * (levels - whole))
    return (ops.clip(whole + zero, -128.0, 127.0) - zero) / density
