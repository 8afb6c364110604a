"""Arithmetic on sizes, reads of metadata and of single elements, and assertions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

import keyrail as kr
from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import convert
from keyrail.torch._table import Call, lowers
from keyrail.torch._tensors import CPU

# A float or a bool that depends on data cannot be a symbol, so it stays a 0-d tensor.


def _either(on_numbers: Any, on_tensors: Any) -> Callable[..., Any]:
    def lower(call: Call, *args: Any) -> Any:
        if not any(isinstance(x, Tensor) for x in args):
            return on_numbers(*args)
        result = on_tensors(*args)
        if not isinstance(call.example, torch.SymInt):
            return result
        ops.check_all(ops.isfinite(result), "cannot convert {} to an integer", result)
        return ops.item(result.to(kr.int64))

    return lower


def _dividing(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """These are Python's numbers, so not even a float can be divided by zero."""

    def divide(x: Any, y: Any) -> Tensor:
        divisor = y if isinstance(y, Tensor) else ops.full((), y, x.dtype, device=x.device)
        ops.check_all(divisor != 0, "division by zero", error="zero_division")
        return function(x, y)

    return divide


def _square_root(x: Tensor) -> Tensor:
    ops.check_all(~(x < 0), "math.sqrt needs a number of at least 0, not {}", x)
    return ops.sqrt(x)


def _choose(truth: Any, yes: Any, no: Any) -> Any:
    if type(truth) is not kr.SymBool or truth.hint is not None:
        return yes if truth else no
    # A branch cannot depend on data.
    chosen = ops.where(*(kr.asarray(x, device=CPU) for x in (truth, yes, no)))
    return ops.item(chosen) if chosen.dtype.kind == "i" else chosen


_OPERATORS = "add sub mul pow neg pos abs lshift rshift and_ or_ xor eq ne lt le gt ge"
for _name in _OPERATORS.split():
    _function = getattr(operator, _name)
    lowers(_function)(_either(_function, _function))
for _function in operator.truediv, operator.floordiv, operator.mod:
    lowers(_function)(_either(_function, _dividing(_function)))

for _target, _on_numbers, _on_tensors in [
    (math.ceil, math.ceil, ops.ceil),
    (math.floor, math.floor, ops.floor),
    (math.trunc, math.trunc, ops.trunc),
    (math.pow, operator.pow, ops.pow),
    (round, round, ops.round),
    (torch.sym_int, math.trunc, ops.trunc),
    (torch.sym_float, lambda n: n * 1.0, lambda x: x.to(kr.float64)),
    (torch.sym_max, kr.sym_max, ops.maximum),
    (torch.sym_min, kr.sym_min, ops.minimum),
    (torch.sym_not, lambda truth: truth ^ True, ops.logical_not),
    (torch.sym_ite, _choose, ops.where),
    (torch._sym_sqrt, lambda n: n**0.5, _square_root),
]:
    lowers(_target)(_either(_on_numbers, _on_tensors))


@lowers(torch.sym_sum)
def sym_sum(call: Call, *terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], (list, tuple)) else terms)


@lowers(operator.getitem)
def getitem(call: Call, results: list[Any], position: int) -> Any:
    return results[position]


@lowers("sym_size.int")
def sym_size(call: Call, x: Tensor, dim: int) -> int:
    return x.shape[dim]


@lowers("sym_numel")
def sym_numel(call: Call, x: Tensor) -> int:
    return x.size


@lowers("sym_stride.int", "sym_storage_offset")
def layout_number(call: Call, *_: Any) -> int:
    """PyTorch's layout is meant, which the tensor here need not have."""
    return call.interpreter.evaluate(call.example)


@lowers("sym_is_contiguous")
def sym_is_contiguous(call: Call, *_: Any) -> bool:
    if isinstance(call.example, torch.SymBool) and call.example.node.expr.free_symbols:
        call.refuse("where the answer depends on sizes")
    return bool(call.example)


@lowers("_local_scalar_dense")
def item(call: Call, x: Tensor) -> Any:
    x = x.reshape(())
    if x.dtype.kind in "iu":
        return ops.item(x)
    return x.to(kr.float64) if x.dtype.kind == "f" else x


@lowers("_assert_scalar", "_assert_async", "_assert_async.msg")
def assert_true(call: Call, condition: Any, message: str | None = None) -> None:
    if isinstance(condition, Tensor):
        ops.check_all(convert(condition, kr.bool), message or "an assertion failed", error="guard")
    else:
        kr.assume(condition, message)


@lowers("sym_constrain_range", "sym_constrain_range_for_size")
def constrain_range(call: Call, size: int, *, min: int | None, max: int | None) -> None:
    if min is not None:
        kr.assume(size >= min)
    if max is not None:
        kr.assume(size <= max)


@lowers("_assert_tensor_metadata")
def assert_metadata(call: Call, *_: Any, **__: Any) -> None:
    """The guards on the inputs have settled it."""
