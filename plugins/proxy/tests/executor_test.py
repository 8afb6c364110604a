"""What a replay leaves out or does in place, and that nobody can tell."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail as kr

ops = kr.ops
CACHE = (4, 1024, 16)
CACHE_BYTES = 8 * 4 * 1024 * 16


def seq(n):
    return kr.arange(1.0, n + 1)


def extra_bytes(call, device="cpu"):
    """The most memory that the call holds at one time."""
    kr.synchronize(device)
    kr.reset_peak_memory(device)
    before = kr.memory_stats(device)["allocated_bytes"]
    call()
    return kr.memory_stats(device)["peak_bytes"] - before


def by_slice(cache, new, position):
    cache[:, position] = new
    return cache[:, : position + 1].sum(axis=1)


def by_indices(cache, new, position):
    cache[:, kr.full(1, position)] = new[:, None]
    return cache[:, : position + 1].sum(axis=1)


def twice(cache, new, position):
    cache[:, position] = new
    cache[:, position - 1] += cache[:, position]
    return cache[:, : position + 1].sum(axis=1)


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("step", [by_slice, by_indices, twice])
def test_a_functional_update_does_not_copy_the_cache(step, mode, remove, device):
    cache, expected = kr.ones(CACHE, device=device), kr.ones(CACHE, device=device)
    new = seq(64).reshape(4, 16).to(device)
    graph = kr.make_graph(kr.functionalize(step, remove=remove), mode)(cache, new, 5)
    assert [node.op for node in graph.nodes if node.op.mutates] == [ops.copy_]
    position = 9 if mode == "symbolic" else 5
    results = []
    assert (
        extra_bytes(lambda: results.append(graph(cache, new, position)), device) < CACHE_BYTES / 8
    )
    assert results[0].tolist() == step(expected, new, position).tolist()
    assert (cache == expected).all()


def test_a_captured_cache_that_is_part_of_a_larger_one_is_not_copied():
    layers = kr.zeros((3, *CACHE))
    cache = layers[1]
    graph = kr.make_graph(kr.functionalize(lambda new: by_slice(cache, new, 2)))(kr.ones((4, 16)))
    assert extra_bytes(lambda: graph(kr.ones((4, 16)))) < CACHE_BYTES / 8
    assert layers.sum(axis=(1, 2, 3)).tolist() == [0, 64, 0]


def test_scatters_into_a_temporary_share_one_buffer():
    def f(x):
        y = kr.zeros(CACHE)
        for i in range(4):
            y[i, i] = x
        return y

    graph = kr.make_graph(kr.functionalize(f))(seq(16))
    assert extra_bytes(lambda: graph(seq(16))) < 1.1 * CACHE_BYTES
    assert (graph(seq(16)) == f(seq(16))).all()


def test_a_guard_that_fails_at_its_node_finds_the_input_unwritten():
    def f(x, flag):
        updated = ops.slice_scatter(x, 0.0, [0])
        x.copy_(updated * flag.item())

    graph = kr.make_graph(f, "real")(seq(2), seq(1))
    x = seq(2)
    with pytest.raises(kr.GuardError):
        graph(x, seq(1) + 1)
    assert x.tolist() == [1, 2]


def test_a_mode_sees_every_node():
    graph = kr.make_graph(kr.functionalize(by_slice))(kr.ones(CACHE), kr.ones((4, 16)), 5)
    again = kr.make_graph(graph, "real")(kr.ones(CACHE), kr.ones((4, 16)), 5)
    assert again.nodes[0].op == ops.slice_scatter
    assert [node.op for node in again.nodes] == [node.op for node in graph.nodes]


# Pure and writing operators in any order, which no functionalized function would give.
STATEMENTS = [
    "{0} = ops.slice_scatter({1}, {k}, [slice(1, 3)])",
    "{0} = ops.slice_scatter({0}, {1}[:2], [slice(2, 4)])",
    "{0} = ops.strided_scatter({1}, {k}, [2], [2], 1)",
    "{0} = ops['index_put_.pure']({1}, [kr.asarray([3, 0])], {2}[1:3])",
    "{0}.copy_(ops.slice_scatter({0}, {k}, [0]))",
    "{0}.copy_({1})",
    "{0}.copy_({1})",
    "{0}[...] = {0}",
    "{0}[:2].copy_({1}[:2])",
    "{0}.add_({k})",
    "{0} = {1} + {2}",
    "{0} = {1}[::-1]",
    "{0} = {1}[:]",
    "{0} = kr.concat([{1}, {2}])[2:6]",
    "{0} = {1}.as_strided([4], [1], 0)",
    "{0}.set_({1})",
    "out.append({0})",
    "out.append({0} * 1)",
    "out.append({0} * 1)",
]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_random_scatters_give_eagers_answer(mode):
    def observe(call, shift):
        bases = [seq(4 + shift), seq(4) * 10]
        args = bases[0][shift:], bases[1][:]
        seen = [*call(*args), *args, *bases]
        return [
            (x.tolist(), x.stride(), x.storage_offset(), [kr.shares_storage(x, y) for y in seen])
            for x in seen
        ]

    for seed in range(1500):
        rng = random.Random(seed)
        lines = [
            rng.choice(STATEMENTS).format(*rng.choices("pqab", k=3), k=100 + i) for i in range(7)
        ]
        source = "\n    ".join(["def f(p, q):", "out, a, b = [], p, q + 1", *lines, "return out"])
        scope = {"kr": kr, "ops": ops}
        exec(source, scope)
        shift = rng.choice([0, 2])
        graph = kr.make_graph(scope["f"], mode)(seq(4 + shift)[shift:], seq(4))
        assert observe(graph, shift) == observe(scope["f"], shift), f"{source}\n{graph}"


def test_a_view_keeps_the_strides_offset_and_flags_that_eager_gives():
    def f(x):
        return x.T, x[:, 1:], kr.broadcast_to(x, (2, 3))

    graph = kr.make_graph(f)(seq(3).reshape(1, 3))
    for x in seq(12).reshape(2, 6)[1:, 2:5], seq(6).reshape(2, 3)[1:], f(seq(3)[None])[2][:1]:
        for ours, eager in zip(graph(x), f(x), strict=True):
            assert (ours.tolist(), ours.stride()) == (eager.tolist(), eager.stride())
            assert (ours.storage_offset(), ours.readonly) == (
                eager.storage_offset(),
                eager.readonly,
            )


def test_threads_share_a_symbolic_graph_from_its_first_call():
    def f(x, n):
        for _ in range(200):
            x = ops.slice_scatter(x + 1, n, [0])
        return x

    graph = kr.make_graph(f, "symbolic")(seq(2), 0)
    start = threading.Barrier(4)

    def work(n):
        start.wait()
        return all(graph(kr.zeros(n + 2), n).tolist() == [n] + [200] * (n + 1) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_million_operators_run_and_drop_on_a_small_stack():
    def f(x):
        for _ in range(500_000):
            x = x[::-1] + 1
        return x

    def work():
        return kr.make_graph(f)(seq(2))(seq(2)).tolist()

    before = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work).result() == [500_001, 500_002]
    finally:
        threading.stack_size(before)


@pytest.mark.parametrize("name", ["slice_scatter", "copy_"])
def test_an_overridden_copy_is_not_left_out(name):
    def f(x):
        y = ops.slice_scatter(x * 2, 7.0, [0])
        y[1:] += 1
        y[2:] += 1
        return y

    calls, x = [], seq(1000)
    graph = kr.make_graph(f)(x)
    assert extra_bytes(lambda: graph(x)) == 8000
    with kr.library.impl(name, "cpu", lambda *args: calls.append(name) or NotImplemented):
        expected = (f(x).tolist(), calls.copy())
        calls.clear()
        assert (graph(x).tolist(), calls) == expected and calls
    assert extra_bytes(lambda: graph(x)) == 8000
