"""What each operator should give, written in NumPy.

A reference takes the operator's arguments, with NumPy's arrays and dtypes. It writes to them where
the operator does, returns views where it does, and raises the class of error that it should.
"""

from . import (
    copies,
    elementwise,
    gradients,
    layers,
    linalg,
    quantized,
    reductions,
    selection,
    special,
    streams,
    views,
    windows,
)

FAMILIES = [
    copies,
    elementwise,
    gradients,
    layers,
    linalg,
    quantized,
    reductions,
    selection,
    special,
    streams,
    views,
    windows,
]
REFERENCES = {name: function for family in FAMILIES for name, function in family.REFERENCES.items()}
