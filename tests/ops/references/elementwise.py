"""Operators that work element by element."""

import math
from statistics import NormalDist

import numpy as np

from .adapters import numpy_functions, real_only

erf = np.vectorize(math.erf, otypes=[float])
erfc = np.vectorize(math.erfc, otypes=[float])


def in_float64(function):
    """A function of real numbers, rounded once. Integers become floats as they do for `np.exp`."""

    @real_only
    def reference(x, *args, **kwargs):
        exact = function(x.astype(np.float64), *args, **kwargs)
        return np.asarray(exact).astype(np.result_type(x, np.float16))

    return reference


def more_precisely(function):
    """NumPy's complex functions lose digits near 0, unless they are given more."""

    def reference(x):
        if x.dtype.kind != "c":
            return function(x)
        return np.asarray(function(x.astype(np.clongdouble))).astype(x.dtype)

    return reference


def of_two_floats(function):
    """The operands promote with each other first. NumPy looks for a float for each by itself."""

    @real_only
    def reference(x1, x2):
        dtype = np.result_type(np.result_type(x1, x2), np.float16)
        return function(np.asarray(x1, dtype), np.asarray(x2, dtype))

    return reference


def logical(function):
    return lambda x1, x2: function(np.asarray(x1, bool), np.asarray(x2, bool))


def power(x, y, **kwargs):
    """NumPy takes a square root for an exponent of 0.5, which differs from `pow` at -inf."""
    result = np.pow(x, y, **kwargs)
    if result.dtype.kind != "f":
        return result
    x, y = (np.broadcast_to(np.asarray(v, result.dtype), result.shape).flatten() for v in (x, y))
    return np.pow(x, y).reshape(result.shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def erfinv(x):
    """The normal quantile, and one of Newton's steps for the digits that 1 - x loses."""
    size = abs(x)
    if not size < 1:
        return x * math.inf if size == 1 else math.nan
    root = -NormalDist().inv_cdf((1 - size) / 2) / math.sqrt(2)
    excess = math.erf(root) - size if size < 0.5 else 1 - size - math.erfc(root)
    return math.copysign(root - excess * math.sqrt(math.pi) / 2 * math.exp(root**2), x)


def lgamma(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def digamma(x):
    """In extended precision, from so far up that four terms of Stirling's series are enough."""
    x, pi = x.astype(np.longdouble), np.arccos(np.longdouble(-1))
    z = np.where(x < 0, 1 - x, np.abs(x))
    far = z + 30
    w = 1 / (far * far)
    y = np.log(far) - 1 / (2 * far) - np.polyval([-1 / 240, 1 / 252, -1 / 120, 1 / 12, 0], w)
    y = y - sum(1 / (z + k) for k in range(30))
    reflected = np.where(x == np.rint(x), np.nan, y - pi / np.tan(pi * (x - np.rint(x))))
    return np.where(x == 0, -1 / x, np.where(x < 0, reflected, y))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * erfc(-x / math.sqrt(2)) / 2


def floor_divide(x1, x2):
    """With an infinity, the standard prefers the plain quotient."""
    result = np.floor_divide(x1, x2)
    if result.dtype.kind != "f":
        return result
    x1, x2 = np.asarray(x1, result.dtype), np.asarray(x2, result.dtype)
    return np.where(np.isinf(x1) | np.isinf(x2), x1 / x2, result)


def rounded(x, decimals=0):
    """Bools stay bools, and float16 is computed as float32."""
    wide = {"bool": np.int8, "float16": np.float32}.get(x.dtype.name, x.dtype)
    return np.round(x.astype(wide), decimals).astype(x.dtype)


@real_only
def clip(x, low=None, high=None):
    return x.copy() if low is None and high is None else np.clip(x, low, high)


REFERENCES = {
    **numpy_functions("add subtract multiply divide remainder negative positive square abs sign"),
    **numpy_functions("bitwise_and bitwise_or bitwise_xor bitwise_invert logical_not"),
    **numpy_functions("bitwise_left_shift bitwise_right_shift equal not_equal where allclose"),
    **numpy_functions("floor ceil trunc signbit isnan isinf isfinite real imag exp log sqrt tanh"),
    **numpy_functions("maximum minimum less less_equal greater greater_equal", real_only),
    **numpy_functions("sin cos tan asin acos atan sinh cosh asinh acosh atanh", more_precisely),
    **numpy_functions("expm1 log1p log2 log10", more_precisely),
    **numpy_functions("atan2 hypot logaddexp copysign nextafter", of_two_floats),
    **numpy_functions("logical_and logical_or logical_xor", logical),
    "clip": clip,
    "conj": lambda x: np.conj(x).astype(x.dtype),
    "digamma": in_float64(digamma),
    "erf": in_float64(erf),
    "erfinv": in_float64(np.vectorize(erfinv, otypes=[float])),
    "floor_divide": floor_divide,
    "gelu": in_float64(gelu),
    "lgamma": in_float64(np.vectorize(lgamma, otypes=[float])),
    "pow": power,
    "reciprocal": lambda x: 1 / x,
    "relu": real_only(lambda x: np.maximum(x, x.dtype.type(0))),
    "round": rounded,
    "sigmoid": in_float64(sigmoid),
    "silu": in_float64(lambda x: x * sigmoid(x)),
}
