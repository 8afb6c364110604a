"""What a sample is, and the table of each operator's samples."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .draw import Draw


@dataclass
class Sample:
    """Arguments, with NumPy's arrays and dtypes standing for Keyrail's. Arrays may be aliases."""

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


def call(*args, **kwargs):
    return Sample(args, kwargs)


def invalid(error, *args, mentions=(), **kwargs):
    return Sample(args, kwargs, error, tuple(mentions))


@dataclass
class Spec:
    name: str
    reference: Callable
    generator: Callable
    ulps: float | None = 0  # The error allowed. With None the values are unspecified.
    floor: float = 0  # Results that are smaller, by cancellation, may err as much as this would.
    row_major: bool = True  # Otherwise a new result is dense in some order of its axes.

    def draw(self):
        return Draw(zlib.crc32(self.name.encode()))

    def samples(self):
        """The same ones at every run."""
        return self.generator(self.draw())


SPECS: dict[str, Spec] = {}


def samples_for(references, **options):
    """Makes a generator the source of samples for each operator in {name: reference}."""

    def register(generator):
        for name, reference in references.items():
            assert name not in SPECS, name
            SPECS[name] = Spec(name, reference, generator, **options)
        return generator

    return register


def numpy_functions(names):
    return {name: getattr(np, name) for name in names.split()}
