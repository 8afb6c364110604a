"""New tensors: constant and counting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import widened
from keyrail.torch._lowerings.common import check_fits, filled, positions
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import CPU


def _constant(names: str, shape_and_value: Callable[..., tuple[Sequence[int], Any]]) -> None:
    def lower(call: Call, *args: Any, **_: Any) -> Tensor:
        shape, value = shape_and_value(*args)
        if not isinstance(value, Tensor):  # A tensor is only cast.
            check_fits(value, call.dtype, call.device)
        return filled(shape, value, call.dtype, call.device)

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
    # As in PyTorch, only the CPU counts in float64 unasked. Another device may not have it.
    return places.to(kr.float64 if call.device == CPU else widened(call.dtype)) * step + start


def _whole_if_possible(number: Any) -> Any:
    is_whole = type(number) is float and number.is_integer() and abs(number) < 2**53
    return int(number) if is_whole else number


@lowers("arange")
def arange_from_zero(call: Call, end: Any, **_: Any) -> Tensor:
    return arange(call, 0, end)


@lowers("prims::iota")
def iota(call: Call, length: int, *, start: int, step: int, **_: Any) -> Tensor:
    return arange(call, start, start + length * step, step)
