"""New tensors: constant, counting and random."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import widened
from keyrail.torch._lowerings.common import (
    check_fits,
    check_probabilities,
    filled,
    positions,
    widen,
)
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


def _uniform(call: Call, shape: Sequence[int], dtype: kr.DType = kr.float32) -> Tensor:
    if dtype.kind == "c":
        call.refuse("for complex numbers")
    return ops.random_uniform(call.interpreter.random_state(), shape, dtype=dtype)


def _normal(call: Call, shape: Sequence[int]) -> Tensor:
    if call.dtype.kind == "c":
        call.refuse("for complex numbers")
    return ops.random_normal(call.interpreter.random_state(), shape, dtype=widened(call.dtype))


def _shape(like: Tensor | list[int]) -> Sequence[int]:
    return like.shape if isinstance(like, Tensor) else like


@lowers("rand", "rand_like", "uniform")
def rand(call: Call, like: Any, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    unit = _uniform(call, _shape(like), call.dtype)
    return unit if (low, high) == (0, 1) else widen(unit) * (high - low) + low


@lowers("randn", "randn_like", "normal_functional")
def randn(call: Call, like: Any, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    standard = _normal(call, _shape(like))
    return standard if (mean, std) == (0, 1) else standard * std + mean


@lowers("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", "normal.float_float")
def normal(call: Call, mean: Any, std: Any, *_: Any, **__: Any) -> Tensor:
    if isinstance(std, Tensor):
        ops.check_all(std >= 0, "normal needs a std of at least 0, not {}", std)
    return _normal(call, list(map(call.interpreter.evaluate, call.example.shape))) * std + mean


@lowers("randint", "randint.low")
def randint(call: Call, *args: Any, **_: Any) -> Tensor:
    low, high, shape = (0, *args)[-3:]
    return ops.random_integers(call.interpreter.random_state(), shape, low, high)


@lowers("randint_like", "randint_like.low_dtype")
def randint_like(call: Call, x: Tensor, *bounds: int, **_: Any) -> Tensor:
    return randint(call, *bounds, x.shape)


@lowers("randperm")
def randperm(call: Call, count: int, **_: Any) -> Tensor:
    return ops.argsort(randint(call, 2**62, [count]))


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(call: Call, x: Tensor, p: Any = None, **_: Any) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        check_probabilities(p, "the probability of bernoulli")
    return _uniform(call, x.shape) < p


@lowers("native_dropout")
def dropout(call: Call, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, filled(x.shape, True, kr.bool, x.device)
    kept = _uniform(call, x.shape) >= p
    return widen(x) * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@lowers("multinomial")
def multinomial(call: Call, weights: Tensor, count: int, replacement: bool, **_: Any) -> Tensor:
    """Each class waits for an exponential time at its own rate, and the first to finish wins."""
    weights = widen(weights)
    is_valid = (weights >= 0) & (weights < math.inf)
    ops.check_all(is_valid, "a probability of multinomial is inf, nan or below 0: {}", weights)
    ops.check_all(ops.sum(weights, [-1]) > 0, "the probabilities of multinomial add up to 0")
    weights = weights.unsqueeze(-2) if replacement else weights
    shape = [*weights.shape[:-2], count, weights.shape[-1]] if replacement else weights.shape
    speeds = weights / (1e-30 - ops.log1p(-_uniform(call, shape, weights.dtype)))
    if replacement:
        return ops.argmax(speeds, -1)
    return ops.argsort(speeds, descending=True)[..., :count]
