"""What the host promises a device that compiles graphs, and what it refuses."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compare_programs import Case
from ways import TRACED

import keyrail as kr

greedy = kr.ops.greedy
DEVICE, DECLINED = 12, 18


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    greedy.configure()


def count(name):
    return kr.device_stats("greedy")[name]


def seq(n, device="greedy"):
    return kr.arange(1.0, n + 1, dtype=kr.float32).to(device)


def taken(graph, *args):
    return [[graph.nodes.index(node) for node in part.nodes] for part in graph.parts(*args)]


def test_the_example_takes_a_whole_graph_and_needs_no_kernel():
    weight = seq(6, "tape").reshape(2, 3)

    def f(x, unused):
        y = (x * weight + 1) / 2.5
        return y, 3 - y * y

    x = seq(8, "tape")[2:].reshape(2, 3)
    graph = kr.make_graph(f)(x, x * 2)
    assert repr(graph.parts(x, weight)) == (
        "(tape program on tape:0: multiply, add, divide, multiply, subtract,)"
    )
    for _ in range(2):
        with kr.no_fallback():
            results = graph(x, weight)
        assert [y.tolist() for y in results] == [y.tolist() for y in f(x, x)]
        weight += 1
    with pytest.raises(kr.DeviceError), kr.no_fallback(), kr.no_compile():
        graph(x, weight)


@pytest.mark.parametrize("f", [lambda x: kr.exp(x + 1), lambda x: x + x[:1], lambda x: x * True])
def test_what_the_example_declines_is_dispatched(f):
    x = seq(4, "tape")
    graph = kr.make_graph(f)(x)
    assert graph.parts(x) == ()
    assert graph(x).tolist() == f(x).tolist()


def test_random_views_and_writes_give_eagers_answer():
    before = count("runs")
    for seed in range(9000, 9250):
        case = Case(seed, "greedy")
        for way in filter(case.allows, TRACED[seed % 2 :: 2]):
            case.check(way)
    assert count("runs") - before > 1000


@pytest.mark.parametrize(("longest_part", "declining_period"), [(1, 0), (2, 7), (3, 3)])
def test_random_programs_with_kept_values_give_eagers_answer(longest_part, declining_period):
    greedy.configure(longest_part=longest_part, declining_period=declining_period, kept=True)
    kept, restores = count("kept_values"), count("restores")
    for seed in range(100 * longest_part, 100 * longest_part + 60):
        case = Case(seed, "greedy")
        for way in filter(case.allows, TRACED[seed % 2 :: 2]):
            case.check(way)
    assert count("kept_values") - kept > 500
    assert (count("restores") - restores > 50) == (declining_period > 0)


def layers(x):
    y = x * 2  # Node 0 makes value 1.
    tail = y[1:]
    z = x + 1
    return tail * z[1:]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("declining_period", range(5))
def test_a_kept_value_is_restored_whichever_part_declines(size, declining_period):
    graph = kr.make_graph(layers)(seq(size))
    greedy.configure([[0], [2], [4]], declining_period=declining_period, kept=[1, 3])
    for _ in range(4):
        assert graph(seq(size)).tolist() == layers(seq(size)).tolist()


@pytest.mark.parametrize(
    ("parts", "kept", "message"),
    [
        ([[0], [4]], 0, "it outlives the run"),
        ([[0], [4]], 5, "it outlives the run"),
        ([[0], [4]], 2, "it is not a base"),
        ([[4]], 1, r"node 0 \(multiply\) is in none of the device's parts"),
        ([[0, 1]], 1, r"node 4 \(multiply\) is in none of the device's parts"),
    ],
)
def test_a_value_that_others_would_see_cannot_be_kept(parts, kept, message):
    greedy.configure(parts, kept=[kept])
    with pytest.raises(ValueError, match=f"value {kept} cannot be kept: {message}"):
        kr.make_graph(layers)(seq(3))(seq(3))


def test_views_that_a_part_makes_alias_and_its_writes_are_counted():
    def f(x, cache):
        y = x * 2
        cache[1:3] = y[:2]
        cache += 1
        return y, y[1:][::-1], cache[2:]

    x, cache, eager_cache = seq(4), seq(4), seq(4)
    graph = kr.make_graph(f)(x, cache)
    assert taken(graph, x, cache) == [list(range(len(graph.nodes)))]
    y, view, tail = graph(x, cache)
    assert [t.tolist() for t in (y, view, tail)] == [t.tolist() for t in f(x, eager_cache)]
    assert kr.shares_storage(y, view) and kr.shares_storage(tail, cache)
    assert greedy.version(cache) == greedy.version(eager_cache) == greedy.version(x) + 2


def test_what_is_not_offered():
    def f(x):
        y = x + 1
        n = (y > 2).sum().item()  # The host reads it, and `z` has that size.
        z = kr.ones(n, device="greedy") * 2
        return z, x.to("cpu") + 1, y.as_strided([2], [2], 1) + 1

    graph = kr.make_graph(f)(seq(4))
    names = [node.op.name for part in graph.parts(seq(4)) for node in part.nodes]
    assert names == ["add", "greater", "sum", "add"]
    assert [y.tolist() for y in graph(seq(4) + 1)] == [y.tolist() for y in f(seq(4) + 1)]


def test_an_override_is_called_for_as_long_as_it_lasts():
    x = seq(3)
    graph = kr.make_graph(lambda x: (x * 2 + 1) * 3)(x)
    assert taken(graph, x) == [[0, 1, 2]]
    handle = kr.library.impl("add", "greedy", lambda a, b: a - b)
    try:
        assert taken(graph, x) == [[0], [2]]
        assert graph(x).tolist() == [3, 9, 15]
    finally:
        handle.remove()
    assert taken(graph, x) == [[0, 1, 2]]


def test_an_overridden_composite_is_called_where_the_device_has_no_kernel():
    x = seq(3)
    graph = kr.make_graph(lambda x: kr.nn.relu(x * 2) + 1)(x)
    assert taken(graph, x) == [[0, 1, 2]]
    with kr.library.impl("relu", "composite", lambda x: -x):
        assert taken(graph, x) == [[0], [2]]
        assert graph(x).tolist() == [-1, -3, -5]


def branches(x):
    y = x + 1
    z = x * 2
    w = y - 3
    x += 1
    return y * z, w


def test_a_part_may_skip_nodes():
    graph = kr.make_graph(branches)(seq(3))
    greedy.configure([[0, 2], [4]])
    assert taken(graph, seq(3)) == [[0, 2], [4]]
    assert [y.tolist() for y in graph(seq(3))] == [y.tolist() for y in branches(seq(3))]


def test_a_skipped_scatter_does_not_overwrite_what_a_part_has_yet_to_read():
    def f(x):
        y = x * 2
        z = y + 1
        w = kr.ops.slice_scatter(y, 0.0, [0])
        return z * 3, w + 0

    graph = kr.make_graph(f)(seq(3))
    greedy.configure([[1, 3]])
    assert [y.tolist() for y in graph(seq(3))] == [[9, 15, 21], [0, 4, 6]]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[]], "at least one node"),
        ([[5]], "has no node 5"),
        ([[-1]], "has no node -1"),
        ([[1, 0]], "node 0 follows node 1"),
        ([[0, 1], [1, 2]], "node 1 is taken already"),
        ([[2, 4]], r"skip node 3 \(add_\): one of the two writes"),
        ([[1, 3]], r"skip node 2 \(subtract\): one of the two writes"),
    ],
)
def test_a_bad_part_is_refused_and_destroyed(parts, message):
    graph = kr.make_graph(branches)(seq(3))
    gc.collect()
    before, x = count("live_parts"), seq(3)
    greedy.configure(parts)
    with pytest.raises(ValueError, match=f"greedy:0 cannot compile the graph: .*{message}"):
        graph(x)
    assert (count("live_parts"), x.tolist()) == (before, [1, 2, 3])
    greedy.configure()
    assert graph(x)[1].tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("f", "parts", "message"),
    [
        (lambda x: (x + 1) * 2 - 3, [[0, 2]], "it uses a value of the part's"),
        (lambda x: (x + 1, x.to("cpu"), x * 2), [[0, 2]], "it is not offered"),
        (lambda x: x.to("cpu"), [[0]], "node 0 is not offered"),
    ],
)
def test_a_part_cannot_reach_past_what_needs_it(f, parts, message):
    greedy.configure(parts)
    with pytest.raises(ValueError, match=message):
        kr.make_graph(f)(seq(3))(seq(3))


def test_declining_or_failing():
    def trace():
        return kr.make_graph(branches)(seq(3))

    expected = [y.tolist() for y in branches(seq(3))]
    greedy.configure(None, DECLINED)
    graph, before = trace(), count("compilations")
    for _ in range(2):
        assert [y.tolist() for y in graph(seq(3))] == expected
    assert (graph.parts(seq(3)), count("compilations")) == ((), before + 1)

    greedy.configure(None, 0, DECLINED)
    assert [y.tolist() for y in trace()(seq(3))] == expected
    for settings in (DEVICE, 0), (0, DEVICE):
        greedy.configure(None, *settings)
        with pytest.raises(kr.DeviceError, match="told to fail"):
            trace()(seq(3))


def test_sizes_are_compiled_once_and_the_cache_is_bounded():
    graph = kr.make_graph(lambda x, n: x[1:] * n, "symbolic")(seq(4)[1:], 5)
    gc.collect()
    live, before = count("live_parts"), count("compilations")
    for start in 1, 2, 3:  # An offset is not a size.
        assert graph(seq(9)[start : start + 3], 2).tolist() == [2 * start + 4, 2 * start + 6]
    assert count("compilations") == before + 1
    for n in range(200):
        assert graph(seq(4)[1:], n).tolist() == [3 * n, 4 * n]
    assert count("compilations") == before + 32  # Such small runs have to repeat first.
    assert graph(seq(4)[1:], 199).tolist() == [597, 796]
    assert (count("compilations"), count("live_parts")) == (before + 33, live + 32)
    del graph
    assert count("live_parts") == live


def test_large_new_sizes_are_always_compiled():
    graph = kr.make_graph(lambda x: x + 1, "symbolic")(seq(4))
    before = count("runs")
    for n in range(5000, 5040):
        graph(seq(n))
    assert count("runs") == before + 40


def test_a_number_that_does_not_fit_is_still_an_error():
    x = kr.ones(3, dtype=kr.int8, device="greedy")
    graph = kr.make_graph(lambda x, n: x + n, "symbolic")(x, 5)
    assert graph(x, 7).tolist() == [8, 8, 8]
    with pytest.raises((OverflowError, kr.GuardError)):
        graph(x, 700)


def test_a_part_runs_on_the_current_stream_which_keeps_its_inputs_alive():
    graph = kr.make_graph(lambda x: (x[1:], x[:1]))(seq(4))
    graph(seq(4))
    default_stream = count("stream")
    kr.synchronize("greedy")
    before = kr.memory_stats("greedy")["allocated_bytes"]
    x, side = seq(4), kr.Stream("greedy")
    with side:
        graph(x)  # Views launch no kernel, so only the host can have noted the use.
    assert count("stream") not in (0, default_stream)
    del x
    assert kr.memory_stats("greedy")["allocated_bytes"] == before + 16
    kr.synchronize("greedy")
    assert kr.memory_stats("greedy")["allocated_bytes"] == before


def test_each_device_gets_its_own_nodes():
    def f(x):
        return ((x * 2 + 1).to("greedy") * 3).to("cpu") - 1

    x = seq(5000, "cpu")
    graph = kr.make_graph(f)(x)
    assert [repr(part) for part in graph.parts(x)] == [
        "fused on cpu: multiply, add",
        "part on greedy:0: transfer, multiply",
        "in place on cpu: subtract",
    ]
    np.testing.assert_array_equal(graph(x).numpy(), f(x).numpy())


def test_a_mode_sees_nodes_and_no_compile_is_for_one_thread():
    graph, x = kr.make_graph(lambda x: x * 2 + 1)(seq(3)), seq(3)
    before = count("compilations")
    assert len(kr.make_graph(graph, "real")(x).nodes) == 2
    with kr.no_compile(), ThreadPoolExecutor(1) as pool:
        assert (graph(x).tolist(), graph.parts(x)) == ([3, 5, 7], ())
        assert count("compilations") == before
        assert len(pool.submit(graph.parts, x).result()) == 1
    assert len(graph.parts(x)) == 1


def test_a_compiler_can_tell_weights_from_activations():
    captured = seq(4)

    def f(x, layer):
        return (x @ layer["w"].T + layer["b"]) * captured, x.T

    def flagged(graph):
        values = [*graph.inputs, *graph.constants, *(x for n in graph.nodes for x in n.results)]
        return [x.shape for x in values if x.is_weight]

    args = seq(6).reshape(3, 2), {"w": seq(8).reshape(4, 2), "b": seq(4)}
    graph = kr.make_graph(f, weights=["layer"])(*args)
    for each in graph, graph.optimize(recognize=False), graph.to("cpu").to("greedy"):
        assert flagged(each) == [(4, 2), (4,), (4,), (2, 4)]
        each(*args)
        assert greedy.weights()[:2] == [1, 2] and len(greedy.weights()) == 4
    plain = kr.make_graph(f)(*args)
    plain(*args)
    assert flagged(plain) == [(4,)] and len(greedy.weights()) == 1
    with pytest.raises(ValueError, match="weights= names 'w'"):
        kr.make_graph(f, weights=["w"])(*args)
