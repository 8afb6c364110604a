"""Seeded random shapes, values and layouts."""

import math
import random

import numpy as np

SIGNED = [np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)]
UNSIGNED = [np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(f"float{bits}") for bits in (16, 32, 64)]
COMPLEXES = [np.dtype(f"complex{bits}") for bits in (64, 128)]
BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, ["bool", "int64", "float32", "float64"])
INTEGERS = SIGNED + UNSIGNED
REALS = [BOOL, *INTEGERS, *FLOATS]
DTYPES = REALS + COMPLEXES

# 0-d, empty, with axes of one, and around the widths of vectors.
SHAPES = [
    (),
    (0,),
    (1,),
    (7,),
    (67,),
    (2, 0, 3),
    (1, 1),
    (4, 16),
    (33, 5),
    (3, 1, 35),
    (2, 3, 4, 5),
]
# Enough elements to be shared among threads, in sizes that divide unevenly.
LARGE_SHAPES = [(300_007,), (521, 263), (3, 50_021), (50_021, 3)]

LAYOUTS = ["contiguous", "transposed", "stepped", "reversed", "mixed", "broadcast"]
WRITABLE_LAYOUTS = LAYOUTS[:-1]

SPECIAL_FLOATS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, math.inf, -math.inf, math.nan]


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)

    def values(self, shape, dtype, extreme=False):
        """Numbers of about 1, which `extreme` mixes with the dtype's limits and special values."""
        size = math.prod(shape)
        if dtype.kind == "b":
            values = self.numpy.random(size) < 0.5
        elif dtype.kind in "iu":
            values = self.numpy.integers(-5 if dtype.kind == "i" else 0, 6, size, dtype)
        elif dtype.kind == "f":
            values = self.numpy.standard_normal(size).astype(dtype)
        else:
            values = self.numpy.standard_normal(2 * size).view(np.complex128).astype(dtype)
        if extreme and dtype.kind in "iuf":
            chosen = self.numpy.random(size) < 0.3
            values[chosen] = self.numpy.choice(self._extremes(dtype), chosen.sum())
        return values.reshape(shape)

    def _extremes(self, dtype):
        if dtype.kind == "f":
            info = np.finfo(dtype)
            limits = [info.max, info.min, info.tiny, info.smallest_subnormal]
            return np.array(SPECIAL_FLOATS + limits + [*self.numpy.normal(0, 30, 6)], dtype)
        info = np.iinfo(dtype)
        anywhere = self.numpy.integers(info.min, info.max, 4, dtype).tolist()
        return np.array([info.min, info.max, info.max - 1, info.max // 2, *anywhere], dtype)

    def lay_out(self, values, layout=None):
        """The values as a view into the middle of a larger buffer, where an overrun would show."""
        layout = layout or self.choice(WRITABLE_LAYOUTS)
        order = list(range(values.ndim))
        if layout == "transposed":
            order.reverse()
        elif layout == "mixed":
            self.shuffle(order)
        choices = {"stepped": [2], "reversed": [-1], "mixed": [1, 1, -1, 2, -2]}.get(layout, [1])
        steps = [self.choice(choices) for _ in order]
        shape = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        buffer = np.ones(math.prod(shape) + 6, values.dtype)
        view = buffer[3:-3].reshape(shape)[*(slice(None, None, step) for step in steps), ...]
        view = view.transpose([order.index(axis) for axis in range(values.ndim)])
        view[...] = values
        return view

    def array(self, shape, dtype=FLOAT32, layout=None, extreme=False):
        layout = layout or self.choice(LAYOUTS)
        if layout == "broadcast":
            smaller = [self.choice([size, 1]) for size in shape]
            return np.broadcast_to(self.lay_out(self.values(smaller, dtype, extreme)), shape)
        return self.lay_out(self.values(shape, dtype, extreme), layout)

    def target(self, shape, dtype=FLOAT32):
        """An array that may be written to."""
        return self.lay_out(self.values(shape, dtype))

    def arrays(self, dtypes=DTYPES, shapes=SHAPES, extreme=False):
        """Each dtype in each shape, and each layout in each shape."""
        for shape in shapes:
            for dtype in dtypes:
                yield self.array(shape, dtype, extreme=extreme)
            for layout in LAYOUTS:
                yield self.array(shape, self.choice(dtypes), layout, extreme)

    def large_arrays(self, dtypes=(FLOAT32, FLOAT64, INT64), extreme=False):
        for shape in LARGE_SHAPES:
            yield self.array(shape, dtypes[0], "contiguous", extreme)
            yield self.array(shape, self.choice(dtypes), extreme=extreme)

    def shape(self):
        return self.choice(SHAPES)

    def broadcastable(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape)) :])

    def axis(self, ndim):
        return self.randrange(-ndim, ndim)

    def axes(self, ndim, count=None):
        """Distinct axes in any order, some counted from the end."""
        count = self.randint(0, ndim) if count is None else count
        return tuple(axis - self.choice([0, ndim]) for axis in self.sample(range(ndim), count))

    def flag(self):
        return self.random() < 0.5

    def overlapping(self, dtype):
        """Pairs of views of one buffer. The second broadcasts to the first."""
        row, square = (
            self.array((150,), dtype, "contiguous"),
            self.array((9, 9), dtype, "contiguous"),
        )
        yield from [(row, row), (row[1:], row[:-1]), (row[:-1], row[1:]), (row, row[::-1])]
        yield from [(row[::2], row[1::2]), (row[::2], row[:75]), (row, row[2, ...])]
        yield from [(square, square.T), (square, square[1]), (square, square[:, 1:2])]

    def index(self, shape):
        """A basic index that is within bounds."""

        def bound(size):
            return self.choice([None, self.randint(-size - 2, size + 2)])

        def entry(size):
            if size and self.random() < 0.3:
                return self.randrange(-size, size)
            return slice(bound(size), bound(size), self.choice([None, None, 1, 2, 3, -1, -2]))

        index = [entry(size) for size in shape]
        start, stop = sorted(self.randint(0, len(shape)) for _ in range(2))
        index = self.choice([index, index[:stop], [*index[:start], ..., *index[stop:]]])
        while self.random() < 0.25:
            index.insert(self.randint(0, len(index)), None)
        return tuple(index)
