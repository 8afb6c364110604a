"""Seeded random programs of pointwise operators give eager's very bits when they are fused."""

import random
from collections import Counter

import numpy as np
import pytest

import keyrail as kr

POINTWISE = sorted(
    (op for op in kr.ops if "pointwise" in op.tags and not op.mutates and "." not in op.name),
    key=lambda op: op.name,
)
NEVER_FUSED = {"airy_ai", "bessel", "gammainc", "gcd", "orthogonal_polynomial", "zeta"}
POINTWISE = [op for op in POINTWISE if op.name not in NEVER_FUSED]
COMMON = [op for op in POINTWISE if op.name in ("add", "subtract", "multiply", "where", "relu")]
DTYPES = ["float32"] * 6 + ["float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64"]
DTYPES += ["uint64", "bool"]
SHAPES = [(4100,), (67, 65), (1400, 3), (2, 2100), (3, 29, 7, 7), (2, 3, 701), (5, 6, 2, 70)]
NUMBERS = [0, 1, 2, 3, -1, 300, 2**63, 0.5, -0.0, 0.1, 2.0, 1e30, True]
REFUSALS = (TypeError, ValueError, OverflowError, IndexError)


def new_tensor(rng, shape, dtype):
    """Of any layout, and with a few special values."""
    order = list(range(len(shape)))
    if rng.random() < 0.25:
        rng.shuffle(order)
    steps = [rng.choice([1] * 8 + [2, -1]) for _ in shape]
    numbers = np.random.default_rng(rng.getrandbits(32))
    data = numbers.standard_normal([shape[i] * abs(steps[i]) for i in order]) * 3
    for special in np.nan, np.inf, -0.0, 1e9, -1e4:
        data = np.where(numbers.random(data.shape) < 0.01, special, data)
    x = kr.asarray(data > 0 if dtype == "bool" else data).astype(getattr(kr, dtype))
    x = kr.permute_dims(x, [order.index(i) for i in range(len(shape))])
    return x[(*(slice(None, None, step) for step in steps), ...)]


def new_input(rng, shape):
    own = shape
    if rng.random() < 0.35:
        own = tuple(rng.choice([1, size]) for size in shape)[rng.randrange(len(shape) + 1) :]
    x = new_tensor(rng, own, rng.choice(DTYPES))
    return kr.broadcast_to(x, shape) if rng.random() < 0.1 else x


def new_step(rng, count, shape):
    """A function of the values so far."""

    def pick():
        index = max(rng.randrange(count), rng.randrange(count), count - rng.choice([1, 2, 99]))
        return lambda values: values[index]

    def operand():
        number = rng.choice(NUMBERS)
        return pick() if rng.random() < 0.7 else lambda values: number

    x, y, dice = pick(), pick(), rng.random()
    if dice < 0.08:
        dtype = getattr(kr, rng.choice(DTYPES))
        return lambda values: x(values).astype(dtype)
    if dice < 0.14:
        dtype = rng.choice(["float32", "float16", "float64"])
        vectors = [new_tensor(rng, shape[1:2], dtype) for _ in range(rng.choice([2, 3, 4, 4]))]
        return lambda values: kr.ops.batch_norm(x(values), *vectors)
    if dice < 0.26:
        return rng.choice(
            [
                lambda values: x(values).copy(),
                lambda values: kr.flip(x(values)),
                lambda values: x(values)[..., :1],
                lambda values: x(values).max(axis=0),
                lambda values: (x(values) + 0).add_(y(values)),
                lambda values: kr.ops.slice_scatter(x(values), 1, [0]),
                lambda values: kr.ops.gelu(x(values), "tanh"),
                lambda values: kr.ops.round(x(values), 1),
            ]
        )
    op = rng.choice(COMMON if dice < 0.5 else POINTWISE)
    args = [x]
    if op.name in ("where", "clip"):
        args += [operand(), operand()]
        if op.name == "where":
            args[0] = lambda values: x(values) if x(values).dtype == kr.bool else x(values) > 0
        elif rng.random() < 0.4:
            args[rng.choice([1, 2])] = lambda values: None
    elif "x2" in op.schema:
        args.insert(rng.randrange(2), operand())
    if op.name in ("signbit", "copysign"):
        return lambda values: op(*(with_one_nan(arg(values)) for arg in args))
    return lambda values: op(*(arg(values) for arg in args))


def new_program(seed):
    rng = random.Random(seed)
    shape = rng.choice(SHAPES)
    inputs = [new_tensor(rng, shape, rng.choice(DTYPES))]
    inputs += [new_input(rng, shape) for _ in range(rng.randrange(4))]
    values, steps = list(inputs), []
    length = rng.choice([3, 6, 12, 12, 90 if seed % 10 == 0 else 20])
    while len(steps) < length:
        step = new_step(rng, len(values), shape)
        try:
            values.append(step(values))
        except REFUSALS:
            continue
        steps.append(step)
    returned = [i for i in range(len(values) - 1) if rng.random() < 0.15] + [-1]

    def program(*args):
        values = list(args)
        for step in steps:
            values.append(step(values))
        return [values[i] for i in returned]

    return program, inputs


def with_one_nan(x):
    """Which of two NaNs an operator passes on is not defined."""
    if isinstance(x, kr.Tensor) and kr.isdtype(x.dtype, "real floating"):
        return kr.where(kr.isnan(x), float("nan"), x)
    return x


def bits(x):
    return with_one_nan(x).copy().reshape(-1).view(kr.uint8).numpy().tobytes()


def observe(results, inputs):
    everything = [*results, *inputs]
    return [
        (
            x.dtype,
            x.shape,
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1],
            bits(x),
            [kr.shares_storage(x, y) for y in everything],
        )
        for x in everything
    ]


def peak_of(call):
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")["allocated_bytes"]
    results = call()
    return kr.memory_stats("cpu")["peak_bytes"] - before, results


def check(seed, fused):
    program, inputs = new_program(seed)
    expected = observe(program(*inputs), inputs)
    graph = kr.make_graph(program, "symbolic" if seed % 4 == 0 else "fake")(*inputs)
    parts = graph.parts(*inputs)
    fused.update(node.op.name for part in parts for node in part.nodes)
    peak, results = peak_of(lambda: graph(*inputs))
    found = observe(results, inputs)
    wrong = [i for i, pair in enumerate(zip(found, expected, strict=True)) if pair[0] != pair[1]]
    assert not wrong, f"seed {seed}, results {wrong}\n{graph}\n{parts}"
    with kr.no_compile():
        plain_peak, _ = peak_of(lambda: graph(*inputs))
    assert peak <= plain_peak, f"seed {seed}\n{graph}\n{parts}"


def test_every_operator_is_fused_and_exact():
    fused = Counter()
    for seed in range(1200):
        check(seed, fused)
    expected = {op.name for op in POINTWISE} | {"cast", "copy", "batch_norm"}
    assert {name for name in expected if fused[name] < 3} == set()


@pytest.mark.parametrize("target", kr.ops.cpu.targets()[1:])
def test_the_other_instruction_sets(target):
    kr.ops.cpu.set_target(target)
    try:
        for seed in range(2000, 2150):
            check(seed, Counter())
    finally:
        kr.ops.cpu.set_target(kr.ops.cpu.targets()[0])
