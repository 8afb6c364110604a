"""What the CPU fuses, the memory that it saves, and that nobody can tell otherwise."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keyrail as kr

N = 100_000
BYTES = 4 * N


def normal(*shape, seed=0):
    return kr.asarray(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)).copy()


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.numpy().tobytes() == b.numpy().tobytes()


def fuse(f, *args):
    """Checks the graph against eager, and gives the names of each part's operators."""
    graph = kr.make_graph(f)(*args)
    assert same(graph(*args), f(*args))
    return [" ".join(node.op.name for node in part.nodes) for part in graph.parts(*args)]


def usage(call):
    """The most bytes that the call adds at one time, its allocations, and those of the system."""
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")
    call()
    after = kr.memory_stats("cpu")
    counts = [after[name] - before[name] for name in ("allocations", "device_allocations")]
    return after["peak_bytes"] - before["allocated_bytes"], *counts


def chain(x):
    return kr.tanh(x * 2 + 1) * x - 3


def test_a_chain_is_one_pass_with_one_allocation():
    x = normal(N)
    assert fuse(chain, x) == ["multiply add tanh multiply subtract"]
    graph = kr.make_graph(chain)(x)
    graph(x)
    assert usage(lambda: graph(x)) == (BYTES, 1, 0)
    with kr.no_compile():
        assert usage(lambda: graph(x))[:2] == (2 * BYTES, 5)


def test_an_operator_with_only_a_scalar_formula_is_fused():
    assert fuse(lambda x: kr.ops.erfinv(kr.tanh(x)) * 2, normal(N)) == ["tanh erfinv multiply"]


def test_tiny_and_complex_tensors_are_left_alone():
    assert fuse(chain, normal(100)) == []
    assert fuse(lambda z: z * 2 + 1, normal(N).astype(kr.complex64)) == []


def test_branches_join_around_other_nodes():
    def f(x, mask):
        a = x * 0.5
        bias = (1 - mask) * -1e4  # Of another shape.
        b = kr.exp(x.T.T)
        return kr.where(a > b, a, b) + bias

    assert fuse(f, normal(300, 200), normal(200)) == ["multiply exp greater where add"]


def test_a_residual_block_is_one_pass_after_its_convolutions():
    weights = [normal(32, 32, 1, 1, seed=seed) for seed in range(2)]
    mean, weight, bias = (normal(32, seed=seed) for seed in range(3))
    variance = weight * weight

    def f(x):
        y, z = (
            kr.ops.batch_norm(kr.nn.conv2d(x, filters), mean, variance, weight, bias)
            for filters in weights
        )
        return kr.nn.relu(y + z)

    x = normal(2, 32, 14, 14)
    assert fuse(f, x) == ["batch_norm batch_norm add relu"]
    graph = kr.make_graph(f)(x)
    variance += 1  # A run reads its weights afresh.
    assert same(graph(x), f(x))


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 1), (0, 2), (1, 2), None])
@pytest.mark.parametrize("depth", [2, 3, 40])
def test_a_broadcast_that_is_only_reduced_is_never_stored(axis, depth):
    def f(a, b):
        return kr.sum((a[:, None] - b) ** 2, axis=axis)

    a, b = normal(301, depth), normal(203, depth, seed=1)
    assert fuse(f, a, b) == ["subtract pow sum"]
    for graph in kr.make_graph(f)(a, b), kr.make_graph(f)(a, b).optimize():
        assert usage(lambda: graph(a, b))[1] == 1  # noqa: B023
        np.testing.assert_allclose(graph(a, b).numpy(), f(a, b).numpy(), 1e-5)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_huge_broadcast_is_reduced_in_little_memory(axis):
    """Its 2.4 GB of terms also take several passes, with a check for Ctrl-C between them."""
    a, b = (kr.round(normal(size, seed=size) * 9).astype(kr.float64) for size in (20_011, 15_013))
    graph = kr.make_graph(lambda a, b: kr.sum(a[:, None] * b, axis=axis))(a, b)
    expected = {0: a.sum() * b, 1: a * b.sum(), None: a.sum() * b.sum()}[axis]
    for way in graph, graph.optimize():
        assert usage(lambda: way(a, b))[0] < 200_000  # noqa: B023
        assert kr.all(way(a, b) == expected).item()


