"""Operators that make, copy, convert or join tensors, and those that let the host read one."""

import numpy as np

from .adapters import numpy_functions
from .views import strided, view_at


def assign(x, source):
    x[...] = np.copy(source) if isinstance(source, np.ndarray) else source
    return x


def cast(x, dtype):
    """NumPy leaves a float that is out of an integer's range to the processor."""
    result = x.astype(dtype)
    if x.dtype.kind == "f" and result.dtype.kind in "iu":
        limits, wide = np.iinfo(dtype), x.astype(np.float64)
        result[wide >= limits.max] = limits.max
        result[wide <= limits.min] = limits.min
        result[np.isnan(wide)] = 0
    return result


def slice_scatter(base, source, index):
    result = base.copy()
    assign(view_at(result, index), source)
    return result


def strided_scatter(base, source, *region):
    result = base.flatten()
    assign(strided(result, *region), source)
    return result.reshape(base.shape)


def pad(x, widths, mode="constant", values=None):
    if x.ndim == 0:
        return x.copy()
    options = {}
    if values is not None:
        options["constant_values"] = np.resize(np.array(values, x.dtype), (x.ndim, 2))
    return np.pad(x, np.reshape(widths, (-1, 2)), mode, **options)


REFERENCES = {
    **numpy_functions("empty zeros ones full empty_like zeros_like ones_like full_like"),
    **numpy_functions("arange eye concat stack tril triu repeat roll"),
    **dict.fromkeys(["copy", "literal", "read_data"], np.ndarray.copy),
    **dict.fromkeys(["share_data", "note_offset", "proxy::note"], lambda x: None),
    **dict.fromkeys(["copy_", "fill_"], assign),
    "astype": np.ndarray.astype,
    "cast": cast,
    "contiguous": lambda x: np.asarray(x, order="C"),
    "item": lambda x: x.item(),
    "linspace": lambda *args: np.linspace(*args[:4], dtype=args[4] if args[4:] else None),
    "pad": pad,
    "restride": lambda x, strides: x.copy(),
    "slice_scatter": slice_scatter,
    "strided_copy": lambda to, source: (assign(to, source), None)[1],
    "strided_gather": lambda base, *region: strided(base.flatten(), *region).copy(),
    "strided_scatter": strided_scatter,
    "tile": lambda x, counts: np.tile(x, counts).copy(),
    "to": lambda x, device, dtype: x.astype(dtype, copy=False),
    "transfer": lambda x, device: x.copy(),
    "type_as": lambda x, other: x.astype(other.dtype, copy=False),
}
