"""Elementwise operators. Operands are cast first, so that NumPy's promotion never has a say."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._inductor.inductor_prims  # It defines fma, which Dynamo writes for optimizers.

import keyrail as kr
from keyrail import Tensor, ops
from keyrail._functions.dtypes import widened
from keyrail._runtime.exports import PLACES
from keyrail.torch._eager_habits import ANGLE_SEES_NEGATIVE_ZERO, CLAMP_IGNORES_LOOSE_BOUNDS
from keyrail.torch._lowerings.common import (
    check_fits,
    convert,
    filled,
    from_parts,
    may_be_one,
    operand,
    widen,
)
from keyrail.torch._table import Call, lowers, lowers_as_given
from keyrail.torch._tensors import DTYPES


def _settled(x: Any) -> Any:
    """The layout of a result would depend on whether an expanded axis has size 1."""
    axes = zip(x.shape, x.stride(), strict=True) if isinstance(x, Tensor) else ()
    return ops.copy(x) if any((step == 0) is True and may_be_one(n) for n, step in axes) else x


def _operands(call: Call, dtype: kr.DType, args: tuple[Any, ...]) -> list[Any]:
    values = [operand(_settled(x), dtype) for x in args]
    if not any(isinstance(x, Tensor) for x in values):
        values[0] = filled((), values[0], dtype, call.device)
    return values


def tensor_operands(call: Call, *args: Any) -> list[Tensor]:
    """Tensors or numbers, as tensors of the result's dtype."""
    values = _operands(call, call.dtype, args)
    return [x if isinstance(x, Tensor) else filled((), x, call.dtype, call.device) for x in values]


def _tightened(dtype: kr.DType, side: str, bound: Any) -> Any:
    if not isinstance(bound, (int, kr.SymInt)) or dtype.itemsize == 8:
        return bound
    info = kr.iinfo(dtype)
    return kr.sym_max(bound, info.min) if side == "min" else kr.sym_min(bound, info.max)


def _arithmetic(
    names: str,
    function: Callable[..., Tensor],
    *,
    wraps: bool = True,
    bounds: tuple[str, ...] = (),
    of_complex: Callable[..., Tensor] | None = None,
) -> None:
    """Computes in the result's dtype, or for a half type in float32 if that could round less.

    `bounds` says "min" or "max" for each argument after the first, if they are limits.
    """
    is_one_step = isinstance(function, type(ops.add))

    def lower(call: Call, *args: Any, **options: Any) -> Tensor:
        dtype = call.dtype
        if of_complex is not None and dtype.kind == "c":
            return of_complex(*tensor_operands(call, *args))
        if bounds and dtype.kind in "iu" and CLAMP_IGNORES_LOOSE_BOUNDS:
            args = args[0], *map(partial(_tightened, dtype), bounds, args[1:])
        for x in args if bounds or not wraps else ():
            if not isinstance(x, Tensor):
                check_fits(x, dtype, call.device)
        if not (is_one_step and all(isinstance(x, Tensor) and x.dtype == dtype for x in args)):
            dtype = widened(dtype)
        return function(*_operands(call, dtype, args), **options)

    lowers(*names.split())(lower)


def _comparison(names: str, function: Callable[..., Tensor]) -> None:
    def lower(call: Call, *args: Any) -> Tensor:
        return function(*promoted(call, *args))

    lowers(*names.split())(lower)


def promoted(call: Call, x: Any, y: Any) -> list[Any]:
    """The node's first two arguments, in the dtype in which PyTorch compares them."""
    dtype = DTYPES[torch.result_type(*map(_stand_in, call.node.args[:2]))]
    return _operands(call, dtype, (x, y))


def _stand_in(argument: Any) -> Any:
    """Something that promotes as the argument does: a number, a 0-d tensor or another tensor."""
    example = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    if isinstance(example, torch.Tensor):
        return torch.empty([0] * min(example.ndim, 1), dtype=example.dtype, device="cpu")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


