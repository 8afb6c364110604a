"""Matrix products and the layers of a network."""

import math
from itertools import groupby, pairwise, product

import numpy as np

from .streams import dropout


def in_double_precision(function):
    """Computes with float64 or complex128 in place of narrower floats, and rounds once."""

    def widen(x):
        inexact = isinstance(x, np.ndarray) and x.dtype.kind in "fc"
        return x.astype(np.result_type(x, np.float64)) if inexact else x

    def reference(*args, **kwargs):
        dtype = np.result_type(*[arg for arg in args[:3] if isinstance(arg, np.ndarray)])
        return np.asarray(function(*map(widen, args), **kwargs)).astype(dtype)

    return reference


def linear(x, weight, bias=None):
    return x @ weight.T if bias is None else x @ weight.T + bias


def matmul_of_bytes(x1, x2, bias, dtype):
    x1, x2 = (x.copy().view(dtype)[..., 0] if x.dtype == np.uint8 else x for x in (x1, x2))
    if bias is None:
        return in_double_precision(np.matmul)(x1, x2)
    return in_double_precision(linear)(x1, x2.T, bias)


def einsum(subscripts, operands):
    dtype = np.result_type(*operands)
    wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
    return np.array(np.einsum(subscripts, *(x.astype(wide) for x in operands)), dtype)


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    lines = x.astype(np.float64).reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    y = np.moveaxis(layer_norm(lines, eps=eps).reshape(x.shape), 1, -1)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    given = [each for each in (x, weight, bias) if each is not None]
    return np.moveaxis(y, -1, 1).astype(np.result_type(*given))


def rms_norm(x, weight=None, eps=None):
    eps = 2**-23 if eps is None else eps
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (1 if weight is None else weight)


def batch_norm(x, mean, variance, weight=None, bias=None, eps=1e-5):
    y = (np.moveaxis(x, 1, -1).astype(np.float64) - mean) / np.sqrt(
        variance.astype(np.float64) + eps
    )
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return np.moveaxis(y, -1, 1).astype(x.dtype)


def batch_norm_training(
    x, old_mean=None, old_var=None, weight=None, bias=None, momentum=0.1, eps=1e-5
):
    lines = np.moveaxis(x, 1, 0).reshape(x.shape[1], math.prod(x.shape[:1] + x.shape[2:]))
    lines = lines.astype(np.float64)
    mean, variance = lines.mean(1), lines.var(1)
    moved = [
        new if old is None else old + (new - old) * momentum if lines.size else old
        for old, new in [(old_mean, mean), (old_var, lines.var(1, ddof=1))]
    ]
    statistics = [each.astype(np.result_type(x, np.float32)) for each in (mean, variance, *moved)]
    return [batch_norm(x, mean, variance, weight, bias, eps), *statistics]


def dropout_attention(query, key, value, state, p=0.5, *args, **options):
    def drop(weights, value):
        batch = np.broadcast_shapes(weights.shape[:-2], value.shape[:-2])
        return dropout(np.broadcast_to(weights, batch + weights.shape[-2:]), state, p) @ value

    return attention(query, key, value, *args, **options, weigh=drop)


def attention(query, key, value, mask=None, is_causal=False, *, scale=None, **options):
    if options.get("enable_gqa"):
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    fill = -np.inf if options.get("fill") is None else options["fill"]
    seen = np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal)
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == bool else (seen, scores + mask)
    scores = np.where(seen, scores, scores + fill if options.get("add_fill") else fill)
    if options.get("bias") is not None:
        scores = scores + options["bias"]
    sees_nothing = (scores == -np.inf).all(-1, keepdims=True) & options.get("safe_softmax", True)
    return options.get("weigh", np.matmul)(np.where(sees_nothing, 0, softmax(scores)), value)


def pair(setting):
    return tuple(np.broadcast_to(setting, 2).tolist())


def windows(x, kernel, stride, padding, dilation=1, ceil_mode=False, fill=0, beyond=None):
    """(..., rows, columns, taps). `beyond` is what an overhanging window reads past the padding."""
    sides = (
        np.reshape(padding, (2, 2)) if np.size(padding) == 4 else [[p, p] for p in pair(padding)]
    )
    places = []
    settings = x.shape[-2:], pair(kernel), pair(stride or kernel), pair(dilation), sides
    for size, taps, step, gap, (before, after) in zip(*settings, strict=True):
        last = before + size + after - (taps - 1) * gap - 1
        stop = min(last + step, before + size) if ceil_mode else last + 1
        if stop <= 0:
            raise ValueError("no window fits")
        places.append(np.arange(0, stop, step)[:, None] + np.arange(taps) * gap)
    leading = [(0, 0)] * (x.ndim - 2)
    x = np.pad(x, [*leading, *sides], constant_values=fill)
    x = np.pad(x, [*leading, (0, 4), (0, 4)], constant_values=fill if beyond is None else beyond)
    found = x[..., places[0][:, None, :, None], places[1][None, :, None, :]]
    return found.reshape(*found.shape[:-2], found.shape[-2] * found.shape[-1])


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    found = windows(x, weight.shape[2:], stride, padding, dilation)
    filters = weight.reshape(*weight.shape[:2], found.shape[-1])
    parts = zip(np.split(found, groups, -4), np.split(filters, groups), strict=True)
    y = np.concat([np.einsum("...chwt,oct->...ohw", *part) for part in parts], -3)
    return y if bias is None else y + bias[:, None, None]


def max_pool2d(x, kernel, stride=None, padding=0, *options):
    return windows(x, kernel, stride, padding, *options, fill=-np.inf).max(-1)


