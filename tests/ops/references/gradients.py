"""The backward operators of attention, the norms and pooling, by their formulas in float64."""

import math

import numpy as np

from .layers import attention, windows


def wide(x):
    return None if x is None else x.astype(np.float64)


def summed_like(x, operand, options):
    """Undoes broadcasting, and the repeating of heads."""
    if options.get("enable_gqa"):
        x = x.reshape(*x.shape[:-3], operand.shape[-3], -1, *x.shape[-2:]).sum(-3)
    x = x.sum(tuple(range(x.ndim - operand.ndim)))
    return x.sum(tuple(i for i, n in enumerate(operand.shape) if n == 1), keepdims=True)


def scores_of(query, key, mask, is_causal, options):
    """What the softmax gets, and its slope by the product of a query and a key."""
    if options.get("enable_gqa"):
        key = key.repeat(query.shape[-3] // key.shape[-3], -3)
    slope = 1 / math.sqrt(query.shape[-1]) if options.get("scale") is None else options["scale"]
    scores = wide(query) @ wide(key).mT * slope
    seen = np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal)
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == bool else (seen, scores + mask)
    fill = -np.inf if options.get("fill") is None else options["fill"]
    scores = np.where(seen, scores, scores + fill if options.get("add_fill", False) else fill)
    scores = scores + (0 if options.get("bias") is None else options["bias"])
    return scores, slope * (seen | options.get("add_fill", False))


def log_totals_of(scores):
    totals = np.exp(scores).sum(-1)
    return np.log(np.where(totals == 0, 1, totals))


def attention_with_log_totals(query, key, value, mask=None, is_causal=False, **options):
    added = mask if mask is None or mask.dtype == bool else wide(mask)
    y = attention(*map(wide, (query, key, value)), added, is_causal, **options)
    logs = log_totals_of(scores_of(query, key, mask, is_causal, options)[0])
    dtype = np.result_type(query, key, value)
    return [y.astype(dtype), np.broadcast_to(logs, y.shape[:-1]).astype(np.result_type(dtype, "f"))]


def attention_gradient(gradient, y, logs, query, key, value, mask=None, is_causal=False, **options):
    scores, slope = scores_of(query, key, mask, is_causal, options)
    weights = np.exp(scores - (log_totals_of(scores) if logs is None else logs)[..., None])
    if logs is None and not options.get("safe_softmax", True):
        weights = weights / weights.sum(-1, keepdims=True)
    copies = query.shape[-3] // key.shape[-3] if options.get("enable_gqa") else None
    keys, values = (wide(x.repeat(copies, -3) if copies else x) for x in (key, value))
    gradient = wide(gradient)
    expected = (gradient * (weights @ values if y is None else y)).sum(-1, keepdims=True)
    slopes = np.where(slope == 0, 0, weights * (gradient @ values.mT - expected) * slope)
    found = slopes @ keys, slopes.mT @ wide(query), weights.mT @ gradient
    dtype = np.result_type(query, key, value)
    pairs = zip(found, (query, key, value), strict=True)
    return [summed_like(x, operand, options).astype(dtype) for x, operand in pairs]


def norm_gradient(
    shape, of_mean, of_weight, gradient, x, weight, eps, mean=None, scale=None, centres=True
):
    """In `shape`, elements share a mean along some axes, and a weight along some."""

    def along(vector, axes):
        return wide(vector).reshape([1 if i in axes else n for i, n in enumerate(shape)])

    def centred(values, source):
        return values - source.mean(of_mean, keepdims=True) if centres else values

    dtype = np.result_type(*[each for each in (gradient, x, weight) if each is not None])
    gradient, normal = (wide(each).reshape(shape) for each in (gradient, x))
    if mean is None:
        normal = centred(normal, normal)
        scale = 1 / np.sqrt((normal**2).mean(of_mean, keepdims=True) + eps)
    else:
        normal, scale = normal - along(mean, of_mean), along(scale, of_mean)
    normal = normal * scale
    weighted = gradient if weight is None else gradient * along(weight, of_weight)
    of_x = weighted - normal * (weighted * normal).mean(of_mean, keepdims=True)
    of_x = centred(of_x, weighted) * scale
    sums = [each.sum(of_weight).ravel() for each in (gradient * normal, gradient)]
    return [each.astype(dtype) for each in (of_x.reshape(x.shape), *sums[: 1 + centres])]


def layer_norm_gradient(gradient, x, *args):
    *others, last = range(x.ndim)
    return norm_gradient(x.shape, (last,), tuple(others), gradient, x, *args)


def rms_norm_gradient(gradient, x, weight, eps):
    eps = 2**-23 if eps is None else eps
    return layer_norm_gradient(gradient, x, weight, eps, None, None, False)


def group_norm_gradient(gradient, x, groups, *args):
    shape = len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:])
    return norm_gradient(shape, (2, 3), (0, 3), gradient, x, *args)


def batch_norm_gradient(gradient, x, *args):
    others = 0, *range(2, x.ndim)
    return norm_gradient(x.shape, others, others, gradient, x, *args)


def max_pool_gradient(gradient, indices, sizes):
    planes, area = gradient.shape[: -len(sizes)], math.prod(sizes)
    rows = *planes, math.prod(gradient.shape[-len(sizes) :]), 1
    terms = np.where(indices.reshape(rows) == np.arange(area), wide(gradient).reshape(rows), 0)
    return terms.sum(-2).reshape(*planes, *sizes).astype(gradient.dtype)


def avg_pool2d_gradient(
    gradient,
    sizes,
    kernel,
    stride=None,
    padding=0,
    ceil_mode=False,
    with_padding=True,
    divisor=None,
):
    area = math.prod(sizes)
    settings = kernel, stride, padding, 1, ceil_mode
    places = windows(np.arange(area).reshape(sizes), *settings, fill=area, beyond=area + 1)
    if places.shape[:2] != gradient.shape[-2:]:
        raise ValueError("the windows are not the gradient's")
    shares = wide(gradient) / (divisor or (places < area + with_padding).sum(-1))
    sums = np.zeros((*gradient.shape[:-2], area + 2))
    np.add.at(sums, (..., places), shares[..., None])
    return sums[..., :area].reshape(*gradient.shape[:-2], *sizes).astype(gradient.dtype)


REFERENCES = {
    function.__name__: function
    for function in [
        attention_gradient,
        attention_with_log_totals,
        avg_pool2d_gradient,
        batch_norm_gradient,
        group_norm_gradient,
        layer_norm_gradient,
        max_pool_gradient,
        rms_norm_gradient,
    ]
}
