"""Convolution, pooling, the norms other than layer_norm, and the layers that take labels."""

from itertools import pairwise, product

import numpy as np

from .draw import COMPLEXES, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS
from .layers import in_double_precision, log_softmax
from .spec import call, invalid, samples_for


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


def setting(draw, low, high):
    return draw.choice(
        [draw.randint(low, high), (draw.randint(low, high), draw.randint(low, high))]
    )


def images(draw, channels, dtype, extreme=False):
    batch = draw.choice([(), (1,), (2,), (3,), (0,)])
    size = [draw.choice([1, 2, 5, 8, 13, 70]), draw.choice([1, 3, 7, 16, 67])]
    return draw.array((*batch, channels, *size), dtype, extreme=extreme)


@samples_for({"conv2d": in_double_precision(conv2d)}, ulps=16, floor=16)
def _(draw):
    for _ in range(250):
        dtype, groups = draw.choice(FLOATS), draw.choice([1, 1, 2, 3])
        inputs, outputs = draw.choice([0, 1, 1, 2, 5]), draw.choice([0, 1, 1, 3, 7, 7])
        weight = draw.array((groups * outputs, inputs, *pair(setting(draw, 1, 4))), dtype)
        bias = draw.choice([None, draw.array((groups * outputs,), dtype)])
        padding = draw.choice([setting(draw, 0, 3), tuple(draw.choices(range(5), k=4))])
        x = images(draw, groups * inputs, dtype)
        yield call(x, weight, bias, setting(draw, 1, 3), padding, setting(draw, 1, 2), groups)
    yield call(draw.array((1, 16, 7, 7)), draw.array((200, 16, 3, 3)), draw.array((200,)), 1, 1)
    yield call(draw.array((2, 4, 6, 6), FLOATS[0]), draw.array((3, 4, 1, 1), FLOAT64))
    x, weight = draw.array((2, 4, 6, 6)), draw.array((6, 4, 3, 3))
    yield invalid(ValueError, x, weight, groups=2, mentions=[x.shape, weight.shape])
    yield invalid(ValueError, x, weight, groups=0)
    yield invalid(ValueError, x[0, 0], weight, mentions=[(6, 6)])
    yield invalid(ValueError, x, weight[0], mentions=[(4, 3, 3)])
    yield invalid(ValueError, x, weight, draw.array((4,)), mentions=[(4,)])
    for name, value in product(["stride", "padding", "dilation"], [[-1], [1] * 3, [], [2**62]]):
        yield invalid(ValueError, x, weight, **{name: value}, mentions=[name, value])
    yield invalid(TypeError, draw.array(x.shape, COMPLEXES[0]), weight, mentions=["complex64"])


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