def _power(x: Any, y: Any) -> Tensor:
    """The exponents for which PyTorch has short cuts, and the integers that NumPy refuses."""
    if type(y) in (int, float) and isinstance(x, Tensor) and x.dtype.kind != "b":
        short_cuts: dict[float, Callable[[], Tensor]] = {
            1: lambda: x,
            2: lambda: x * x,
            3: lambda: x * x * x,
            0.5: lambda: ops.sqrt(x),
            -0.5: lambda: 1 / ops.sqrt(x),
            -1: lambda: 1 / x,
            -2: lambda: 1 / (x * x),
        }
        if y in short_cuts and (y > 0 or x.dtype.kind != "i"):
            return short_cuts[y]()
    if isinstance(y, Tensor) and y.dtype.kind == "i":
        return ops.where((y < 0) & (abs(x) != 1), 0, ops.pow(x, ops.where(y < 0, y & 1, y)))
    return ops.pow(x, y)


def _is_float(x: Any, y: Any) -> bool:
    return (x if isinstance(x, Tensor) else y).dtype.kind == "f"


def _dividing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch refuses to divide an integer by zero, where NumPy and Keyrail give 0."""

    def divide(x: Any, y: Any, **options: Any) -> Tensor:
        tensor = x if isinstance(x, Tensor) else y
        if tensor.dtype.kind in "iu" and not (type(y) is int and y != 0):
            divisor = y if isinstance(y, Tensor) else filled((), y, tensor.dtype, tensor.device)
            can_divide = divisor != 0
            if (tensor.size == 0) is not False:  # With no elements, nothing is divided.
                can_divide = can_divide | (filled((), tensor.size, kr.int64, tensor.device) == 0)
            ops.check_all(can_divide, "integer division by zero", error="zero_division")
        return function(x, y, **options)

    return divide


def _floor_divide(x: Any, y: Any) -> Tensor:
    """At infinities PyTorch follows Python, and Keyrail the array API standard."""
    result = ops.floor_divide(x, y)
    if not _is_float(x, y):
        return result
    opposed = (abs(y) == math.inf) & (x * y < 0)
    return ops.where((abs(x) == math.inf) & (y != 0), math.nan, ops.where(opposed, -1.0, result))


def _divide(x: Any, y: Any, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return ops.divide(x, y)
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    if _is_float(x, y):
        return ops.trunc(ops.divide(x, y))
    return ops.floor_divide(x, y) + _rounded_down(x, y)


def _rounded_down(x: Any, y: Any) -> Tensor:
    """Where the quotient of integers is negative and not whole."""
    return (ops.remainder(x, y) != 0) & ops.logical_xor(x < 0, y < 0)


def _fmod(x: Tensor, y: Any) -> Tensor:
    if _is_float(x, y):
        return ops.copysign(ops.remainder(abs(x), abs(y)), x)
    rest = ops.remainder(x, y)
    return ops.where(_rounded_down(x, y), rest - y, rest)


def _sign(x: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return ops.where(ops.isnan(x), 0.0, ops.sign(x))
    return x if x.dtype.kind == "b" else ops.sign(x)


def _angle(x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        return ops.atan2(x.imag, x.real)
    x = x if x.dtype.kind == "f" else x.to(kr.float32)
    is_negative = ops.signbit(x) if ANGLE_SEES_NEGATIVE_ZERO else x < 0
    return ops.where(ops.isnan(x), x, is_negative.to(x.dtype) * kr.pi)


def _skipping_nan(pick: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: ops.where(x != x, y, ops.where(y != y, x, pick(x, y)))


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


def _complex_sigmoid(z: Tensor) -> Tensor:
    is_left = z.real < 0
    small = ops.exp(ops.where(is_left, z, -z))  # It cannot overflow.
    return ops.where(is_left, small, 1.0) / (1 + small)


def _complex_logaddexp(x: Tensor, y: Tensor) -> Tensor:
    is_less = x.real < y.real
    low, high = ops.where(is_less, x, y), ops.where(is_less, y, x)
    # Equal infinities have no difference.
    infinite = ops.where(low.real < 0, low, ops.log(ops.exp(low) + ops.exp(high)))
    is_tie = ops.isinf(low.real) & (low.real == high.real)
    result = ops.where(is_tie, infinite, high + ops.log1p(ops.exp(low - high)))
    return ops.where(ops.isnan(x) | ops.isnan(y), complex(math.nan, math.nan), result)


# Keyrail's operators of these names take only real numbers.
_OF_COMPLEX: dict[str, Callable[..., Tensor]] = {
    "sigmoid": _complex_sigmoid,
    "silu": lambda z: z * _complex_sigmoid(z),
    "logaddexp": _complex_logaddexp,
}

for _name in PLACES["torch"]:  # Their definitions say that PyTorch's are the same.
    _arithmetic(_name, ops[_name], of_complex=_OF_COMPLEX.get(_name))
for _name in "and", "or", "xor":
    _arithmetic(
        f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor",
        ops[f"bitwise_{_name}"],
    )
    lowers_as_given(f"logical_{_name}", ops[f"logical_{_name}"])
for _name, _short in ("left", "__lshift__"), ("right", "__rshift__"):
    _arithmetic(
        f"bitwise_{_name}_shift.Tensor bitwise_{_name}_shift.Tensor_Scalar "
        f"bitwise_{_name}_shift.Scalar_Tensor {_short}.Tensor {_short}.Scalar",
        ops[f"bitwise_{_name}_shift"],
    )
for _short, _name in {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}.items():
    _comparison(f"{_short}.Tensor {_short}.Scalar", ops[_name])

_arithmetic("mul.Tensor mul.Scalar", ops.multiply)
_arithmetic("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar", ops.divide)
_arithmetic("div.Tensor_mode div.Scalar_mode", _dividing(_divide))
_arithmetic("floor_divide floor_divide.Scalar", _dividing(_floor_divide))
_arithmetic("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", _dividing(ops.remainder))
_arithmetic("fmod.Tensor fmod.Scalar", _dividing(_fmod))
_arithmetic("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", _power, wraps=False)
_arithmetic("neg", ops.negative)
_arithmetic("bitwise_not", ops.bitwise_invert)
_arithmetic("copysign.Tensor copysign.Scalar", ops.copysign)
_arithmetic("clamp clamp.Tensor hardtanh", ops.clip, bounds=("min", "max"))
_arithmetic("clamp_min clamp_min.Tensor", ops.maximum, bounds=("min",))
_arithmetic("clamp_max clamp_max.Tensor", ops.minimum, bounds=("max",))
_arithmetic("fmax", _skipping_nan(ops.maximum))
_arithmetic("fmin", _skipping_nan(ops.minimum))
_arithmetic("round.decimals", ops.round)
_arithmetic("gelu", ops.gelu)
_arithmetic("rsqrt", lambda x: 1 / ops.sqrt(x))
_arithmetic("exp2", lambda x: ops.pow(2.0, x))
_arithmetic("leaky_relu", lambda x, slope: ops.where(x > 0, x, x * slope))
_arithmetic("elu", _elu)
_arithmetic("prims::fma", lambda x, y, z: x * y + z)
lowers_as_given("abs", ops.abs)
lowers_as_given("sign", _sign)
lowers_as_given("angle", _angle)
lowers_as_given("isnan", ops.isnan)
lowers_as_given("isinf", ops.isinf)
lowers_as_given("signbit", lambda x: ops.signbit(x) if x.dtype.kind == "f" else x < 0)
lowers_as_given("logical_not", ops.logical_not)
lowers_as_given("_conj _conj_physical conj_physical", ops.conj)
lowers_as_given("_neg_view", ops.negative)
lowers_as_given("complex", from_parts)
lowers_as_given(
    "polar", lambda size, angle: from_parts(size * ops.cos(angle), size * ops.sin(angle))
)


def _scaled_sum(function: Callable[..., Tensor], reverse: bool = False) -> Callable[..., Tensor]:
    def lower(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
        x, y = (y, x) if reverse else (x, y)
        dtype = call.dtype
        if type(alpha) in (int, float) and alpha == 1:
            return function(*_operands(call, dtype, (x, y)))
        y, x, alpha = _operands(call, widened(dtype), (y, x, alpha))
        return function(x, y * alpha)

    return lower


lowers("add.Tensor", "add.Scalar")(_scaled_sum(ops.add))
lowers("sub.Tensor", "sub.Scalar")(_scaled_sum(ops.subtract))
lowers("rsub.Tensor", "rsub.Scalar")(_scaled_sum(ops.subtract, reverse=True))


@lowers("nextafter")
def nextafter(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return ops.nextafter(*_operands(call, call.dtype, (x, y)))


@lowers("where.self", "prims::where")
def where(call: Call, condition: Tensor, x: Any, y: Any) -> Tensor:
    return ops.where(convert(condition, kr.bool), *_operands(call, call.dtype, (x, y)))


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    check_fits(value, x.dtype, x.device)
    return where(call, mask, value, x)


@lowers("threshold_backward")
def threshold_backward(call: Call, gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return where(call, widen(x) <= threshold, 0, gradient)