def test_a_long_program_is_cut_so_as_not_to_store_its_broadcast():
    def f(a, b):
        for _ in range(31):
            a = a * 0.5 + 1
        return kr.sum(kr.abs(a[:, None] - b), axis=1)

    parts = fuse(f, normal(5000), normal(3))
    assert len(parts) == 2 and parts[1].endswith("subtract abs sum")


def test_reductions_feed_maps_along_their_rows():
    def softmax(x):
        powers = kr.exp(x - x.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def forces(places):
        gaps = places[:, None] - places
        return kr.sum(gaps / (kr.sum(gaps * gaps, axis=-1) + 1)[..., None], axis=1)

    assert fuse(softmax, normal(70, 333)) == ["max subtract exp sum divide"]
    assert fuse(forces, normal(500, 3)) == ["subtract multiply sum add slice divide sum"]
    x, weight = normal(70, 333), normal(333)
    assert fuse(lambda x: kr.ops.layer_norm(x + 1, weight) * 2, x) == ["add layer_norm multiply"]


def test_a_column_too_long_for_the_cache_ends_its_part():
    x = normal(3000, 200)
    assert fuse(lambda x: (x - (x * x).mean(axis=0)) * 2, x) == [
        "multiply mean",
        "subtract multiply",
    ]


def test_halves_of_a_row_change_places_within_a_part():
    def f(x, y):
        x = x * y
        return x + kr.concat([-x[..., 32:], x[..., :32]], axis=-1) * y

    parts = fuse(f, normal(6, 100, 64), normal(100, 64))
    assert parts == ["multiply slice negative slice concat multiply add"]


def test_a_value_beside_its_own_transpose_is_stored():
    def f(x):
        y = x * 2 + 1
        return (y + y.T) * 3

    assert fuse(f, normal(100, 100)) == ["multiply add", "add multiply"]


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: kr.roll(y, 1, 0) + y,
        lambda y: kr.flip(y * 2, axis=1) + y,
        lambda y: (y * 2).transpose(0, 2, 1) + y,
        lambda y: kr.ops.softmax(y, 1) + 1,
        lambda y: y.max(axis=1, keepdims=True) - y,
    ],
)
def test_a_result_never_spoils_an_input_that_is_read_elsewhere(tail):
    assert fuse(lambda x: tail(kr.cumulative_sum(x, axis=0)), normal(50, 24, 24))


