"""Random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import widened
from keyrail.torch._lowerings.common import as_complex, check_probabilities, filled, vector, widen
from keyrail.torch._lowerings.reductions import search_rows
from keyrail.torch._table import Call, lowers


def _uniform(call: Call, shape: Sequence[int], dtype: kr.DType = kr.float32) -> Tensor:
    return ops.random_uniform(call.interpreter.random_state(), shape, dtype=dtype)


def _normal(call: Call, shape: Sequence[int]) -> Tensor:
    """The parts of a complex number share its variance."""
    state = call.interpreter.random_state()
    if call.dtype.kind != "c":
        return ops.random_normal(state, shape, dtype=widened(call.dtype))
    part = kr.finfo(call.dtype).dtype
    return as_complex(ops.random_normal(state, [*shape, 2], 0.0, math.sqrt(0.5), dtype=part))


def _shape(like: Tensor | list[int]) -> Sequence[int]:
    return like.shape if isinstance(like, Tensor) else like


@lowers("rand", "rand_like", "uniform")
def rand(call: Call, like: Any, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    if call.dtype.kind == "c":
        parts = _uniform(call, [*_shape(like), 2], kr.finfo(call.dtype).dtype)
        return as_complex(parts * (high - low) + low)
    unit = _uniform(call, _shape(like), call.dtype)
    return unit if (low, high) == (0, 1) else widen(unit) * (high - low) + low


@lowers("randn", "randn_like", "normal_functional")
def randn(call: Call, like: Any, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    standard = _normal(call, _shape(like))
    if call.dtype.kind == "c":
        return standard * std + complex(mean, mean)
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


@lowers("randperm", "randperm.generator")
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
    if count < 1 or (not replacement and count > weights.shape[-1]):
        raise ValueError(f"multinomial: cannot draw {count} of {weights.shape[-1]} classes")
    weights = widen(weights)
    is_valid = (weights >= 0) & (weights < math.inf)
    ops.check_all(is_valid, "a probability of multinomial is inf, nan or below 0: {}", weights)
    ops.check_all(ops.sum(weights, [-1]) > 0, "the probabilities of multinomial add up to 0")
    if replacement:
        totals = ops.cumulative_sum(weights / ops.max(weights, [-1], keepdims=True), -1)
        draws = _uniform(call, [*weights.shape[:-1], count], weights.dtype)
        return search_rows(totals / totals[..., -1:], draws, "right")  # The last bound is 1.
    # Each class waits for an exponential time at its own rate, and the first to finish win.
    speeds = weights / (1e-30 - ops.log1p(-_uniform(call, weights.shape, weights.dtype)))
    return ops.argsort(speeds, descending=True)[..., :count]


@lowers("rrelu_with_noise_functional")
def rrelu(
    call: Call, x: Tensor, noise: Tensor, low: float, high: float, training: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    if not training:
        return ops.where(x > 0, x, widen(x) * ((low + high) / 2)), noise
    slopes = ops.where(x <= 0, rand(call, x, low, high).to(x.dtype), 1.0)
    return x * slopes, slopes


@lowers("poisson")
def poisson(call: Call, rate: Tensor, *_: Any) -> Tensor:
    return ops.random_poisson(call.interpreter.random_state(), rate)


@lowers("binomial")
def binomial(call: Call, count: Tensor, p: Tensor, *_: Any) -> Tensor:
    """Eager takes what is out of range for the nearest end of it."""
    count, p = kr.broadcast_arrays(ops.maximum(count, 0), ops.clip(p, 0, 1))
    is_nan = ops.isnan(count) | ops.isnan(p)
    trials, p = ops.where(is_nan, 0.0, count).to(kr.int64), ops.where(is_nan, 0.0, p)
    drawn = ops.random_binomial(call.interpreter.random_state(), trials, p)
    return ops.where(is_nan & (count != 0), math.nan, drawn.to(call.dtype))


@lowers("_standard_gamma")
def gamma(call: Call, concentration: Tensor, *_: Any) -> Tensor:
    """It is never 0, so that its logarithm is finite."""
    drawn = ops.random_gamma(call.interpreter.random_state(), concentration)
    return ops.maximum(drawn, kr.finfo(call.dtype).smallest_normal)


@lowers("_sample_dirichlet")
def dirichlet(call: Call, concentration: Tensor, *_: Any) -> Tensor:
    """Gamma variates over their sum. They are drawn as logarithms, since small ones underflow."""
    alpha, limits = widen(vector(concentration)), kr.finfo(call.dtype)
    ops.check_all(alpha >= 0, "the concentration must not be negative, but one is {}", alpha)
    larger = ops.random_gamma(call.interpreter.random_state(), alpha + 1)
    shrink = ops.log1p(-_uniform(call, alpha.shape, alpha.dtype)) / alpha
    shares = ops.softmax(ops.log(larger) + shrink, -1)
    return ops.clip(shares, limits.smallest_normal, 1 - limits.eps / 2)
