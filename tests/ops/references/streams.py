"""Random draws. These follow docs/random.md, and share no code with the kernels."""

import math

import numpy as np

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
    top = joined(words) >> 64 - digits if dtype == np.float64 else words >> 32 - digits
    return top[:count] / 2**digits


def uniform(state, shape, low=0.0, high=1.0, *, dtype=np.float64):
    wide = np.result_type(dtype, np.float32)
    unit = fractions(state, math.prod(shape), dtype).astype(wide)
    return (low + (high - low) * unit).astype(dtype).reshape(shape)


def normal(state, shape, loc=0.0, scale=1.0, *, dtype=np.float64):
    count = math.prod(shape)
    u, v = fractions(state, count + count % 2, np.result_type(dtype, np.float32)).reshape(-1, 2).T
    pairs = np.sqrt(-2 * np.log(1 - u)) * np.exp(2j * np.pi * v)
    return (loc + scale * pairs.view(np.float64)[:count]).astype(dtype).reshape(shape)


def integers(state, shape, low, high, *, dtype=np.int64, endpoint=False):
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
    dropped = uniform(state, x.shape, dtype=np.float32) < p
    scaled = x.astype(np.result_type(x, np.float32)) * (1 / (1 - p) if p < 1 else 0)
    return np.where(dropped, 0, scaled).astype(x.dtype)


def take_draws(state, count=1, undo=None):
    before = state.copy()
    if undo is None:
        state[1:] += count
    elif state[1] == undo[1] + count:
        state[1] = undo[1]
    return before


REFERENCES = {
    "dropout": dropout,
    "random_integers": integers,
    "random_normal": normal,
    "random_uniform": uniform,
    "take_draws_": take_draws,
}
