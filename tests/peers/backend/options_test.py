"""What a device's compiler is shown: which operators, and which of the inputs are weights."""

import pytest
import torch
from comparing import assert_same, compiled, with_gradients
from torch import nn

import keyrail as kr
from keyrail.torch import from_exported


def small_model():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Softmax(-1))


def layers_in(graph):
    return {node.op.name for node in graph.nodes if node.op not in kr.primitives()}


@pytest.mark.parametrize("keep", [[], [kr.ops.gelu]])
def test_decompose_leaves_primitives_and_what_is_kept(keep):
    model, x, graphs = small_model().requires_grad_(False), torch.randn(3, 4), []
    options = {"decompose": True, "keep": keep}
    fast = torch.compile(model, backend="keyrail", options=options | {"on_graph": graphs.append})
    assert_same(fast(x), model(x))
    graphs.append(from_exported(torch.export.export(model, (x,)), **options))
    assert_same(torch.from_dlpack(graphs[1](kr.from_dlpack(x))), model(x))
    assert [layers_in(graph) for graph in graphs] == [{op.name for op in keep}] * 2


def test_decompose_keeps_what_pytorch_runs():
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).softmax(0)

    x = torch.randn(3)
    assert_same(torch.compile(f, backend="keyrail", options={"decompose": True})(x), f(x))


def test_keep_is_checked_at_once():
    program = torch.export.export(nn.GELU(), (torch.ones(2),))
    with pytest.raises(ValueError, match="needs the option 'decompose'"):
        from_exported(program, keep=[kr.ops.gelu])
    for keep in ["gelu"], kr.ops.gelu:
        with pytest.raises(TypeError, match=r"kr\.ops"):
            from_exported(program, decompose=True, keep=keep)


def test_parameters_and_buffers_are_weights_forward_and_backward():
    model, graphs = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8)).eval(), []
    x = torch.randn(3, 4, requires_grad=True)
    with_gradients(compiled(model, "mtia", graphs)(x), [x])
    for graph in graphs:
        assert (8, 4) in [value.shape for value in graph.inputs]
        for value in graph.inputs:
            assert value.is_weight == (value.shape[0] == 8), (graph, value)
    assert len(graphs) == 2
