"""Random draws. These follow docs/random.md, and share no code with the kernels."""

import math
from itertools import accumulate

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


def each_element(draw, dtype=None):
    """`draw` gets an iterator of one element's pairs of fractions, and then its parameters."""

    def reference(state, *parameters):
        first = parameters[0]
        blocks = np.arange(first.size, dtype=np.uint64)[:, None] + (
            np.arange(24, dtype=np.uint64) << 56
        )
        pairs = ((joined(philox(state, blocks)) >> 11) / 2**53).tolist()
        drawn = map(draw, map(iter, pairs), *(each.ravel().tolist() for each in parameters))
        return np.array(list(drawn), dtype or first.dtype).reshape(first.shape)

    return reference


def gamma(pairs, alpha):
    d = alpha + (alpha < 1) - 1 / 3
    for (u, v), (chance, shrink) in zip(pairs, pairs, strict=True):
        x = math.sqrt(-2 * math.log(1 - u)) * math.cos(2 * math.pi * v)
        cube = (1 + x / math.sqrt(9 * d)) ** 3
        if cube > 0 and math.log(1 - chance) < x * x / 2 + d * (1 - cube + math.log(cube)):
            return d * cube * (1 if alpha >= 1 else shrink ** (1 / alpha) if alpha else 0)


def inverted(pairs, log_mass):
    u, _ = next(pairs)
    totals = accumulate(math.exp(log_mass(k)) for k in range(100))
    return next(k for k, total in enumerate(totals) if total > u)


def under_hat(pairs, a, b, centre, log_height, log_mass, largest=math.inf):
    """With no squeeze, which only saves time."""
    for u, v in pairs:
        margin = min(u, 1 - u)
        k = math.floor((2 * a / margin + b) * (u - 0.5) + centre)
        if 0 <= k <= largest and math.log(v / (a / margin**2 + b)) + log_height < log_mass(k):
            return k


def poisson(pairs, rate):
    def log_mass(k):
        return k * math.log(rate) - rate - math.lgamma(k + 1)

    if rate < 10:
        return inverted(pairs, log_mass) if rate else 0
    b = 0.931 + 2.53 * math.sqrt(rate)
    log_height = math.log(1.1239 + 1.1328 / (b - 3.4))
    return under_hat(pairs, 0.02483 * b - 0.059, b, rate + 0.43, log_height, log_mass)


def binomial(pairs, n, p):
    def log_mass(k):
        ways = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
        return ways + k * math.log(p) + (n - k) * math.log1p(-p)

    if p > 0.5:
        return n - binomial(pairs, n, 1 - p)
    if n * p < 10:
        return inverted(pairs, log_mass) if p else 0
    deviation = math.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    log_height = math.log((2.83 + 5.1 / b) * deviation) + log_mass(math.floor((n + 1) * p))
    return under_hat(pairs, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, log_height, log_mass, n)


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
    "random_binomial": each_element(binomial, np.int64),
    "random_gamma": each_element(gamma),
    "random_integers": integers,
    "random_normal": normal,
    "random_poisson": each_element(poisson, np.int64),
    "random_uniform": uniform,
    "take_draws_": take_draws,
}
