"""Random draws. The references follow docs/random.md, and share no code with the kernels."""

import math
from itertools import product

import numpy as np

from .draw import BOOL, COMPLEXES, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, LARGE_SHAPES, SHAPES
from .spec import call, invalid, samples_for

MASK = 2**32 - 1


def philox(state, positions):
    """Four words for each position, along a new last axis."""
    seed, draw = (int(word) % 2**64 for word in state)
    positions = np.asarray(positions, np.uint64)
    a, b = positions & MASK, positions >> 32
    c, d = (np.full_like(positions, word) for word in (draw & MASK, draw >> 32))
    for i in range(10):
        low, high = (seed + i * 0x9E3779B9) & MASK, ((seed >> 32) + i * 0xBB67AE85) & MASK
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low, second & MASK, (first >> 32) ^ d ^ high, first & MASK
    return np.stack([a, b, c, d], -1)


def joined(words):
    return words[..., ::2] | words[..., 1::2] << 32


def fractions(state, count, dtype):
    words = philox(state, np.arange(-(-count // 2))).ravel()
    digits = np.finfo(dtype).nmant + 1
    top = joined(words) >> 64 - digits if dtype == FLOAT64 else words >> 32 - digits
    return top[:count] / 2**digits


def uniform(state, shape, low=0.0, high=1.0, *, dtype=FLOAT64):
    wide = np.result_type(dtype, FLOAT32)
    unit = fractions(state, math.prod(shape), dtype).astype(wide)
    return (low + (high - low) * unit).astype(dtype).reshape(shape)


def normal(state, shape, loc=0.0, scale=1.0, *, dtype=FLOAT64):
    count = math.prod(shape)
    u, v = fractions(state, count + count % 2, np.result_type(dtype, FLOAT32)).reshape(-1, 2).T
    pairs = np.sqrt(-2 * np.log(1 - u)) * np.exp(2j * np.pi * v)
    return (loc + scale * pairs.view(FLOAT64)[:count]).astype(dtype).reshape(shape)


def integers(state, shape, low, high, *, dtype=INT64, endpoint=False):
    count = high - low + endpoint
    values = []
    size = math.prod(shape)
    for i, bits in enumerate(joined(philox(state, np.arange(size))).ravel()[:size].tolist()):
        position = i // 2
        while bits * count % 2**64 < 2**64 % count:
            position += 2**56
            bits = int(joined(philox(state, [position]))[0, i % 2])
        values.append(low + (bits * count >> 64))
    return np.array(values, dtype).reshape(shape)


def dropout(x, state, p=0.5):
    dropped = uniform(state, x.shape, dtype=FLOAT32) < p
    scaled = x.astype(np.result_type(x, FLOAT32)) * (1 / (1 - p) if p < 1 else 0)
    return np.where(dropped, 0, scaled).astype(x.dtype)


def state(draw):
    return draw.lay_out(draw.numpy.integers(-(2**63), 2**63, 2))


def bad_states(draw):
    return [(draw.array((3,), INT64), "int64[3]"), (draw.array((2,)), "float32[2]")]


def float_draws(draw):
    for shape, dtype in product([*SHAPES, LARGE_SHAPES[1]], FLOATS):
        yield call(state(draw), shape, dtype=dtype)
        yield call(state(draw), shape, -1.5, 2.0, dtype=dtype)
    yield from [call(state(draw), (5,)), call(state(draw), (5,), 0.0, 0.0)]
    for bad, text in bad_states(draw):
        yield invalid(ValueError, bad, (2,), mentions=[text])
    yield invalid(ValueError, state(draw), (2,), 0.0, -1.0, mentions=[-1.0])
    yield invalid(ValueError, state(draw), (-2,), mentions=[-2])
    for dtype in [INT64, COMPLEXES[0]]:
        yield invalid(TypeError, state(draw), (2,), dtype=dtype, mentions=[dtype])


@samples_for({"random_uniform": uniform})
def _(draw):
    yield from float_draws(draw)
    for low, high, dtype in [(0, math.inf, FLOAT64), (-3e38, 3e38, FLOAT32), (0, 1e5, FLOATS[0])]:
        yield invalid(OverflowError, state(draw), (2,), low, high, dtype=dtype, mentions=[dtype])


samples_for({"random_normal": normal}, ulps=8, floor=4)(float_draws)


@samples_for({"random_integers": integers})
def _(draw):
    for shape, dtype in product(SHAPES, INTEGERS):
        info = np.iinfo(dtype)
        yield call(state(draw), shape, 3, 10, dtype=dtype)
        yield call(state(draw), shape, info.min, info.max, dtype=dtype, endpoint=True)
    yield call(state(draw), (200,), -(2**62), 2**62 + 1)  # Nearly half are rejected.
    yield call(state(draw), (9001,), -5, 5)
    yield from [call(state(draw), (67,), 0, 2, dtype=BOOL), call(state(draw), (3,), 4, 5)]
    for low, high, dtype in [(3, 3, INT64), (0, 257, np.dtype("uint8")), (-1, 2, BOOL)]:
        yield invalid(ValueError, state(draw), (2,), low, high, dtype=dtype, mentions=[low, high])
    yield invalid(TypeError, state(draw), (2,), 0, 2.5, mentions=[2.5])
    yield invalid(TypeError, state(draw), (2,), 0, 2, dtype=FLOAT32, mentions=["float32"])


@samples_for({"dropout": dropout})
def _(draw):
    for x in [*draw.arrays(FLOATS, extreme=True), *draw.large_arrays([FLOAT32])]:
        yield call(x, state(draw), draw.choice([0.0, 0.1, 0.5, 0.9, 1.0]))
    for p in [-0.1, 1.5, math.nan]:
        yield invalid(ValueError, draw.array((3,)), state(draw), p, mentions=[p])
    for bad, text in bad_states(draw):
        yield invalid(ValueError, draw.array((3,)), bad, mentions=[text])
