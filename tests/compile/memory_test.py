"""Where a compiled plan puts results, that nobody can tell, and that an estimate knows it."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keyrail as kr

greedy = kr.ops.greedy
N = 100_000
BYTES = 4 * N


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    greedy.configure()


def normal(*shape, seed=0, device="cpu"):
    data = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return kr.asarray(data).to(device).copy()


def bits(tensors):
    """Of two NaNs an operator may pass on either."""
    arrays = [x.to("cpu").numpy() for x in tensors]
    return [(x.shape, np.where(np.isnan(x), np.nan, x).tobytes()) for x in arrays]


def measure(call, device="cpu"):
    """What the call adds to the peak and to the reserved bytes, and its result."""
    kr.synchronize(device)
    kr.empty_cache(device)
    kr.reset_peak_memory(device)
    before = kr.memory_stats(device)
    result = call()
    after = kr.memory_stats(device)
    reserved = after["reserved_bytes"] - before["reserved_bytes"]
    return after["peak_bytes"] - before["allocated_bytes"], reserved, result


def adam(parameters, gradients, means, variances):
    for p, g, m, v in zip(parameters, gradients, means, variances, strict=True):
        m *= 0.9
        m += 0.1 * g
        v *= 0.999
        v += 0.001 * g * g
        p -= 1e-3 * m / (kr.sqrt(kr.abs(v)) + 1e-8)


def adam_state(device="cpu"):
    sizes = [N, N, N, N, 7, 0]
    return [[normal(n, seed=seed + n, device=device) for n in sizes] for seed in range(4)]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(("device", "most"), [("cpu", 100), ("mtia", 3 * BYTES)])
def test_a_functionalized_step_updates_in_place(mode, optimized, device, most):
    state, expected = adam_state(device), adam_state(device)
    graph = kr.make_graph(kr.functionalize(adam), mode)(*state)
    graph = graph.optimize() if optimized else graph
    for _ in range(2):
        peak = measure(lambda: graph(*state), device)[0]
        adam(*expected)
    assert [bits(xs) for xs in state] == [bits(xs) for xs in expected]
    assert peak == kr.estimate(graph)(*state).working_bytes <= most


def test_an_update_in_place_counts_as_one_write_and_autograd_sees_it():
    def step(p):
        p -= p * 0.5

    for size in 5, N:
        p = normal(size).requires_grad_()
        graph = kr.make_graph(kr.functionalize(step))(p.detach())
        loss, version = (p * p).sum(), greedy.version(p)
        with kr.no_grad():
            assert measure(lambda: graph(p))[0] <= 20  # noqa: B023
        assert greedy.version(p) == version + 1
        with pytest.raises(RuntimeError):
            loss.backward()


def test_no_write_moves_before_a_call_that_may_fail():
    def by_index(x, table, index):
        new = x * 2 + 1
        picked = kr.take(table, index)
        x.copy_(new)
        return picked

    def by_guard(x, table, index):
        new = x * 2 + 1
        if index[0] < 3:
            x.copy_(new)

    for f, error in (by_index, IndexError), (by_guard, kr.GuardError):
        x, table = normal(N), normal(3)
        graph = kr.make_graph(f, "real")(normal(N), table, kr.asarray([1]))
        with pytest.raises(error):
            graph(x, table, kr.asarray([5]))
        assert bits([x]) == bits([normal(N)])


def test_an_operator_of_the_program_sees_the_old_value_and_may_keep_its_operand():
    x, seen = normal(8 * N), []
    op = kr.library.define("memory_test::peek(Tensor x) -> Tensor")
    kr.library.impl(op, "shape", kr.empty_like)

    @kr.library.impl(op, "cpu")
    def peek(small):
        seen.extend([small, x.copy()])
        return small + 0

    def f(x):
        small = kr.cumulative_sum(x * 2 + 1)[:N] * 2 + 1
        small = kr.cumulative_sum(op(kr.cumulative_sum(small)))
        x.copy_(x * 3 + 1)
        return kr.cumulative_sum(kr.cumulative_sum(small * 2)).sum()

    def g(x):
        new = x * 2 + 1
        op(x[:1])
        x.copy_(new)

    kr.make_graph(f)(x)(x)
    x = normal(8 * N)
    f(x)
    assert bits(seen[:2]) == bits(seen[2:])
    x = normal(8 * N)
    kr.make_graph(g)(x)(x)
    assert bits(seen[-1:]) == bits([normal(8 * N)])


def pyramid(x):
    """Has temporaries of many sizes, and few at a time."""
    for _ in range(12):
        x = x[: x.shape[0] * 3 // 4] * 0.5
        x = x[1:] + x[:-1]
    return x


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_temporaries_of_many_sizes_share_the_blocks_of_the_largest(device):
    x = normal(10 * N, device=device)
    graph = kr.make_graph(pyramid)(x)
    peak, reserved, result = measure(lambda: graph(x), device)
    with kr.no_compile():
        plain_peak, plain_reserved, expected = measure(lambda: graph(x), device)
    assert bits([result]) == bits([expected])
    assert peak == plain_peak == kr.estimate(graph)(x).working_bytes
    assert reserved < 1.1 * peak < 0.5 * plain_reserved
    before = kr.memory_stats(device)["allocated_bytes"]
    del result
    assert before - kr.memory_stats(device)["allocated_bytes"] == expected.nbytes


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_threads_and_streams_have_blocks_of_their_own(device):
    graph = kr.make_graph(pyramid)(normal(3 * N, device=device))

    def work(seed):
        with kr.Stream(device):
            x = normal(3 * N, seed=seed, device=device)
            results = [graph(x) for _ in range(4)]
            return bits(results) == bits([pyramid(x)] * 4)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))


def test_an_estimate_leaves_out_what_a_plan_does_not_move():
    def moved(f, *args, device=None):
        return kr.estimate(kr.make_graph(kr.functionalize(f))(*args), device)(*args).bytes_moved

    def store(cache, row):
        cache[3] = row

    x = normal(N)
    assert moved(lambda x: kr.tanh(x * 2 + 1) * x, x) == 2 * BYTES
    assert moved(lambda x: kr.tanh(x * 2 + 1) * x, x, device="cuda") == 9 * BYTES
    assert (
        moved(lambda x: x.add_(1), x) == moved(lambda x: x.add_(1), x, device="cuda") == 2 * BYTES
    )
    assert moved(store, normal(8, N), x) == 2 * BYTES
    assert moved(adam, *([normal(N)] for _ in range(4))) == 7 * BYTES
    with kr.no_compile():
        assert moved(lambda x: x.add_(1), x) == 4 * BYTES


def test_an_estimate_counts_the_results_of_a_graph_while_they_are_kept():
    x = normal(N)
    graph = kr.make_graph(lambda x: kr.exp(kr.cumulative_sum(x / N * 2)))(x)
    picking = kr.make_graph(lambda x: (x * 2 + 1)[x > -100] * 2, "symbolic")(x)

    def f(x):
        first = graph(x)
        graph(first)
        return [graph(x) for _ in range(3)], first

    assert kr.estimate(f)(x).working_bytes == measure(lambda: f(x))[0] == 5 * BYTES
    assert kr.estimate(picking)(x).working_bytes >= 2 * BYTES


WIDTH = 64
ROWS = [0, 1, 70, 300, 1100, 2048, 4096]


def new_step(rng, count):
    """A function of the values so far, each of which has WIDTH columns."""
    i, j = (max(rng.randrange(count), count - rng.choice([1, 2, 3, 99])) for _ in range(2))
    rows = rng.choice(ROWS)

    def both(combine):
        def step(values):
            common = min(len(values[i]), len(values[j]))
            return combine(values[i][:common], values[j][len(values[j]) - common :])

        return step

    unary = [
        lambda x: x * 0.5 + 1,
        lambda x: x * 0.5 + 1,
        lambda x: x - x[::-1],
        lambda x: x[:rows] * 2,
        lambda x: x[rows:],
        lambda x: x.reshape(len(x), WIDTH),
        lambda x: kr.cumulative_sum(x, axis=1) / WIDTH,
        lambda x: x - x[:1].sum(axis=0),
        lambda x: kr.ops.slice_scatter(x, 3.0, [slice(None), 0]),
        lambda x: (x + 0).add_(x),
        lambda x: kr.concat([x[:rows], x[:300]]),
        lambda x: (x + 1).as_strided((len(x), WIDTH), (WIDTH, 1), 0) if rows == 70 else x.copy(),
    ]
    if rng.random() < 0.3:
        return both(rng.choice([kr.add, kr.maximum, kr.subtract]))
    chosen = rng.choice(unary)
    return lambda values: chosen(values[i])


def new_program(seed, device):
    rng = random.Random(seed)
    sizes = [rng.choice(ROWS[-3:] if rng.random() < 0.8 else ROWS)] * 2 + [rng.choice(ROWS)]
    arrangement = rng.choice(["apart", "apart", "neighbours", "overlapping"])
    steps = [new_step(rng, 3 + i) for i in range(rng.choice([4, 10, 20]))]
    count = 3 + len(steps)
    writes = {rng.randrange(len(steps)): rng.getrandbits(16) for _ in range(rng.randrange(5))}
    returned = [i for i in range(count - 1) if rng.random() < 0.08] + [-1]

    def make_inputs():
        inputs = [normal(n, WIDTH, seed=seed + i, device=device) for i, n in enumerate(sizes)]
        if arrangement != "apart":
            flat = kr.concat(inputs[:2])
            start = sizes[0] if arrangement == "neighbours" else sizes[0] // 2
            inputs[:2] = flat[: sizes[0]], flat[start : start + sizes[0]]
        inputs[2][:1, :2] = float("nan")
        return inputs

    def program(*inputs):
        values = list(inputs)
        for index, step in enumerate(steps):
            values.append(step(values))
            if index in writes:
                target = inputs[writes[index] % 3]
                suitable = [x for x in values if x.shape == target.shape]
                new = suitable[-1 - writes[index] % min(len(suitable), 2)]
                target.copy_(new if writes[index] % 5 < 2 else target * 0.5 - new)
        return [values[i] for i in returned]

    return program, make_inputs


def observe(results, inputs):
    everything = [*results, *inputs]
    return bits(everything), [kr.shares_storage(x, y) for x in results for y in everything]


def check(seed, device):
    """Gives the memory that the plan saved: at the peak, and in the allocator."""
    program, make_inputs = new_program(seed, device)
    traced = kr.functionalize(program) if seed % 3 else program
    graph = kr.make_graph(traced, "symbolic" if seed % 4 == 1 else "fake")(*make_inputs())
    graph = graph.optimize(recognize=False) if seed % 5 == 0 else graph
    inputs = make_inputs()
    with kr.no_compile():
        plain_peak, plain_reserved, results = measure(lambda: graph(*inputs), device)
    expected, inputs = observe(results, inputs), make_inputs()
    assert expected[0] == observe(program(*inputs), inputs)[0], f"seed {seed}"
    inputs = make_inputs()
    peak, reserved, results = measure(lambda: graph(*inputs), device)
    assert observe(results, inputs) == expected, f"seed {seed}\n{graph}\n{graph.parts(*inputs)}"
    estimated = kr.estimate(graph)(*inputs).working_bytes
    return plain_peak - peak, plain_reserved - reserved, peak - estimated


@pytest.mark.parametrize(("device", "count"), [("cpu", 200), ("mtia", 40)])
def test_random_programs_give_eagers_bits_in_the_memory_that_was_estimated(device, count):
    peak_saved, reserve_saved, unforeseen = np.array([check(i, device) for i in range(count)]).T
    assert (peak_saved > 0).sum() > count / 20 and (reserve_saved > peak_saved).sum() > count / 10
    # An estimate leaves out a kernel's scratch, such as the copy of a source that overlaps.
    assert unforeseen.min() >= 0 and (unforeseen == 0).sum() > 0.8 * count
    assert peak_saved[unforeseen == 0].min() >= 0


@pytest.mark.parametrize(("longest_part", "declining_period"), [(1, 0), (2, 5)])
@pytest.mark.parametrize("kept", [None, True])
def test_random_programs_on_a_device_whose_parts_decline(longest_part, declining_period, kept):
    greedy.configure(longest_part=longest_part, declining_period=declining_period, kept=kept)
    for seed in range(1000, 1015):
        check(seed + 100 * longest_part, "greedy")
