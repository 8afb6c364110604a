"""Reading, interpreting and rewriting graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keyrail as kr

WEIGHT = kr.arange(6.0).reshape(3, 2)


def layer(x, cache):
    cache[0][1:] = kr.nn.gelu(x @ WEIGHT, approximate="tanh")
    return kr.concat([cache[0], cache[0]], axis=1).sum(axis=0), x.T


def example():
    return kr.arange(6.0).reshape(2, 3), [kr.zeros((3, 2))]


def run(node, args):
    return node.op(*args)


def test_text_reads_like_the_program():
    assert str(kr.make_graph(layer)(*example())).splitlines() == [
        "def graph(x: float64[2, 3], cache_0: float64[3, 2]):",
        "    c0: float64[3, 2]  # captured",
        "    v0: float64[2, 2] = matmul(x, c0)",
        "    v1: float64[2, 2] = gelu(v0, approximate='tanh')",
        "    v2: float64[2, 2] = slice(cache_0, [1:])",
        "    copy_(v2, v1)",
        "    v4: float64[3, 4] = concat([cache_0, cache_0], axis=1)",
        "    v5: float64[4] = sum(v4, axis=[0])",
        "    v6: float64[3, 2] = transpose(x)",
        "    return v5, v6",
    ]


def test_nodes_and_values():
    graph = kr.make_graph(layer)(*example())
    x, cache = graph.inputs
    matmul, gelu, _, _, concat, total, transpose = graph.nodes
    assert matmul.op == kr.ops.matmul
    assert matmul.args == (x, *graph.constants)
    assert gelu.args == (matmul.results[0], "tanh")
    assert concat.args == ([cache, cache], 1)
    assert [value.producer for value in (x, *graph.outputs)] == [None, total, transpose]
    view = graph.outputs[1]
    assert (view.shape, view.stride(), view.dtype) == ((3, 2), (1, 3), kr.float64)
    assert view.device == "cpu"
    assert "cache[0].shape == (3, 2)" in graph.guards
    assert "cache[0] overlaps no other input or captured tensor" in graph.guards


def test_a_value_is_a_snapshot():
    graph = kr.make_graph(lambda x: (x + 1).transpose_())(kr.ones((2, 3)))
    assert [node.results[0].shape for node in graph.nodes] == [(2, 3), (3, 2)]


def test_names_are_distinct_identifiers():
    graph = kr.make_graph(lambda v0, c0, a, a_0: v0 @ WEIGHT)(
        kr.ones(3), kr.ones(1), [kr.ones(1)], kr.ones(1)
    )
    names = [value.name for value in graph.inputs + graph.constants + graph.outputs]
    assert len(set(names)) == 6
    assert all(name.isidentifier() for name in names)


def test_interpret_does_what_a_call_does():
    graph = kr.make_graph(layer)(*example())
    x, cache = example()
    total, view = graph.interpret(run, x, cache)
    expected_x, expected_cache = example()
    assert total.tolist() == layer(expected_x, expected_cache)[0].tolist()
    assert cache[0].tolist() == expected_cache[0].tolist()
    assert kr.shares_storage(view, x)
    with pytest.raises(kr.GuardError):
        graph.interpret(run, x[:1], cache)


def test_interpret_checks_what_was_read():
    graph = kr.make_graph(lambda x: x * x.item() * x.tolist()[0], "real")(kr.ones(1) * 2)
    assert graph.interpret(run, kr.ones(1) * 2).tolist() == [8]
    with pytest.raises(kr.GuardError, match=r"item\(x\) == 2\.0, but it gave 1\.0"):
        graph.interpret(run, kr.ones(1))


def test_tracing_interpret_rewrites_a_graph():
    def swap(node, args):
        return kr.subtract(*args) if node.op == kr.ops.add else run(node, args)

    graph = kr.make_graph(lambda x: (x + kr.asarray([1.0, 2.0])) * 2)(kr.ones(2))
    rewritten = kr.make_graph(lambda x: graph.interpret(swap, x))(kr.ones(2))
    assert [node.op.name for node in rewritten.nodes] == ["literal", "subtract", "multiply"]
    assert rewritten(kr.zeros(2)).tolist() == [-2, -4]


def test_interpret_can_compute_with_other_things():
    graph = kr.make_graph(lambda x: kr.exp(x * 2))(kr.ones(2))
    result = graph.interpret(lambda node, args: getattr(np, node.op.name)(*args), kr.zeros(2))
    assert np.asarray(result).tolist() == [1, 1]


def test_threads_share_a_graph():
    def count(x):
        for _ in range(500):
            x = x + 1
        return x

    graph = kr.make_graph(count)(kr.zeros(4))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: graph(kr.zeros(4) + i).tolist(), range(40))
        assert list(results) == [[500 + i] * 4 for i in range(40)]
