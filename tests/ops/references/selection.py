"""Operators that select by indices or masks, sort, search, or treat tensors as sets."""

import numpy as np
from numpy.exceptions import AxisError

from .adapters import listed, real_only


def take(x, indices, axis=None):
    return np.take(x, indices.astype(np.int64), axis)


def scatter_add(values, indices, axis, size):
    axis %= values.ndim - indices.ndim + 1
    shape = (*values.shape[:axis], size, *values.shape[axis + indices.ndim :])
    sums = np.zeros(shape, np.promote_types(values.dtype, np.float32))
    np.add.at(sums, key([indices.astype(np.int64)], axis), values)
    return sums.astype(values.dtype)


def key(indices, axis):
    return (*[slice(None)] * axis, *indices, ...)


def index(x, indices, axis=0):
    return x[key(indices, axis)].copy()


def index_put(x, indices, values, axis=0):
    x[key(indices, axis)] = np.copy(values)
    return x


def masked_fill(x, mask, value):
    np.copyto(x, np.copy(value), "unsafe", mask.copy())
    return x


def check_all(condition, message="failed", values=None, *, error="value"):
    if not condition.all():
        raise ValueError(message)


def argsort(x, axis=-1, *, descending=False, stable=True):
    if x.ndim == 0:
        raise AxisError(axis, 0)
    if descending:
        x = -x if x.dtype.kind == "f" else ~x
    return np.argsort(x, axis, kind="stable")


def sort(x, axis=-1, **options):
    return np.take_along_axis(x, argsort(x, axis, **options), axis)


def topk(x, k, axis=-1, *, largest=True):
    if x.ndim == 0:
        raise AxisError(axis, 0)
    if not 0 <= k <= np.size(x, axis):
        raise ValueError(k)
    if largest:
        order = np.lexsort([-x if x.dtype.kind == "f" else ~x, x == x], axis)
    else:
        order = argsort(x, axis)
    indices = np.take(order, range(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def isin(x1, x2, *, invert=False):
    """NumPy's own takes two integers of `x1` that round to one float for a match."""
    return np.asarray(np.equal.outer(x1, np.ravel(x2)).any(-1) != invert)


def unique(*parts):
    def reference(x):
        found = np.unique_all(x)
        return [getattr(found, part) for part in parts] if parts else found.values

    return reference


REFERENCES = {
    "argsort": real_only(argsort),
    "check_all": check_all,
    "embedding": lambda rows, table: take(table, rows, 0),
    "gather": take,
    "index": index,
    "index_put_": index_put,
    "isin": isin,
    "masked_fill_": masked_fill,
    "masked_select": lambda x, mask: x[mask],
    "nonzero": listed(np.nonzero),
    "repeat_indices": lambda counts: np.repeat(np.arange(counts.size), counts.tolist()),
    "scatter_add": scatter_add,
    "searchsorted": np.searchsorted,
    "sort": real_only(sort),
    "take": take,
    "take_along_axis": lambda x, at, axis: np.take_along_axis(x, at, axis).copy(),
    "topk": real_only(topk),
    "unique_all": unique("values", "indices", "inverse_indices", "counts"),
    "unique_counts": unique("values", "counts"),
    "unique_inverse": unique("values", "inverse_indices"),
    "unique_values": unique(),
}
