"""Random numbers. A seed gives the same ones on every device, layout and thread count."""

from __future__ import annotations

import os
from collections.abc import Callable
from numbers import Real
from operator import index
from typing import Any, SupportsIndex, cast

from keyrail._core import DType, Tensor, asarray, float64, int64, mode_top, uint64
from keyrail._functions.dtypes import result_type, widened
from keyrail._runtime.devices import get_default_device
from keyrail._runtime.ops import ops
from keyrail._tensors.symbolic_numbers import as_size
from keyrail.typing import ArrayLike, DeviceLike, DTypeLike, Shape

__all__ = ["Generator", "default_rng"]


class Generator:
    """A Philox4x32-10 stream. Make one with `default_rng`.

    `state` is an int64 tensor of the seed and the number of draws so far. Each draw adds one to
    that number in place, so modes treat it like any other tensor. With no `size`, a draw is 0-d.
    """

    def __init__(self, state: Tensor) -> None:
        self.state = state

    def __reduce__(self) -> tuple[type[Generator], tuple[Tensor]]:
        return type(self), (self.state,)

    def random(
        self,
        size: Shape | None = None,
        dtype: DTypeLike | None = None,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Floats spread evenly over [0, 1), float64 by default."""
        return self.uniform(0.0, 1.0, size, dtype=dtype, device=device)

    def standard_normal(
        self,
        size: Shape | None = None,
        dtype: DTypeLike | None = None,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Normally distributed floats with mean 0 and variance 1, float64 by default."""
        return self.normal(0.0, 1.0, size, dtype=dtype, device=device)

    def uniform(
        self,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        size: Shape | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """`low + (high - low) * random(size)`. The bounds may be arrays."""

        def stretch(unit: Tensor, low: Tensor, high: Tensor) -> Tensor:
            return low + (high - low) * unit

        return self._floats(ops.random_uniform, stretch, (low, high), size, dtype, device)

    def normal(
        self,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        size: Shape | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """`loc + scale * standard_normal(size)`. `loc` and `scale` may be arrays."""

        def stretch(standard: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
            return loc + scale * standard

        return self._floats(ops.random_normal, stretch, (loc, scale), size, dtype, device)

    def integers(
        self,
        low: SupportsIndex,
        high: SupportsIndex | None = None,
        size: Shape | None = None,
        dtype: DTypeLike | None = None,
        endpoint: bool = False,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Equally likely integers in [low, high), or in [0, low); int64 by default.

        With `endpoint` the upper bound is included.
        """
        low, high = (0, as_size(low)) if high is None else (as_size(low), as_size(high))
        if high == 2**64 and not endpoint:  # An operator's integers have 64 bits.
            high, endpoint = high - 1, True
        shape = () if size is None else size
        return self._draw(
            device,
            lambda state: ops.random_integers(
                state, shape, low, high, dtype=dtype, endpoint=endpoint
            ),
        )

    def permutation(
        self, x: SupportsIndex | ArrayLike, axis: int = 0, *, device: DeviceLike | None = None
    ) -> Tensor:
        """A shuffled `arange(x)` for an integer, or else a copy of `x` shuffled along the axis."""

        def order(state: Tensor, count: Any) -> Any:
            keys = ops.random_integers(state, (count,), 0, 2**64 - 1, dtype=uint64, endpoint=True)
            return ops.argsort(keys, stable=True)

        if isinstance(x, SupportsIndex) and getattr(x, "ndim", 0) == 0:
            return self._draw(device, lambda state: order(state, x))
        items = asarray(cast(ArrayLike, x), device=device)
        count = items.swapaxes(0, axis).shape[0]
        return self._draw(items.device, lambda state: items.take(order(state, count), axis=axis))

    def _floats(
        self,
        op: Callable[..., Tensor],
        stretch: Callable[[Tensor, Tensor, Tensor], Tensor],
        parameters: tuple[ArrayLike, ArrayLike],
        size: Shape | None,
        dtype: DTypeLike | None,
        device: DeviceLike | None,
    ) -> Tensor:
        if all(isinstance(each, int | float | Real) for each in parameters):
            shape = () if size is None else size
            return self._draw(device, lambda state: op(state, shape, *parameters, dtype=dtype))
        if device is None:
            device = next((each.device for each in parameters if isinstance(each, Tensor)), None)
        narrow = float64 if dtype is None else result_type(dtype)
        wide = widened(narrow)
        first, second = (asarray(each, wide, device=device) for each in parameters)
        _check_parameters(op, first, second, narrow)
        if size is None:
            size = (first + second).shape
        first, second = ops.broadcast_to(first, size), ops.broadcast_to(second, size)
        # As in the kernels, a half type has uniform numbers of its own but float32's normal ones.
        drawn = wide if op is ops.random_normal else narrow
        return self._draw(
            device, lambda state: stretch(op(state, size, dtype=drawn), first, second).to(narrow)
        )

    def _draw(self, device: DeviceLike | None, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Calls `compute` with the state on the device, and counts the draw unless it fails."""
        taken = ops.take_draws_(self.state)
        try:
            return compute(taken.to(get_default_device() if device is None else device))
        except Exception:
            ops.take_draws_(self.state, 1, taken)
            raise


def _check_parameters(op: object, first: Tensor, second: Tensor, dtype: DType) -> None:
    """What the operators demand of parameters that are numbers."""
    if op is ops.random_normal:
        ops.check_all(~(second < 0), "the scale cannot be negative, and is {}", second)
        return
    width = second - first
    is_finite = ops.isfinite(first.to(dtype)) & ops.isfinite(second.to(dtype)) & ops.isfinite(width)
    ops.check_all(
        is_finite, f"the range from low to high is not finite in {dtype}", error="overflow"
    )
    ops.check_all(width >= 0, "low is above high, since high - low is {}", width)


def default_rng(seed: SupportsIndex | Generator | None = None) -> Generator:
    """A generator for a seed from 0 to 2**64 - 1, or for one that the operating system picks."""
    if isinstance(seed, Generator):
        return seed
    if seed is None:
        if mode_top("proxy") is not None:
            raise RuntimeError(
                "default_rng: a graph would keep this seed and draw the same numbers at each call; "
                "make the generator outside the traced function"
            )
        seed = int.from_bytes(os.urandom(8))
    if not isinstance(seed, SupportsIndex):
        raise TypeError(f"default_rng: the seed must be an integer, not {seed!r}")
    number = index(seed)
    if not 0 <= number < 2**64:
        raise ValueError(f"default_rng: the seed must be from 0 to 2**64 - 1, not {number}")
    return Generator(asarray([number - (number >> 63 << 64), 0], int64, device="cpu"))


def draw_like(
    name: str, x: Tensor, generator: object, compute: Callable[[Tensor], Tensor]
) -> Tensor:
    """One draw on the device of `x`, for the function `name`, which takes a `generator=`."""
    if not isinstance(generator, Generator):
        raise TypeError(
            f"{name}: 'generator' must come from kr.random.default_rng(seed), not be {generator!r}"
        )
    return generator._draw(x.device, compute)


def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator) -> Tensor:
    """Overwrites it with `generator.normal(mean, std, self.shape)`."""
    return _overwrite("normal_", ops.random_normal.out, self, (mean, std), generator)


def uniform_(self: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator) -> Tensor:
    """Overwrites it with `generator.uniform(low, high, self.shape)`."""
    return _overwrite("uniform_", ops.random_uniform.out, self, (low, high), generator)


def _overwrite(
    name: str,
    op: Callable[..., Tensor],
    x: Tensor,
    parameters: tuple[float, float],
    generator: Generator,
) -> Tensor:
    return draw_like(
        name, x, generator, lambda state: op(x, state, x.shape, *parameters, dtype=x.dtype)
    )
