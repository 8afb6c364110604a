import numpy as np
import pytest
import subclasses
from subclasses import LoggingTensor, SparseMatrix

import keyrail as kr


def sparse_and_dense(seed, size, device="cpu"):
    rng = np.random.default_rng(seed)
    dense = (rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.4)).astype("float32")
    return SparseMatrix.from_dense(kr.asarray(dense, device=device)), dense


def test_the_example_runs(capsys):
    LoggingTensor.seen.clear()
    subclasses.main()
    output = capsys.readouterr().out
    assert "saw ['matmul', 'tanh', 'sum']" in output
    assert "A replay gives LoggingTensor(inner=Tensor([" in output
    assert "[0.5, 1.0, 1.0, 1.0, 1.0, 0.5]" in output


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
def test_a_logging_tensor_traces_as_its_inner_tensor(mode):
    x, weight = kr.arange(6.0).reshape(2, 3) / 9, kr.ones((3, 4))
    graph = kr.make_graph(subclasses.layer, mode)(LoggingTensor(x), weight)
    assert [node.op.name for node in graph.nodes] == ["matmul", "tanh", "sum"]
    LoggingTensor.seen.clear()
    result = graph(LoggingTensor(-x), weight)
    assert LoggingTensor.seen == []
    assert result.inner.tolist() == subclasses.layer(-x, weight).tolist()


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_a_sparse_graph_serves_other_sizes_and_counts(device):
    edges, _ = sparse_and_dense(0, 5, device)
    features = kr.ones((5, 3), dtype=kr.float32, device=device)
    graph = kr.make_graph(subclasses.spread, "symbolic")(edges, features)
    assert any("edges.values" in guard for guard in graph.guards)
    for size in (4, 9):
        edges, dense = sparse_and_dense(size, size, device)
        features = np.arange(size * 3, dtype="float32").reshape(size, 3)
        result = graph(edges, kr.asarray(features, device=device))
        np.testing.assert_allclose(result.numpy(), subclasses.spread(dense, features), atol=1e-4)


def test_a_sparse_write_is_functionalized_and_a_sparse_result_rebuilt():
    def double_and_flip(a):
        a *= 2
        return a.T

    graph = kr.make_graph(kr.functionalize(double_and_flip), "symbolic")(sparse_and_dense(0, 5)[0])
    assert [node.op.name for node in graph.nodes if node.op.mutates] == ["copy_"]
    matrix, dense = sparse_and_dense(1, 7)
    result = graph(matrix)
    assert (type(result), result.shape) == (SparseMatrix, (7, 7))
    np.testing.assert_array_equal(result.numpy(), 2 * dense.T)
    np.testing.assert_array_equal(matrix.numpy(), 2 * dense)


def test_what_a_sparse_matrix_lacks_is_a_type_error():
    with pytest.raises(TypeError, match="exp: not implemented for SparseMatrix"):
        kr.exp(sparse_and_dense(0, 3)[0])
