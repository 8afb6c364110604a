"""Convolutions of any rank, adaptive pooling and interpolation, by their definitions."""

from functools import partial

import numpy as np

from .layers import in_double_precision


def reads(sizes, counts, taps, stride, padding, dilation):
    """For each axis, a matrix of 0 and 1: whether (result, tap) reads an element."""
    rank = len(sizes)
    before = padding[::2] if len(padding) == 2 * rank else padding
    settings = (np.broadcast_to(setting, rank) for setting in (stride, before, dilation))
    return [
        (np.arange(m)[:, None, None] * step + np.arange(k)[:, None] * gap - side == np.arange(n))
        * 1.0
        for n, m, k, step, side, gap in zip(sizes, counts, taps, *settings, strict=True)
    ]


def reach(taps, padding, dilation):
    """How much longer the input is than the span of the windows' starts."""
    sides = np.reshape(padding, (-1, 2)).sum(1) if len(padding) == 2 * len(taps) else None
    return (np.array(taps) - 1) * dilation - (2 * np.array(padding) if sides is None else sides)


def contract(subscripts, a, b, matrices):
    """In the subscripts, R, T and E stand for all the axes of results, taps and elements."""
    letters = {
        "R": "pqr"[: len(matrices)],
        "T": "tuv"[: len(matrices)],
        "E": "xyz"[: len(matrices)],
    }
    inputs, output = subscripts.translate(str.maketrans(letters)).split("->")
    axes = ",".join(map("".join, zip(*letters.values(), strict=True)))
    return np.einsum(f"{inputs},{axes}->{output}", a, b, *matrices, optimize=("greedy", 10**9))


def split(x, axis, groups):
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def finish(y, rank, bias):
    *batch, groups, outputs = y.shape[:-rank]
    y = y.reshape(*batch, groups * outputs, *y.shape[-rank:])
    return y if bias is None else y + bias.reshape(len(bias), *[1] * rank)


def conv(x, weight, bias, stride, padding, dilation, groups):
    rank, taps = weight.ndim - 2, weight.shape[2:]
    counts = (x.shape[-rank:] - reach(taps, padding, dilation) - 1) // stride + 1
    if min(counts) < 1:
        raise ValueError("no window fits")
    matrices = reads(x.shape[-rank:], counts, taps, stride, padding, dilation)
    operands = split(x, -rank - 1, groups), split(weight, 0, groups)
    return finish(contract("...gcE,gocT->...goR", *operands, matrices), rank, bias)


def conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation):
    rank, taps = weight.ndim - 2, weight.shape[2:]
    sizes = (np.array(x.shape[-rank:]) - 1) * stride + reach(taps, padding, dilation) + extra + 1
    if min(sizes) < 1:
        raise ValueError("the padding leaves nothing")
    matrices = reads(sizes, x.shape[-rank:], taps, stride, padding, dilation)
    operands = split(x, -rank - 1, groups), split(weight, 0, groups)
    return finish(contract("...gcR,gcoT->...goE", *operands, matrices), rank, bias)


def conv_weight_gradient(x, gradient, shape, stride, padding, dilation, groups):
    rank = len(shape) - 2
    matrices = reads(x.shape[-rank:], gradient.shape[-rank:], shape[2:], stride, padding, dilation)
    operands = (split(y if y.ndim > rank + 1 else y[None], 1, groups) for y in (x, gradient))
    return contract("bgcE,bgoR->gocT", *operands, matrices).reshape(shape)


def window(i, size, count):
    return slice(i * size // count, -(-(i + 1) * size // count))


def adaptive_max_pool(x, sizes):
    leading, old = x.shape[: -len(sizes)], x.shape[-len(sizes) :]
    numbers = np.arange(np.prod(old)).reshape(old)
    values, indices = (np.zeros((*leading, *sizes), dtype) for dtype in (x.dtype, np.int64))
    for at in np.ndindex(*sizes):
        inside = numbers[tuple(map(window, at, old, sizes))].ravel()
        found = x.reshape(*leading, numbers.size)[..., inside]
        values[..., *at], indices[..., *at] = found.max(-1), inside[found.argmax(-1)]
    return [values, indices]


def keys(distance, a=-0.75):
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return near if distance < 1 else a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def weights(size, count, mode, align_corners, factor):
    """The matrix that takes an axis of `size` elements to `count`."""
    matrix = np.zeros((count, size))
    for i, row in enumerate(matrix):
        scale = 1 / factor if factor else size / count
        if mode == "area":
            row[window(i, size, count)] = 1
            row /= row.sum()
        elif mode.startswith("nearest"):
            place = np.float32(i + 0.5 * (mode != "nearest")) * np.float32(scale)
            row[min(int(place), size - 1)] = 1
        elif mode == "linear" and size == count:
            row[i] = 1
        else:
            place = i * (size - 1) / max(count - 1, 1) if align_corners else (i + 0.5) * scale - 0.5
            for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
                tap = int(np.floor(place)) + offset
                distance = abs(tap - place)
                row[np.clip(tap, 0, size - 1)] += (
                    1 - distance if mode == "linear" else keys(distance)
                )
    return matrix


def antialiased_weights(size, count, mode, align_corners, factor):
    if size == count:
        return np.eye(size)
    scale = 1 / factor if factor else size / count
    if align_corners:
        scale = (size - 1) / (count - 1) if count > 1 else 0
    distances = abs(np.arange(size) + 0.5 - (np.arange(count)[:, None] + 0.5) * scale)
    d = distances / max(scale, 1)
    matrix = {
        "linear": (1 - d) * (d < 1),
        "cubic": np.vectorize(keys)(d, -0.5) * (d < 2),
        "lanczos": np.sinc(d) * np.sinc(d / 3) * (d < 3),
    }[mode]
    totals = matrix.sum(1, keepdims=True)
    return matrix / np.where(totals == 0, 1, totals)


def interpolate(
    x, sizes, mode="area", align_corners=False, factors=None, antialias=False, *, transposed=False
):
    for axis, size in enumerate(sizes, -len(sizes)):
        pair = (size, x.shape[axis]) if transposed else (x.shape[axis], size)
        weigh = antialiased_weights if antialias else weights
        matrix = weigh(*pair, mode, align_corners, factors and factors[axis])
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ (matrix if transposed else matrix.T), -1, axis)
    return x


REFERENCES = {
    name: in_double_precision(function)
    for name, function in {
        "adaptive_avg_pool": interpolate,
        "conv1d": conv,
        "conv3d": conv,
        "conv_transpose": conv_transpose,
        "conv_weight_gradient": conv_weight_gradient,
        "interpolate": interpolate,
        "interpolate_gradient": partial(interpolate, transposed=True),
    }.items()
} | {"adaptive_max_pool": adaptive_max_pool}
