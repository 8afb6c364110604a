"""Special functions by their integrals, in extended precision. The kernels use other methods."""

import functools
import math

import numpy as np
from numpy import polynomial

from .adapters import real_only

Wide = np.longdouble
PI = np.arccos(Wide(-1))

# The tanh-sinh rule on (0, 1), which a singularity at an end does not disturb.
_STEPS = np.arange(-640, 641, dtype=Wide) / 128
_NODES = 1 / (1 + np.exp(PI * np.sinh(_STEPS)))
_WEIGHTS = PI / 128 * np.cosh(_STEPS) * _NODES * _NODES[::-1]


def integral(f, end):
    return end * (f(end * _NODES) * _WEIGHTS).sum()


def elementwise(count):
    """For a function of so many numbers, and then of options."""

    def adapt(function):
        known = functools.cache(lambda numbers, options: function(*map(Wide, numbers), *options))

        @real_only
        def reference(*args, **kwargs):
            dtype = np.result_type(np.result_type(*args[:count]), np.float16)
            operands = np.broadcast(*(np.asarray(x, dtype) for x in args[:count]))
            options = (*args[count:], *kwargs.values())
            values = [known(tuple(map(float, numbers)), options) for numbers in operands]
            return np.array(values, Wide).astype(dtype).reshape(operands.shape)

        return reference

    return adapt


@elementwise(1)
def bessel(x, kind="j0"):
    n, is_scaled = int(kind[1]), kind.endswith("e")
    if kind[0] == "j":
        return integral(lambda t: np.cos(x * np.sin(t) - n * t), PI) / PI
    if kind[0] == "i":
        value = integral(lambda t: np.exp(x * np.cos(t)) * np.cos(n * t), PI) / PI
        return value * np.exp(-abs(x) * is_scaled)
    if not x > 0:
        return np.nan if x != 0 else np.inf if kind[0] == "k" else -np.inf
    if kind[0] == "k":
        return integral(lambda t: np.exp(x * (is_scaled - np.cosh(t))) * np.cosh(n * t), 7)
    wave = integral(lambda t: np.sin(x * np.sin(t) - n * t), PI)
    decay = integral(lambda t: np.exp(-x * np.sinh(t)) * (np.sinh(t) if n else 1), 7)
    return (wave - 2 * decay) / PI


@elementwise(1)
def airy_ai(x):
    ray = np.exp(1j * PI / 3)
    return integral(lambda t: (ray * np.exp(-(t**3) / 3 - x * ray * t)).imag, 8) / PI


@elementwise(2)
def zeta(s, q):
    """Hermite's formula. The samples have no negative `q`."""
    if s < 1 or np.isnan(s):
        return np.nan
    if s == 1 or q == 0:
        return np.inf

    def rest(t):
        return np.sin(s * np.arctan(t / q)) / np.hypot(q, t) ** s / np.expm1(2 * PI * t)

    return q**-s / 2 + q ** (1 - s) / (s - 1) + 2 * integral(rest, 9)


@elementwise(2)
def gammainc(a, x, upper=False):
    if not (a >= 0 and x >= 0) or a == x == 0:
        return np.nan
    if a == 0 or x == 0:
        return float(upper == (x == 0))
    below = integral(lambda t: t ** (a - 1) * np.exp(-t), x)
    above = integral(lambda t: (x + t) ** (a - 1) * np.exp(-x - t), 150)
    return (above if upper else below) / (above + below)


@elementwise(2)
def orthogonal_polynomial(x, degree, family="legendre"):
    n = math.trunc(float(degree))
    if n <= 0:
        return float(n == 0)
    if family in ("chebyshev_v", "chebyshev_w", "chebyshev_u"):  # They are sums of the first kind.
        sign = {"v": -1, "w": 1, "u": 0}[family[-1]]
        weights = [(2 if k else 1) * (sign if (n - k) % 2 else 1) for k in range(n + 1)]
        return polynomial.chebyshev.chebval(x, np.array(weights, Wide))
    basis = {
        "chebyshev_t": polynomial.Chebyshev,
        "hermite_h": polynomial.Hermite,
        "hermite_he": polynomial.HermiteE,
        "laguerre": polynomial.Laguerre,
        "legendre": polynomial.Legendre,
    }[family]
    return basis(np.array([0] * n + [1], Wide))(x)


REFERENCES = {
    "airy_ai": airy_ai,
    "bessel": bessel,
    "gammainc": gammainc,
    "gcd": np.gcd,
    "orthogonal_polynomial": orthogonal_polynomial,
    "zeta": zeta,
}
