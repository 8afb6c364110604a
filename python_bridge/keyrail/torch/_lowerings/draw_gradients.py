"""How a gamma or beta variate moves with its parameter while its quantile stays the same.

That is the integral, over the tail on either side of the variate, of the density times the score,
divided by the density at the variate. It is taken where the variable has no bounds: over the
logarithm of a gamma variate, and over the logit of a beta variate.
"""

from __future__ import annotations

from collections.abc import Callable

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import positions, widen
from keyrail.torch._table import Call, lowers

_NODES, _FIRST_NODE, _SPACING = 64, -3.0, 0.25


def _tail(step: Tensor, at: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """By a double-exponential rule. `step` has the tail's direction and about its width.

    `at(offsets)` gives the logarithm of the density relative to the variate's, and the score.
    """
    t = positions(_NODES, step.device, step.ndim).to(step.dtype) * _SPACING + _FIRST_NODE
    offsets = step * ops.exp(t - ops.exp(-t))
    log_density, score = at(offsets)
    terms = ops.exp(log_density) * score * offsets * (1 + ops.exp(-t))
    return ops.sum(terms, [0]) * _SPACING


@lowers("_standard_gamma_grad")
def gamma_slope(call: Call, alpha: Tensor, x: Tensor) -> Tensor:
    alpha, x = widen(alpha), widen(x)
    score = ops.log(x) - ops.digamma(alpha)
    width = 1 / (abs(alpha - x) + ops.sqrt(x))
    step = ops.where(x < ops.maximum(alpha, 1), -width, width)
    return x * _tail(step, lambda s: (alpha * s - x * ops.expm1(s), score + s))


@lowers("_dirichlet_grad")
def beta_slope(call: Call, x: Tensor, alpha: Tensor, total: Tensor) -> Tensor:
    """PyTorch wants it divided by `1 - x`."""
    x, alpha, total = widen(x), widen(alpha), widen(total)
    score = ops.log(x) - ops.digamma(alpha) + ops.digamma(total)
    width = 1 / (abs(alpha - total * x) + ops.sqrt(total * x * (1 - x)))
    # The density may be flat for a long way before it falls, unless the tail leads outwards.
    is_lower = x * (total + 2) < alpha + 1

    def at(s: Tensor) -> tuple[Tensor, Tensor]:
        """How the logarithms of `x` and of `1 - x` change. The change differs by the offset."""
        shared = -ops.log1p(ops.where(is_lower, x, 1 - x) * ops.expm1(-abs(s)))
        of_x, of_rest = shared + ops.minimum(s, 0), shared - ops.maximum(s, 0)
        return alpha * of_x + (total - alpha) * of_rest, score + of_x

    return x * _tail(ops.where(is_lower, -width, width), at)