def test_tensors_too_large_for_the_cache():
    def stencil(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    u = normal(2100, 2100)
    assert fuse(stencil, u) == ["add add add multiply subtract"]
    assert fuse(lambda u: kr.mean(u * u, axis=0), u) == ["multiply mean"]
    assert fuse(lambda u: kr.tanh(kr.sin(kr.cos(kr.exp(u)))), u) == ["exp cos sin tanh"]


def test_a_result_takes_over_a_dying_input():
    def f(x):
        return kr.exp(kr.cumulative_sum(x).reshape(100, -1))

    x = normal(N) / N
    assert fuse(f, x) == ["exp"]
    graph = kr.make_graph(f)(x)
    assert usage(lambda: graph(x))[0] == BYTES


def test_nothing_that_someone_can_still_see_is_overwritten():
    kept = []
    op = kr.library.define("fusion_test::keep(Tensor x) -> Tensor")
    kr.library.impl(op, "shape", kr.empty_like)

    @kr.library.impl(op, "cpu")
    def keep(x):
        kept.append(x + 1)
        return kept[-1]

    def f(x):
        y = kr.cumulative_sum(x)
        return x * 2 + 1, y[5:], y * 2 + 1, op(x) * 2 + 1

    x = normal(N)
    graph = kr.make_graph(f)(x)
    first, second = graph(x), graph(x + 1)
    assert same(x, normal(N)) and same(kept[0], x + 1)
    assert all(map(same, first, f(x))) and all(map(same, second, f(x + 1)))


def test_a_write_between_two_nodes_keeps_them_apart():
    def f(x):
        y = x * 2 + 1
        x += 1
        return y * x - 1

    graph = kr.make_graph(f)(normal(N))
    assert [len(part.nodes) for part in graph.parts(normal(N))] == [2, 2]
    ours, eager = normal(N), normal(N)
    assert same(graph(ours), f(eager)) and same(ours, eager)


def test_many_inputs_and_long_chains_are_cut():
    inputs = [normal(5000, seed=seed) for seed in range(60)]
    assert len(fuse(lambda *xs: sum(xs), *inputs)) == 4

    def f(x):
        for _ in range(100):
            x = x * 0.99 + 0.5
        return x

    assert [len(part.split()) for part in fuse(f, inputs[0])] == [64, 64, 64, 8]


@pytest.mark.parametrize("name", ["add", "cast"])
def test_an_override_is_called_for_as_long_as_it_lasts(name):
    def f(x):
        return (x * 2 + 1).astype(kr.float64) * 3

    calls, x = [], normal(N)
    graph = kr.make_graph(f)(x)
    expected = graph(x)
    handle = kr.library.impl(name, "cpu", lambda *args: calls.append(name) or NotImplemented)
    try:
        result = graph(x)
    finally:
        handle.remove()
    assert calls == [name] and same(result, expected)
    assert [len(part.nodes) for part in graph.parts(x)] == [4]


def test_errors_are_eagers():
    x = kr.arange(N)
    graph = kr.make_graph(lambda x: (x + 1) ** (x % 3 - x[0]) + 1)(x)
    graph(x)
    with pytest.raises(ValueError, match="pow: integers cannot be raised to a negative power"):
        graph(x + 1)
    with pytest.raises(kr.GuardError):
        graph.parts(x[1:])


def test_a_gradient_still_flows_and_no_grad_is_fused():
    x = normal(N).requires_grad_()
    graph = kr.make_graph(chain)(normal(N))
    assert same(*(kr.autograd.grad(f(x).sum(), [x])[0] for f in (graph, chain)))
    with kr.no_grad():
        assert usage(lambda: graph(x))[:2] == (BYTES, 1)


def test_symbolic_sizes_and_numbers():
    def f(x, n):
        return kr.where(x > 0, x * n, x / x.shape[0]) + x[0]

    graph = kr.make_graph(f, "symbolic")(normal(3, 4), 5)
    for shape, n, count in ((3, 4), 2, 0), ((90, 70), 2, 1), ((90, 70), -7, 1), ((2, 9000), 3, 1):
        x = normal(*shape)
        assert same(graph(x, n), f(x, n))
        assert len(graph.parts(x, n)) == count


def test_a_size_that_depends_on_data_leaves_the_rest_fused():
    def f(x):
        return chain(chain(x)[x > 0])

    assert fuse(f, normal(N)) == ["multiply add tanh multiply subtract greater"]


def test_another_instruction_set_gives_its_own_bits():
    x = normal(N)
    graph = kr.make_graph(chain)(x)
    graph(x)
    kr.ops.cpu.set_target(kr.ops.cpu.targets()[-1])
    try:
        assert same(graph(x), chain(x))
    finally:
        kr.ops.cpu.set_target(kr.ops.cpu.targets()[0])


def test_threads_share_a_graph_while_kernels_come_and_go():
    graph = kr.make_graph(chain, "symbolic")(normal(4))
    start = threading.Barrier(5)

    def work(seed):
        start.wait()
        inputs = [normal(5000 + 700 * (i % 50), seed=seed) for i in range(120)]
        return all(same(graph(x), chain(x)) for x in inputs)

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(work, range(4))
        start.wait()
        for _ in range(50):
            kr.library.impl("add", "cpu", lambda a, b: NotImplemented).remove()
        assert all(results)


@pytest.mark.parametrize(
    ("setting", "output"), [("0", "0"), ("1", "1"), ("no", "KEYRAIL_COMPILE must be 0 or 1")]
)
def test_the_environment_turns_it_off(setting, output):
    program = "import keyrail as kr; x = kr.ones(9000); g = kr.make_graph(lambda x: x * 2 + 1)(x)"
    done = subprocess.run(
        [sys.executable, "-c", f"{program}; print(len(g.parts(x)))"],
        env={**os.environ, "KEYRAIL_COMPILE": setting},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.strip() == output or (done.returncode and output in done.stderr[-200:])


@pytest.mark.parametrize("shape", [(9, 4097), (9, 8200), (9, 9217), (5, 3000, 3), (3, 7, 1301)])
def test_rows_a_little_longer_than_a_leaf_are_added_as_eagerly(shape):
    def squares(x):
        return kr.sum(x * x)

    data = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    x = kr.asarray(data)
    assert kr.make_graph(squares)(x)(x).item() == squares(x).item()
    assert squares(x).item() == pytest.approx(np.sum(data.astype(np.float64) ** 2), rel=1e-6)
