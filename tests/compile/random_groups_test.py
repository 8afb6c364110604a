"""Seeded random programs of reductions, views, joins and layers, compiled and run node by node."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from random_chains_test import REFUSALS, observe, peak_of

import keyrail as kr

SHAPES = [(20000,), (67, 65), (3000, 3), (9000, 2), (2, 9001), (300, 96), (40, 1100), (700, 32)]
SHAPES += [(3, 29, 7, 8), (70, 90, 3), (130, 17, 20), (6, 50, 64), (2, 3, 4200), (5, 1, 2, 1000)]
SHAPES += [(600, 140), (2,) * 13, (0, 5000), (5000, 0, 2)]
DTYPES = ["float32"] * 8 + ["float64", "float64", "float16", "bfloat16", "int8", "int64", "bool"]
REDUCTIONS = [kr.sum] * 5 + [kr.mean, kr.max] * 2 + [kr.min, kr.any, kr.all, kr.count_nonzero]
INEXACT_REDUCTIONS = [kr.prod, kr.var, kr.std]
BROADCASTS = [(300, 260), (170, 150, 3), (9, 9500), (9500, 9), (20, 70, 60), (40, 6, 50, 7)]
LAYERS = ["softmax", "log_softmax", "layer_norm", "rms_norm"]
LARGEST = 200_000


def program_of(start, steps, returned):
    """`start` makes the first values from the arguments, and each step adds one."""

    def program(*args):
        values = start(args)
        for step, numbers in steps:
            values.append(step(*(values[i] for i in numbers)))
        return [values[i] for i in returned]

    return program


class Maker:
    """With `whole`, all numbers stay small and whole, so that any order adds them up exactly."""

    def __init__(self, seed, whole):
        self.rng = random.Random(seed)
        self.whole = whole
        self.specials = self.rng.choice([0, 0, 0, 1e-4, 1e-2])
        self.reductions = REDUCTIONS + ([] if whole else INEXACT_REDUCTIONS)

    def tensor(self, shape):
        rng = self.rng
        order = list(range(len(shape)))
        if rng.random() < 0.15:
            rng.shuffle(order)
        steps = [rng.choice([1] * 20 + [2, -1]) for _ in shape]
        numbers = np.random.default_rng(rng.getrandbits(32))
        data = numbers.random([shape[i] * abs(steps[i]) for i in order], np.float32) * 6 - 3
        data = np.array(np.round(data) if self.whole else data)
        for special in np.nan, np.inf, -np.inf, -0.0, 0.0:
            count = numbers.binomial(data.size, self.specials)
            data.reshape(-1)[numbers.integers(max(data.size, 1), size=count)] = special
        dtype = rng.choice(["float64"] * 5 + ["int64", "bool"] if self.whole else DTYPES)
        if self.whole and dtype == "int64":
            data[np.isinf(data)] = 0  # It would become the largest integer.
        x = kr.asarray(data).astype(getattr(kr, dtype))
        x = kr.permute_dims(x, [order.index(i) for i in range(len(shape))])
        return x[(*(slice(None, None, step) for step in steps), ...)]

    def broadcasting_to(self, shape):
        return self.tensor([1 if self.rng.random() < 0.3 else size for size in shape])

    def reduction(self, x):
        rng = self.rng
        op = rng.choice([*self.reductions, kr.argmax, kr.argmin])
        axis = rng.choice([-1, -1, rng.randrange(x.ndim), rng.randrange(x.ndim), None])
        if op in self.reductions and rng.random() < 0.2:
            axis = tuple(i for i in range(x.ndim) if rng.random() < 0.6)
        keepdims = rng.random() < 0.6
        if self.whole and op is kr.mean:
            return lambda x: kr.round(op(x, axis=axis, keepdims=keepdims))
        return lambda x: op(x, axis=axis, keepdims=keepdims)

    def sum_of_pairs(self, x, y):
        rng = self.rng
        shape = np.broadcast_shapes(x.shape, y.shape)
        if math.prod(shape) > LARGEST:
            raise ValueError("too large")
        axis = tuple(i for i in range(len(shape)) if rng.random() < 0.5)
        term = rng.choice([kr.multiply, lambda x, y: (x - y) ** 2, lambda x, y: kr.square(y - x)])
        if self.whole and max(kr.sum(kr.abs(v[kr.isfinite(v)]) > 1000).item() for v in (x, y)):
            raise ValueError("too large to add up exactly")
        return lambda x, y: kr.sum(term(x, y), axis=axis, keepdims=True)

    def view(self, x):
        rng = self.rng
        axis = rng.choice([x.ndim - 1, rng.randrange(x.ndim)])
        size, before = x.shape[axis], (slice(None),) * axis
        factor = rng.choice([n for n in (1, 2, 3, 4, 5, 8, 32) if size % n == 0])
        half, order = size // 2, rng.sample(range(x.ndim), x.ndim)
        piece = rng.choice(
            [slice(half), slice(half, None), slice(1, None), slice(None, None, 2), half, None]
        )
        return rng.choice(
            [
                lambda x: x[(*before, piece)],
                lambda x: x[(*before, piece)],
                lambda x: kr.flip(x, axis=axis),
                lambda x: kr.permute_dims(x, order),
                lambda x: kr.permute_dims(x, order) * 2,
                lambda x: x.reshape(*x.shape[:axis], -1, factor, *x.shape[axis + 1 :]),
                lambda x: x.reshape(*x.shape[: max(axis - 1, 0)], -1, *x.shape[axis + 1 :]),
                lambda x: kr.broadcast_to(x[..., None], (*x.shape, 2)),
            ]
        )

    def join(self, x):
        axis = self.rng.choice([x.ndim - 1, self.rng.randrange(x.ndim)])
        before, cut = (slice(None),) * axis, self.rng.choice([0, 1, x.shape[axis] // 2])
        return self.rng.choice(
            [
                lambda x: kr.roll(x, cut + 1, axis),
                lambda x: kr.concat(
                    [x[(*before, slice(cut, None))] * -1, x[(*before, slice(cut))]], axis=axis
                ),
                lambda x: kr.stack([x * 2, x], axis=axis + 1),
            ]
        )

    def layer(self, x):
        name = self.rng.choice(LAYERS)
        if name.endswith("softmax"):
            args = [self.rng.choice([-1, self.rng.randrange(x.ndim)])]
        else:
            vectors = range(2 if name == "layer_norm" else 1)
            args = [self.rng.choice([None, self.tensor(x.shape[-1:])]) for _ in vectors]
        return lambda x: getattr(kr.ops, name)(x, *args)

    def unary(self, x):
        exact = [kr.abs, kr.negative, kr.nn.relu, kr.copy, lambda x: x > 0, lambda x: 1 - x]
        exact += [lambda x: kr.clip(x, -9, 9) ** 2, lambda x: kr.maximum(x, 1)]
        inexact = [kr.tanh, lambda x: kr.sqrt(kr.abs(x)), lambda x: x / 3, lambda x: x * x]
        return self.rng.choice(exact if self.whole else exact + inexact)

    def binary(self, x, y):
        rng = self.rng
        op = rng.choice([kr.add, kr.subtract, kr.multiply, kr.minimum, kr.divide])
        if self.whole and op in (kr.multiply, kr.divide):
            op = lambda x, y: kr.clip(x, -9, 9) * kr.clip(y, -9, 9)  # noqa: E731
        place = rng.randrange(y.ndim + 1) if rng.random() < 0.2 else None
        grown = y.shape if place is None else (*y.shape[:place], 1, *y.shape[place:])
        if math.prod(np.broadcast_shapes(x.shape, grown)) > LARGEST:
            raise ValueError("too large")
        swapped = rng.random() < 0.5
        return lambda x, y: op(*(x, y.reshape(grown))[:: -1 if swapped else 1])

    def step(self, values):
        """A function, and the numbers of its arguments."""
        rng = self.rng
        last = len(values) - 1
        first = rng.choice([last, last, last, max(last - 1, 0), rng.randrange(len(values))])
        x, dice = values[first], rng.random()
        if dice < 0.4 or x.ndim == 0 or x.size > LARGEST:
            second = rng.choice([max(last - 2, 0), *[rng.randrange(len(values))] * 2])
            maker = self.binary if rng.random() < 0.8 else self.sum_of_pairs
            return maker(x, values[second]), (first, second)
        makers = [self.reduction] * 5 + [self.unary] * 4 + [self.view] * 4 + [self.join] * 2
        makers += [] if self.whole else [self.layer] * 2
        return rng.choice(makers)(x), (first,)

    def program(self):
        rng = self.rng
        shape = rng.choice(SHAPES)
        inputs = [self.broadcasting_to(shape) for _ in range(rng.randrange(3))]
        inputs.append(self.broadcasting_to(shape) if inputs else self.tensor(shape))
        # A running sum is never fused, so results may take over its memory.
        donates = rng.random() < 0.4

        def start(args):
            last = args[-1][None]
            return [*args[:-1], kr.cumulative_sum(last, axis=0)[0] if donates else args[-1]]

        values, steps = start(inputs), []
        length = rng.choice([2, 4, 6, 10, 20])
        while len(steps) < length:
            try:
                step, numbers = self.step(values)
                value = step(*(values[i] for i in numbers))
            except REFUSALS:
                continue
            if self.whole and kr.isdtype(value.dtype, "real floating") != (
                value.dtype == kr.float64
            ):
                continue
            values.append(value)
            steps.append((step, numbers))
        read = {number for _, numbers in steps for number in numbers}
        made = range(len(inputs), len(values))
        returned = [i for i in made if rng.random() < (0.08 if i in read else 0.9)] + [-1]

        return program_of(start, steps, returned), inputs


class BroadcastMaker(Maker):
    """Its programs make a large broadcast, and reduce it in several ways."""

    def __init__(self, seed, whole):
        super().__init__(seed, whole)
        self.reductions += [] if whole else INEXACT_REDUCTIONS  # Twice as likely here.

    def program(self):
        rng = self.rng
        shape = rng.choice(BROADCASTS)
        lacking = rng.sample(range(max(len(shape) - 1, 2)), 2)
        inputs = [self.tensor([1 if i == k else n for i, n in enumerate(shape)]) for k in lacking]
        values, steps = list(inputs), []

        def add(make, *numbers):
            """Gives the number of the new value, or of the first argument if there is none."""
            args = [values[i] for i in numbers]
            try:
                step = make(*args)
                value = step(*args)
            except REFUSALS:
                return numbers[0]
            if self.whole and value.dtype == kr.float32:
                return numbers[0]
            values.append(value)
            steps.append((step, numbers))
            return len(values) - 1

        def vary(number, most):
            for _ in range(rng.randrange(most + 1)):
                if values[number].ndim > 0:
                    number = add(rng.choice([self.unary, self.unary, self.view]), number)
            return number

        large = vary(add(self.binary, 0, 1), 2)
        if rng.random() < 0.2:
            large = add(self.binary, large, add(self.binary, 1, 0))
        returned = [large] if rng.random() < 0.05 else []
        for _ in range(rng.choice([1, 2, 2, 3])):
            reduced = add(self.reduction, vary(large, 1))
            if rng.random() < 0.2:
                reduced = add(self.reduction, add(self.binary, large, reduced))
            returned.append(vary(reduced, 2))
            if rng.random() < 0.4 and values[returned[-1]].ndim > 0:
                returned[-1] = add(self.reduction, returned[-1])

        return program_of(list, steps, returned), inputs


def count_kinds(parts, seen):
    """Counts each operator in a part, and again if the part goes on to read its result."""
    for part in parts:
        seen[part.name] += 1
        read = [arg for node in part.nodes for arg in node.args]
        read += [item for arg in read if isinstance(arg, (list, tuple)) for item in arg]
        for node in part.nodes:
            seen[node.op.name] += 1
            seen[node.op.name, "read"] += node.results[0] in read


def check_bits(seed, seen, maker=Maker):
    program, inputs = maker(seed, whole=False).program()
    expected = observe(program(*inputs), inputs)
    graph = kr.make_graph(program, "symbolic" if seed % 8 == 0 else "fake")(*inputs)
    parts = graph.parts(*inputs)
    count_kinds(parts, seen)
    peak, results = peak_of(lambda: graph(*inputs))
    found = observe(results, inputs)
    wrong = [i for i, pair in enumerate(zip(found, expected, strict=True)) if pair[0] != pair[1]]
    assert not wrong, f"seed {seed}, results {wrong}\n{graph}\n{parts}"
    with kr.no_compile():
        plain_peak, _ = peak_of(lambda: graph(*inputs))
    assert peak <= plain_peak, f"seed {seed}\n{graph}\n{parts}"


def check_optimized(seed, seen, maker=Maker):
    program, inputs = maker(seed, whole=True).program()
    expected = program(*inputs)
    graph = kr.make_graph(program)(*inputs).optimize()
    parts = graph.parts(*inputs)
    count_kinds(parts, seen)
    for found, wanted in zip(graph(*inputs), expected, strict=True):
        same = np.array_equal(found.numpy(), wanted.numpy(), equal_nan=True)
        assert same and found.dtype == wanted.dtype, f"seed {seed}\n{graph}\n{parts}"


def assert_reached(seen, names):
    assert [name for name in names if seen[name, "read"] < 3] == []
    assert seen["sum"] > seen["sum", "read"] + 20


FUSED = ["sum", "mean", "max", "min", "argmax", "argmin", "any", "all", "count_nonzero", "concat"]
FUSED += ["slice", "view", "transpose", "broadcast_to"]


@pytest.fixture
def threads():
    before = kr.get_num_threads()
    yield kr.set_num_threads
    kr.set_num_threads(before)


def test_a_graph_gives_eagers_bits():
    seen = Counter()
    for seed in range(900):
        check_bits(seed, seen)
    assert_reached(seen, [*FUSED, *LAYERS, "prod"])


def test_an_optimized_graph_adds_up_the_same_terms():
    seen = Counter()
    for seed in range(1000, 1700):
        check_optimized(seed, seen)
    assert_reached(seen, FUSED)


def test_a_broadcast_is_reduced_in_several_passes():
    plain, optimized = Counter(), Counter()
    for seed in range(4000, 4300):
        check_bits(seed, plain, BroadcastMaker)
    for seed in range(5000, 5150):
        check_optimized(seed, optimized, BroadcastMaker)
    assert min(plain["var"], plain["std"], plain["prod"], optimized["fused in passes"]) > 10


@pytest.mark.parametrize("maker", [Maker, BroadcastMaker])
def test_the_number_of_threads_changes_no_bit(threads, maker):
    for seed in range(2000, 2150):
        program, inputs = maker(seed, whole=False).program()
        graph = kr.make_graph(program)(*inputs).optimize()
        threads(1)
        expected = observe(graph(*inputs), inputs)
        threads(3)
        assert observe(graph(*inputs), inputs) == expected, f"seed {seed}\n{graph}"


@pytest.mark.parametrize("target", kr.ops.cpu.targets()[1:])
def test_the_other_instruction_sets(target):
    kr.ops.cpu.set_target(target)
    try:
        for seed in range(3000, 3100):
            check_bits(seed, Counter())
            check_optimized(seed, Counter())
        for seed in range(3100, 3130):
            check_bits(seed, Counter(), BroadcastMaker)
    finally:
        kr.ops.cpu.set_target(kr.ops.cpu.targets()[0])