def max_pool2d_indices(x, kernel, stride=None, padding=0, *options):
    area = x.shape[-2] * x.shape[-1]
    found = windows(x, kernel, stride, padding, *options, fill=-np.inf)
    places = np.arange(area).reshape(x.shape[-2:])
    places = windows(places, kernel, stride, padding, *options, fill=area)
    wins = (found == found.max(-1, keepdims=True)) | np.isnan(found)
    return np.where(wins, places, area).min(-1)


def avg_pool2d(x, kernel, stride=None, padding=0, ceil_mode=False, with_padding=True, divisor=None):
    geometry = kernel, stride, padding, 1, ceil_mode
    counts = windows(np.ones(x.shape[-2:]), *geometry, fill=with_padding, beyond=0).sum(-1)
    return windows(x, *geometry).sum(-1) / (divisor or counts)


def scaled_matmul(x1, x2, scale1, scale2, bias=None, dtype=None):
    product = x1.astype(np.float64) @ x2.astype(np.float64) * scale1 * scale2
    return (product if bias is None else product + bias).astype(dtype or np.float32)


def grouped_matmul(x, y, ends):
    dtype = np.result_type(x, y)
    stack = ends.shape if x.ndim == y.ndim else ()
    x, y, result = x.astype(float), y.astype(float), np.zeros((*stack, x.shape[-2], y.shape[-1]))
    for group, part in enumerate(map(slice, [0, *ends], ends)):
        if y.ndim == 3:
            result[part] = x[part] @ y[group]
        elif x.ndim == 3:
            result[:, part] = x[group] @ y[:, part]
        else:
            result[group] = x[:, part] @ y[part]
    return result.astype(dtype)


def embedding_bag(x, table, offsets=None, mode="mean", factors=None, has_last=False, padding=None):
    if offsets is None:
        bounds = np.arange(len(x) + 1) * x.shape[1]
    else:
        bounds = offsets.tolist() + ([] if has_last else [x.size])
    rows = table[x.ravel()].astype(np.float64) * (1 if factors is None else factors.reshape(-1, 1))
    kept = x.ravel() != (-1 if padding is None else padding % len(table))
    y = np.zeros((len(bounds) - 1, table.shape[1]), table.dtype)
    for i, (start, stop) in enumerate(pairwise(bounds)):
        if kept[start:stop].any():
            y[i] = getattr(np, mode)(rows[start:stop][kept[start:stop]], 0)
    return y


def cross_entropy(x, target, weight=None, ignored=-100, reduction="mean", smoothing=0.0):
    axis = min(1, x.ndim - 1)
    classes = x.shape[axis]
    weight = np.ones(classes) if weight is None else weight.astype(np.float64)
    costs = -np.moveaxis(log_softmax(x.astype(np.float64), axis), axis, -1) * weight
    if target.dtype.kind == "f":
        chances, kept = np.moveaxis(target, axis, -1).astype(np.float64), True
        total = np.prod(costs.shape[:-1])
    else:
        kept = target != ignored
        chances = (target[..., None] == np.arange(classes)) & kept[..., None]
        total = (chances * weight).sum()
    losses = ((chances * (1 - smoothing) + smoothing / classes) * costs).sum(-1) * kept
    found = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction]
    return np.asarray(found).astype(x.dtype)


def alignments(x, targets, input_lengths, target_lengths, blank):
    """For each sample, every sequence of classes that spells its target, and its probability."""
    ends = np.cumsum(target_lengths.tolist(), dtype=int)
    for i, (steps, length) in enumerate(
        zip(input_lengths.tolist(), target_lengths.tolist(), strict=True)
    ):
        target = targets[i, :length] if targets.ndim == 2 else targets[ends[i] - length : ends[i]]
        yield {
            path: np.exp(x[range(steps), i, path].sum(dtype=np.float64))
            for path in product(range(x.shape[2]), repeat=steps)
            if [label for label, _ in groupby(path) if label != blank] == target.tolist()
        }


def ctc_loss(x, *args):
    return -np.log([sum(paths.values()) for paths in alignments(x, *args)]).astype(x.dtype)


def ctc_loss_gradient(x, *args):
    slopes = np.zeros(x.shape)
    for i, paths in enumerate(alignments(x, *args)):
        for path, chance in paths.items():
            slopes[range(len(path)), i, path] -= chance
        slopes[: args[1][i], i] /= sum(paths.values())
    return slopes.astype(x.dtype)


REFERENCES = {
    "avg_pool2d": in_double_precision(avg_pool2d),
    "batch_norm": batch_norm,
    "batch_norm_training": batch_norm_training,
    "conv2d": in_double_precision(conv2d),
    "cpu::matmul_of_bytes": matmul_of_bytes,
    "cross_entropy": cross_entropy,
    "ctc_loss": ctc_loss,
    "ctc_loss_gradient": ctc_loss_gradient,
    "dropout_attention": in_double_precision(dropout_attention),
    "einsum": einsum,
    "embedding_bag": embedding_bag,
    "grouped_matmul": grouped_matmul,
    "group_norm": group_norm,
    "layer_norm": in_double_precision(layer_norm),
    "linear": in_double_precision(linear),
    "log_softmax": in_double_precision(log_softmax),
    "matmul": in_double_precision(np.matmul),
    "max_pool2d": max_pool2d,
    "max_pool2d_indices": max_pool2d_indices,
    "rms_norm": in_double_precision(rms_norm),
    "scaled_dot_product_attention": in_double_precision(attention),
    "scaled_matmul": scaled_matmul,
    "softmax": in_double_precision(softmax),
}