def pools(draw, options, extreme):
    for _ in range(200):
        x = images(draw, draw.choice([1, 2, 9, 0]), draw.choice(FLOATS), extreme)
        kernel = setting(draw, 1, 4)
        stride = draw.choice([None, setting(draw, 1, 3)])
        padding = tuple(draw.randint(0, taps // 2) for taps in pair(kernel))
        yield call(x, kernel, stride, padding, *options())
    yield from [call(draw.array((2, 70, 7, 7)), 7), call(draw.array((3, 130, 131)), 3, 1, 1)]
    x = draw.array((2, 6, 6))
    yield invalid(ValueError, x, 7, mentions=[x.shape])
    yield invalid(ValueError, x[0], 2, mentions=[(6, 6)])
    yield invalid(ValueError, x, 0, mentions=["kernel_size"])
    yield invalid(ValueError, x, 2, 0, mentions=["stride"])
    yield invalid(ValueError, x, 3, 1, 2, mentions=["padding"])


@samples_for({"max_pool2d": max_pool2d, "max_pool2d_indices": max_pool2d_indices})
def _(draw):
    yield from pools(draw, lambda: (setting(draw, 1, 2), draw.flag()), extreme=True)


@samples_for({"avg_pool2d": in_double_precision(avg_pool2d)}, ulps=8, floor=2)
def _(draw):
    yield from pools(draw, lambda: (draw.flag(), draw.flag(), draw.choice([None, None, 3])), False)
    yield invalid(ValueError, draw.array((2, 6, 6)), 2, divisor_override=0)


def rms_norm(x, weight=None, eps=None):
    eps = 2**-23 if eps is None else eps
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (1 if weight is None else weight)


@samples_for({"rms_norm": in_double_precision(rms_norm)}, ulps=16)
def _(draw):
    for x in [*draw.arrays(FLOATS), *draw.large_arrays([FLOAT32])]:
        if x.ndim:
            yield call(x, draw.choice([None, draw.array(x.shape[-1:], x.dtype)]), 0.01)
    yield call(np.array([1e-4, -2e-4], FLOAT32))
    yield call(np.array([-500, 500, 300], np.float16))  # The squares overflow a float16.
    yield invalid(ValueError, draw.array((2, 3)), draw.array((4,)), mentions=[(4,)])
    yield invalid(ValueError, draw.array(()))


def batch_norm(x, mean, variance, weight=None, bias=None, eps=1e-5):
    y = (np.moveaxis(x, 1, -1).astype(FLOAT64) - mean) / np.sqrt(variance.astype(FLOAT64) + eps)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return np.moveaxis(y, -1, 1).astype(x.dtype)


@samples_for({"batch_norm": batch_norm}, ulps=8, floor=8)
def _(draw):
    for x in [*draw.arrays(FLOATS), *draw.large_arrays([FLOAT32])]:
        if x.ndim > 1:
            channels = x.shape[1:2]
            variance = draw.lay_out(abs(draw.values(channels, FLOAT32)))
            weight, bias = (draw.choice([None, draw.array(channels, x.dtype)]) for _ in "wb")
            yield call(x, draw.array(channels), variance, weight, bias, 0.5)
    row = draw.array((3,))
    yield invalid(ValueError, row, row, row, mentions=[(3,)])
    yield invalid(ValueError, draw.array((2, 3)), row, draw.array((4,)), mentions=[(4,)])


def embedding_bag(x, table, offsets=None, mode="mean", factors=None, has_last=False, padding=None):
    if offsets is None:
        bounds = np.arange(len(x) + 1) * x.shape[1]
    else:
        bounds = offsets.tolist() + ([] if has_last else [x.size])
    rows = table[x.ravel()].astype(FLOAT64) * (1 if factors is None else factors.reshape(-1, 1))
    kept = x.ravel() != (-1 if padding is None else padding % len(table))
    y = np.zeros((len(bounds) - 1, table.shape[1]), table.dtype)
    for i, (start, stop) in enumerate(pairwise(bounds)):
        if kept[start:stop].any():
            y[i] = getattr(np, mode)(rows[start:stop][kept[start:stop]], 0)
    return y


@samples_for({"embedding_bag": embedding_bag}, ulps=16, floor=8)
def _(draw):
    shapes = [(0,), (1,), (9,), (700,), (3, 4), (2, 0), (0, 2), (300, 5)]
    for shape, mode, dtype in product(shapes, ["sum", "mean", "max"], FLOATS):
        x = draw.lay_out(draw.numpy.integers(0, 7, shape, draw.choice(INTEGERS)))
        offsets = None
        if x.ndim == 1:
            offsets = draw.lay_out(np.sort([0, *draw.numpy.integers(0, x.size + 1, 4)]))
        factors = draw.choice([None, draw.array(shape, dtype)]) if mode == "sum" else None
        table = draw.array((7, draw.choice([1, 5, 67])), dtype)
        yield call(x, table, offsets, mode, factors, draw.flag(), draw.choice([None, 2, -1]))
    x, table = np.array([0, 1, 2]), draw.array((3, 2))
    for bad in [3, -1]:
        yield invalid(IndexError, np.array([[0, bad]]), table, mentions=[bad])
    yield invalid(IndexError, x, table, np.array([0, 4]), mentions=[4])
    yield invalid(IndexError, x[None], table, padding_idx=3, mentions=[3])
    for offsets in [[1, 2], [0, 2, 1], [[0]]]:
        yield invalid(ValueError, x, table, np.array(offsets), mentions=["offsets"])
    yield invalid(ValueError, x, table, mentions=[(3,)])
    yield invalid(ValueError, x[None], table, mode="min", mentions=["min"])
    yield invalid(ValueError, x[None], table, per_sample_weights=draw.array((1, 3)))
    yield invalid(TypeError, table, table, mentions=["float32"])


def cross_entropy(x, target, weight=None, ignored=-100, reduction="mean", smoothing=0.0):
    axis = min(1, x.ndim - 1)
    classes = x.shape[axis]
    weight = np.ones(classes) if weight is None else weight.astype(FLOAT64)
    costs = -np.moveaxis(log_softmax(x.astype(FLOAT64), axis), axis, -1) * weight
    if target.dtype.kind == "f":
        chances, kept = np.moveaxis(target, axis, -1).astype(FLOAT64), True
        total = np.prod(costs.shape[:-1])
    else:
        kept = target != ignored
        chances = (target[..., None] == np.arange(classes)) & kept[..., None]
        total = (chances * weight).sum()
    losses = ((chances * (1 - smoothing) + smoothing / classes) * costs).sum(-1) * kept
    found = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction]
    return np.asarray(found).astype(x.dtype)


@samples_for({"cross_entropy": cross_entropy}, ulps=32, floor=2)
def _(draw):
    shapes = [(5,), (1, 1), (4, 67), (0, 3), (2, 3, 5), (2, 7, 3, 4), (3000, 33)]
    for shape, reduction, dtype in product(shapes, ["none", "mean", "sum"], FLOATS):
        x, classes = draw.array(shape, dtype), shape[min(1, len(shape) - 1)]
        weight = draw.choice([None, draw.lay_out(abs(draw.values((classes,), dtype)))])
        samples = shape[:1] + shape[2:] if x.ndim > 1 else ()
        labels = np.asarray(draw.numpy.integers(0, classes, samples, draw.choice(INTEGERS)))
        for target in [labels, np.asarray(draw.numpy.random(shape), dtype)]:
            ignored, smoothing = draw.choice([-100, 1]), draw.choice([0.0, 0.2])
            yield call(x, draw.lay_out(target), weight, ignored, reduction, smoothing)
    x, labels = draw.array((2, 3)), np.array([-100, 2], INT64)
    yield call(x, labels)
    for bad in [3, -1]:
        yield invalid(IndexError, x, np.array([0, bad]), mentions=[bad])
    yield invalid(ValueError, x, np.array([0, 1, 2]), mentions=[(3,)])
    yield invalid(ValueError, x, labels, draw.array((4,)), mentions=[(4,)])
    yield invalid(ValueError, x, labels, reduction="max", mentions=["max"])
    yield invalid(ValueError, x, labels, label_smoothing=1.5, mentions=[1.5])
    yield invalid(ValueError, draw.array(()), np.array(0))
