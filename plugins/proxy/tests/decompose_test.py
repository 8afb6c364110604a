"""Tracing down to the primitives."""

import pytest

import keyrail as kr

MODES = ["fake", "real", "symbolic"]


def block(x):
    return kr.nn.softmax(kr.nn.gelu(kr.nn.layer_norm(x, None, None)))


def example(rows=2):
    return kr.sin(kr.arange(rows * 3.0)).reshape(rows, 3)


def operators(graph):
    return {node.op for node in graph.nodes}


def test_primitives():
    assert {kr.ops.add, kr.ops.add_, kr.ops.slice, kr.ops.matmul} <= kr.primitives()
    assert not {kr.ops.softmax, kr.ops.reshape, kr.ops.proxy.run} & kr.primitives()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("keep", [set(), {kr.ops.softmax}])
def test_only_primitives_and_what_is_kept_remain(mode, keep):
    graph = kr.make_graph(block, mode, decompose=True, keep=keep)(example())
    assert operators(graph) - kr.primitives() == keep
    x = example(5 if mode == "symbolic" else 2) * 3
    assert kr.allclose(graph(x), block(x))


@pytest.mark.parametrize("mode", MODES)
def test_a_functional_graph_stays_pure(mode):
    def f(x):
        x[1:] = block(x)[1:]
        return kr.cumulative_sum(x, axis=0, include_initial=True)

    graph = kr.make_graph(kr.functionalize(f), mode, decompose=True)(example())
    assert operators(graph) <= kr.primitives()
    assert [node.op for node in graph.nodes if node.op.mutates] == [kr.ops.copy_]
    assert kr.allclose(graph(example()), f(example()))


def test_an_inner_trace_chooses_for_itself():
    def outer(x):
        inner = kr.make_graph(block)(x)
        assert kr.ops.softmax in operators(inner)
        return inner(x)

    assert operators(kr.make_graph(outer, decompose=True)(example())) <= kr.primitives()


def test_what_cannot_be_kept():
    with pytest.raises(ValueError, match="keep= needs decompose=True"):
        kr.make_graph(block, keep={kr.ops.softmax})
    with pytest.raises(ValueError, match="cannot keep reshape, which is a composite"):
        kr.make_graph(block, decompose=True, keep={kr.ops.reshape})(example())
    with pytest.raises(TypeError, match="keep"):
        kr.make_graph(block, decompose=True, keep={"softmax"})(example())
