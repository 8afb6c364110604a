"""New tensors: constant and counting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import widened
from keyrail.torch._host_floats import stays_on_host
from keyrail.torch._layouts import aten
from keyrail.torch._lowerings.common import check_fits, filled, positions
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import CPU


def _constant(names: str, shape_and_value: Callable[..., tuple[Sequence[int], Any]]) -> None:
    def lower(call: Call, *args: Any, **_: Any) -> Tensor:
        shape, value = shape_and_value(*args)
        if not isinstance(value, Tensor):  # A tensor is only cast.
            check_fits(value, call.dtype, call.device)
        is_number = call.node.target is aten.scalar_tensor.default and stays_on_host(call.node)
        return filled(shape, value, call.dtype, CPU if is_number else call.device)

    lowers(*names.split())(lower)


# What is empty is zeroed, so that a graph's results never depend on what memory held before.
_constant(
    "zeros empty.memory_format empty_strided empty_permuted _efficientzerotensor",
    lambda shape, *_: (shape, 0),
)
_constant("ones", lambda shape: (shape, 1))
_constant("full", lambda shape, value: (shape, value))
_constant("scalar_tensor", lambda value: ((), value))
_constant("zeros_like empty_like zero", lambda x: (x.shape, 0))
_constant("ones_like", lambda x: (x.shape, 1))
_constant("full_like fill.Scalar fill.Tensor", lambda x, value: (x.shape, value))
_constant("new_zeros new_empty new_empty_strided", lambda x, shape, *_: (shape, 0))
_constant("new_ones", lambda x, shape: (shape, 1))
_constant("new_full", lambda x, shape, value: (shape, value))


@lowers("arange.start", "arange.start_step")
def arange(call: Call, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    start, end, step = map(_whole_if_possible, (start, end, step))
    if all(isinstance(number, int) for number in (start, end, step)):
        return ops.arange(start, end, step, device=call.device)
    places = positions(call.interpreter.evaluate(call.example.shape[0]), call.device)
    if call.dtype.kind != "f":
        return places * int(step) + int(start)
    return places.to(_counting_dtype(call)) * step + start


def _counting_dtype(call: Call) -> kr.DType:
    """As in PyTorch, only the CPU makes floats in float64 unasked. A device may not have it."""
    if call.device != CPU and call.dtype.kind in "fc":
        return widened(call.dtype)
    return kr.complex128 if call.dtype.kind == "c" else kr.float64


def _whole_if_possible(number: Any) -> Any:
    is_whole = type(number) is float and number.is_integer() and abs(number) < 2**53
    return int(number) if is_whole else number


@lowers("arange")
def arange_from_zero(call: Call, end: Any, **_: Any) -> Tensor:
    return arange(call, 0, end)


@lowers("logspace", "logspace.Tensor_Tensor", "logspace.Tensor_Scalar", "logspace.Scalar_Tensor")
def logspace(call: Call, start: Any, end: Any, steps: int, base: float, **_: Any) -> Tensor:
    """It counts from the nearer end. For integers, the ends are truncated first."""
    dtype = _counting_dtype(call)
    given = dtype if call.dtype.kind in "fc" else kr.int64
    start, end = (filled((), x, given, call.device).to(dtype) for x in (start, end))
    places, step = positions(steps, call.device), (end - start) / kr.sym_max(steps - 1, 1)
    early, late = start + step * places.to(dtype), end - step * (steps - 1 - places).to(dtype)
    return ops.pow(base, ops.where(places < kr.sym_max(steps // 2, 1), early, late))


@lowers("fft_fftfreq")
def frequencies(call: Call, count: int, spacing: float, **_: Any) -> Tensor:
    places = (positions(count, call.device) + count // 2) % kr.sym_max(count, 1) - count // 2
    return places.to(_counting_dtype(call)) / (count * spacing)


@lowers("fft_rfftfreq")
def real_frequencies(call: Call, count: int, spacing: float, **_: Any) -> Tensor:
    return positions(count // 2 + 1, call.device).to(_counting_dtype(call)) / (count * spacing)


def _window(name: str, shape: Callable[..., Tensor]) -> None:
    """`shape` takes places from 0 to 1, and then the operator's own arguments."""

    def lower(call: Call, count: int, periodic: bool = True, *args: float, **_: Any) -> Tensor:
        if count == 1:
            return filled([1], 1, call.dtype, call.device)
        places = positions(count, call.device).to(_counting_dtype(call))
        return shape(places / (count if periodic else count - 1), *args)

    packet = getattr(aten, f"{name}_window")
    lowers(*(getattr(packet, each) for each in packet.overloads() if "out" not in each))(lower)


_window("bartlett", lambda t: 1 - abs(2 * t - 1))
_window("hamming", lambda t, alpha=0.54, beta=0.46: alpha - beta * ops.cos(2 * kr.pi * t))
_window("blackman", lambda t: 0.42 - 0.5 * ops.cos(2 * kr.pi * t) + 0.08 * ops.cos(4 * kr.pi * t))


@lowers("prims::iota")
def iota(call: Call, length: int, *, start: int, step: int, **_: Any) -> Tensor:
    return arange(call, start, start + length * step, step)
