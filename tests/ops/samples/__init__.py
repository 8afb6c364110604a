"""Sample calls, valid and invalid, for every operator, each with a reference written in NumPy.

To cover a new operator, write a generator of `call(...)` and `invalid(...)` under `@samples_for`.
"""

from . import (  # noqa: F401
    copies,
    elementary,
    factories,
    indexing,
    layers,
    networks,
    pointwise,
    rearranging,
    reductions,
    selection,
    sorting,
    statistics,
    streams,
    transforms,
    views,
)
from .spec import SPECS, Sample, Spec

__all__ = ["SPECS", "Sample", "Spec"]
