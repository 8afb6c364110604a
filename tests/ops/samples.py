"""The calls that //conformance/samples draws, with NumPy's arrays and dtypes for Keyrail's."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from tests.ops.drawn import ERRORS, draw
from tests.ops.references import REFERENCES, elementwise, special
from tests.ops.references.views import strided

import keyrail as kr

SIZED = [f"{kind}{bits}" for kind in ["int", "uint"] for bits in (8, 16, 32, 64)]
DTYPES = [*map(np.dtype, ["bool", *SIZED, "float16", "float32", "float64", "c8", "c16"])]
# Their results keep an operand's order of axes.
KEEP_ORDER = {*elementwise.REFERENCES, "cast", "astype", "to", "type_as", "restride", "diff"}
KEEP_ORDER |= {"einsum", *special.REFERENCES}


@dataclass
class Sample:
    """Arrays may be aliases of each other."""

    args: tuple
    kwargs: dict = field(default_factory=dict)
    error: type | tuple[type, ...] | None = None  # If None, the reference says whether it fails.
    mentions: tuple = ()  # Values that the error has to quote.

    def __str__(self):
        named = [f"{name}={describe(value)}" for name, value in self.kwargs.items()]
        return f"({', '.join([*map(describe, self.args), *named])})"


def describe(value):
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} {value.shape} strides {value.strides}>"
    if isinstance(value, list):
        return f"[{', '.join(map(describe, value))}]"
    return repr(value)


class NotInNumPyError(Exception):
    pass


def to_numpy(value, buffers):
    if isinstance(value, list):
        items = [to_numpy(item, buffers) for item in value]
        return items if any(isinstance(item, np.ndarray) for item in items) else tuple(items)
    if isinstance(value, kr.Device):
        return str(value)
    if isinstance(value, kr.DType):
        if value in (kr.bfloat16, kr.float8_e4m3fn, kr.float8_e5m2):
            raise NotInNumPyError
        return np.dtype(str(value))
    if not isinstance(value, kr.Tensor):
        return value
    to_numpy(value.dtype, buffers)
    buffer = next((buffer for x, buffer in buffers if kr.shares_storage(x, value)), None)
    if buffer is None:
        buffers.append((value, buffer := kr.ops.samples.storage(value).numpy().copy()))
    return strided(buffer, value.shape, value.stride(), value.storage_offset())


@cache
def _positional_count(op):
    parameters = op.schema.partition(") ->")[0]
    named = parameters.partition("*")[2]
    return len(op.parameters) - sum(f" {name}=" in named for name in op.parameters)


@dataclass
class Spec:
    name: str
    reference: Callable
    ulps: float | None = 0  # The error allowed. With None the values are unspecified.
    floor: float = 0  # Results that are smaller, by cancellation, may err as much as this would.
    row_major: bool = True  # Otherwise a new result is dense in some order of its axes.
    invariants: kr.Operator | None = None  # For results that are not unique.

    @classmethod
    def of(cls, op):
        tolerance = op.attribute("tolerance") or [0, 0]
        ulps, floor = (None, 0) if tolerance == "unspecified" else tolerance
        row_major = op.name not in KEEP_ORDER and not op.name.endswith("_like")
        return cls(op.name, REFERENCES[op.name], ulps, floor, row_major, op.attribute("invariants"))

    def samples(self):
        """All but those in bfloat16 or float8."""
        op = kr.ops[self.name]
        count = _positional_count(op)
        for args, error, mentions in draw(op):
            try:
                args = to_numpy(args, [])
            except NotInNumPyError:
                continue
            kwargs = dict(zip(op.parameters[count:], args[count:], strict=False))
            yield Sample(tuple(args[:count]), kwargs, ERRORS.get(error), tuple(mentions))


SPECS = {op.name: Spec.of(op) for op in kr.ops if op.attribute("samples")}


class Destinations(random.Random):
    def array(self, shape, dtype):
        """A view of any layout into the middle of a larger buffer, where an overrun would show."""
        order = self.sample(range(len(shape)), len(shape))
        steps = self.choices([1, -1, 2, -2], [4, 1, 1, 1], k=len(shape))
        if self.random() < 0.3:
            order, steps = sorted(order), [1] * len(shape)
        sizes = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        buffer = (np.arange(math.prod(sizes) + 6) % 3).astype(dtype)
        view = buffer[3:-3].reshape(sizes)[*(slice(None, None, step) for step in steps), ...]
        return view.transpose([order.index(axis) for axis in range(len(shape))])
